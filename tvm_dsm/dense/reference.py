"""The results of a graph of stages in float64, straight from their definitions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from ..ir.definitions import Scatter, in_range, shape_of, size_of
from ..ir.expressions import BINARY, HALVES, dtype_of, evaluate, numpy_dtype
from ..ir.heads import Partner
from ..ir.loops import Buffer, contains
from ..ir.operands import Matrix
from ..ir.patches import Patches
from ..ir.stages import Contraction, Reduced, RowStage, StageGraph, Store
from .attention import Attention, attention_of

_ROWS_AT_ONCE = 1024
_MOST_SCORES = 1 << 23

Values = dict[Any, np.ndarray]


def reference(graph: StageGraph, arrays: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    """`arrays` has one for each parameter. Only the outputs are not rounded as the program says.

    Long attention has a sample of its rows, and NaN in the others.
    """
    values: Values = dict(zip(graph.params, arrays, strict=True))
    exact: dict[Buffer, np.ndarray] = {}
    attention = attention_of(graph)
    sampled = attention if attention and size_of(attention.softmax.writes[0]) > _MOST_SCORES else None
    for stage in graph.stages[:-3] if sampled else graph.stages:
        assert isinstance(stage, Contraction | RowStage)
        own = values | (_sums(stage, values) if isinstance(stage, Contraction) else _passes(stage, values))
        for store in stage.stores:
            result = _stored(stage, store, own)
            exact[store.buffer] = result = _scattered(store.scatter, result, values) if store.scatter else result
            with np.errstate(over="ignore"):
                values[store.buffer] = result.astype(numpy_dtype(store.to.dtype))
    if sampled:
        exact[sampled.mix.writes[0]] = _some_rows(sampled, values)
    return {i: exact[param] for i, param in enumerate(graph.params) if contains(graph.outputs, param)}


def _some_rows(attention: Attention, values: Values) -> np.ndarray:
    dots, mix, batch = attention.scores, attention.mix, range(attention.mix.batch)
    assert isinstance(dots.x, Matrix)
    drawn = np.random.default_rng(0).integers(dots.rows, size=_MOST_SCORES // (dots.batch * dots.cols))
    rows = np.union1d(drawn, [0, dots.rows - 1])
    sums = _product(_view(dots.x, values)[:, rows].astype(np.float64), dots.weights[0].parts[0], batch, values)
    at = dict(zip(dots.at[:3], np.ix_(np.arange(dots.batch), rows, np.arange(dots.cols)), strict=True))
    scores = evaluate(dots.stores[0].value, values | at | {dots.sums[0]: sums})
    with np.errstate(all="ignore"):
        powers = np.exp(scores - scores.max(2, keepdims=True, initial=attention.least_peak))
        weights = powers / np.maximum(powers.sum(2, keepdims=True), attention.least_total)
    rounded = weights.astype(numpy_dtype(mix.x.dtype)).astype(np.float64)
    mixed = np.zeros((mix.batch, mix.rows, mix.cols))
    mixed[:, rows] = _product(rounded, mix.weights[0].parts[0], batch, values)
    return _stored(mix, mix.stores[0], values | {mix.sums[0]: mixed}, np.isin(range(mix.rows), rows)[:, None])


def _sums(stage: Contraction, values: Values) -> Values:
    if isinstance(stage.x, Patches):
        x = stage.x.of(values[stage.x.buffer].astype(np.float64))[None]
    elif stage.x.decoding:
        x = _decoded(stage.x, range(stage.batch), range(stage.rows), values)
    else:
        x = _view(stage.x, values).astype(np.float64)
    return {
        var: np.concatenate(
            [
                _routed(x, part, values) if part.routes else _product(x, part, range(stage.batch), values)
                for part in weights.parts
            ],
            -1,
        )
        for var, weights in zip(stage.sums, stage.weights, strict=True)
    }


def _passes(stage: RowStage, values: Values) -> Values:
    known = values | {stage.at.row: np.arange(stage.rows)[:, None], stage.at.col: np.arange(stage.cols)}
    for each in stage.passes:
        known[each.var] = _reduced(stage, each, known) if isinstance(each, Reduced) else evaluate(each.value, known)
    return known


def _reduced(stage: RowStage, reduced: Reduced, known: Values) -> np.ndarray:
    """From the block's own update, and not from the row state that the kernel runs."""
    reduction, total = reduced.reduction, evaluate(reduced.reduction.init, {})
    for kind, function in ((tirx.Add, np.sum), (tirx.Max, np.max), (tirx.Min, np.min)):
        if (term := reduction.term(kind)) is not None:
            terms = np.broadcast_to(evaluate(term, known), (stage.rows, stage.cols))
            return BINARY[kind](total, function(terms, axis=1, keepdims=True))
    wide = [each.var for each in stage.passes if each.var in known and known[each.var].shape[-1:] == (stage.cols,)]
    for col in range(stage.cols):
        here = {var: known[var][..., col : col + 1] for var in (stage.at.col, *wide)}
        total = evaluate(reduction.update, known | here | {reduction.total: total})
    return total


def _stored(stage: Contraction | RowStage, store: Store, values: Values, known: Any = True) -> np.ndarray:
    to, expr = store.to, store.value
    at = np.ix_(np.arange(stage.batch if isinstance(stage, Contraction) else 1), np.arange(to.rows), np.arange(to.cols))
    values = values | dict(zip(stage.at[:3], at, strict=True))
    if isinstance(stage, Contraction):
        values |= {var: values[var][..., store.first_col : store.first_col + to.cols] for var in stage.sums}
    for each in store.heads.taken:
        value = np.broadcast_to(evaluate(each.value, values), [axis.size for axis in at])
        if isinstance(each, Partner):
            values[each.var] = np.take_along_axis(values[stage.sums[0]], (at[2] + value) % to.cols, 2)  # type: ignore[union-attr]
        else:
            values[each.var] = (
                value.reshape(*value.shape[:2], -1, store.heads.width).sum(3).repeat(store.heads.width, 2)
            )
    expr = expr.value if isinstance(expr, tirx.Cast) and dtype_of(expr) in HALVES else expr
    digits = [digit for layout in to.layouts for digit in layout]
    result = np.empty(size_of(to.buffer))
    view = np.lib.stride_tricks.as_strided(result, [n for n, _ in digits], [8 * stride for _, stride in digits])
    value = np.where(known, evaluate(expr, values), np.nan)
    view[...] = np.broadcast_to(value, [each.size for each in at]).reshape(view.shape)
    return result.reshape(shape_of(to.buffer))


def _scattered(scatter: Scatter, source: np.ndarray, values: Values) -> np.ndarray:
    shape, result = [extent for _, extent in scatter.axes], values[scatter.buffer].astype(np.float64)
    values = values | dict(zip((var for var, _ in scatter.axes), np.indices(shape, sparse=True), strict=True))
    conditions = (in_range(scatter.buffer, scatter.indices), *scatter.indices)
    inside, *indices = (np.broadcast_to(evaluate(each, values), shape) for each in conditions)
    result[tuple(each[inside.astype(bool)] for each in indices)] = source.reshape(shape)[inside.astype(bool)]
    return result


def _view(matrix: Matrix, values: Values) -> np.ndarray:
    if matrix.pages:
        at = [tvm.ir.Var("i", dtype_of(matrix.pages.batch)) for _ in range(3)]
        grid = np.indices((matrix.distinct, matrix.rows, matrix.cols), sparse=True)
        places = evaluate(matrix.index(*at), values | dict(zip(at, grid, strict=True)))
        return np.take(values[matrix.buffer], np.broadcast_to(places, (matrix.distinct, matrix.rows, matrix.cols)))
    flat = np.ascontiguousarray(values[matrix.buffer]).reshape(-1)[matrix.offset :]
    extents, strides = zip(
        *matrix.batch, (matrix.rows, matrix.row_stride), (matrix.cols, matrix.col_stride), strict=True
    )
    whole = np.ndarray(extents, flat.dtype, flat.view(np.uint8), strides=[each * flat.itemsize for each in strides])
    return whole.reshape(-1, matrix.rows, matrix.cols)


def _decoded(matrix: Matrix, batch: range, rows: range, values: Values) -> np.ndarray:
    assert matrix.decoding
    at = dict(zip(matrix.decoding.at, np.ix_(batch, rows, range(matrix.cols)), strict=True))
    return evaluate(matrix.decoding.value, values | at)


def _routed(x: np.ndarray, weights: Matrix, values: Values) -> np.ndarray:
    assert weights.routes
    routes, sums = weights.routes, np.zeros((1, x.shape[1], weights.rows))
    choices = np.broadcast_to(evaluate(routes.choice, values | {routes.row: np.arange(x.shape[1])}), x.shape[1])
    for each in np.intersect1d(choices, range(routes.count)):
        sums[:, choices == each] = _product(x[:, choices == each], weights, range(each, each + 1), values)
    return sums


def _product(x: np.ndarray, weights: Matrix, batch: range, values: Values) -> np.ndarray:
    """In pieces, as the weights of a large layer take gigabytes in float64."""
    pieces = [range(weights.rows)[i : i + _ROWS_AT_ONCE] for i in range(0, weights.rows, _ROWS_AT_ONCE)]
    with np.errstate(all="ignore"):
        if weights.decoding:
            parts = (_decoded(weights, batch, rows, values) for rows in pieces)
        else:
            stored = _view(weights, values)[batch.start : batch.stop]
            # A table is several times faster than NumPy's conversion.
            wide = np.arange(1 << 16, dtype=np.uint16).view(stored.dtype).astype(np.float64)
            parts = (wide[stored[:, rows.start : rows.stop].view(np.uint16)] for rows in pieces)
        return np.concatenate([x @ each.swapaxes(1, 2) for each in parts], -1)
