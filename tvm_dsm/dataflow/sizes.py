"""The sizes and layouts of a chain: all that planning needs to know of it."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

TMA_ALIGNMENT = 8  # elements: TMA wants each row of a 16-bit matrix to start on 16 bytes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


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


@dataclass(frozen=True)
class GemmSize:
    rows: int
    cols: int
    depth: int
    branches: int = 1
    """2 when gate and up weights multiply the same input."""
    transposed: bool = False
    """Whether the weights reach the tensor cores as [depth, cols]."""
    repacked_bytes: int = 0
    """Operands that are first copied to a layout that TMA can address."""
    out_bytes: int = 2
    seam: int = 0
    """A tile's columns divide this, so that none spans two matrices of a stack."""
    image_bytes: int = 0
    """The array that the input's patches are taken from, if it has them."""
    gathered: bool = False
    """Whether the kernel's own threads gather those patches into its ring."""

    @property
    def weight_bytes(self) -> int:
        return 2 * self.branches * self.cols * self.depth

    @property
    def tma_can_store(self) -> bool:
        return self.out_bytes == 2 and self.cols % TMA_ALIGNMENT == 0

    @property
    def col_unit(self) -> int:
        """A tile's columns are a multiple of this: wgmma's 8, or the narrowest swizzled row."""
        return 16 if self.transposed else 8


ChainSize = tuple[GemmSize, ...]
