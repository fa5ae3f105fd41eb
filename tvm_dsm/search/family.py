"""How a ScheduleRule tells the tuner about a function that it takes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import tvm
from tvm import tirx
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..codegen.host import Program
from ..runtime.binary import Binary
from ..runtime.kernel import Kernel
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
    floor_holds: bool = False
    """Whether no plan can be timed much under the floor, as it could with its operands in a cache."""


class Lowering(Protocol):
    """What a family does with its own functions, scheduled or not. Nothing else asks what kind a function is."""

    needs_rule: str | None
    """The rule without which its functions mean nothing, in words."""

    def owns(self, func: tirx.PrimFunc) -> bool: ...

    def in_words(self, func: tirx.PrimFunc) -> str: ...

    def check(self, func: tirx.PrimFunc, architecture: str | None) -> None:
        """Raises ScheduleError for a plan that the target cannot run."""

    def lower(self, func: tirx.PrimFunc, target: Target) -> Program: ...

    def identity(self, func: tirx.PrimFunc) -> str:
        """Equal for functions that lower alike."""

    def kernel(self, built: Binary, mod: tvm.IRModule) -> Kernel: ...

    def sections(self, mod: tvm.IRModule, plan: Any, traffic: Any) -> Iterator[str]:
        """The reasons for a plan, in HTML."""


class FamilyRule(Protocol):
    """A ScheduleRule with these methods is searched through its choices, and verified by its own reference."""

    def family(self, mod: tvm.IRModule, target: Target, options: Options) -> Family:
        """Raises PatternError, with the reason, for a function that the rule does not take."""

    def within(self, space: Space) -> ms.ScheduleRule:
        """A copy of the rule that gives the design spaces of this space."""
