"""Boosted trees that rank the candidates of each task, over features with names."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Row = Mapping[str, float]

ORDER_ONLY = 0.9  # the rest of the loss keeps the level right, for a time to report
OUTLIER = 0.3
_TREES = {"eta": 0.08, "max_depth": 8, "min_child_weight": 4, "subsample": 0.8, "colsample_bynode": 0.35, "lambda": 3}


class Query(NamedTuple):
    """The measured candidates of one task."""

    rows: Sequence[Row]
    log_times: np.ndarray
    guesses: np.ndarray
    """The log times that the trees are to correct."""


@dataclass(frozen=True)
class Ranker:
    """A name that it has not seen is ignored, and one that a row lacks counts as missing."""

    names: tuple[str, ...]
    booster: Any

    def predict(self, rows: Sequence[Row], common: Row | None = None) -> np.ndarray:
        return self.booster.inplace_predict(matrix(self.names, rows, common or {})).astype(float)

    def to_bytes(self) -> bytes:
        return bytes(self.booster.save_raw("ubj"))

    @staticmethod
    def from_bytes(names: Sequence[str], stored: bytes) -> "Ranker":
        import xgboost  # late, as it takes half a second

        # More threads would spin beside the candidates that are being timed.
        booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(stored))
        if booster.num_features() != len(names):
            raise ValueError(f"its trees take {booster.num_features()} features, and it names {len(names)}")
        return Ranker(tuple(names), booster)


def fit(groups: Sequence[Query], trees: int, seed: int = 0, threads: int = 1, **options: float) -> Ranker:
    """The loss is pairwise: for two candidates of a task, the error in the log of the ratio of their times.

    So it ranks, and a gap in its scores is still a speed-up. Pairs of fast candidates weigh the most.
    """
    import xgboost

    rows = [row for group in groups for row in group.rows]
    names = tuple(sorted({name for row in rows for name in row}))
    owner = np.repeat(np.arange(len(groups)), [len(group.rows) for group in groups])
    targets = np.concatenate([group.log_times - group.guesses for group in groups])
    weights = np.concatenate(list(map(importance, groups)))
    weights /= np.bincount(owner, weights)[owner] ** 0.5
    weights /= weights.mean()

    def gradients(scores: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        # Summed over a task's pairs, the gradient is each error less the mean error.
        errors = scores - targets
        errors -= ORDER_ONLY * (np.bincount(owner, weights * errors) / np.bincount(owner, weights))[owner]
        return weights * errors.clip(-OUTLIER, OUTLIER), weights

    settings = _TREES | {"base_score": 0.0, "max_bin": 64, "seed": seed, "nthread": threads} | options
    data = xgboost.DMatrix(matrix(names, rows, {}), nthread=threads)
    return Ranker.from_bytes(names, _slim(xgboost.train(settings, data, trees, obj=gradients).save_raw("json")))


def importance(group: Query) -> np.ndarray:
    return 1 / (1 + 5 * (group.log_times - group.log_times.min()))


def _slim(stored: bytearray) -> bytes:
    """Without the training's statistics, and with leaves to 0.02%, the trees pack into a third of the bytes."""
    model = json.loads(stored)
    for tree in model["learner"]["gradient_booster"]["model"]["trees"]:
        tree |= {name: [0.0] * len(tree[name]) for name in ("base_weights", "loss_changes", "sum_hessian")}
        nodes = zip(tree["split_conditions"], tree["left_children"], strict=True)
        tree["split_conditions"] = [value if child >= 0 else round(value * 4096) / 4096 for value, child in nodes]
    return json.dumps(model, separators=(",", ":")).encode()


def matrix(names: Sequence[str], rows: Sequence[Row], common: Row) -> np.ndarray:
    columns = {name: i for i, name in enumerate(names)}
    table = np.empty((len(rows), len(names) + 1), np.float32)  # the last column takes the unknown names
    table[:] = [*(common.get(name, np.nan) for name in names), 0]
    layouts: dict[tuple[str, ...], list[int]] = {}
    for i, row in enumerate(rows):
        layouts.setdefault(tuple(row), []).append(i)
    for layout, members in layouts.items():
        places = np.ix_(members, [columns.get(name, -1) for name in layout])
        table[places] = [list(rows[i].values()) for i in members]
    return np.ascontiguousarray(table[:, :-1])
