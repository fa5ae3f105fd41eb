"""A product's input that is no matrix in memory, such as the patches of a convolution."""

import functools
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import tirx

from .expressions import dtype_of, evaluate, flat_index, function_name, substitute
from .graph import shape_of
from .loops import Buffer, Expr, Nest, find, uses

VECTOR = 8  # 16-bit elements in the widest load


@dataclass(frozen=True, eq=False)
class Patches:
    """Element [row, col] is `source` at the flat `index` where `inside` holds, and zero elsewhere."""

    source: Buffer
    """A parameter, or the result of the stage before."""
    rows: int
    cols: int
    index: Expr
    inside: Expr
    row: Expr
    col: Expr

    def of(self, source: np.ndarray) -> np.ndarray:
        at = {self.row: np.arange(self.rows)[:, None], self.col: np.arange(self.cols)}
        values = np.where(evaluate(self.inside, at), np.take(source, evaluate(self.index, at), mode="clip"), 0)
        return np.broadcast_to(values, (self.rows, self.cols))

    @functools.cached_property
    def run(self) -> int:
        """Neighbouring columns that one aligned load gives."""
        if self.cols % VECTOR or shape_of(self.source)[-1] % VECTOR:
            return 1
        analyzer, dtype = tvm.sym.Analyzer(), dtype_of(self.col)
        group, lane = (tvm.ir.Var(name, dtype) for name in ("group", "lane"))
        for var, extent in ((self.row, self.rows), (group, self.cols // VECTOR), (lane, VECTOR)):
            analyzer.bind(var, tvm.ir.Range(tirx.const(0, dtype), tirx.const(extent, dtype)))
        at = [(self.col, group * VECTOR + lane)]
        first = analyzer.simplify(substitute(self.index, at) - lane, 3)
        is_alike = not uses(first, lane) and not uses(analyzer.simplify(substitute(self.inside, at), 3), lane)
        return VECTOR if is_alike and analyzer.can_prove(first % VECTOR == 0) else 1


def read_patches(element: Expr, row: Expr, col: Expr, rows: int, cols: int) -> Patches | None:
    """None unless the expression only picks an element of one array, or zero."""
    if not (picked := _picked(element)):
        return None
    load, inside = picked
    return Patches(load.source, rows, cols, flat_index(load.source, load.indices), inside, row, col)


def only_moves(nest: Nest) -> bool:
    """Whether the block pads, slices or reshapes an array, and computes nothing."""
    return _picked(nest.block.body.value) is not None


def _picked(element: Expr) -> tuple[Expr, Expr] | None:
    """The load, and the condition under which it counts."""
    if len(find(element, tvm.ir.TensorLoad)) != 1:
        return None
    inside = tirx.const(True, "bool")
    while isinstance(element, tvm.ir.Call) and function_name(element) == "if_then_else":
        condition, element, otherwise = element.args
        if not isinstance(otherwise, tirx.FloatImm) or otherwise.value != 0:
            return None
        inside = tirx.And(inside, condition)
    return (element, inside) if isinstance(element, tvm.ir.TensorLoad) else None
