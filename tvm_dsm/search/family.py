"""How a ScheduleRule tells the tuner about a function that it takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import tvm
from tvm import tirx
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..space.choice import Space
from .problem import Problem


@dataclass(frozen=True)
class Options:
    """The options of `tune` that shape a space."""

    pins: Mapping[str, Any] | None = None
    deterministic: bool = True
    allow_tf32: bool = False


@dataclass(frozen=True)
class Family:
    space: Space
    problem: Problem
    floor_us: float | None
    describe: Callable[[tirx.PrimFunc], tuple[Any, Any]]
    """The plan of a scheduled function, and the bytes that it moves."""
    conversion_us: Callable[[Any], float] | None = None
    """Times the one-off work that a plan needs on its constant operands."""


class FamilyRule(Protocol):
    """A ScheduleRule with these methods is searched through its choices, and verified by its own reference."""

    def family(self, mod: tvm.IRModule, target: Target, options: Options) -> Family:
        """Raises PatternError, with the reason, for a function that the rule does not take."""

    def within(self, space: Space) -> ms.ScheduleRule:
        """A copy of the rule that gives the design spaces of this space."""
