"""Reads reductions along rows, such as those of a softmax or a norm, with the elementwise work around them."""

from collections.abc import Callable, Sequence

import tvm

from ...errors import PatternError
from ...ir.definitions import Block, Definition, shape_of, size_of
from ...ir.expressions import (
    FLOAT8S,
    HALVES,
    cast,
    check_arithmetic,
    dtype_of,
    flat_index,
    substitute,
    unflatten,
    with_loads,
)
from ...ir.graph import Graph
from ...ir.layouts import analyzer_for, count_of, linear_form
from ...ir.loops import Buffer, Expr, find, mark, uses
from ...ir.operands import Matrix
from ...ir.row_states import Reduction, state_of
from ...ir.stages import Coordinates, Placed, Reduced, RowStage, Store
from ...schedule import marks

_MOST_REDUCTIONS = 8  # each has barriers of its own
_FARTHEST_TERM = 4  # elements; further apart, a warp's loads waste most of each sector


def rows_of(reduction: Definition) -> tuple[int, int]:
    return size_of(reduction.buffer), count_of(reduction.summed)


def read_rows(
    graph: Graph,
    results: Sequence[Definition],
    blocks: Sequence[Definition],
    stored: Callable[[Buffer], bool],
    at: Coordinates,
) -> RowStage:
    """`blocks` are all that the results need. Its reductions must have the same rows and columns."""
    reductions = [block for block in blocks if block.summed]
    if reductions:
        rows, cols = rows_of(reductions[-1])
    else:
        cols = (1, *shape_of(results[0].buffer))[-1]
        rows = size_of(results[0].buffer) // cols
    if len(reductions) > _MOST_REDUCTIONS:
        raise PatternError(f"it has more than {_MOST_REDUCTIONS} reductions of one row")
    reader = _Reader(graph, stored, at, rows, cols)
    for block in blocks:
        level = block.nest and mark(block.nest.block, marks.PLACE)
        if block.summed:
            reader.reduce(block)
        elif level in ("register", "shared") and size_of(block.buffer) == rows * cols and block not in results:
            reader.place(block, level)
    stores = tuple(map(reader.store, results))
    return RowStage(tuple[Block, ...](blocks), at, rows, stores, rows, cols, tuple(reader.passes.values()))


class _Reader:
    def __init__(self, graph: Graph, stored: Callable[[Buffer], bool], at: Coordinates, rows: int, cols: int) -> None:
        self._graph, self._stored, self._at, self._rows, self._cols = graph, stored, at, rows, cols
        self._ranges = [(at.row, rows), (at.col, cols)]
        self.passes: dict[Buffer, Reduced | Placed] = {}

    def reduce(self, block: Definition) -> None:
        self._check_type(block)
        total = tvm.ir.Var("total", dtype_of(block.buffer))
        update = with_loads(block.value, lambda load: total if load.source.same_as(block.buffer) else load)
        terms = zip(
            (var for var, _ in block.summed), unflatten(self._at.col, [n for _, n in block.summed]), strict=True
        )
        update = substitute(update, [*block.axes_at(unflatten(self._at.row, shape_of(block.buffer))), *terms])
        reduction = Reduction(total, block.init, self._expanded(update, block))
        if not (state := state_of(reduction)):
            raise PatternError(f"block {block.name} is not a sum, a maximum or a minimum")
        if self._runs_down_columns(state.term):
            raise PatternError(f"block {block.name} reduces over an axis that is not the last")
        self.passes[block.buffer] = Reduced(block, tvm.ir.Var("reduced", "float32"), reduction, state)

    def place(self, block: Definition, level: str) -> None:
        value = self._expanded(block.value_at(self._indices(block, self._cols)), block)
        self.passes[block.buffer] = Placed(block, tvm.ir.Var("placed", "float32"), value, level)

    def store(self, block: Definition) -> Store:
        self._check_type(block, *FLOAT8S)
        width, rest = divmod(size_of(block.buffer), self._rows)
        if rest or width not in (1, self._cols):
            raise PatternError(f"block {block.name} has neither one value for each row, nor one for each element")
        if block.summed:
            value = cast(dtype_of(block.buffer), self.passes[block.buffer].var)
        else:
            value = self._expanded(block.value_at(self._indices(block, width)), block)
        return Store(Matrix(block.buffer, self._rows, width, width), value)

    def _indices(self, block: Definition, width: int) -> list[Expr]:
        shape, at = shape_of(block.buffer), self._at
        if width == 1:
            return unflatten(at.row, shape)
        if shape[-1] == width:
            return [*unflatten(at.row, shape[:-1]), at.col]
        return unflatten(at.row * width + at.col, shape)

    def _expanded(self, value: Expr, block: Definition) -> Expr:
        def take(load: Expr) -> Expr:
            if not (known := self.passes.get(load.source)):
                return load
            own = self._at.row if isinstance(known, Reduced) else self._at.row * self._cols + self._at.col
            if linear_form(flat_index(load.source, load.indices) - own, self._ranges) != [0, 0, 0]:
                raise PatternError(f"block {block.name} reads another row's or column's {known.block.name}")
            return cast(dtype_of(load), known.var)

        value = self._graph.expand(value, lambda each: self._stored(each.buffer) or each.buffer in self.passes)
        check_arithmetic(value := with_loads(value, take))
        return value

    def _runs_down_columns(self, term: Expr) -> bool:
        """Whether neighbouring rows, and not neighbouring terms, are neighbours in memory, as in a product."""
        if min(self._rows, self._cols) == 1:
            return False
        analyzer, at = analyzer_for(self._ranges), self._at
        indices = [analyzer.simplify(flat_index(each.source, each.indices)) for each in find(term, tvm.ir.TensorLoad)]
        steps = [
            [linear_form(substitute(index, [(at.row, r), (at.col, c)]), []) for r, c in ((0, 0), (0, 1))]
            for index in indices
            if uses(index, at.row) and uses(index, at.col)
        ]
        return any(first and second and abs(second[0] - first[0]) > _FARTHEST_TERM for first, second in steps)

    @staticmethod
    def _check_type(block: Definition, *others: str) -> None:
        if dtype_of(block.buffer) not in (*HALVES, "float32", *others):
            raise PatternError(f"block {block.name} is {dtype_of(block.buffer)}, not a float of at most 32 bits")
