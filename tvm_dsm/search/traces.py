"""The search of design spaces from any rule. Each state is a trace, replayed and scored by the task's cost model."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tvm_ffi
from tvm.s_tir import Schedule, Trace

from ..space.decisions import Decision, decisions_of, moved
from .annealer import Annealer

_PARENTS, _DRAWS, _STEPS = 8, 2, 6
_ATTEMPTS = 8
_PATIENCE = 64

Replay = Callable[[Trace, int], Schedule | None]
"""Schedules a trace, with a seed for the decisions that it lacks. None if that fails."""


class TraceSearch:
    """A state is the hash of a scheduled module."""

    def __init__(
        self, spaces: Sequence[Trace], replay: Replay, speeds: Callable[[list[Schedule]], np.ndarray], seed: int
    ) -> None:
        self._spaces, self._replay, self._speeds = spaces, replay, speeds
        self._random = np.random.default_rng(seed)
        self._annealer = Annealer(self, self._random)
        self._schedules: dict[int, Schedule] = {}
        self._decisions: dict[int, dict[str, Decision]] = {}
        self._times_us: dict[int, float] = {}

    def places(self, state: int) -> list[tuple[str, float]]:
        if state not in self._decisions:
            self._decisions[state] = {each.name: each for each in decisions_of(self._schedules[state].trace)}
        return [(name, each.place) for name, each in self._decisions[state].items()]

    def moved(self, state: int, name: str, step: int) -> int | None:
        trace = moved(self._schedules[state].trace, self._decisions[state][name], step)
        return None if trace is None else self._state(trace)

    def costs(self, states: Sequence[int]) -> np.ndarray:
        return -np.log(np.maximum(self._speeds([self._schedules[state] for state in states]), 1e-12))

    def note(self, sch: Schedule, time_us: float | None) -> None:
        state = tvm_ffi.structural_hash(sch.mod)
        self._schedules.setdefault(state, sch)
        self._times_us[state] = time_us or math.inf

    def is_settled(self) -> bool:
        """Whether the later half of the trials, and at least 64, gained under 1%."""
        times = list(self._times_us.values())
        earlier = times[: -max(_PATIENCE, len(times) // 2)]
        return bool(earlier) and min(times) > 0.99 * min(earlier)

    def propose(self, count: int) -> list[Schedule]:
        """The best that the walk saw, and one in eight at random."""
        timed = [state for state, time_us in self._times_us.items() if time_us < math.inf]
        drawn = self._drawn(count * (_DRAWS if timed else 1))
        picks = drawn
        if timed:
            hopeful = [drawn[i] for i in np.argsort(self.costs(drawn), kind="stable")[: count // 4]] if drawn else []
            parents = sorted(timed, key=self._times_us.__getitem__)[:_PARENTS]
            found = self._annealer.explore([*parents, *hopeful], max(_STEPS, _STEPS * count // 8))
            ranked = sorted((state for state in found if state not in self._times_us), key=found.__getitem__)
            picks = list(dict.fromkeys([*ranked[: count - count // 8], *drawn]))
        kept = {*picks[:count], *self._times_us}
        self._schedules = {state: sch for state, sch in self._schedules.items() if state in kept}
        self._decisions = {state: each for state, each in self._decisions.items() if state in kept}
        self._annealer.forget_states()
        return [self._schedules[state] for state in picks[:count]]

    def _drawn(self, count: int) -> list[int]:
        found: dict[int, None] = {}
        for _ in range(count * _ATTEMPTS):
            state = self._state(Trace(self._spaces[int(self._random.integers(len(self._spaces)))].insts, {}))
            if state is not None and state not in self._times_us:
                found[state] = None
            if len(found) == count:
                break
        return list(found)

    def _state(self, trace: Trace) -> int | None:
        if (sch := self._replay(trace, int(self._random.integers(1, 2**31 - 1)))) is None:
            return None
        self._schedules.setdefault(state := tvm_ffi.structural_hash(sch.mod), sch)
        return state
