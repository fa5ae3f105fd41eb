"""ScheduleRules, Postprocs and Mutators for MetaSchedule."""

from .mutators import MutateDecision
from .postprocs import VerifyPlan
from .rules import FuseChain, SparseFormats

__all__ = ["FuseChain", "MutateDecision", "SparseFormats", "VerifyPlan"]
