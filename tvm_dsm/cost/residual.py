"""A MetaSchedule cost model: a space's own predictions, corrected by what has been measured."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ..errors import FormatError
from ..search.space import Choice, Space, allowed_choice, allows

FORMAT = 1

# Standard deviations of log(measured / predicted).
_OVERALL, _PER_PART, _NOISE = 0.3, 0.06, 0.012
_SMOOTHNESS = 3.0  # in units of a space's features


class Residuals:
    """A Gaussian process over log(measured / predicted), which adds up over the parts of a plan."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.times_us: dict[Choice, float] = {}

    def posterior(self, choices: Sequence[Choice]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of these choices' log times."""
        known = list(self.times_us)
        covariance = self._covariance([*known, *choices])
        prior = np.log([self.space.predict_us(choice) for choice in (*known, *choices)])
        n = len(known)
        if not n:
            return prior, covariance - _OVERALL**2
        factor = scipy.linalg.cho_factor(covariance[:n, :n] + _NOISE**2 * np.eye(n))
        weights = scipy.linalg.cho_solve(factor, covariance[:n, n:])
        mean = prior[n:] + weights.T @ (np.log(list(self.times_us.values())) - prior[:n])
        return mean, covariance[n:, n:] - covariance[n:, :n] @ weights

    def _covariance(self, choices: Sequence[Choice]) -> np.ndarray:
        features = [self.space.features(choice) for choice in choices]
        covariance = np.full((len(choices), len(choices)), _OVERALL**2)
        for part in dict.fromkeys(part for each in features for part in each):
            members = [i for i, each in enumerate(features) if part in each]
            x = np.array([features[i][part] for i in members])
            x = (x - x.mean(0)) / _SMOOTHNESS
            squares = (x * x).sum(1)
            distance = np.sqrt(3 * np.maximum(0, squares[:, None] + squares - 2 * x @ x.T))
            covariance[np.ix_(members, members)] += _PER_PART**2 * (0.5 + (1 + distance) * np.exp(-distance))
        return covariance


@derived_object
class ResidualModel(ms.cost_model.PyCostModel):
    """Scores a candidate by its speed, in calls for each microsecond. One from another rule scores as the best."""

    def __init__(self, residuals: Residuals) -> None:
        super().__init__()
        self.residuals = residuals

    def load(self, path: str) -> None:
        stored = json.loads(Path(path).read_text())
        if stored["format"] > FORMAT:
            raise FormatError(f"{path} has format {stored['format']}, and this release reads {FORMAT}.")
        for sketch, values, time_us in stored["times"]:
            if allows(self.residuals.space, choice := Choice.of(sketch, values)):
                self.residuals.times_us[choice] = time_us

    def save(self, path: str) -> None:
        times = [(each.sketch, dict(each.values), time_us) for each, time_us in self.residuals.times_us.items()]
        Path(path).write_text(json.dumps({"format": FORMAT, "times": times}))

    def update(self, context: Any, candidates: Sequence[ms.MeasureCandidate], results: Sequence[Any]) -> None:
        for candidate, result in zip(candidates, results, strict=True):
            if (choice := allowed_choice(self.residuals.space, candidate.sch.trace)) and result.run_secs:
                self.residuals.times_us[choice] = 1e6 * float(np.mean([float(s) for s in result.run_secs]))

    def predict(self, context: Any, candidates: Sequence[ms.MeasureCandidate]) -> np.ndarray:
        choices = [allowed_choice(self.residuals.space, candidate.sch.trace) for candidate in candidates]
        known = [choice for choice in choices if choice]
        logs = dict(zip(known, self.residuals.posterior(known)[0], strict=True)) if known else {}
        best = min(logs.values(), default=0.0)
        return np.array([math.exp(-(logs[choice] if choice else best)) for choice in choices])
