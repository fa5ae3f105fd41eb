"""Chooses which candidates to measure. It knows an operator family only through `Space`."""

from .strategy import DQNAnnealing

__all__ = ["DQNAnnealing"]
