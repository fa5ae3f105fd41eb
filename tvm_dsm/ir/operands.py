"""The operands of a product: views of stored arrays."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

TMA_ALIGNMENT = 8  # elements: TMA wants each row of a 16-bit matrix to start on 16 bytes


@dataclass(frozen=True, eq=False)
class Window:
    """The rows that a launch works on, where those are known only at run time."""

    first: Any
    count: Any


@dataclass(frozen=True)
class Matrix:
    """A two-dimensional view of a parameter. For an operand, `cols` is the summed axis."""

    buffer: int
    rows: int
    cols: int
    row_stride: int
    col_stride: int = 1
    offset: int = 0
    window: Window | None = None
    """With one, `rows` is the most that it can count."""

    @property
    def parts(self) -> tuple["Matrix", ...]:
        return (self,)

    @property
    def live_rows(self) -> Any:
        return self.window.count if self.window else self.rows

    @property
    def start(self) -> Any:
        """Where the first live row is."""
        return self.offset + self.window.first * self.row_stride if self.window else self.offset

    @property
    def row_major(self) -> bool:
        """Whether TMA can read it row by row."""
        return self.col_stride == 1 and self._addressable(self.row_stride, self.cols)

    @property
    def col_major(self) -> bool:
        return self.row_stride == 1 and self._addressable(self.col_stride, self.rows)

    def _addressable(self, stride: int, length: int) -> bool:
        return stride >= length and stride % TMA_ALIGNMENT == 0 and self.offset % TMA_ALIGNMENT == 0


@dataclass(frozen=True)
class Stack:
    """Weights that are several matrices end to end, as the queries', keys' and values' are."""

    parts: tuple[Matrix, ...]

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def cols(self) -> int:
        return self.parts[0].cols

    @property
    def row_major(self) -> bool:
        return all(part.row_major for part in self.parts)

    @property
    def col_major(self) -> bool:
        return all(part.col_major for part in self.parts)


Weights = Matrix | Stack


def first_rows(weights: Weights) -> list[int]:
    return list(itertools.accumulate((part.rows for part in weights.parts[:-1]), initial=0))


def seam(weights: Weights) -> int:
    """Every part starts on a multiple of this. It is 0 for a single matrix."""
    return math.gcd(*first_rows(weights))
