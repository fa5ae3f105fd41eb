"""Tunes kernels that are limited by moving data, on stock Apache TVM."""

from . import cost, meta_schedule_rules, schedule, search, sparse, workloads
from .building import build, load
from .errors import Error
from .kernel import Kernel
from .parts import measuring
from .result import Result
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
    "schedule",
    "search",
    "sparse",
    "tune",
    "workloads",
]
