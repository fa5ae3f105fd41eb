"""Tunes an operator on all its ranks at once. Rank 0 searches and keeps the records, and all time each candidate."""

import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import tvm
from tvm.s_tir import Schedule

from ..cost.model import first_surrogate
from ..errors import CacheMissError, Error, TuningError
from ..ir.loops import entry, private_copy
from ..search.choices import ChoiceSearch
from ..space.choice import Choice, allowed_choice, apply
from ..tuner.records.store import Record, Records
from ..tuner.settings import Settings
from .calls import Call, steps_of
from .checking import example, expected, verify
from .plan import Operation, Order, Plan
from .space import OverlapSpace
from .steps import build_ahead
from .workspace import Workspace

_ROUND, _REPEATS = 8, 5
_log = logging.getLogger("tvm_dsm")


class Tuner:
    def __init__(self, workspace: Workspace, operation: Operation, settings: Settings) -> None:
        self._workspace, self._ranks, self._operation, self._settings = workspace, workspace.ranks, operation, settings
        self._space = OverlapSpace(operation, self._ranks.sms, self._ranks.link_bytes_per_us, settings.space or {})
        self._times_us: dict[Choice, float | None] = {}
        self._failures: list[str] = []
        self._case: tuple[list[torch.Tensor], torch.Tensor] | None = None

    def best(self) -> tuple[Plan, float | None, int]:
        """The same on every rank: the plan, its time if it was measured, and the number of trials."""
        deadline = time.monotonic() + (math.inf if self._settings.time_budget is None else self._settings.time_budget)
        self._by_first(self._open)
        while choices := self._by_first(lambda: self._next_round() if time.monotonic() < deadline else []):
            times = [self._trial(choice) for choice in choices]
            self._by_first(lambda: self._note(dict(zip(choices, times, strict=True))))  # noqa: B023
        return self._by_first(self._winner)

    def _by_first(self, work: Callable[[], Any]) -> Any:
        with self._ranks.together():
            value = work() if self._ranks.rank == 0 else None
        return self._ranks.gathered(value)[0]

    def _open(self) -> None:
        ranks, settings = self._ranks, self._settings
        about = asdict(self._operation) | {"sms": ranks.sms, "link": ranks.link_bytes_per_us}
        func = entry(self._operation.product(self._operation.tokens)).with_attr("tvm_dsm.overlap", repr(about))
        self._mod = private_copy(tvm.IRModule({"main": func}))
        self._store = Records(None if settings.work_dir is None else Path(settings.work_dir), self._mod, ranks.target)
        self._search = ChoiceSearch(first_surrogate(settings.cost_model, self._space), settings.seed)
        for record in self._store.stored() if settings.cache != "refresh" or not settings.max_trials else ():
            if record.time_us and (choice := allowed_choice(self._space, record.trace)):
                self._search.note(choice, self._times_us.setdefault(choice, record.time_us))
        if settings.cache == "only" and not self._times_us:
            raise CacheMissError(f'{self._store.folder} has no record for this operator. Tune with cache="use".')

    def _next_round(self) -> list[Choice]:
        count = min(_ROUND, self._settings.max_trials - len(self._times_us))
        choices = self._search.propose(count) if count > 0 and self._settings.cache != "only" else []
        orders = [Order(self._operation, self._space.plan(choice)) for choice in choices]
        build_ahead([step for order in orders for step in steps_of(order).values()], self._ranks.target)
        return choices

    def _note(self, times: dict[Choice, float | None]) -> None:
        self._times_us |= times
        for choice, time_us in times.items():
            self._search.note(choice, time_us)
        traces = (apply(self._space, choice, Schedule(private_copy(self._mod))).trace for choice in times)
        self._store.add(list(map(Record, traces, times.values())), [])

    def _winner(self) -> tuple[Plan, float | None, int]:
        timed = {choice: time_us for choice, time_us in self._times_us.items() if time_us}
        if self._times_us and not timed:
            raise TuningError(
                f"None of {len(self._times_us)} candidates worked. The first failure: {self._failures[0]}"
            )
        choice = min(timed, key=timed.__getitem__) if timed else self._search.propose(1)[0]
        plan = self._space.plan(choice)
        build_ahead(list(steps_of(Order(self._operation, plan)).values()), self._ranks.target)
        return plan, timed.get(choice), len(self._times_us)

    def _trial(self, choice: Choice) -> float | None:
        """The slowest rank's time. A wait that times out ends the tuning."""
        ranks, operation, plan = self._ranks, self._operation, self._space.plan(choice)
        try:
            with ranks.together():
                self._case = self._case or (
                    example(operation, ranks.rank, ranks.device),
                    expected(operation, ranks.rank, ranks.device),
                )
                call, (inputs, want) = Call(self._workspace, Order(operation, plan)), self._case
                out = inputs[0].new_empty(want.shape)
            self._workspace.rehearse(lambda: call(*inputs, out))
            time_us = self._time_us(lambda: call(*inputs, out))
            with ranks.together():
                self._workspace.poison()
                out.fill_(math.nan)
                ranks.check()
            with ranks.together():
                call(*inputs, out)
                ranks.check()
                verify(out, want)
        except Error as error:
            with ranks.together():
                ranks.check()
            _log.info("A candidate failed: %s: %s", plan, error)
            self._failures.append(str(error))
            return None
        _log.debug("%.1f us: %s", time_us, plan)
        return max(ranks.gathered(time_us))

    def _time_us(self, call: Callable[[], Any]) -> float:
        """Of calls back to back, after one that brings the ranks into step. On a GPU they replay from a graph."""
        with self._ranks.together():
            if self._ranks.on_gpu:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                    call()
                call = graph.replay
        with self._ranks.together():
            ends = []
            for _ in range(_REPEATS + 1):
                call()
                ends.append(self._moment())
            self._ranks.check()
        gaps = (1e3 * a.elapsed_time(b) if self._ranks.on_gpu else 1e6 * (b - a) for a, b in itertools.pairwise(ends))
        return statistics.median(gaps)

    def _moment(self) -> Any:
        if not self._ranks.on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event
