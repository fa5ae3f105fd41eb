"""ScheduleRules, Postprocs and Mutators for MetaSchedule."""

from .mutators import MutateDecision
from .postprocs import VerifyPlan
from .rules import FuseChain, ReduceRows, SparseFormats

__all__ = ["FuseChain", "MutateDecision", "ReduceRows", "SparseFormats", "VerifyPlan"]
