"""Chooses which candidates to measure. It knows an operator family only through `Space`."""

from typing import Any

__all__ = ["DQNAnnealing"]


def __getattr__(name: str) -> Any:
    # Late, since the strategy needs the cost model, which needs this package's `Space`.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .strategy import DQNAnnealing

    return DQNAnnealing
