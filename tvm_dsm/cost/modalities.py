"""The four views of a candidate. Each is encoded apart, under its own prefix, and the ranker fuses them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..space.choice import Choice, Estimate, Surroundings
from .encoder import PIXELS

MODALITIES = ("pattern", "decision", "program", "hardware")
_EMBEDDING_SIZE = 6


@dataclass(frozen=True, eq=False)
class Embedding:
    """The directions in which the training patterns' density images differ the most."""

    mean: np.ndarray
    directions: np.ndarray

    @staticmethod
    def learn(images: Sequence[np.ndarray]) -> "Embedding":
        if not images:
            return Embedding(np.zeros(0), np.zeros((0, 0)))
        distinct = np.unique(images, axis=0)
        directions = np.linalg.svd(distinct - distinct.mean(0), full_matrices=False)[2][:_EMBEDDING_SIZE]
        return Embedding(distinct.mean(0).round(4), directions.round(4))

    def of(self, images: np.ndarray | None) -> np.ndarray:
        """Empty for images of another size."""
        fits = images is not None and images.shape == self.mean.shape
        return self.directions @ (images - self.mean) if fits else np.zeros(0)


def of_task(surroundings: Surroundings, embedding: Embedding) -> dict[str, float]:
    embedded = {f"pattern.image{i}": float(value) for i, value in enumerate(embedding.of(surroundings.images))}
    pattern = {f"pattern.{name}": value for name, value in surroundings.pattern.items()}
    return pattern | embedded | {f"hardware.{name}": value for name, value in surroundings.hardware.items()}


def of_pixels(surroundings: Surroundings) -> dict[str, float]:
    return {} if surroundings.images is None else dict(zip(PIXELS, surroundings.images.tolist(), strict=True))


def of_choice(choice: Choice, estimate: Estimate) -> dict[str, float]:
    decisions, counts = dict(choice.values), estimate.counts
    names = _names(choice.sketch, tuple(decisions), tuple(counts))
    return dict(zip(names, (1, *decisions.values(), estimate.time_us, *counts.values()), strict=True))


@functools.cache
def _names(sketch: str, decisions: tuple[str, ...], counts: tuple[str, ...]) -> list[str]:
    return [f"decision.{name}" for name in (f"is {sketch}", *decisions)] + [
        f"program.{name}" for name in ("us", *counts)
    ]
