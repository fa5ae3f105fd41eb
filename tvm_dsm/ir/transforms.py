"""Operand transforms: how a thread makes a run of neighbouring elements from one wide load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx

from .definitions import size_of
from .expressions import HALVES, bytes_of, dtype_of, flat_index, substitute
from .layouts import analyzer_for
from .loops import Buffer, Expr, find, uses

VECTOR = 8  # 16-bit elements in the widest load
_FETCHED_TYPES = (*HALVES, "float32", "int32", "uint32", "int16", "uint16", "int8", "uint8")


class Run:
    """`width` neighbouring columns of a row. The column is `width * group + lane`."""

    def __init__(self, row: Expr, col: Expr, rows: int, cols: int, width: int) -> None:
        self.width, self.col = width, col
        self.group, self.lane = (tvm.ir.Var(name, dtype_of(col)) for name in ("group", "lane"))
        self._analyzer = analyzer_for([(row, rows), (self.group, cols // width), (self.lane, width)])

    def shared(self, expr: Expr) -> Expr | None:
        """The expression in terms of the row and `group`, if it is the same for all of the run."""
        simple = self._analyzer.simplify(substitute(expr, [(self.col, self.group * self.width + self.lane)]), 3)
        return None if uses(simple, self.lane) else simple

    def start(self, index: Expr, count: int) -> Expr | None:
        """As `shared`, for an index that must also be a multiple of `count`."""
        first = self.shared(index)
        return first if first is not None and self._analyzer.can_prove(first % count == 0) else None

    def is_inside(self, transform: "Transform") -> bool:
        last = size_of(transform.array) - transform.count
        return all(map(self._analyzer.can_prove, (transform.first >= 0, transform.first <= last)))


@dataclass(frozen=True, eq=False)
class Transform:
    """Fetches `count` elements of `array` from the flat index `first`, and decodes them into the run's values."""

    array: Buffer
    first: Expr
    count: int
    decode: Callable[[list[Expr]], list[Expr]] = list

    @property
    def bytes(self) -> int:
        return self.count * bytes_of(dtype_of(self.array))


def contiguous(node: Expr, run: Run) -> Transform | None:
    if not isinstance(node, tvm.ir.TensorLoad):
        return None
    first = run.start(flat_index(node.source, node.indices) - run.lane, run.width)
    return None if first is None else Transform(node.source, first, run.width)


TRANSFORMS: list[Callable[[Expr, Run], Transform | None]] = [contiguous]
"""Each is offered every part of an expression that depends on the column, and the first to answer takes it."""


class Fetches:
    """The parts of some expressions that transforms take. A variable stands for each, and the rest is read singly."""

    def __init__(self, exprs: Sequence[Expr], run: Run) -> None:
        self.run = run
        self.transforms: dict[Expr, Transform] = {}
        self._taken: list[tuple[Expr, Expr]] = []
        self.exprs = [tvm_ffi.structural_map(each, (tvm.ir.Expr, self._take), order="pre") for each in exprs]

    def needed_by(self, exprs: Sequence[Expr]) -> list[Expr]:
        return [var for var in self.transforms if any(uses(expr, var) for expr in exprs)]

    def _take(self, node: Expr) -> Expr:
        if tirx.is_buffer_var(node) or not find(node, tvm.ir.TensorLoad) or not uses(node, self.run.col):
            return node
        if known := [var for old, var in self._taken if tvm_ffi.structural_equal(old, node)]:
            return known[0]
        for transform in filter(None, (each(node, self.run) for each in TRANSFORMS)):
            is_fetched = dtype_of(transform.array) in _FETCHED_TYPES and (
                transform.count == 1 or transform.bytes % 4 == 0
            )
            if is_fetched and not find(transform.first, tvm.ir.TensorLoad) and self.run.is_inside(transform):
                self._taken.append((node, var := tvm.ir.Var("fetched", dtype_of(node))))
                self.transforms[var] = transform
                return var
        return node
