"""The operators that all others are decomposed into."""

from . import creation, elementwise, indexing, movement, ordering, products, reductions, windows
from .registry import convert, converter_of

__all__ = [
    "convert",
    "converter_of",
    "creation",
    "elementwise",
    "indexing",
    "movement",
    "ordering",
    "products",
    "reductions",
    "windows",
]
