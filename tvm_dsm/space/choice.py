"""What the tuner needs of an operator family, and how a trace records a point of its space."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from tvm.s_tir import Schedule, Trace

from ..errors import ScheduleError
from ..ir.loops import Expr, entry

Knobs = Mapping[str, tuple[int, ...]]

_RECORD = "tvm_dsm.choice"


@dataclass(frozen=True)
class Choice:
    """A point of a space: a sketch, which fixes the trace's instructions, and a value for each of its knobs."""

    sketch: str
    values: tuple[tuple[str, int], ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """A search looks each choice up dozens of times."""
        return hash((self.sketch, self.values))

    def __reduce__(self) -> tuple[Any, ...]:
        return Choice, (self.sketch, self.values)  # another process hashes strings differently

    @staticmethod
    def of(sketch: str, values: Mapping[str, int]) -> "Choice":
        return Choice(sketch, tuple(values.items()))

    def but(self, changes: Mapping[str, int]) -> "Choice":
        return Choice.of(self.sketch, dict(self.values) | dict(changes))


class Estimate(NamedTuple):
    """What a family's analytical model says of a choice."""

    time_us: float
    counts: Mapping[str, float]
    """The terms behind that time, for a learned model to weigh anew."""
    has_analogy: bool = True
    """Whether a ranker that never saw its sketch can correct it from the others."""
    is_steady: bool = True
    """A plan whose speed jumps from one graph to the next may be timed at its best, and so is never proposed."""


@dataclass(frozen=True, eq=False)
class Surroundings:
    """What all the choices of a space have in common."""

    hardware: Mapping[str, float]
    pattern: Mapping[str, float] = field(default_factory=dict)
    images: np.ndarray | None = None
    """A sparse operand's density images, flat."""


class Space(Protocol):
    """The choices for one function on one target."""

    version: str
    """It changes with the meaning of a choice, after which old times no longer count."""

    uncertainty: float
    """The standard deviation that each part of `features` adds to the log of a trained model's guess."""

    sketches: Mapping[str, Knobs]
    """All that a record may have chosen."""

    searched: Mapping[str, Knobs]
    """The part of that which new trials come from."""

    def starts(self) -> Sequence[Choice]:
        """Legal choices to start from, with at least one of each searched sketch that has any."""

    def plan(self, choice: Choice) -> Any:
        """What the choice means, with no scheduling. Raises ScheduleError if it is illegal or excluded."""

    def estimate(self, choice: Choice) -> Estimate:
        """Raises ScheduleError as `plan` does."""

    def surroundings(self) -> Surroundings: ...

    def features(self, choice: Choice) -> Mapping[str, np.ndarray]:
        """A vector for each part of the plan whose time varies on its own.

        A distance of 1 is a small change, and choices with equal features give the same kernel.
        """

    def schedule(self, sch: Schedule, knobs: Mapping[str, Expr], sketch: str) -> None:
        """Applies a sketch, whose knobs are sampled variables."""


def apply(space: Space, choice: Choice, sch: Schedule) -> Schedule:
    """Schedules a choice. Each knob becomes a decision of the trace, and a last annotation names them."""
    knobs = {}
    for name, value in choice.values:
        options = list(space.sketches[choice.sketch][name])
        knobs[name] = sch.sample_categorical(options, [1 / len(options)] * len(options), options.index(value))
    space.schedule(sch, knobs, choice.sketch)
    root = sch.get_sblock(entry(sch.mod).body.block.name_hint)
    sch.annotate(root, _RECORD, " ".join([space.version, choice.sketch, *knobs]))
    return sch


def with_choice(space: Space, trace: Trace, choice: Choice) -> Trace:
    """A trace that `apply` left for the same sketch, with this choice's decisions."""
    knobs, decisions = space.sketches[choice.sketch], dict(trace.decisions)
    ours = {inst: knobs[name].index(value) for inst, (name, value) in zip(_samples(trace), choice.values, strict=False)}
    return Trace(trace.insts, decisions | ours)


def _samples(trace: Trace) -> Iterator[Any]:
    return (inst for inst in trace.insts if inst.kind.name == "SampleCategorical")


def recorded(trace: Trace) -> tuple[str, Choice] | None:
    """The version of the space and the choice that `apply` left in a trace, or None for another trace."""
    notes = (inst for inst in reversed(trace.insts) if inst.kind.name == "Annotate" and inst.attrs[0] == _RECORD)
    if (last := next(notes, None)) is None:
        return None
    note = last.inputs[1]
    version, sketch, *names = str(getattr(note, "value", note)).split()
    samples = list(itertools.islice(_samples(trace), len(names)))
    decisions = [trace.get_decision(inst) for inst in samples]
    if len(samples) < len(names) or any(decision is None for decision in decisions):
        return None
    values = [int(inst.attrs[0][int(index)]) for inst, index in zip(samples, decisions, strict=True)]
    return version, Choice(sketch, tuple(zip(names, values, strict=True)))


def allows(space: Space, choice: Choice) -> bool:
    """Whether a choice from elsewhere, such as a record, is a legal point of this space."""
    knobs = space.sketches.get(choice.sketch, {})
    if list(knobs) != [name for name, _ in choice.values] or any(v not in knobs[n] for n, v in choice.values):
        return False
    try:
        space.plan(choice)
    except ScheduleError:
        return False
    return True


def allowed_choice(space: Space, trace: Trace) -> Choice | None:
    found = recorded(trace)
    return found[1] if found and allows(space, found[1]) else None
