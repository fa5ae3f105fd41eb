"""Index notation: its text, what it means, and its derivatives."""
