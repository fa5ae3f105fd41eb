"""The MetaSchedule search strategy: the cost model's best plans first, then guided by their times."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule, Trace
from tvm.s_tir import meta_schedule as ms

from ..schedule.nest import entry, private_copy
from .proposer import Proposer
from .space import Space, apply, recorded

_OVERSAMPLING = 3
_ATTEMPTS = 8


@derived_object
class GuidedSearch(ms.search_strategy.PySearchStrategy):
    """Searches `space` through its choices, with no scheduling until a candidate is measured.

    Design spaces from other rules are sampled by replay, and share each round.
    """

    def __init__(self, space: Space | None, proposer: Proposer | None, rerank: bool, seed: int) -> None:
        """With `rerank`, the task's cost model has the last word on what is proposed."""
        super().__init__()
        self._space, self._proposer, self._rerank, self._seed = space, proposer, rerank, seed
        self._random = random.Random(seed)
        self._seen: set[int] = set()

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
        self._foreign = [sch.trace for sch in design_spaces if not (self._proposer and recorded(sch.trace))]

    def post_tuning(self) -> None:
        self._foreign = []

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        count = min(self._left, self._batch)
        wanted = count * (_OVERSAMPLING if self._rerank else 1)
        found = self._replayed((wanted + 1) // 2 if self._proposer else wanted) if self._foreign else []
        if self._space and self._proposer:
            for choice in self._proposer.propose(wanted - len(found)):
                sch = apply(self._space, choice, Schedule(private_copy(self._context.mod)))
                if self._passes(sch):
                    found.append(sch)
                else:
                    self._proposer.exclude(choice)
        info = ms.arg_info.ArgInfo.from_entry_func(self._context.mod, False)
        candidates = [ms.MeasureCandidate(sch, info) for sch in found]
        if len(candidates) > count:
            order = np.argsort(-self._model.predict(self._context, candidates), kind="stable")
            candidates = [candidates[i] for i in order[:count]]
        for candidate in candidates:
            if self._proposer and (known := recorded(candidate.sch.trace)):
                self._proposer.exclude(known[1])
        self._left -= len(candidates)
        return candidates or None

    def notify_runner_results(self, measure_candidates: Sequence[Any], results: Sequence[Any]) -> None:
        """The proposer learns through its cost model."""

    def clone(self) -> ms.SearchStrategy:
        return GuidedSearch(self._space, self._proposer, self._rerank, self._seed)

    def _replayed(self, count: int) -> list[Schedule]:
        found: list[Schedule] = []
        for _ in range(count * _ATTEMPTS):
            sch = Schedule(private_copy(self._context.mod), seed=self._random.randrange(1, 2**31 - 1))
            try:
                Trace(self._random.choice(self._foreign).insts, {}).apply_to_schedule(sch, True)
            except (RuntimeError, ValueError):
                continue
            if self._passes(sch) and (key := tvm_ffi.structural_hash(entry(sch.mod))) not in self._seen:
                self._seen.add(key)
                found.append(sch)
            if len(found) == count:
                break
        return found

    def _passes(self, sch: Schedule) -> bool:
        sch.enter_postproc()
        return all(postproc.apply(sch) for postproc in self._context.space_generator.postprocs)
