"""A run of stages as a function of its own, which is the same however the user spelled it, and easy to schedule.

A product has the axes (batch, row, column, term), with no batch if it has only one. A reduction has (row, column).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import tvm
from tvm import tirx

from ..ir.definitions import Block, Definition, Scatter, function_of, shape_of
from ..ir.expressions import cast, dtype_of, flatten, substitute, unflatten, with_loads
from ..ir.heads import Partner
from ..ir.layouts import Ranges, analyzer_for
from ..ir.loops import Buffer, Expr, contains
from ..ir.operands import Matrix, Weights, first_rows
from ..ir.stages import Contraction, Reduced, RowStage, Store

CANONICAL = "tvm_dsm.canonical"


def canonical_function(stages: Sequence[Contraction | RowStage]) -> tuple[tirx.PrimFunc, list[Buffer]]:
    """Each stage but the first takes the one before as its input. It also gives the array of each parameter."""
    writer, inner = _Writer(stages[0]), [stage.writes[0] for stage in stages[:-1]]
    results: list[Buffer] = []
    for i, stage in enumerate(stages):
        is_last = stage is stages[-1]
        results = (
            writer.rows(stage, dict(zip(inner[i - 1 : i], results, strict=False)))
            if isinstance(stage, RowStage)
            else writer.product(stage, results, is_last)
        )
    inputs = list(dict.fromkeys(each for stage in stages for each in stage.reads if not contains(inner, each)))
    func = function_of([*inputs, *results], writer.blocks)
    return func.with_attr(CANONICAL, True), [*inputs, *stages[-1].writes]


class _Writer:
    def __init__(self, stage: Contraction | RowStage) -> None:
        self._at, self.blocks = stage.at, list[Block]()

    def rows(self, stage: RowStage, before: Mapping[Buffer, Buffer]) -> list[Buffer]:
        """`before` has our own array for the product whose rows it takes, if any."""
        at, known = self._at, list[tuple[Expr, Expr]]()

        def own(load: Expr) -> Expr:
            if (ours := before.get(load.source)) is None:
                return load
            return ours[(*unflatten(at.row, shape_of(ours)[:-1]), at.col)]

        def spelled(value: Expr, *more: tuple[Expr, Expr]) -> Expr:
            return substitute(with_loads(value, own), [*known, *more])

        for each in stage.passes:
            if not isinstance(each, Reduced):
                known.append((each.var, spelled(each.value)))
                continue
            reduction = each.reduction
            total = self._array(each.block.name, [stage.rows], dtype_of(reduction.total))[at.row]
            update = spelled(reduction.update, (reduction.total, total))
            self._add(total.source, [(at.row, stage.rows)], update, [(at.col, stage.cols)], reduction.init)
            known.append((each.var, total))
        return [
            self._result(store, [(at.row, stage.rows), (at.col, store.to.cols)], spelled(store.value))
            for store in stage.stores
        ]

    def product(self, stage: Contraction, before: list[Buffer], is_last: bool) -> list[Buffer]:
        at, batch = self._at, [(self._at.batch, stage.batch)] * (stage.batch > 1)
        axes = [*batch, (at.row, stage.rows), (at.col, stage.cols)]
        if before:
            rows = flatten([at.batch, at.row], [stage.batch, stage.rows]) if batch else at.row
            x = before[0][(at.batch, at.row, at.term) if len(before[0].shape) == 3 else (rows, at.term)]
        else:
            x = self._input(stage)
        sums = []
        for i, weights in enumerate(stage.weights):
            name = stage.products[min(i, len(stage.products) - 1)].name
            total = self._array(name, [n for _, n in axes], "float32")[tuple(var for var, _ in axes)]
            term = cast("float32", x) * cast("float32", self._weights(stage, weights))
            self._add(total.source, axes, total + term, [(at.term, stage.depth)], tirx.const(0, "float32"))
            sums.append(total)

        def value(store: Store) -> Expr:
            def sums_at(col: Expr) -> list[Expr]:
                return [substitute(each, [(at.col, col + store.first_col)]) for each in sums]

            known, width = list(zip(stage.sums, sums_at(at.col), strict=True)), store.heads.width
            for each in store.heads.taken:
                if isinstance(each, Partner):
                    known.append((each.var, sums_at(self._by_heads(at.col + each.value, store))[0]))
                    continue
                heads = [*axes[:-1], (at.col, store.to.cols // width)]
                total = self._array("head_sum", [n for _, n in heads], "float32")[tuple(var for var, _ in heads)]
                term = substitute(substitute(each.value, known), [(at.col, at.col * width + at.term), *unbatched])
                self._add(total.source, heads, total + term, [(at.term, width)], tirx.const(0, "float32"))
                known.append((each.var, substitute(total, [(at.col, at.col // width)])))
            return substitute(substitute(store.value, known), unbatched)

        unbatched = [] if batch else [(at.batch, 0)]
        if not stage.has_one_plain_result:
            return [self._scattered(store, self._permuted(store, value(store))) for store in stage.stores]
        (store,) = stage.stores
        result = self._result(store, axes, value(store))
        strides = [stride for layout in store.to.layouts for _, stride in layout]
        if not is_last or strides == sorted(strides, reverse=True):
            return [result]
        return [self._permuted(store, result[tuple(var for var, _ in axes)])]

    def _by_heads(self, col: Expr, store: Store) -> Expr:
        """The same column, as simply as it can be said. TVM divides by zero on `c + (c % 8 + 4) % 8 - c % 8`."""
        own, width = self._at.col, store.heads.width
        head, within = (tvm.ir.Var(name, dtype_of(own)) for name in ("head", "within"))
        analyzer = analyzer_for([(head, store.to.cols // width), (within, width)])
        simple = analyzer.simplify(substitute(col, [(own, head * width + within)]), 3)
        return substitute(simple, [(head, own // width), (within, own % width)])

    def _scattered(self, store: Store, result: Buffer) -> Buffer:
        if not (old := store.scatter):
            return result
        out = self._array(str(old.buffer.name), shape_of(old.buffer), store.to.dtype)
        self.blocks.append(Scatter.of(str(out.name), out, old.axes, old.indices, result))
        return out

    def _input(self, stage: Contraction) -> Expr:
        at, x = self._at, stage.x
        if isinstance(x, Matrix):
            return self._element(stage, x, at.row)
        index, inside = (substitute(each, [(x.row, at.row), (x.col, at.term)]) for each in (x.index, x.inside))
        load = x.buffer[tuple(unflatten(index, shape_of(x.buffer)))]
        return load if isinstance(inside, tirx.IntImm) else tirx.if_then_else(inside, load, tirx.const(0, x.dtype))

    def _weights(self, stage: Contraction, weights: Weights) -> Expr:
        col = self._at.col
        chosen = self._element(stage, weights.parts[0], col)
        for first, part in list(zip(first_rows(weights), weights.parts, strict=True))[1:]:
            chosen = tirx.if_then_else(col < first, chosen, self._element(stage, part, col, first))
        return chosen

    def _element(self, stage: Contraction, matrix: Matrix, row: Expr, first: int = 0) -> Expr:
        at = self._at
        if routes := matrix.routes:
            stored = self._element(replace(stage, batch=routes.count), replace(matrix, routes=None), row)
            zero = tirx.const(0, matrix.dtype)
            return tirx.if_then_else(
                routes.exists(routes.choice), substitute(stored, [(at.batch, routes.choice)]), zero
            )
        if matrix.decoding:
            return matrix.decoding.value_at(at.batch if stage.batch > 1 else 0, row - first, at.term)
        analyzer = analyzer_for([(at.batch, stage.batch), (row, matrix.rows), (at.term, matrix.cols)])
        indices = unflatten(matrix.index(at.batch, row, at.term), shape_of(matrix.buffer))
        return matrix.buffer[tuple(substitute(analyzer.simplify(each), [(row, row - first)]) for each in indices)]

    def _permuted(self, store: Store, value: Expr) -> Buffer:
        """The result's array has an axis for each digit of its layout."""
        digits, coordinates = [], []
        for var, layout in zip(self._at[:3], store.to.layouts, strict=True):
            own = [(stride, tvm.ir.Var("i", dtype_of(var)), extent) for extent, stride in layout]
            coordinates.append((var, flatten([digit for _, digit, _ in own], [extent for _, _, extent in own])))
            digits += own
        axes = [(digit, extent) for _, digit, extent in sorted(digits, key=lambda each: -each[0])]
        return self._result(store, axes, substitute(value, coordinates))

    def _result(self, store: Store, axes: Ranges, value: Expr) -> Buffer:
        buffer = self._array(str(store.to.buffer.name), [extent for _, extent in axes], store.to.dtype)
        self._add(buffer, axes, cast(store.to.dtype, value))
        return buffer

    def _array(self, name: str, shape: Sequence[int], dtype: str) -> Buffer:
        """A schedule finds a block by its name, so no two share one."""
        taken = {"root", *(block.name for block in self.blocks)}
        name = next(new for n in range(len(taken) + 1) if (new := name + f"_{n}" * bool(n)) not in taken)
        return tirx.decl_buffer(
            [tirx.const(extent, dtype_of(self._at.row)) for extent in shape], dtype, name, layout=None
        )

    def _add(self, buffer: Buffer, axes: Ranges, value: Expr, summed: Ranges = (), init: Expr = None) -> None:
        self.blocks.append(Definition(str(buffer.name), buffer, axes, [var for var, _ in axes], value, summed, init))
