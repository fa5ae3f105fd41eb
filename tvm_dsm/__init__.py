"""Tunes kernels that are limited by moving data, on stock Apache TVM."""

from . import meta_schedule_rules, schedule, workloads
from .errors import Error
from .kernel import Kernel, build, load
from .result import Result
from .tuning import tune

__all__ = ["Error", "Kernel", "Result", "build", "load", "meta_schedule_rules", "schedule", "tune", "workloads"]
