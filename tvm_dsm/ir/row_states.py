"""Row states: what the threads that share a row each keep of a reduction, and how two of those join."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from .loops import Expr, uses

MOST_VALUES = 4  # one exchange carries 16 bytes


@dataclass(frozen=True, eq=False)
class Reduction:
    """`total` starts as `init`, and becomes `update` at each column of a row."""

    total: Expr
    init: Expr
    update: Expr

    def term(self, combine: type) -> Expr | None:
        """What is joined to the total, if the update is that operator."""
        if isinstance(self.update, combine):
            for total, term in ((self.update.a, self.update.b), (self.update.b, self.update.a)):  # type: ignore[attr-defined]
                if self.total.same_as(total) and not uses(term, self.total):
                    return term
        return None


class RowState(Protocol):
    """Up to four float32 values. The columns come in no fixed order, and `merge` must not mind which side is which."""

    @property
    def term(self) -> Expr:
        """What `step` needs of a column."""

    def init(self) -> list[Expr]:
        """The state of no columns."""

    def step(self, state: list[Expr], term: Expr) -> list[Expr]: ...

    def merge(self, a: list[Expr], b: list[Expr]) -> list[Expr]: ...

    def finish(self, state: list[Expr]) -> Expr:
        """The reduction's result."""


@dataclass(frozen=True, eq=False)
class Fold:
    """A sum, a maximum or a minimum."""

    term: Expr
    combine: type
    identity: float
    start: float

    @staticmethod
    def of(reduction: Reduction) -> "Fold | None":
        for combine, identity in ((tirx.Add, 0.0), (tirx.Max, -math.inf), (tirx.Min, math.inf)):
            if (term := reduction.term(combine)) is not None and isinstance(reduction.init, tirx.FloatImm):
                return Fold(term, combine, identity, reduction.init.value)
        return None

    def init(self) -> list[Expr]:
        return [tirx.const(self.identity, "float32")]

    def step(self, state: list[Expr], term: Expr) -> list[Expr]:
        return self.merge(state, [term])

    def merge(self, a: list[Expr], b: list[Expr]) -> list[Expr]:
        return [self.combine(a[0], b[0])]

    def finish(self, state: list[Expr]) -> Expr:
        return state[0] if self.start == self.identity else self.combine(tirx.const(self.start, "float32"), state[0])


ROW_STATES: list[Callable[[Reduction], RowState | None]] = [Fold.of]
"""The first that answers takes a reduction."""


def state_of(reduction: Reduction) -> RowState | None:
    states = (each(reduction) for each in ROW_STATES)
    return next((state for state in states if state and len(state.init()) <= MOST_VALUES), None)
