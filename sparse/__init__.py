"""Sparse products: index notation, formats as schedule decisions, and file readers."""

from .files import load
from .logical import compute

__all__ = ["compute", "load"]
