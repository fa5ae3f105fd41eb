"""What `tune` returns."""

import os
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..meta_schedule_rules.families import lowering_of
from ..report.figures import Share
from ..report.page import write_report
from ..runtime.device import planning_for
from ..runtime.target import gpu_of
from .building import build, finished
from .records.store import merged


@dataclass(frozen=True, eq=False)
class Result:
    plan: Any
    """Its `str` says it in words. None when the schedule is a stock one or a user's."""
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
    _time_conversion: Callable[[], float] | None = field(default=None, repr=False)
    _traffic: Any = field(default=None, repr=False)
    _measured: Any = field(default=None, repr=False)
    """The space and the times of its choices, for a cost model to learn from."""
    _store: Any = field(default=None, repr=False)
    _has_new_trials: bool = field(default=False, repr=False)

    @cached_property
    def database(self) -> ms.Database:
        """All the records in the folder, as they are at the first use."""
        return self._open_database()

    @cached_property
    def conversion_us(self) -> float | None:
        """For a sparse product, the one-off time to convert the matrix. It is measured at the first use."""
        return self._time_conversion() if self._time_conversion else None

    @property
    def tasks(self) -> tuple["Result", ...]:
        """One result for each function that was tuned."""
        return (self,)

    def build(self) -> Any:
        """It needs no GPU; calling the kernel does."""
        return build(self.schedule, self.target)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page that shows the reasons for each task's plan."""
        with planning_for(gpu_of(self.target)):
            write_report(self._shares(), self._named_tasks, lowering_of, Path(path))

    @property
    def _named_tasks(self) -> Mapping[str, "Result"]:
        return {"": self}

    def _shares(self) -> list[Share]:
        return []

    def __str__(self) -> str:
        lines = [f"Plan:  {self.plan or 'a schedule from the given rules'}"]
        if self.fallback_reason:
            lines = [f"Plan:  a stock schedule, because {self.fallback_reason}"]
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


@dataclass(frozen=True, eq=False)
class Partition:
    """The plan of a function that has several parts."""

    parts: Mapping[str, Result]
    """By their descriptions, in the order in which they run."""

    def __str__(self) -> str:
        plans = (each.plan or f"a stock schedule, because {each.fallback_reason}" for each in self.parts.values())
        return "\n".join(f"{name}: {plan}" for name, plan in zip(self.parts, plans, strict=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class Combined(Result):
    """Of a model, or of a function that has several parts or whose rows vary."""

    _tasks: Mapping[str, Result] = field(repr=False)
    """By their descriptions."""
    _build: Callable[[], Any] = field(repr=False)
    _calls: list[int] | None = field(repr=False)

    @staticmethod
    def of(
        tasks: Mapping[str, Result], target: Target, build: Callable[[], Any], calls: list[int] | None = None
    ) -> "Combined":
        """With how often each task is called, its times are their sums."""

        def total(times: list[float | None]) -> float | None:
            if not calls or None in times:
                return None
            return sum(count * (each or 0) for count, each in zip(calls, times, strict=True))

        def database() -> ms.Database:
            return merged(task.database for task in {each._store.folder: each for each in tasks.values()}.values())

        results = list(tasks.values())
        times = total([each.time_us for each in results]), total([each.floor_us for each in results])
        reasons = [each.fallback_reason for each in results] or ["it has no linear layer or sparse product"]
        measured = any(each.measured for each in results) and all(r.measured or r.time_us is None for r in results)
        trials, reason = sum(each.trials for each in results), reasons[0] if all(reasons) else None
        facts = (*times, trials, measured, reason)
        return Combined(None, None, target, database, *facts, _tasks=tasks, _build=build, _calls=calls)

    @property
    def tasks(self) -> tuple[Result, ...]:
        return tuple(self._tasks.values())

    @property
    def _named_tasks(self) -> Mapping[str, Result]:
        return self._tasks

    def _shares(self) -> list[Share]:
        """Where rows vary, the tasks are alternatives, and have no shares."""
        return [
            Share(name, task.time_us and count * task.time_us, "measured" if task.measured else "predicted")
            for (name, task), count in zip(self._tasks.items(), self._calls or (), strict=False)
        ]

    def build(self) -> Any:
        return finished(self._build(), self.target)

    def __str__(self) -> str:
        parts = [f"{name}\n{textwrap.indent(str(task), '    ')}" for name, task in self._tasks.items()]
        return "\n".join(parts) or super().__str__()
