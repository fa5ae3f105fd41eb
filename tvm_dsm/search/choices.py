"""The search of a `Space`. It walks over choices, with no scheduling."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..cost.surrogate import Surrogate
from ..space.choice import Choice
from .annealer import Annealer

_PARENTS = 6
_SHORTLIST, _PER_SKETCH = 400, 24
_OPTIMISM = 2.0  # standard deviations
_FEWEST_TO_HEDGE = 8
_FEWEST_TRIALS, _PATIENCE = 24, 16
_STALLED = 0.98  # the best time over that of `_PATIENCE` trials before
_WORTHWHILE = 0.01  # the expected gain of the best next trial, in log time


class Effort(NamedTuple):
    walkers: int = 32
    first_steps: int = 20
    steps: int = 12
    """In each round after the first."""
    learns: bool = True
    """Whether the Q-network proposes the moves."""


_USUAL = Effort()


class ChoiceSearch:
    def __init__(self, surrogate: Surrogate, seed: int, hints: Sequence[Choice] = (), effort: Effort = _USUAL) -> None:
        """The first few `hints` are proposed before anything else."""
        self.surrogate, self._space, self._random = surrogate, surrogate.space, np.random.default_rng(seed)
        self._annealer = Annealer(self, self._random, effort.learns, surrogate.policy)
        self._effort, self._hints = effort, list(hints[:_PARENTS])
        self._tried: set[Hashable] = set()
        self._found: dict[Choice, float] = {}
        self._bests: list[float] = []
        self.expected_gain = math.inf
        """Of the most promising choice that the last `propose` saw."""

    def places(self, state: Choice) -> list[tuple[str, float]]:
        knobs, searched = self._space.sketches[state.sketch], self._space.searched.get(state.sketch, {})
        return [(n, knobs[n].index(v) / (len(knobs[n]) - 1)) for n, v in state.values if len(searched.get(n, ())) > 1]

    def moved(self, state: Choice, name: str, step: int) -> Choice | None:
        options, values = self._space.searched.get(state.sketch, {}).get(name, ()), dict(state.values)
        at = options.index(values[name]) + step if values[name] in options else -1
        return Choice.of(state.sketch, values | {name: options[at]}) if 0 <= at < len(options) else None

    def costs(self, states: Sequence[Choice]) -> np.ndarray:
        mean, deviation = self.surrogate.marginal(states)
        return np.where([each in self.surrogate.guess.unsteady for each in states], math.inf, mean - deviation)

    def newcomers(self) -> list[Choice]:
        """What a round considers before it walks: at first the starts, and then crosses of the fastest choices.

        A cross has the first part of one, and the rest of another. Knobs of a part share a prefix, as in up.rows.
        """
        found = [] if self._found else [*self._space.starts(), *self._hints]
        for a in (parents := self._parents()):
            first = a.values[0][0].rpartition(".")[0]
            part = {name: value for name, value in a.values if name.rpartition(".")[0] == first}
            found += [b.but(part) for b in parents if b.sketch == a.sketch]
        return found

    def note(self, choice: Choice, time_us: float | None) -> None:
        """This choice is never proposed again, nor one that gives the same kernel."""
        self._tried.add(self.surrogate.kernel_of(choice))
        if time_us:
            self.surrogate.times_us[choice] = time_us
        self._bests.append(min([time_us or math.inf, *self._bests[-1:]]))

    def is_settled(self) -> bool:
        """Whether the latest trials gained little, and the next ones promise little."""
        stalled = len(self._bests) >= _FEWEST_TRIALS and self._bests[-1] > _STALLED * self._bests[-1 - _PATIENCE]
        return stalled and self.expected_gain < _WORTHWHILE

    def propose(self, count: int) -> list[Choice]:
        """Each pick is the most promising one, given that those before it will have been measured."""
        if not (choices := self._shortlist()):
            return []
        mean, covariance = self.surrogate.joint(choices)
        variance, explained = np.diag(covariance).copy(), np.zeros((count, len(choices)))
        self.expected_gain = self._best_gain(mean, variance)
        hinted, picked = [choice in self._hints for choice in choices], list[int]()
        for n in range(min(count, len(choices))):
            spread = np.sqrt(np.maximum(variance, 1e-9))
            hope = mean - (_OPTIMISM if n % 4 else 0) * spread
            hope[hinted], hope[picked] = -np.inf, np.inf
            picked.append(best := int(hope.argmin()))
            total = math.hypot(spread[best], self.surrogate.noise)
            explained[n] = (covariance[best] - explained[:, best] @ explained) / total
            variance -= explained[n] ** 2
        picks = [choices[i] for i in picked]
        return picks if self._tried or len(picks) < _FEWEST_TO_HEDGE else self._hedged(picks)

    def _hedged(self, picks: list[Choice]) -> list[Choice]:
        """The sketch that the estimate alone prefers gets a trial. The trees may have seen it only where it is slow."""
        favourite = min(self._space.starts(), key=lambda choice: self._space.estimate(choice).time_us)
        return picks if any(each.sketch == favourite.sketch for each in picks) else [*picks[:-1], favourite]

    def _best_gain(self, mean: np.ndarray, variance: np.ndarray) -> float:
        if not (times := self.surrogate.times_us):
            return math.inf
        spread = np.sqrt(np.maximum(variance, 1e-9))
        ahead = (math.log(min(times.values())) - mean) / spread
        chance = np.array([math.erfc(-each / 2**0.5) / 2 for each in ahead])
        return float((spread * (ahead * chance + np.exp(-(ahead**2) / 2) / (2 * math.pi) ** 0.5)).max())

    def _parents(self) -> list[Choice]:
        return sorted(self.surrogate.times_us, key=self.surrogate.times_us.__getitem__)[:_PARENTS]

    def _shortlist(self) -> list[Choice]:
        parents, is_first = self._parents(), not self._found
        known = list(dict.fromkeys([*self._leaders(_SHORTLIST), *self.newcomers(), *parents]))
        self._found = {c: cost for c, cost in zip(known, self.costs(known).tolist(), strict=True) if cost < math.inf}
        effort, parents = self._effort, [each for each in parents if each in self._found]
        starts = list(dict.fromkeys([*parents[: effort.walkers // 2], *self._varied(self._leaders(_SHORTLIST))]))
        self._found |= self._annealer.explore(
            starts[: effort.walkers], effort.first_steps if is_first else effort.steps
        )
        distinct: dict[Hashable, Choice] = {}
        for choice in (*self._hints, *self._leaders(_SHORTLIST + len(self._tried))):
            if (kernel := self.surrogate.kernel_of(choice)) not in self._tried:
                distinct.setdefault(kernel, choice)
        return list(distinct.values())

    def _leaders(self, count: int) -> list[Choice]:
        """The best choices that were found, and the best few of each sketch."""
        counts, kept = Counter[str](), []
        for rank, choice in enumerate(sorted(self._found, key=self._found.__getitem__)):
            counts[choice.sketch] += 1
            if rank < count or counts[choice.sketch] <= _PER_SKETCH:
                kept.append(choice)
        return kept

    def _varied(self, ranked: list[Choice]) -> list[Choice]:
        """Each choice of a sketch handicaps the next, so that the walkers do not all start on one hill."""
        counts, handicapped = Counter[str](), {}
        for choice in ranked:
            handicapped[choice] = self._found[choice] + 0.04 * counts[choice.sketch] + 0.05 * self._random.random()
            counts[choice.sketch] += 1
        return sorted(ranked, key=handicapped.__getitem__)
