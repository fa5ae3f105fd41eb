"""A warp's work where each entry has an output, as in SDDMM: all the dot products of a block, on tensor cores."""

from tvm import tirx

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import all_of
from tvm_dsm.ir.loops import Buffer, Expr

from ..codegen.function import At, Function
from ..formats.plan import WARP, dot_operands
from ..notation.parser import Access, Node
from .tensor_cores import load_words, multiply


class SampledBlock:
    """A tile's rows against `8 * repeat` of the columns that they use. Products with no entry are thrown away.

    A sum's order is free, so each lane loads 16 bytes of a row, and two instructions take half of them each.
    """

    def __init__(self, function: Function, cta: Cta, block: Expr, batch: Expr) -> None:
        """Loads only the packed matrix, which no other launch writes."""
        self._function, self._cta, self._product, self._plan = function, cta, function.product, function.plan
        self._block, self._batch = block, function.unflatten(batch, self._product.batch_indices)
        self._tile = cta.let("tile", self._at("tile", block))
        self._fragments = [(m, n) for m in range(self._plan.rows // 16) for n in range(self._plan.repeat)]
        self._rows = [cta.let("row", self._row(8 * i + cta.lane // 4)) for i in range(self._plan.rows // 8)]
        self._cols = [cta.let("col", self._col(8 * i + cta.lane // 4)) for i in range(self._plan.repeat)]
        self._accumulator = cta.registers("sums", 4 * len(self._fragments))

    def reduce(self) -> None:
        cta, operands, span = self._cta, dot_operands(self._product), 4 * self._plan.vector
        assert operands is not None
        with cta.loop("i", 4 * len(self._fragments), unroll=True) as i:
            cta.store(self._accumulator, i, 0)
        with cta.loop_of(
            tirx.ForKind.SERIAL, "round", tirx.const(self._product.width // span // self._plan.unroll)
        ) as turn:
            loaded = []
            for ahead in range(self._plan.unroll):
                term = (turn * self._plan.unroll + ahead) * span + cta.lane % 4 * self._plan.vector
                left = self._load(operands[0], self._product.row_indices[0], self._rows, term)
                loaded.append((left, self._load(operands[1], self._product.col_indices[0], self._cols, term)))
            for (left, right), word in ((pair, word) for pair in loaded for word in (0, 2)):
                for f, (m, n) in enumerate(self._fragments):
                    a = [left[4 * (2 * m + half) + word + later] for later in (0, 1) for half in (0, 1)]
                    b = [right[4 * n + word + later] for later in (0, 1)]
                    multiply(cta, self._function, self._accumulator, range(4 * f, 4 * f + 4), a, b)

    def finish(self) -> None:
        function, cta, product = self._function, self._cta, self._product
        count = 4 * len(self._fragments)
        positions = cta.registers("positions", count, "int32")
        with cta.loop("i", count, unroll=True) as i:
            cta.store(positions, i, self._at("positions", (self._block * count + i) * WARP + cta.lane))
        values = cta.registers("values", count, product.dtype)
        with cta.loop("i", count, unroll=True) as i:
            cta.store(values, i, function.values[function.number("values") + tirx.max(positions[i], 0)])
        has_nan = tirx.isnan(sum((self._accumulator[i] for i in range(1, count)), self._accumulator[0]))
        # Splitting an infinity into two TF32 numbers gives NaN, so a thread that has one starts again without them.
        with cta.when(all_of(product.dtype == "float32", has_nan)):
            with cta.loop_of(tirx.ForKind.SERIAL, "i", tirx.const(count)) as i:
                position = cta.let("position", self._at("positions", (self._block * count + i) * WARP + cta.lane))
                with cta.when(position >= 0):
                    stored = function.values[function.number("values") + position]
                    function.store_entry(cta, self._place(i, position), {product.sparse: stored})
            with cta.loop("i", count, unroll=True) as i:
                cta.store(positions, i, -1)
        with cta.loop("i", count, unroll=True) as i, cta.when(positions[i] >= 0):
            assert product.inner_sum is not None
            known: dict[Node, Expr] = {product.sparse: values[i], product.inner_sum: self._accumulator[i]}
            function.store_entry(cta, self._place(i, positions[i]), known)

    def _place(self, i: Expr, position: Expr) -> At:
        """The entry of this lane's i-th sum."""
        product, lane, fragment = self._product, self._cta.lane, i // 4
        row = self._row(fragment // self._plan.repeat * 16 + i % 4 // 2 * 8 + lane // 4)
        col = self._col(fragment % self._plan.repeat * 8 + lane % 4 * 2 + i % 2)
        return {**self._batch, product.row_indices[0]: row, product.col_indices[0]: col, None: position}

    def _load(self, operand: Access, index: str, rows: list[Expr], term: Expr) -> Buffer:
        function, words = self._function, self._cta.registers("words", 4 * len(rows), "uint32")
        for i, row in enumerate(rows):
            at = {**self._batch, index: row, self._product.lane_index: term}
            load_words(self._cta, words, i, function.element(operand, at))
        return words

    def _row(self, i: Expr) -> Expr:
        return self._at("rows", self._tile * self._plan.rows + i)

    def _col(self, i: Expr) -> Expr:
        return self._at("col0", self._block * 8 * self._plan.repeat + i)

    def _at(self, array: str, i: Expr) -> Expr:
        return self._function.index[self._function.number(array) + i]
