"""What an epilogue takes from the other columns of its own head, as a rotary embedding or a norm of q and k does."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from .loops import Expr

WIDEST_HEAD = 256  # a tile holds whole heads


@dataclass(frozen=True, eq=False)
class Partner:
    """The product's sum in another column. A thread of the accumulator has two columns of each 8, and holds both."""

    var: Expr
    value: Expr
    """How many columns further on it is."""
    sources: tuple[int, ...]
    """For each of a thread's columns of a head, which of them that is."""


@dataclass(frozen=True, eq=False)
class HeadSum:
    """The sum of a value over the head's columns."""

    var: Expr
    value: Expr


@dataclass(frozen=True, eq=False)
class Heads:
    width: int = 1
    taken: tuple[Partner | HeadSum, ...] = ()
    """Each may use the variables of those before it."""

    def mapped(self, function: Callable[[Expr], Expr]) -> "Heads":
        return Heads(self.width, tuple(replace(each, value=function(each.value)) for each in self.taken))
