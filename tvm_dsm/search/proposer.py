"""Proposes choices: the model's best, their neighbours, and crosses of the fastest measured ones."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..cost.residual import Residuals
from ..errors import ScheduleError
from .space import Choice, Space, neighbours

_CLIMBERS, _CLIMBS = 20, 6
_PARENTS = 6
_SHORTLIST = 900
_OPTIMISM = 2.0  # standard deviations


class Proposer:
    def __init__(self, space: Space, residuals: Residuals, seed: int, hints: Sequence[Choice] = ()) -> None:
        """The first few `hints` are proposed before anything else."""
        self._space, self._residuals, self._random = space, residuals, np.random.default_rng(seed)
        self._predicted: dict[Choice, float] = {}
        self._seen: set[Choice] = set()
        self._keys: dict[Choice, Any] = {}
        self._tried: set[Any] = set()
        self._hints = list(hints[:_PARENTS])
        self._consider([*space.starts(), *self._hints])
        # Each climb keeps to one start, so that the pool does not collapse round a single plan.
        for choice in self._diverse(self._ranked()[:_SHORTLIST], _CLIMBERS):
            for _ in range(_CLIMBS):
                around = [choice, *neighbours(space, choice)]
                self._consider(around)
                best = min(around, key=lambda each: self._predicted.get(each, math.inf))
                if best == choice:
                    break
                choice = best

    @property
    def best(self) -> Choice:
        """By prediction alone."""
        return self._ranked()[0]

    def exclude(self, choice: Choice) -> None:
        """Never proposes this choice, nor one that gives the same kernel."""
        self._tried.add(self._key(choice))

    def propose(self, count: int) -> list[Choice]:
        return self._diverse(self._shortlist(), count)

    def _diverse(self, choices: list[Choice], count: int) -> list[Choice]:
        """Each pick is the most promising one, given that those before it will have been measured."""
        if not choices:
            return []
        mean, covariance = self._residuals.posterior(choices)
        hinted = [choice in self._hints for choice in choices]
        picked: list[int] = []
        variance, explained = np.diag(covariance).copy(), np.zeros((count, len(choices)))
        for n in range(min(count, len(choices))):
            spread = np.sqrt(np.maximum(variance, 1e-9))
            hope = mean - (_OPTIMISM if n % 4 else 0) * spread + 1e-6 * self._random.random(len(choices))
            hope[hinted] = -np.inf
            hope[picked] = np.inf
            picked.append(best := int(hope.argmin()))
            explained[n] = (covariance[best] - explained[:, best] @ explained) / math.sqrt(spread[best] ** 2 + 1e-4)
            variance -= explained[n] ** 2
        return [choices[i] for i in picked]

    def _shortlist(self) -> list[Choice]:
        times = self._residuals.times_us
        parents = sorted(times, key=times.__getitem__)[:_PARENTS]
        near = [self._cross(a, b) for a, b in itertools.permutations(parents, 2) if a.sketch == b.sketch]
        near += [other for parent in parents for other in neighbours(self._space, parent)]
        self._consider(near)
        ranked = self._ranked()
        leaders = [c for sketch in self._space.sketches for c in [c for c in ranked if c.sketch == sketch][:40]]
        distinct: dict[Any, Choice] = {}
        for choice in itertools.chain(
            self._hints, near, leaders, ranked[: _SHORTLIST // 3], self._space.starts(), ranked
        ):
            if len(distinct) == _SHORTLIST:
                break
            if choice in self._predicted and self._key(choice) not in self._tried:
                distinct.setdefault(self._key(choice), choice)
        return list(distinct.values())

    @staticmethod
    def _cross(a: Choice, b: Choice) -> Choice:
        """The first part of one, and the rest of the other. Knobs of a part share a prefix, as in up.rows."""
        first = a.values[0][0].rpartition(".")[0]
        return b.but({name: value for name, value in a.values if name.rpartition(".")[0] == first})

    def _consider(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            if choice not in self._seen:
                self._seen.add(choice)
                try:
                    self._predicted[choice] = self._space.predict_us(choice)
                except ScheduleError:
                    continue

    def _key(self, choice: Choice) -> Any:
        if choice not in self._keys:
            self._keys[choice] = tuple((part, each.tobytes()) for part, each in self._space.features(choice).items())
        return self._keys[choice]

    def _ranked(self) -> list[Choice]:
        return sorted(self._predicted, key=self._predicted.__getitem__)
