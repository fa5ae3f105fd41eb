"""What `tune` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from .building import build
from .kernel import Kernel


@dataclass(frozen=True, eq=False)
class Result:
    plan: Any
    """Its `str` says it in words. None when the schedule is TVM's own or a user's."""
    schedule: Schedule = field(repr=False)
    target: Target = field(repr=False)
    _open_database: Callable[[], ms.Database] = field(repr=False)
    time_us: float | None
    """Measured if `measured`, and otherwise predicted. None where there is no model to predict it."""
    floor_us: float | None
    """The time that the device's memory or arithmetic needs at the least."""
    trials: int
    """The candidates that have been tried, with those in the records."""
    measured: bool
    fallback_reason: str | None
    """Why none of tvm_dsm's plans applies, if none does."""
    conversion_us: float | None = None
    """For a sparse product, the one-off time to convert the matrix to the plan's format."""
    _traffic: Any = field(default=None, repr=False)
    _measured: Any = field(default=None, repr=False)
    """The space and the times of its choices, for a cost model to learn from."""

    @cached_property
    def database(self) -> ms.Database:
        """All the records in the folder, as they are at the first use."""
        return self._open_database()

    @property
    def tasks(self) -> tuple["Result", ...]:
        """One result for each function that was tuned."""
        return (self,)

    def build(self) -> Kernel:
        """It needs no GPU; calling the kernel does."""
        return build(self.schedule, self.target)

    def __str__(self) -> str:
        lines = [f"Plan:  {self.plan or 'a schedule from the given rules'}"]
        if self.fallback_reason:
            lines = [f"Plan:  TVM's stock rules, because {self.fallback_reason}"]
        if self._traffic:
            lines.append(f"Bytes: {self._traffic}")
        if self.time_us is None:
            lines.append("Time:  not measured")
        else:
            how = f"measured, the best of {self.trials} trials" if self.measured else "a prediction: nothing was timed"
            lines.append(f"Time:  {self.time_us:.1f} us ({how})")
        if self.floor_us is not None:
            lines.append(f"Floor: {self.floor_us:.1f} us")
        if self.conversion_us is not None:
            lines.append(f"Setup: {self.conversion_us / 1e3:.1f} ms to convert the matrix, once")
        return "\n".join(lines)
