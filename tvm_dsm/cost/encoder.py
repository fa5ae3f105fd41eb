"""A small network in which a plan's decisions attend to the patches of a pattern's density images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .ranker import Row, matrix

PATCH = 16
"""The numbers in a token: a quarter of an image, or the pattern's statistics."""
HEADS = 2
_IMAGES, _SIDE = 3, 4
PIXELS = tuple(f"pixel.{i}" for i in range(_IMAGES * 4 * PATCH))
_FARTHEST = 4  # standard deviations, beyond which the network would only extrapolate


@dataclass(frozen=True, eq=False)
class Encoder:
    """It has a Ranker's contract: a name that it has not seen is ignored, and one that a row lacks is average."""

    names: tuple[str, ...]
    """The last PATCH are the pattern's statistics."""
    weights: Mapping[str, np.ndarray]

    def predict(self, rows: Sequence[Row], common: Row) -> np.ndarray:
        return forward(self.weights, *self.inputs(rows, common), np.zeros(1, int)).astype(float)

    def inputs(self, rows: Sequence[Row], common: Row) -> tuple[np.ndarray, np.ndarray]:
        """The candidates' features, and the tokens of their one task."""
        scaled = (logs(self.names, rows, common) - self.weights["mean"]) / self.weights["deviation"]
        scaled = np.nan_to_num(scaled).clip(-_FARTHEST, _FARTHEST)
        images = np.array([common.get(name, 0) for name in PIXELS]).reshape(_IMAGES, 2, _SIDE, 2, _SIDE)
        return scaled[:, :-PATCH], np.vstack((images.swapaxes(2, 3).reshape(-1, PATCH), scaled[:1, -PATCH:]))[None]


def logs(names: Sequence[str], rows: Sequence[Row], common: Row) -> np.ndarray:
    return np.arcsinh(4 * matrix(names, rows, common))


def forward(w: Mapping[str, Any], candidates: Any, tokens: Any, tasks: Any) -> Any:
    """Each candidate's correction of its log time. `tasks` has the task of each, or of all.

    It takes NumPy's arrays, or for training PyTorch's.
    """
    pattern = ((tokens[:, :, None] @ w["embed"])[:, :, 0] + w["place"]).clip(min=0)[tasks]
    plan = (candidates @ w["first"] + w["first_bias"]).clip(min=0)
    scores = (plan @ w["query"]).reshape(len(plan), HEADS, -1) @ pattern.swapaxes(1, 2)
    attention = math.e ** scores.clip(min=-20, max=20)
    seen = (attention / attention.sum(-1)[..., None] @ pattern).reshape(len(plan), -1)
    return (plan @ w["second"] + seen @ w["seen"] + w["second_bias"]).clip(min=0) @ w["last"]
