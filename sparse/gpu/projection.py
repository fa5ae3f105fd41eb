"""A graph layer's second half: a CTA's aggregated rows pass through shared memory into a product with the weights."""

import math
from collections.abc import Iterator

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import all_of, equal, u32
from tvm_dsm.codegen.sm90.mainloop import PTX_TYPES
from tvm_dsm.codegen.sm90.runs import pack_pair
from tvm_dsm.ir.arithmetic import ceil_div
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr

from ..codegen.function import Function
from ..codegen.row_tiles import RowTile
from ..formats.plan import WARP, SparsePlan, projected_bytes
from ..notation.parser import Node
from .tensor_cores import load_words, multiply, right_operand


class ProjectedRows:
    """A warp takes 16 rows and 8 vectors of columns at a time, which its lanes hold as those of a `WarpTile` do."""

    def __init__(self, function: Function, cta: Cta, plan: SparsePlan) -> None:
        """Make it before any part takes shared memory."""
        assert function.product.projection
        self._function, self._cta, self._projection = function, cta, function.product.projection
        self._product, self._vector = function.product, 16 // function.product.itemsize
        self._pitch, most = projected_bytes(function.product), plan.threads // plan.lanes
        self._memory, self._numbers = cta.allocate(most * self._pitch, 16), cta.allocate(4 * most, 16)

    def finish(self, work: RowTile, is_real: Expr, leads: Expr | bool) -> None:
        """Every thread of the CTA calls it. Those that `lead` have whole sums of their rows."""
        cta, group = self._cta, work.plan.lanes * work.plan.sharers
        with cta.when(leads):
            self._put(work, cta.thread // group, is_real)
        cta.do(T.cuda.cta_sync())
        rows, warps = work.plan.threads // group, work.plan.threads // WARP
        strips = ceil_div(self._product.extents[self._projection.index], 8 * self._vector)
        with cta.loop("turn", cast("int32", ceil_div(count := ceil_div(rows, 16) * strips, warps))) as turn:
            task = cta.let("task", turn * warps + cta.warp)
            with cta.when(task < count):
                own = [task // strips * 16 + cta.lane // 4 + half for half in (0, 8)]
                first = cta.let("first", task % strips * 8 * self._vector)
                sums = self._multiplied([tirx.min(each, rows - 1) for each in own], first)
                for half, row in enumerate(own):
                    with cta.when(row < rows):
                        self._store(sums, half, row, first + cta.lane % 4 * 2 * self._vector)

    def _put(self, work: RowTile, row: Expr, is_real: Expr) -> None:
        cta, strip, dtype = self._cta, work.strip, self._product.dtype
        with cta.when(equal(cta.thread % work.plan.lanes, 0)):
            cta.ptx("st.shared.s32", u32(self._numbers + 4 * row), tirx.Select(is_real, work.rows[0], -1))
        for u in range(strip.repeat):
            with cta.when((col := strip.first + u * strip.step) < self._product.width):
                values, words = cta.registers("values", strip.vector), cta.registers("words", 4, "uint32")
                for v, at, known in work.results(0, u, self._projection.left):
                    cta.store(values, v, self._function.value(cta, self._projection.left, at, known))
                for i in range(4):
                    if dtype in PTX_TYPES:
                        pack_pair(cta, words[i], values[2 * i], values[2 * i + 1], dtype)
                    else:
                        cta.store(words, i, tirx.reinterpret("uint32", values[i]))
                cta.ptx("st.shared.v4.b32", self._address(row, col), *(words[i] for i in range(4)))

    def _multiplied(self, rows: list[Expr], first: Expr) -> Buffer:
        cta, vector, sums = self._cta, self._vector, self._cta.registers("products", 4 * self._vector)
        with cta.loop("i", 4 * vector, unroll=True) as i:
            cta.store(sums, i, 0)
        steps = self._product.width // (2 * vector)
        together = math.gcd(steps, self._function.plan.unroll, 4)  # their weights are in flight at once
        with cta.loop_of(tirx.ForKind.SERIAL, "step", cast("int32", steps // together)) as step:
            terms = [(step * together + i) * 2 * vector + cta.lane % 4 * (vector // 2) for i in range(together)]
            for term, rights in [(term, self._weights(term, first + cta.lane // 4 * vector)) for term in terms]:
                left = cta.registers("left", 4, "uint32")
                for half, row in enumerate(rows):
                    cta.ptx("ld.shared.v2.b32", left[half], left[2 + half], self._address(row, term))
                for q, right in enumerate(rights):
                    places = [n * vector + q for n in range(4)]
                    multiply(cta, self._function, sums, places, [left[i] for i in range(4)], right)
        return sums

    def _weights(self, term: Expr, col: Expr) -> Iterator[list[Expr]]:
        """It starts the loads of a lane's terms and vector of columns. Each item is then one mma's right operand."""
        cta, vector, last = self._cta, self._vector, self._product.extents[self._projection.index] - self._vector
        words, col = cta.registers("weights", 2 * vector, "uint32"), tirx.min(col, last)
        if self._projection.weights.indices[-1] == self._projection.index:
            for i in range(vector // 2):
                load_words(cta, words, i, self._weight(term + i, col))
            return (right_operand(cta, words, q, vector) for q in range(vector))
        for q in range(vector):
            cta.ptx("ld.global.v2.b32", words[2 * q], words[2 * q + 1], T.address_of(self._weight(term, col + q)))
        return ([words[2 * q], words[2 * q + 1]] for q in range(vector))

    def _store(self, sums: Buffer, half: int, own: Expr, first: Expr) -> None:
        function, cta, product, vector = self._function, self._cta, self._product, self._vector
        (index, node), row = (self._projection.index, self._projection.sum), cta.registers("row", 1, "int32")
        cta.ptx("ld.shared.s32", row[0], u32(self._numbers + 4 * own))
        for u in range(2):
            with cta.when(all_of(row[0] >= 0, (col := first + u * vector) < product.extents[index])):
                at, start = {product.row_indices[0]: row[0], index: col}, (2 * half + u) * vector
                if product.dtype not in PTX_TYPES:
                    self._mend(sums, start, own, col)
                staged = function.load_vectors(cta, product.value, at, vector, skip=node, along=index)
                result = cta.registers("result", vector, product.dtype)
                with function.each_lane(cta, vector) as v:
                    known: dict[Node, Expr] = {node: sums[start + v], **{x: each[v] for x, each in staged.items()}}
                    cta.store(result, v, function.output(cta, {**at, index: col + v}, known))
                function.store_vector(cta, result, function.offset(product.output.indices, at))

    def _mend(self, sums: Buffer, start: int, row: Expr, col: Expr) -> None:
        """Split into TF32 numbers, an infinity gives NaN. Such sums are done again a term at a time."""
        cta, places, term = self._cta, range(start, start + self._vector), self._cta.registers("term", 1)
        with cta.when(tirx.isnan(sum((sums[i] for i in places[1:]), sums[start]))):
            for i in places:
                cta.store(sums, i, 0)
            with cta.loop_of(tirx.ForKind.SERIAL, "f", cast("int32", self._product.width)) as f:
                cta.ptx("ld.shared.f32", term[0], self._address(row, f))
                for i in places:
                    cta.store(sums, i, sums[i] + term[0] * self._weight(f, col + (i - start)))

    def _weight(self, term: Expr, col: Expr) -> Expr:
        at = {self._product.lane_index: term, self._projection.index: col}
        return self._function.element(self._projection.weights, at)

    def _address(self, row: Expr, term: Expr) -> Expr:
        return u32(self._memory + row * self._pitch + term * self._product.itemsize)
