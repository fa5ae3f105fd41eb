"""Chooses which candidates to measure. It knows an operator family only through `Space`."""
