"""The stages of a function."""

from dataclasses import dataclass

from .expressions import dtype_of
from .loops import Expr, Nest
from .operands import Matrix, Weights, Window
from .patches import Patches


@dataclass(frozen=True, eq=False)
class Stage:
    """result[row, col] = epilogue(x @ weights[0]', x @ weights[1]')"""

    x: Matrix | Patches | None
    """None when the input is the result of the stage before, row by row."""
    weights: tuple[Weights, ...]
    rows: int
    operand_dtype: str
    epilogue: Expr
    """In terms of `sums`, `row`, `col` and loads of parameters."""
    sums: tuple[Expr, ...]
    row: Expr
    col: Expr
    products: tuple[Nest, ...]
    window: Window | None = None

    @property
    def live_rows(self) -> Expr:
        return self.window.count if self.window else self.rows

    @property
    def cols(self) -> int:
        return self.weights[0].rows

    @property
    def dtype(self) -> str:
        return dtype_of(self.epilogue)

    @property
    def weights_need_repacking(self) -> bool:
        return not (all(w.row_major for w in self.weights) or all(w.col_major for w in self.weights))
