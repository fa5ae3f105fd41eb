"""Runs MetaSchedule's task scheduler over one function, with our parts."""

import contextlib
import contextvars
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from threadpoolctl import threadpool_limits
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.target import Target

from ..errors import DeviceError, FormatError
from ..ir.loops import private_copy
from ..meta_schedule_rules import MutateDecision, VerifyPlan
from ..space.task import Task, announce
from .measure.measuring import BATCH
from .progress import progress
from .records.folder import UnwritableError
from .records.store import Record, Records

_log = logging.getLogger("tvm_dsm")
_STORE_SECONDS = 1

# The scheduler calls us back through C++, which turns an exception that it does not know into a RuntimeError.
for _kind in (KeyboardInterrupt, SystemExit, DeviceError, FormatError, UnwritableError):
    tvm_ffi.register_error(f"{_kind.__module__}.{_kind.__name__}", _kind)

# In a notebook it would display a table after each round, and need pandas for that.
_IN_NOTEBOOK = "s_tir.meta_schedule.using_ipython"
_is_ours, _in_notebook = contextvars.ContextVar("is_ours", default=False), tvm_ffi.get_global_func(_IN_NOTEBOOK)
tvm_ffi.register_global_func(_IN_NOTEBOOK, lambda: not _is_ours.get() and _in_notebook(), override=True)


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
        self._stored: set[int] = set()
        """The positions in this round of the candidates that have their record."""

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
        # BLAS gains nothing on the search's small matrices, and its idle threads spin on the workers' cores.
        with progress() as bar, threadpool_limits(1, "blas"):
            task = bar.add_task("", total=self._count)

            def note(candidates: Sequence[Any], results: Sequence[Any]) -> None:
                self._record(store, candidates, dict(enumerate(results)))
                self._stored = set()
                search.model.update(context, candidates, results)
                best = min((record.time_us for record in self.records if record.time_us), default=None)
                bar.update(task, completed=len(self.records), description=f"best {best:.1f} us" if best else "")
                if time.monotonic() > deadline:
                    self.out_of_time = True
                    raise TimeoutError  # the only way to end the scheduler's loop, whatever the strategy

            scheduler = _ffi_api.TaskSchedulerRoundRobin(_quiet)
            runner = _Watched(self._workers[1], lambda futures: self._watch(store, scheduler.tasks_[0], futures))
            parts = (self._workers[0], runner, [_Callback(note)], store.in_memory, search.model)
            outside = _is_ours.set(True)
            try:
                scheduler.tune([context], [1.0], self._count, self._count, BATCH, *parts)
            except (RuntimeError, TimeoutError):
                if not self.out_of_time:
                    raise
            finally:
                _is_ours.reset(outside)
                bar.remove_task(task)

    def _watch(self, store: Records, task: Any, futures: Sequence[Any]) -> None:
        """Stores results as they come, so that a run that ends in the middle of a round keeps them."""
        positions = [i for i, built in enumerate(task.builder_results) if not built.error_msg]
        results, stored_at = {}, time.monotonic()
        try:
            for position, future in zip(positions, futures, strict=True):
                results[position] = future.result()
                if time.monotonic() > stored_at + _STORE_SECONDS:
                    self._record(store, task.measure_candidates, results)
                    stored_at = time.monotonic()
        except BaseException:
            for position, future in zip(positions, futures, strict=True):
                with contextlib.suppress(DeviceError):
                    if future.done():
                        results[position] = future.result()
            self._record(store, task.measure_candidates, results)
            raise

    def _record(self, store: Records, candidates: Sequence[Any], results: Mapping[int, Any]) -> None:
        new = []
        for position in sorted(results.keys() - self._stored):
            if reason := results[position].error_msg:
                self.failures.append(str(reason))
                _log.info("A candidate failed: %s", reason)
            time_us = None if reason else 1e6 * float(results[position].run_secs[0])
            new.append(Record(candidates[position].sch.trace, time_us))
        if new:
            store.add(new, candidates[0].args_info)
        self._stored.update(results)
        self.records += new


@derived_object
class _Watched(ms.runner.PyRunner):
    def __init__(self, runner: ms.Runner, watch: Any) -> None:
        super().__init__()
        self._runner, self._watch = runner, watch

    def run(self, runner_inputs: Any) -> Any:
        futures = list(self._runner.run(runner_inputs))
        self._watch(futures)
        return futures


@derived_object
class _Callback(ms.measure_callback.PyMeasureCallback):
    def __init__(self, note: Any) -> None:
        super().__init__()
        self._note = note

    def apply(self, scheduler: Any, task: int, candidates: Any, built: Any, results: Any) -> None:
        self._note(candidates, results)


def _quiet(*_: object) -> None:
    """MetaSchedule's log, which would print tables and clear a notebook's screen."""
