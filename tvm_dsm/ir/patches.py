"""A product's input that is no matrix in memory, such as the patches of a convolution."""

import functools
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import tirx

from .definitions import shape_of
from .expressions import dtype_of, evaluate, flat_index, function_name
from .loops import Buffer, Expr, find
from .transforms import VECTOR, Run


@dataclass(frozen=True, eq=False)
class Patches:
    """Element [row, col] is `buffer` at the flat `index` where `inside` holds, and zero elsewhere."""

    buffer: Buffer
    rows: int
    cols: int
    index: Expr
    inside: Expr
    row: Expr
    col: Expr

    @property
    def dtype(self) -> str:
        return dtype_of(self.buffer)

    def of(self, source: np.ndarray) -> np.ndarray:
        at = {self.row: np.arange(self.rows)[:, None], self.col: np.arange(self.cols)}
        values = np.where(evaluate(self.inside, at), np.take(source, evaluate(self.index, at), mode="clip"), 0)
        return np.broadcast_to(values, (self.rows, self.cols))

    @functools.cached_property
    def run(self) -> int:
        """Neighbouring columns that one aligned load gives."""
        if self.cols % VECTOR or shape_of(self.buffer)[-1] % VECTOR:
            return 1
        run = Run(self.row, self.col, self.rows, self.cols, VECTOR)
        is_wide = run.shared(self.inside) is not None and run.start(self.index - run.lane, VECTOR) is not None
        return VECTOR if is_wide else 1


def read_patches(element: Expr, row: Expr, col: Expr, rows: int, cols: int) -> Patches | None:
    """None unless the expression only picks an element of one array, or zero."""
    if not (picked := _picked(element)):
        return None
    load, inside = picked
    return Patches(load.source, rows, cols, flat_index(load.source, load.indices), inside, row, col)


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
