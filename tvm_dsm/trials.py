"""Runs MetaSchedule's task scheduler over one function, with our parts."""

import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.target import Target

from .meta_schedule_rules import MutateDecision, VerifyPlan
from .parts import BATCH
from .records import Record, Records
from .schedule.nest import private_copy
from .search.task import Task, announce

_log = logging.getLogger("tvm_dsm")


class Search(NamedTuple):
    strategy: ms.SearchStrategy
    model: ms.CostModel
    task: Task | None


class Trials:
    def __init__(self, mod: tvm.IRModule, target: Target, workers: tuple[ms.Builder, ms.Runner], count: int) -> None:
        self._mod, self._target, self._workers, self._count = mod, target, workers, count
        self.records: list[Record] = []
        self.failures: list[str] = []
        self.out_of_time = False

    def run(self, rules: Sequence[Any], search: Search, store: Records, seed: int, deadline: float) -> None:
        """Each group of `rules` gives design spaces of its own."""
        checks = ([VerifyPlan()], {MutateDecision(seed): 1.0})
        generators = [ms.space_generator.PostOrderApply(None, list(group), *checks) for group in rules]
        generator = (
            generators[0] if len(rules) == 1 else ms.space_generator.SpaceGeneratorUnion(generators, [], *checks)
        )
        # Not TuneContext's own constructor, which spends 16 s importing tensor intrinsics.
        context = _ffi_api.TuneContext(
            private_copy(self._mod), self._target, generator, search.strategy, "main", 1, seed % (2**31 - 2) + 1, _quiet
        )
        _ffi_api.TuneContextInitialize(context)
        if search.task:
            announce(context.__chandle__(), search.task)
        columns = (TextColumn("Tuning"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(*columns, TextColumn("{task.description}"), console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("", total=self._count)

            def note(candidates: Sequence[Any], results: Sequence[Any]) -> None:
                self._record(store, candidates, results)
                search.model.update(context, candidates, results)
                best = min((record.time_us for record in self.records if record.time_us), default=None)
                bar.update(task, completed=len(self.records), description=f"best {best:.1f} us" if best else "")
                if time.monotonic() > deadline:
                    self.out_of_time = True
                    raise TimeoutError  # the only way to end the scheduler's loop, whatever the strategy

            scheduler = _ffi_api.TaskSchedulerRoundRobin(_quiet)
            parts = (*self._workers, [_Callback(note)], store.in_memory, search.model)
            try:
                scheduler.tune([context], [1.0], self._count, self._count, BATCH, *parts)
            except (RuntimeError, TimeoutError):
                if not self.out_of_time:
                    raise

    def _record(self, store: Records, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        for candidate, result in zip(candidates, results, strict=True):
            if result.error_msg:
                self.failures.append(str(result.error_msg))
                _log.info("A candidate failed: %s", result.error_msg)
            time_us = None if result.error_msg else 1e6 * float(result.run_secs[0])
            self.records.append(Record(candidate.sch.trace, time_us))
        if candidates:
            store.add(self.records[-len(candidates) :], candidates[0].args_info)


@derived_object
class _Callback(ms.measure_callback.PyMeasureCallback):
    def __init__(self, note: Any) -> None:
        super().__init__()
        self._note = note

    def apply(self, scheduler: Any, task: int, candidates: Any, built: Any, results: Any) -> None:
        self._note(candidates, results)


def _quiet(*_: object) -> None:
    """MetaSchedule's log, which would print tables and clear a notebook's screen."""
