"""The MetaSchedule search strategy."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule, Trace
from tvm.s_tir import meta_schedule as ms

from ..cost.model import first_surrogate, surrogate_in, time_of
from ..errors import OptionError
from ..ir.loops import private_copy
from ..runtime.target import identity, usable_cores
from ..space.choice import Choice, Space, allowed_choice, apply, recorded, with_choice
from ..space.task import Task, task_of
from .choices import ChoiceSearch
from .traces import TraceSearch

_FIRST_ROUNDS = (8, 8)  # short, since the model learns the most from its first mistakes
_OVERSAMPLING = 3
_NEAR_FLOOR = 1.02


@derived_object
class DQNAnnealing(ms.search_strategy.PySearchStrategy):
    """A Q-network proposes moves, annealing on the cost model accepts them, and the best new states are measured.

    With `stop_early`, it ends once more trials are unlikely to pay. docs/search.md describes it.
    """

    def __init__(self, *, seed: int = 0, stop_early: bool = True) -> None:
        super().__init__()
        if not isinstance(seed, int) or seed < 0:
            raise OptionError(f"seed must be an integer, 0 or more, not {seed!r}.")
        self._seed, self._stop_early = seed, stop_early
        self._choices: ChoiceSearch | None = None
        self._traces: TraceSearch | None = None

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self._context = context

    def pre_tuning(
        self,
        max_trials: int,
        num_trials_per_iter: int,
        design_spaces: Sequence[Schedule],
        database: Any = None,
        cost_model: Any = None,
    ) -> None:
        self._left, self._batch, self._model = max_trials, num_trials_per_iter, cost_model
        self._rounds = iter(_FIRST_ROUNDS)
        self._arguments = ms.arg_info.ArgInfo.from_entry_func(self._context.mod, False)
        task = task_of(self._context) if any(recorded(sch.trace) for sch in design_spaces) else None
        self._sketches = {found[1].sketch: sch.trace for sch in design_spaces if (found := recorded(sch.trace))}
        others = [sch.trace for sch in design_spaces if not (task and recorded(sch.trace))]
        self._choices = self._search_of(task, database) if task else None
        self._traces = TraceSearch(others, self._replay, self._speeds, self._seed) if others else None
        for trace, time_us in self._stored(database) if self._traces else ():
            if self._traces and not recorded(trace) and (sch := self._replay(trace, 1)):
                self._traces.note(sch, time_us)

    def post_tuning(self) -> None:
        self._choices = self._traces = self._model = None

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        """Our own design spaces and those of other rules share each round."""
        count = min(self._left, self._batch, next(self._rounds, self._batch))
        found: list[Schedule] = []
        if count and self._traces and not (self._stop_early and self._traces.is_settled()):
            found += self._traces.propose((count + 1) // 2 if self._choices else count)
        if count > len(found) and self._choices:
            found += self._from_choices(self._choices, count - len(found))
        self._left -= len(found)
        return self._candidates(found) or None

    def notify_runner_results(self, measure_candidates: Sequence[Any], results: Sequence[Any]) -> None:
        for candidate, result in zip(measure_candidates, results, strict=True):
            if self._choices and (found := recorded(candidate.sch.trace)):
                self._choices.note(found[1], time_of(result))
            elif self._traces:
                self._traces.note(candidate.sch, time_of(result))

    def clone(self) -> ms.SearchStrategy:
        return DQNAnnealing(seed=self._seed, stop_early=self._stop_early)

    def _search_of(self, task: Task, database: Any) -> ChoiceSearch:
        shared = surrogate_in(self._model, self._context, task)
        self._enough_us = _NEAR_FLOOR * (task.floor_us or 0)
        self._reranks = shared is None and self._model is not None
        search = ChoiceSearch(shared or first_surrogate(None, task.space), self._seed, task.hints)
        stored = self._stored(database) if task.past is None else ()
        past = task.past or {choice: us for trace, us in stored if (choice := allowed_choice(task.space, trace))}
        # The slowest first, so that the records' order does not look like a search that has stalled.
        for choice, time_us in sorted(past.items(), key=lambda pair: -(pair[1] or np.inf)):
            search.note(choice, time_us)
        return search

    def _stored(self, database: Any) -> list[tuple[Trace, float | None]]:
        if database is None or not database.has_workload(self._context.mod):
            return []
        workload, target = database.commit_workload(self._context.mod), identity(self._context.target)
        records = (each for each in database.get_all_tuning_records() if each.workload.same_as(workload))
        return [(each.trace, time_of(each)) for each in records if each.target and identity(each.target) == target]

    def _from_choices(self, search: ChoiceSearch, count: int) -> list[Schedule]:
        """A cost model of another kind is too slow to walk on, and has the last word instead."""
        if self._stop_early and min(search.surrogate.times_us.values(), default=np.inf) <= self._enough_us:
            return []
        choices = search.propose(count * (_OVERSAMPLING if self._reranks else 1))
        if self._stop_early and search.is_settled():
            return []
        found = []
        # TVM replays a trace without Python's lock.
        with ThreadPoolExecutor(usable_cores()) as threads:
            schedules = list(threads.map(functools.partial(self._scheduled, search.surrogate.space), choices))
        for choice, sch in zip(choices, schedules, strict=True):
            if self._passes(sch):
                found.append(sch)
            else:
                search.note(choice, None)
        if len(found) > count:
            found = [found[i] for i in np.argsort(-self._speeds(found), kind="stable")[:count]]
        return found

    def _scheduled(self, space: Space, choice: Choice) -> Schedule:
        sch = Schedule(private_copy(self._context.mod))
        if choice.sketch not in self._sketches:
            return apply(space, choice, sch)
        with_choice(space, self._sketches[choice.sketch], choice).apply_to_schedule(sch, True)
        return sch

    def _candidates(self, schedules: list[Schedule]) -> list[ms.MeasureCandidate]:
        return [ms.MeasureCandidate(sch, self._arguments) for sch in schedules]

    def _speeds(self, schedules: list[Schedule]) -> np.ndarray:
        if self._model is None:
            return np.ones(len(schedules))
        return self._model.predict(self._context, self._candidates(schedules))

    def _replay(self, trace: Trace, seed: int) -> Schedule | None:
        sch = Schedule(private_copy(self._context.mod), seed=seed, error_render_level="none")
        try:
            trace.apply_to_schedule(sch, True)
            return sch if self._passes(sch) else None
        except (RuntimeError, ValueError):
            return None

    def _passes(self, sch: Schedule) -> bool:
        sch.enter_postproc()
        return all(postproc.apply(sch) for postproc in self._context.space_generator.postprocs)
