"""Tunes kernels that are limited by moving data, on stock Apache TVM."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import Error
from .ir import te_reductions as _te_reductions
from .runtime import cudart as _cudart

if TYPE_CHECKING:
    from . import cost, meta_schedule_rules, overlap, relax, schedule, search, sparse, workloads
    from .loading import load
    from .runtime.kernel import Kernel
    from .tuner.building import build
    from .tuner.measure.measuring import measuring
    from .tuner.result import Result
    from .tuning import tune

__all__ = [
    "Error",
    "Kernel",
    "Result",
    "build",
    "cost",
    "load",
    "measuring",
    "meta_schedule_rules",
    "overlap",
    "relax",
    "schedule",
    "search",
    "sparse",
    "tune",
    "workloads",
]

_HOMES = {
    "Kernel": "runtime.kernel",
    "Result": "tuner.result",
    "build": "tuner.building",
    "load": "loading",
    "measuring": "tuner.measure.measuring",
    "tune": "tuning",
}

_cudart.load()
_te_reductions.keep_conditions()


def __getattr__(name: str) -> Any:
    """Each part is imported at its first use, so that a program that only loads a kernel never imports the tuner."""
    if name not in (*__all__, "torch"):  # which `import *` must not bring
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})
