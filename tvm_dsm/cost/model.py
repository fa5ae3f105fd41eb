"""The MetaSchedule cost model."""

import functools
import os
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ..errors import FormatError, OptionError
from ..runtime.target import identity
from ..space.choice import Choice, Space, allowed_choice, allows
from ..space.task import Task, task_of
from . import storage
from .prior import Prior
from .programs import ProgramRanker, program_rows
from .surrogate import Surrogate

PRETRAINED = Path(__file__).with_name("pretrained.zip")
_FINE_TUNING = {"trees": 60, "max_depth": 5, "min_child_weight": 2}

_models: weakref.WeakSet[Any] = weakref.WeakSet()


@derived_object
class _Model(ms.cost_model.PyCostModel):
    def __init__(self, *, pretrained: bool = True) -> None:
        super().__init__()
        self._loaded: Prior | None = None if pretrained else Prior()
        self._programs = ProgramRanker()
        self._times_us: dict[str, dict[Choice, float]] = {}
        self._surrogates: weakref.WeakKeyDictionary[Task, Surrogate] = weakref.WeakKeyDictionary()
        _models.add(self)

    def load(self, path: str | os.PathLike[str]) -> None:
        prior, manifest = storage.read(Path(path))
        programs = ProgramRanker()
        try:
            times = {
                task: {Choice.of(sketch, values): float(time_us) for sketch, values, time_us in trials}
                for task, trials in manifest.get("choices", {}).items()
            }
            for task, trials in manifest.get("programs", {}).items():
                programs.add(task, [dict(row) for row, _ in trials], [float(time_us) for _, time_us in trials])
        except (AttributeError, TypeError, ValueError) as error:
            raise FormatError(f"{path} has damaged trials: {error}") from None
        self._loaded, self._programs, self._times_us = prior, programs, times
        self._surrogates.clear()

    def save(self, path: str | os.PathLike[str]) -> None:
        choices = {
            task: [(choice.sketch, dict(choice.values), time_us) for choice, time_us in times.items()]
            for task, times in self._times_us.items()
        }
        storage.write(Path(path), self._prior, {"choices": choices, "programs": self._programs.trials})

    def fine_tune(self, results: Iterable[Any]) -> None:
        """Adds trees that are fitted to the records of these results of `tune`, and so carry over to other tasks."""
        try:
            tasks = [task._measured for result in results for task in result.tasks]
        except (AttributeError, TypeError):
            raise OptionError("fine_tune takes a list of results of tvm_dsm.tune.") from None
        if not (tasks := [each for each in tasks if each and len(each[1]) > 1]):
            raise OptionError("fine_tune needs a result with two or more measured plans of tvm_dsm's own rules.")
        self._loaded = self._prior.trained(tasks, **_FINE_TUNING)  # type: ignore[arg-type]
        self._surrogates.clear()

    def update(
        self, context: ms.TuneContext, candidates: Sequence[ms.MeasureCandidate], results: Sequence[Any]
    ) -> None:
        timed = [(each, time_us) for each, time_us in zip(candidates, map(time_of, results), strict=True) if time_us]
        surrogate, choices = self._split(context, [each for each, _ in timed])
        if surrogate:
            surrogate.times_us |= {
                choice: time_us for choice, (_, time_us) in zip(choices, timed, strict=True) if choice
            }
        if others := [pair for choice, pair in zip(choices, timed, strict=True) if not choice]:
            rows = program_rows(context, [each for each, _ in others])
            self._programs.add(_name(context), rows, [time_us for _, time_us in others])

    def predict(self, context: ms.TuneContext, candidates: Sequence[ms.MeasureCandidate]) -> np.ndarray:
        surrogate, choices = self._split(context, candidates)
        logs, ours = np.zeros(len(candidates)), np.array([choice is not None for choice in choices], bool)
        if surrogate and ours.any():
            logs[ours] = surrogate.marginal([choice for choice in choices if choice])[0]
        if others := [each for choice, each in zip(choices, candidates, strict=True) if not choice]:
            logs[~ours] = self._programs.log_times(_name(context), program_rows(context, others))
        return np.exp(-logs)

    @property
    def _prior(self) -> Prior:
        return self._loaded or pretrained_prior()

    def _surrogate(self, context: ms.TuneContext, task: Task) -> Surrogate:
        if task not in self._surrogates:
            surrogate = self._surrogates[task] = Surrogate(task.space, self._prior)
            name = f"{_name(context)} {task.space.version}"
            known = self._times_us.get(name, {})
            surrogate.times_us = {choice: time_us for choice, time_us in known.items() if allows(task.space, choice)}
            self._times_us[name] = surrogate.times_us
        return self._surrogates[task]

    def _split(
        self, context: ms.TuneContext, candidates: Sequence[Any]
    ) -> tuple[Surrogate | None, list[Choice | None]]:
        """The choice of each candidate, or None for one from another rule."""
        task = task_of(context)
        choices = [allowed_choice(task.space, each.sch.trace) if task else None for each in candidates]
        return (self._surrogate(context, task) if task and any(choices) else None), choices


class MultimodalModel(_Model):
    """Scores a candidate by its speed, in calls for each microsecond. docs/search.md describes it."""

    # Not through TVM, which would refuse a Path and turn our errors into RuntimeError.
    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces all that the model knows with what `save` wrote."""
        self._inst.load(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._inst.save(path)


@functools.cache
def pretrained_prior() -> Prior:
    return storage.read(PRETRAINED)[0]


def surrogate_in(model: ms.CostModel | None, context: ms.TuneContext, task: Task) -> Surrogate | None:
    """The task's surrogate, if `model` is a handle of a MultimodalModel. It scores choices with no scheduling."""
    ours = _behind(model)
    return ours._surrogate(context, task) if ours else None


def first_surrogate(model: ms.CostModel | None, space: Space) -> Surrogate:
    """With no trials. A model of another kind cannot score without them, so the pretrained one stands in."""
    ours = _behind(model)
    return Surrogate(space, ours._prior if ours else pretrained_prior())


def time_of(result: Any) -> float | None:
    """A RunnerResult's microseconds."""
    seconds = float(np.mean([float(each) for each in result.run_secs])) if result.run_secs else 0
    return 1e6 * seconds if 0 < seconds < 1e9 and not getattr(result, "error_msg", None) else None


def _behind(model: ms.CostModel | None) -> Any:
    return next((each for each in list(_models) if model is not None and model.same_as(each._outer())), None)


def _name(context: ms.TuneContext) -> str:
    return " ".join((f"{tvm_ffi.structural_hash(context.mod) % 2**64:016x}", *identity(context.target)))
