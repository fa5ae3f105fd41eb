"""What the cost model believes of one task: the prior, corrected by each of its trials."""

import functools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from ..space.choice import Choice, Space
from .prior import Guesser, Prior, kind_of

# Standard deviations of log(measured / guessed).
_OVERALL = 0.3
_UNSEEN = 0.3  # in common to the plans of a sketch that the prior was not trained on
_NOISE_ON_GPU, _NOISE_ON_CPU = 0.015, 0.06
_UNTRAINED = 2.0  # how much more an estimate errs than a trained guess
_SMOOTHNESS = 3.0  # in units of a space's features
_REMEMBERED = 256  # trials, the fastest ones


class Surrogate:
    """A Gaussian process over log(measured / guessed), which adds up over the parts of a plan."""

    def __init__(self, space: Space, prior: Prior) -> None:
        self.space, self.guess = space, Guesser(prior, space)
        self.policy = prior.policies.get(kind_of(space))
        self.times_us: dict[Choice, float] = {}
        self.noise = _NOISE_ON_GPU if space.surroundings().hardware.get("gpu") else _NOISE_ON_CPU
        self._per_part = space.uncertainty * (1 if self.guess.is_trained else _UNTRAINED)
        self._features = functools.cache(space.features)
        self._fit: tuple[dict[Choice, float], list[Choice], np.ndarray, np.ndarray] = ({}, [], np.eye(0), np.zeros(0))

    def kernel_of(self, choice: Choice) -> Hashable:
        """Equal for choices that give the same kernel."""
        return tuple((part, each.tobytes()) for part, each in self._features(choice).items())

    def marginal(self, choices: Sequence[Choice]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each log time. An illegal choice has an infinite mean."""
        mean, deviation = self.guess(choices), np.zeros(len(choices))
        if self.times_us and len(legal := np.flatnonzero(np.isfinite(mean))):
            chosen = [choices[i] for i in legal.tolist()]
            shift, explained = self._correction(chosen)
            variance = _OVERALL**2 + 1.5 * self._per_part**2 * np.array([len(self._features(c)) for c in chosen])
            variance += _UNSEEN**2 * np.array([choice.sketch in self.guess.unseen for choice in chosen])
            mean[legal] += shift
            deviation[legal] = np.sqrt(np.maximum(0, variance - (explained**2).sum(0)))
        return mean, deviation

    def joint(self, choices: Sequence[Choice]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of legal choices' log times."""
        covariance = self._covariance(choices, choices)
        if not self.times_us:
            return self.guess(choices), covariance - _OVERALL**2
        shift, explained = self._correction(choices)
        return self.guess(choices) + shift, covariance - explained.T @ explained

    def _correction(self, choices: Sequence[Choice]) -> tuple[np.ndarray, np.ndarray]:
        if self._fit[0] != self.times_us:
            known = sorted(self.times_us, key=self.times_us.__getitem__)[:_REMEMBERED]
            logs = np.log([self.times_us[choice] for choice in known])
            # A plan that is far behind errs for reasons of its own, and says little about the fast ones.
            noise = self.noise**2 + (0.3 * np.maximum(0, logs - logs[0] - math.log(1.3))) ** 2
            whitener = np.linalg.inv(np.linalg.cholesky(self._covariance(known, known) + np.diag(noise)))
            self._fit = (dict(self.times_us), known, whitener, whitener @ (logs - self.guess(known)))
        _, known, whitener, errors = self._fit
        explained = whitener @ self._covariance(known, choices)
        return errors @ explained, explained

    def _covariance(self, left: Sequence[Choice], right: Sequence[Choice]) -> np.ndarray:
        covariance, theirs = np.full((len(left), len(right)), _OVERALL**2), self._by_part(right)
        for part, (members, x) in self._by_part(left).items():
            if part in theirs:
                others, y = theirs[part]
                squares = (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T
                distance = np.sqrt(3 * np.maximum(0, squares)) / _SMOOTHNESS
                covariance[np.ix_(members, others)] += self._per_part**2 * (0.5 + (1 + distance) * np.exp(-distance))
        for sketch in self.guess.unseen:
            rows, cols = ([each.sketch == sketch for each in side] for side in (left, right))
            covariance += _UNSEEN**2 * np.outer(rows, cols)
        return covariance

    def _by_part(self, choices: Sequence[Choice]) -> dict[str, tuple[list[int], np.ndarray]]:
        members: dict[str, list[int]] = {}
        features = [self._features(choice) for choice in choices]
        for i, each in enumerate(features):
            for part in each:
                members.setdefault(part, []).append(i)
        return {part: (those, np.array([features[i][part] for i in those])) for part, those in members.items()}
