"""Attention: a chain whose hidden layer is a softmax of the first product's rows."""

import functools
from dataclasses import dataclass, replace

import tvm
from tvm import tirx
from tvm_ffi import structural_equal

from ..ir.expressions import cast, dtype_of, flat_index, substitute, with_loads
from ..ir.layouts import linear_form
from ..ir.loops import Expr, contains, find
from ..ir.masks import Band, band_of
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
    """Where its maximum starts."""

    @functools.cached_property
    def scores(self) -> Contraction:
        """The first product, with all the work up to the softmax as its epilogue."""
        (store,), at, made = self.dots.stores, self.dots.at, self.dots.writes[0]
        score = substitute(self.score, [(at.row, at.batch * self.dots.rows + at.row)])
        value = with_loads(score, lambda load: cast(dtype_of(made), store.value) if load.source.same_as(made) else load)
        assert isinstance(self.mix.x, Matrix)
        return replace(self.dots, stores=(Store(self.mix.x, value),))

    @property
    def band(self) -> Band | None:
        return band_of(self.scores)


def attention_into(graph: StageGraph, mix: Contraction) -> Attention | None:
    """If this product takes a softmax of another's rows, and nothing else needs the scores or the weights."""
    softmax = graph.row_source_of(mix)
    if not isinstance(softmax, RowStage) or not (peak := _peak_of(softmax)):
        return None
    for dots in graph.contractions:
        is_plain = all(len(each.weights) == 1 and not isinstance(each.weights[0], Stack) for each in (dots, mix))
        is_private = len(dots.writes) == 1 and graph.only_reader(dots.writes[0]) is softmax
        fits = (dots.batch, dots.rows) == (mix.batch, mix.rows) and dots.depth <= _DEEPEST
        if is_plain and is_private and fits and _in_place(dots, softmax):
            return Attention(dots, softmax, mix, peak.term, peak.start)
    return None


def attention_of(graph: StageGraph) -> Attention | None:
    """The one that ends the graph."""
    return attention_into(graph, graph.contractions[-1]) if graph.contractions[1:] else None


def _peak_of(stage: RowStage) -> Fold | None:
    """Its maximum, if the stage is `exp(score - peak) / total`."""
    if len(stage.passes) != 2 or len(stage.reductions) != 2:
        return None
    first, second = stage.reductions
    peak, total = first.state, second.state
    if not (isinstance(peak, Fold) and isinstance(total, Fold)):
        return None
    if (peak.combine, total.combine, total.start, dtype_of(peak.term)) != (tirx.Max, tirx.Add, 0, "float32"):
        return None
    power, (store,) = tirx.exp(tirx.Sub(peak.term, first.var)), stage.stores
    shares = tirx.Div(power, second.var), tirx.Mul(power, tirx.Div(tirx.const(1, "float32"), second.var))
    is_share = any(structural_equal(cast(store.to.dtype, store.value), cast(store.to.dtype, each)) for each in shares)
    return peak if is_share and structural_equal(total.term, power) else None


def _in_place(dots: Contraction, softmax: RowStage) -> bool:
    """Whether each score reads only the product's element of the same row and column."""
    made, at, rows, cols = dots.stores[0].to, dots.at, dots.rows, dots.cols
    loads = (load for value in softmax.values for load in find(value, tvm.ir.TensorLoad))
    offsets = (flat_index(each.source, each.indices) for each in loads if contains(dots.writes, each.source))
    ranges = [(at.row, softmax.rows), (at.col, cols)]
    is_same = cols == softmax.cols and in_row_order(made, dots.batch, rows, cols)
    return is_same and all(linear_form(each - at.row * cols - at.col, ranges) == [0, 0, 0] for each in offsets)
