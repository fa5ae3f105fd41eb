"""What the cost model knows before a task's first trial: a family's estimate, corrected by trained rankers."""

import functools
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..errors import ScheduleError
from ..space.choice import Choice, Space
from .encoder import Encoder
from .modalities import MODALITIES, Embedding, of_choice, of_pixels, of_task
from .ranker import Query, Ranker, Row, fit

Measured = tuple[Space, Mapping[Choice, float]]
"""A task, and the microseconds of its choices."""

_log = logging.getLogger("tvm_dsm")


@dataclass(frozen=True)
class Correction:
    ranker: Ranker
    versions: tuple[str, ...]
    """Of the spaces that it was trained on. It says nothing about any other."""
    encoder: Encoder | None = None

    def has_seen(self, sketch: str) -> bool:
        return sketch in self._sketches

    @functools.cached_property
    def _sketches(self) -> set[str]:
        return {name.removeprefix("decision.is ") for name in self.ranker.names if name.startswith("decision.is ")}

    def predict(self, rows: Sequence[Row], common: Row, pixels: Row) -> np.ndarray:
        """For a pattern, the mean of the trees and the encoder, which err in different places."""
        trees = self.ranker.predict(rows, common)
        return (trees + self.encoder.predict(rows, {**common, **pixels})) / 2 if self.encoder and pixels else trees


class Policy(NamedTuple):
    """What a Q-network has learned on other tasks."""

    decisions: Sequence[str]
    """In the order of its slots."""
    weights: Sequence[np.ndarray]


def kind_of(space: Space) -> str:
    """Spaces of one kind have the same decisions, and share a policy."""
    return f"{space.version} {'gpu' if space.surroundings().hardware.get('gpu') else 'cpu'}"


@dataclass(frozen=True, eq=False)
class Prior:
    """Each stage corrects those before it. With none, it is the analytical estimate."""

    stages: tuple[Correction, ...] = ()
    embedding: Embedding = field(default_factory=lambda: Embedding.learn([]))
    policies: Mapping[str, Policy] = field(default_factory=dict)

    def trained(
        self,
        tasks: Sequence[Measured],
        trees: int,
        modalities: Collection[str] = MODALITIES,
        fit_encoder: Callable[[list[Query], list[Row]], Encoder] | None = None,
        **options: float,
    ) -> "Prior":
        """A copy with one more stage. `fit_encoder` gets the tasks that have a pattern, and each one's pixels."""
        prior, prefixes = self, tuple(modalities)
        if not self.stages:
            images = (space.surroundings().images for space, _ in tasks)
            prior = replace(self, embedding=Embedding.learn([each for each in images if each is not None]))
        groups, patterned, pixels = [], [], list[Row]()
        for space, times in tasks:
            common, choices = of_task(space.surroundings(), prior.embedding), list(times)
            rows = [common | of_choice(choice, space.estimate(choice)) for choice in choices]
            guesses = Guesser(prior, space)(choices) if prior.stages else np.log([row["program.us"] for row in rows])
            if set(modalities) != set(MODALITIES):
                rows = [{name: value for name, value in row.items() if name.startswith(prefixes)} for row in rows]
            groups.append(Query(rows, np.log(list(times.values())), guesses))
            if own := of_pixels(space.surroundings()):
                patterned.append(groups[-1])
                pixels.append(own if "pattern" in modalities else {})
        versions = tuple(sorted({space.version for space, _ in tasks}))
        encoder = fit_encoder(patterned, pixels) if fit_encoder and patterned else None
        stage = Correction(fit(groups, trees, **options), versions, encoder)  # type: ignore[arg-type]
        return replace(prior, stages=(*prior.stages, stage))


class Guesser:
    """A prior's log microseconds for the choices of one space: infinite for an illegal one."""

    def __init__(self, prior: Prior, space: Space) -> None:
        self._space, self._known = space, dict[Choice, float]()
        self._stages = [stage for stage in prior.stages if space.version in stage.versions]
        self._task = of_task(space.surroundings(), prior.embedding), of_pixels(space.surroundings())
        self.is_trained = bool(self._stages)
        self.unseen = {x for x in space.sketches if self._stages and not any(y.has_seen(x) for y in self._stages)}
        """The sketches that it was not trained on."""
        self.unsteady: set[Choice] = set()
        """Among the choices that it has been asked about."""
        if prior.stages and not self._stages:
            _log.info("The cost model was not trained on the space %s, and starts from its estimates.", space.version)

    def __call__(self, choices: Sequence[Choice]) -> np.ndarray:
        estimates = {}
        for choice in choices:
            if choice not in self._known and choice not in estimates:
                try:
                    estimates[choice] = self._space.estimate(choice)
                except ScheduleError:
                    self._known[choice] = math.inf
        self.unsteady.update(choice for choice, estimate in estimates.items() if not estimate.is_steady)
        logs = np.log([estimate.time_us for estimate in estimates.values()])
        if estimates and self._stages:
            rows = [of_choice(*each) for each in estimates.items()]
            for stage in self._stages:
                applies = [x.has_analogy or stage.has_seen(choice.sketch) for choice, x in estimates.items()]
                logs += stage.predict(rows, *self._task) * applies
        self._known.update(zip(estimates, logs.tolist(), strict=True))
        return np.array([self._known[choice] for choice in choices])
