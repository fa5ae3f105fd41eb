"""Edge softmax inside the sum that it weights, as a running peak and total, so that no score is stored."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.emit import u32
from tvm_dsm.ir.arithmetic import ceil_div
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr

from ..notation.parser import IndexReduction, Node, children, outermost, walk
from .function import At
from .row_tiles import RowTile, StoreVector, fold_lanes


class SoftmaxTile(RowTile):
    """One row. Its sums are of the terms times `exp(score - peak)`."""

    more_state = 4  # the peak and the total, in a whole vector

    def add(
        self,
        r: Expr,
        cols: Sequence[Expr],
        value: Expr,
        valid: Expr | bool,
        gathered: Mapping[Node, Buffer] | None = None,
    ) -> None:
        function, code, strip, (score, term) = self.function, self.code, self.strip, children(self.reduction.body)
        entry: At = dict(zip(self.product.coordinates, cols, strict=True))
        places = [{**self._place(r, u), **entry} for u in range(strip.repeat)]
        staged = [function.load_vectors(code, term, at, strip.vector) for at in places]
        known: dict[Node, Expr] = {self.product.sparse: value}
        dots = filter(self._is_dot, outermost(score))
        own = function.value(code, score, places[0], known | {each: self._dot(each, places[0], known) for each in dots})
        kept, weight = self._weights(own, function.constant(1), valid)
        for u, (at, vectors) in enumerate(zip(places, staged, strict=True)):
            with function.each_lane(code, strip.vector) as v:
                loaded = known | {access: vector[v] for access, vector in vectors.items()}
                i, more = u * strip.vector + v, function.value(code, term, function.shifted(at, v), loaded)
                total = self.accumulator[i] * kept + more * weight
                code.store(
                    self.accumulator, i, total if valid is True else tirx.Select(valid, total, self.accumulator[i])
                )

    def merge(self, other: Buffer) -> None:
        kept, weight = self._weights(other[self._peak], other[self._peak + 1], True)
        with self.code.loop("i", self._peak, unroll=True) as i:
            self.code.store(self.accumulator, i, self.accumulator[i] * kept + other[i] * weight)

    def finish(self, store_vector: StoreVector | None = None) -> None:
        share = self.code.let("share", self.function.constant(1) / self.accumulator[self._peak + 1])
        self._for_each_sum(lambda total: total * share)
        super().finish(store_vector)

    @property
    def _peak(self) -> int:
        return self.count - self.more_state

    def _clear(self) -> None:
        """The peak starts finite, so that a score of minus infinity has a weight of 0."""
        self._for_each_sum(lambda _: self.function.constant(0))
        lowest = float(np.finfo(self.product.sum_dtype).min)
        for i, value in enumerate((lowest, 0, 0, 0), self._peak):
            self.code.store(self.accumulator, i, self.function.constant(value))

    def _for_each_sum(self, change: Callable[[Expr], Expr]) -> None:
        vector = self.strip.vector
        with self.code.loop("u", self.strip.repeat, unroll=True) as u, self.function.each_lane(self.code, vector) as v:
            self.code.store(self.accumulator, u * vector + v, change(self.accumulator[u * vector + v]))

    def _weights(self, score: Expr, count: Expr, valid: Expr | bool) -> tuple[Expr, Expr]:
        """Takes in `count` terms with this score. One of the two weights is 1, so it needs a single exponential."""
        code, state, one = self.code, self.accumulator, self.function.constant(1)
        score = code.let("score", score if valid is True else tirx.Select(valid, score, state[self._peak]))
        rises, lead = code.let("rises", score > state[self._peak]), tirx.abs(score - state[self._peak])
        less = code.let("less", tirx.exp(-lead))
        # As in NumPy, an infinite score gives NaN.
        whole = tirx.Select(score < self.function.constant(math.inf), one, self.function.constant(math.nan))
        kept, weight = (
            code.let("kept", tirx.Select(rises, less, one)),
            code.let("weight", tirx.Select(rises, whole, less)),
        )
        total = state[self._peak + 1] * kept + count * weight
        code.store(state, self._peak + 1, total if valid is True else tirx.Select(valid, total, state[self._peak + 1]))
        code.store(state, self._peak, tirx.Select(rises, score, state[self._peak]))
        return kept, weight

    def _is_dot(self, node: IndexReduction) -> bool:
        is_innermost = not any(isinstance(each, IndexReduction) for each in walk(node.body))
        return (
            node.op == "sum" and is_innermost and not node.indices[1:] and node.indices[0] not in self.product.varying
        )

    def _dot(self, node: IndexReduction, at: At, known: Mapping[Node, Expr]) -> Expr:
        """The row's lanes each take a part, and all get the total."""
        function, code, (index,), lanes = self.function, self.code, node.indices, self.plan.lanes
        extent = self.product.extents[index]
        vector = math.gcd(extent, self.plan.vector)
        lane = code.thread % lanes if function.architecture else 0  # type: ignore[attr-defined]
        parts, steps = code.registers("parts", vector, self.product.sum_dtype), ceil_div(extent, vector * lanes)
        with function.each_lane(code, vector) as v:
            code.store(parts, v, function.constant(0))
        with code.loop("step", steps, unroll=steps <= 8) as step:
            first = cast("int32", (step * lanes + lane) * vector)
            with code.when(extent % (vector * lanes) == 0 or first < extent):
                staged = function.load_vectors(code, node.body, {**at, index: first}, vector, along=index)
                with function.each_lane(code, vector) as v:
                    loaded = {**known, **{access: each[v] for access, each in staged.items()}}
                    code.store(parts, v, parts[v] + function.value(code, node.body, {**at, index: first + v}, loaded))
        total = code.let("dot", fold_lanes(function, code, parts))
        for distance in (n for n in (16, 8, 4, 2, 1) if n < lanes):
            # Only these lanes: the warp's other rows have other lengths.
            ours = u32((1 << lanes) - 1) << u32(code.thread % 32 - lane)  # type: ignore[attr-defined]
            total = code.let("dot", total + T.tvm_warp_shuffle_xor(ours, total, distance, 32, 32))
        return total
