"""Sparse products: index notation, formats as schedule decisions, and file readers."""

from typing import Any

from .computing import compute
from .files import load

__all__ = ["compute", "linear_operator", "load"]


def __getattr__(name: str) -> Any:
    if name != "linear_operator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tvm_dsm.solving import linear_operator  # late, as it tunes, and the tuner needs this package

    return linear_operator
