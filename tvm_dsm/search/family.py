"""How a ScheduleRule tells the tuner about a function that it takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import tvm
from tvm import tirx
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..measure.problem import Problem
from .space import Space


@dataclass(frozen=True)
class Family:
    space: Space
    problem: Problem
    floor_us: float
    describe: Callable[[tirx.PrimFunc], tuple[Any, Any]]
    """The plan of a scheduled function, and the bytes that it moves."""


class FamilyRule(Protocol):
    """A ScheduleRule with these methods is searched through its choices, and verified by its own reference."""

    def family(self, mod: tvm.IRModule, target: Target, pins: Mapping[str, Any] | None, deterministic: bool) -> Family:
        """Raises PatternError, with the reason, for a function that the rule does not take."""

    def within(self, space: Space) -> ms.ScheduleRule:
        """A copy of the rule that gives the design spaces of this space."""
