"""Readers of sparse matrix and tensor files, one format family a module."""

from .formats import load

__all__ = ["load"]
