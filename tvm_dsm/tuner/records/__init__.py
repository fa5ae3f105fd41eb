"""The trials that are stored between runs."""
