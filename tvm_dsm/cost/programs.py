"""The cost of schedules from other rules, such as TVM's own, learned from their trials alone."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm.s_tir import meta_schedule as ms

from ..space.decisions import decisions_of
from .ranker import Query, Ranker, Row, fit

_TREES = 60


class ProgramRanker:
    def __init__(self) -> None:
        self.trials: dict[str, list[tuple[Row, float]]] = {}
        """For each task: the features and the microseconds."""
        self._ranker: Ranker | None = None

    def add(self, task: str, rows: Sequence[Row], times_us: Sequence[float]) -> None:
        self.trials.setdefault(task, []).extend(zip(rows, times_us, strict=True))
        self._ranker = None

    def log_times(self, task: str, rows: Sequence[Row]) -> np.ndarray:
        """Until a task has trials of its own, only their order has a meaning."""
        logs = {name: np.log([time_us for _, time_us in each]) for name, each in self.trials.items() if each}
        if not logs:
            return np.zeros(len(rows))
        if self._ranker is None:
            groups = [
                Query([row for row, _ in self.trials[name]], each, np.full(len(each), each.mean()))
                for name, each in logs.items()
            ]
            self._ranker = fit(groups, _TREES, eta=0.25, max_depth=5, min_child_weight=1)
        return self._ranker.predict(rows) + (logs[task].mean() if task in logs else 0)


def program_rows(context: ms.TuneContext, candidates: Sequence[ms.MeasureCandidate]) -> list[Row]:
    """The decisions, TVM's own counts of bytes and operations for each store, and the hardware."""
    hardware = {
        "hardware.gpu": context.target.kind.name == "cuda",
        "hardware.cores": context.target.attrs.get("num-cores", 0),
    }
    rows: list[Row] = []
    for candidate, stores in zip(candidates, _extractor().extract_from(context, candidates), strict=True):
        counts, decisions = stores.numpy(), decisions_of(candidate.sch.trace)
        merged = np.concatenate((counts.max(0, initial=0), counts.sum(0))).round(3)
        row = {f"decision.{each.name}": each.value for each in decisions} | hardware
        rows.append(
            {name: float(value) for name, value in row.items()}
            | {f"program.{i}": v for i, v in enumerate(merged.tolist())}
        )
    return rows


@functools.cache
def _extractor() -> Any:
    return ms.feature_extractor.PerStoreFeature()
