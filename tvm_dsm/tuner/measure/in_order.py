"""Times functions in the order in which a model calls them, each with one of a few verified plans."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from ...ir.arithmetic import ceil_div
from ...runtime.binary import unstash
from ...search.problem import Case
from .graphs import GraphTimer, turn_on
from .operands import cold_sets, flushing_bytes, new_scratch

Order = Sequence[int | None]
"""The function of each call. None stands for ordinary kernels."""

_MOST_CALLS = 256
_GPU_US = 5000
_WORTHWHILE = 0.001  # of the whole time


def savings(
    operands: Sequence[Callable[[], Case]], plans: Sequence[Sequence[Path]], order: Order, gpu: int
) -> list[tuple[int, float]]:
    """For each function, which of its plans is the fastest there, and what a call of that saves on the first."""
    calls = _Calls([each() for each in operands], plans, order, gpu)
    with turn_on(gpu):
        return fastest_in_turn(calls.time_us, list(map(len, plans)), calls.counts)


def fastest_in_turn(
    time_us: Callable[[Sequence[int]], float], options: Sequence[int], counts: Sequence[int]
) -> list[tuple[int, float]]:
    """One function changes at a time. Times vary by graph, so two of a change must beat two of the best so far."""
    picks, saved = [0] * len(options), [0.0] * len(options)
    best_us = time_us(picks)
    for function, plan in ((i, plan) for i, count in enumerate(options) for plan in range(1, count)):
        other = [plan if i == function else pick for i, pick in enumerate(picks)]
        if (first_us := time_us(other)) < best_us:
            best_us, other_us = min(best_us, time_us(picks)), max(first_us, time_us(other))
            if other_us < (1 - _WORTHWHILE) * best_us:
                saved[function] += (best_us - other_us) / counts[function]
                picks, best_us = other, other_us
    return list(zip(picks, saved, strict=True))


class _Calls:
    """A short order is repeated, and there are enough copies of the cold arrays to flush L2."""

    def __init__(self, cases: Sequence[Case], plans: Sequence[Sequence[Path]], order: Order, gpu: int) -> None:
        device, flushing = tvm.cuda(gpu), flushing_bytes(gpu)
        cold_bytes = sum(cases[i].arrays[n].nbytes for i in order if i is not None for n in cases[i].cold)
        repeats = min(ceil_div(flushing, cold_bytes or 1), ceil_div(_MOST_CALLS, len(order)))
        self._order, self._copies = [None, *order] * repeats, list[list[Sequence[Any]]]()
        self.counts = [self._order.count(i) for i in range(len(cases))]
        for case, count in zip(cases, self.counts, strict=True):
            first = [tvm.runtime.tensor(array, device) for array in case.arrays]
            enough = ceil_div(flushing * count, cold_bytes * repeats or 1)
            self._copies.append(cold_sets(first, case.cold, min(count, enough)))
        self._timer, self._plans = GraphTimer(gpu), list[list[tuple[Any, list[Any]]]]()
        for paths, copies in zip(plans, self._copies, strict=True):
            self._plans.append(own := [])
            for binary in map(unstash, paths):
                own.append((function := binary.module["main"], scratch := new_scratch(binary, device)))
                with turn_on(gpu), tvm_ffi.use_raw_stream(device, int(self._timer.stream)):
                    function(*copies[0], *scratch)  # which loads it

    def time_us(self, picks: Sequence[int]) -> float:
        launches, seen = [], Counter[int]()
        for i in self._order:
            if i is None:
                launches.append(self._timer.ordinary)
                continue
            (function, scratch), copies = self._plans[i][picks[i]], self._copies[i]
            launches.append(functools.partial(function, *copies[seen[i] % len(copies)], *scratch))
            seen[i] += 1
        return self._timer.time_us(launches, _GPU_US)
