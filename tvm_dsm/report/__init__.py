"""The page that `result.report` writes."""
