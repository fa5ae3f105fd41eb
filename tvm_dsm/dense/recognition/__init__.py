"""Reads any function, scheduled or not, as a graph of stages."""

from .cutting import read_stages, stages_of, too_large

__all__ = ["read_stages", "stages_of", "too_large"]
