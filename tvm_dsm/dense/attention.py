"""Attention: a chain whose hidden layer is a softmax of the first product's rows."""

import functools
import math
from dataclasses import dataclass, replace

import tvm
from tvm import tirx
from tvm_ffi import structural_equal

from ..ir.expressions import cast, dtype_of, flat_index, substitute, with_loads
from ..ir.layouts import analyzer_for, linear_form, with_simple_indices
from ..ir.loops import Expr, contains, find
from ..ir.masks import Band, Mask, band_of
from ..ir.operands import Matrix, Stack, in_row_order
from ..ir.row_states import Fold
from ..ir.stages import Contraction, RowStage, StageGraph, Store

_DEEPEST = 512  # of a head, whose queries stay in shared memory


@dataclass(frozen=True, eq=False)
class Attention:
    dots: Contraction
    softmax: RowStage
    mix: Contraction
    score: Expr
    """What the softmax is of, in its own coordinates."""
    least_peak: float
    least_total: float
    """With 1, a row of -inf gives zeros, as PyTorch's does."""

    @functools.cached_property
    def scores(self) -> Contraction:
        """The first product, with all the work up to the softmax as its epilogue."""
        (store,), at, made = self.dots.stores, self.dots.at, self.dots.writes[0]
        score = substitute(self.score, [(at.row, at.batch * self.dots.rows + at.row)])
        analyzer = analyzer_for([(at.batch, self.dots.batch), (at.row, self.dots.rows), (at.col, self.dots.cols)])

        score = with_loads(score, lambda load: cast(dtype_of(made), store.value) if load.source.same_as(made) else load)
        score = with_simple_indices(score, analyzer)
        if (mask := Mask.of(score)) and mask.hidden == -math.inf:  # as a choice, it also stops a NaN that it hides
            score = mask.score
        assert isinstance(self.mix.x, Matrix)
        return replace(self.dots, stores=(Store(self.mix.x, score),))

    @functools.cached_property
    def band(self) -> Band | None:
        return band_of(self.scores)


def attention_into(graph: StageGraph, mix: Contraction) -> Attention | None:
    """If this product takes a softmax of another's rows, and nothing else needs the scores or the weights."""
    softmax = graph.row_source_of(mix)
    if not isinstance(softmax, RowStage) or not (found := _read_softmax(softmax)):
        return None
    for dots in filter(None, map(graph.writer_of, softmax.reads)):
        if not isinstance(dots, Contraction) or not dots.has_one_plain_result:
            continue
        is_plain = all(len(each.weights) == 1 and not isinstance(each.weights[0], Stack) for each in (dots, mix))
        is_plain &= not (dots.needs_own_kernel or mix.needs_own_kernel)
        fits = (dots.batch, dots.rows) == (mix.batch, mix.rows) and dots.depth <= _DEEPEST and mix.has_one_plain_result
        if is_plain and fits and graph.only_reader(dots.writes[0]) is softmax and _in_place(dots, softmax):
            return Attention(dots, softmax, mix, *found)
    return None


@functools.lru_cache(maxsize=8)
def attention_of(graph: StageGraph) -> Attention | None:
    """The one that ends the graph."""
    return attention_into(graph, graph.contractions[-1]) if graph.contractions[1:] else None


def _read_softmax(stage: RowStage) -> tuple[Expr, float, float] | None:
    """The score, the least peak and the least total, if the stage is `exp(score - peak) / total`."""
    if len(stage.passes) != 2 or len(stage.reductions) != 2:
        return None
    first, second = stage.reductions
    peak, total, (store,) = first.state, second.state, stage.stores
    if not (isinstance(peak, Fold) and isinstance(total, Fold)):
        return None
    if (peak.combine, total.combine, total.start, dtype_of(peak.term)) != (tirx.Max, tirx.Add, 0, "float32"):
        return None
    (highest, least_peak), (divisor, least_total) = (_floored(each.var, store.value) for each in (first, second))
    power = tirx.exp(tirx.Sub(peak.term, highest))
    shares = tirx.Div(power, divisor), tirx.Mul(power, tirx.Div(tirx.const(1, "float32"), divisor))
    is_share = any(structural_equal(cast(store.to.dtype, store.value), cast(store.to.dtype, each)) for each in shares)
    is_softmax = is_share and structural_equal(total.term, power)
    return (peak.term, max(peak.start, least_peak), least_total) if is_softmax else None


def _floored(var: Expr, value: Expr) -> tuple[Expr, float]:
    """How the value uses the variable: as the larger of it and a constant, or as it is."""
    floors = (each for each in find(value, tirx.Max) if each.a.same_as(var) and isinstance(each.b, tirx.FloatImm))
    return next(((each, each.b.value) for each in floors), (var, -math.inf))


def _in_place(dots: Contraction, softmax: RowStage) -> bool:
    """Whether each score reads only the product's element of the same row and column."""
    made, at, rows, cols = dots.stores[0].to, dots.at, dots.rows, dots.cols
    loads = (load for value in softmax.values for load in find(value, tvm.ir.TensorLoad))
    offsets = (flat_index(each.source, each.indices) for each in loads if contains(dots.writes, each.source))
    ranges = [(at.row, softmax.rows), (at.col, cols)]
    is_same = cols == softmax.cols and in_row_order(made, dots.batch, rows, cols)
    return is_same and all(linear_form(each - at.row * cols - at.col, ranges) == [0, 0, 0] for each in offsets)
