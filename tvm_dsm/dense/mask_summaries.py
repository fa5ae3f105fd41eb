"""Gives a mask that is an array a band, by one pass over it that serves every head of every layer."""

import functools
import math
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import tirx

from ..ir.definitions import Definition
from ..ir.expressions import cast, dtype_of, flat_index, flatten, is_float, replaced, substitute, unflatten, with_loads
from ..ir.graph import Graph
from ..ir.layouts import analyzer_for, from_digits, in_digits, with_simple_indices
from ..ir.loops import Buffer, Expr, contains, find, uses
from ..ir.masks import HIDDEN, Mask
from ..ir.operands import Matrix
from ..ir.row_states import Fold
from ..ir.stages import Contraction, Coordinates, RowStage, Stage, StageGraph, Store
from .attention import Attention, attention_into
from .recognition.cutting import in_order
from .recognition.rows import read_rows

_ONE_TILE, _EXACT = 128, 1 << 24  # of keys; a summary counts them in float32
_COMPARISONS = tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE


@dataclass(frozen=True, eq=False)
class _ArrayMask:
    sees: Expr
    is_plain: Expr
    plain: Expr
    """The score where the mask leaves it as it is."""


def with_mask_summaries(graph: StageGraph) -> StageGraph:
    stages, summaries = list(graph.stages), list[tuple[list[Expr], RowStage]]()
    for attention in filter(None, (attention_into(graph, each) for each in graph.contractions)):
        scores, at = attention.scores, attention.scores.at
        mask = _array_mask(scores) if _ONE_TILE < scores.cols < _EXACT else None
        if not (mask and (rows := _distinct_rows(scores, mask))):
            continue
        count, own_row, source = rows
        analyzer = analyzer_for([(at.row, count), (at.col, scores.cols)])
        tests = [with_simple_indices(substitute(each, source), analyzer) for each in (mask.sees, mask.is_plain)]
        key = [tirx.const(count), tirx.const(scores.cols), *tests]
        if not (summary := next((each for known, each in summaries if tvm_ffi.structural_equal(known, key)), None)):
            summaries.append((key, summary := _summary(at, count, scores.cols, *tests)))
            stages.insert(0, summary)
        first, end, holes = (each[own_row] for each in summary.writes)
        bounds = tirx.LE(cast(dtype_of(at.col), first), at.col), tirx.LT(at.col, cast(dtype_of(at.col), end))
        score = Mask(bounds, tirx.Select(holes > 0, scores.stores[0].value, mask.plain), -math.inf).score
        changed = dict[Stage, Stage](
            zip((attention.dots, attention.softmax), _with_score(attention, score), strict=True)
        )
        stages = [changed.get(each, each) for each in stages]
    return replace(graph, stages=in_order(stages)) if summaries else graph


def _array_mask(scores: Contraction) -> _ArrayMask | None:
    score = scores.stores[0].value

    def is_array(value: Expr) -> bool:
        is_read = any(uses(each, scores.at.col) for each in find(value, tvm.ir.TensorLoad))
        return is_read and not uses(value, scores.sums[0])

    def is_real(value: Expr) -> bool:
        return not (find(value, tvm.ir.TensorLoad) or any(uses(value, each) for each in scores.at))

    if mask := Mask.of(score):
        sees = functools.reduce(tirx.And, mask.conditions)
        return _ArrayMask(sees, sees, mask.shown) if is_array(sees) and is_real(mask.shown) else None
    for plain, bias in ((score.a, score.b), (score.b, score.a)) if isinstance(score, tirx.Add) else ():
        if is_array(bias) and is_real(plain):
            return _ArrayMask(tirx.Not(bias <= HIDDEN), tirx.EQ(bias, tirx.const(0, dtype_of(bias))), plain)
    return None


def _distinct_rows(scores: Contraction, mask: _ArrayMask) -> tuple[int, Expr, list[tuple[Expr, Expr]]] | None:
    """How many the mask has, the one that a row of scores has, and the coordinates of scores that have one.

    None if no two rows of scores share one.
    """
    at, indices = scores.at, list[Expr]()

    def note_load(load: Expr) -> Expr:
        indices.append(flat_index(load.source, load.indices))
        return tvm.ir.Var("loaded", dtype_of(load))

    def note_comparison(node: Expr) -> Expr:
        if is_float(dtype_of(node.a)):
            return node
        loaded = [(var, 1) for var in find(node, tvm.ir.Var) if not contains(at, var)]
        indices.extend(cast("int64", substitute(each, loaded)) for each in (node.a, node.b))
        return tvm.ir.Var("compared", "bool")

    if any(find(list(load.indices), tvm.ir.TensorLoad) for load in find(mask.sees, tvm.ir.TensorLoad)):
        return None
    rest = tvm_ffi.structural_map(with_loads(mask.sees, note_load), [(each, note_comparison) for each in _COMPARISONS])
    ranges = [(at.batch, scores.batch), (at.row, scores.rows), (at.col, scores.cols)]
    if any(uses(rest, each) for each in at[:2]) or not (found := in_digits(indices, ranges)):
        return None
    digits, forms = found
    kept = [each for i, each in enumerate(digits) if not each.axis.same_as(at.col) and any(form[i] for form in forms)]
    extents, zero = [each.extent for each in kept], cast(dtype_of(at.row), 0)
    own_row = zero + flatten([each.axis // each.place % each.extent for each in kept], extents)
    source = [(axis, zero + from_digits(axis, zip(kept, unflatten(at.row, extents), strict=True))) for axis in at[:2]]
    return (math.prod(extents), own_row, source) if math.prod(extents) < scores.batch * scores.rows else None


def _summary(at: Coordinates, rows: int, cols: int, sees: Expr, is_plain: Expr) -> RowStage:
    """For each row: the first column that it sees, the end of them, and how many between those are not plain.

    A row that sees nothing gets all the columns, and so has its scores as they were.
    """
    blocks, place = list[Definition](), cast("float32", at.col)

    def number(value: float) -> Expr:
        return tirx.const(value, "float32")

    def array(name: str) -> Buffer:
        return tirx.decl_buffer([cast(dtype_of(at.row), rows)], "float32", name, layout=None)

    def reduced(name: str, combine: type, start: int, condition: Expr, term: Expr) -> Expr:
        total = array(name)[at.row]
        update = combine(total, tirx.Select(condition, term, number(start)))
        blocks.append(
            Definition(name, total.source, [(at.row, rows)], [at.row], update, [(at.col, cols)], number(start))
        )
        return total

    first, end = reduced("first_seen", tirx.Min, cols, sees, place), reduced("end_seen", tirx.Max, 0, sees, place + 1)
    plain = reduced("plain", tirx.Add, 0, is_plain, number(1))
    values = {"mask_first": (first, 0), "mask_end": (end, cols), "mask_holes": (end - first - plain, cols)}
    results = [
        Definition(name, array(name), [(at.row, rows)], [at.row], tirx.Select(first < end, value, number(blind)))
        for name, (value, blind) in values.items()
    ]
    sources = [each.source for each in find(sees, tvm.ir.TensorLoad)]
    graph = Graph([*sources, *(each.buffer for each in results)], [*blocks, *results])
    return read_rows(graph, results, [*blocks, *results], set(graph.params).__contains__, at)


def _with_score(attention: Attention, score: Expr) -> tuple[Stage, Stage]:
    """The product with this as its result, and the softmax of that."""
    dots, softmax, at = attention.dots, attention.softmax, attention.dots.at
    shape = [cast(dtype_of(at.row), each) for each in (softmax.rows, softmax.cols)]
    array = tirx.decl_buffer(shape, "float32", "scores", layout=None)
    batch = ((dots.batch, dots.rows * dots.cols),) * (dots.batch > 1)

    def of_array(value: Expr) -> Expr:
        return replaced(value, attention.score, array[at.row, at.col])

    passes = []
    for each in softmax.reductions:
        assert isinstance(each.state, Fold)
        reduction = replace(each.reduction, update=of_array(each.reduction.update))
        passes.append(replace(each, reduction=reduction, state=replace(each.state, term=of_array(each.value))))
    product = replace(dots, stores=(Store(Matrix(array, dots.rows, dots.cols, dots.cols, batch=batch), score),))
    return product, replace(
        softmax, passes=tuple(passes), stores=tuple(each.mapped(of_array) for each in softmax.stores)
    )
