"""A band of rows in one CTA, which first copies the dense operand's most used rows into shared memory."""

from collections.abc import Iterator

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import equal, tiles_of, u32
from tvm_dsm.codegen.sm90.runs import elements_of
from tvm_dsm.ir.loops import Expr

from ..codegen.function import Function
from ..codegen.row_tiles import RowTile, Share, Strip
from ..formats.levels import QUAD
from ..formats.plan import Part, held_rows, strip_bytes

_COPIES_AT_ONCE = 4


class HeldRows:
    """One strip of each. The first is zeros, which padding points at."""

    def __init__(self, function: Function, cta: Cta, band: Expr, first_col: Expr, parts: int) -> None:
        """Before the wait for the launch ahead."""
        self._function, self._cta, self._first_col = function, cta, first_col
        self.pitch, plan = strip_bytes(function.product, function.plan), function.plan
        self._turns = cta.allocate(4 * parts, 16)
        self.memory = cta.allocate((held_rows(function.product, plan) + 1) * self.pitch, 128)
        self._start, self._end = (cta.let("bound", self._at("held_starts", band + i)) for i in (0, 1))
        for address, words in ((self._turns, parts), (self.memory, self.pitch // 4)):
            with cta.when(cta.thread < words):
                cta.ptx("st.shared.u32", u32(address + 4 * cta.thread), u32(0))

    def fill(self) -> None:
        function, cta, plan, product = self._function, self._cta, self._function.plan, self._function.product
        across, size = plan.lanes * plan.repeat, plan.vector * product.itemsize
        down, count = plan.threads // across, self._end - self._start
        assert product.factor
        col = tirx.min(self._first_col + cta.thread % across * plan.vector, product.width - plan.vector)
        with cta.loop_of(tirx.ForKind.SERIAL, "round", tiles_of(count, down * _COPIES_AT_ONCE)) as turn:
            slots = [(turn * _COPIES_AT_ONCE + i) * down + cta.thread // across for i in range(_COPIES_AT_ONCE)]
            rows = [cta.let("held", self._at("held", self._start + tirx.min(slot, count - 1))) for slot in slots]
            for slot, row in zip(slots, rows, strict=True):
                source = function.element(product.factor, {product.col_indices[0]: row, product.lane_index: col})
                target = u32(self.memory + (slot + 1) * self.pitch + cta.thread % across * size)
                with cta.when(slot < count):
                    cache = "cg" if size == 16 else "ca"
                    cta.ptx(f"cp.async.{cache}.shared.global", target, T.address_of(source), size)
        cta.ptx("cp.async.wait_all")
        cta.do(T.cuda.cta_sync())

    def turns(self, part: int, first: Expr, end: Expr, tiles: int) -> Iterator[Expr]:
        """Iterating over it emits a loop, in which each warp takes the next so many tiles until none is left."""
        cta, taken = self._cta, self._cta.registers("taken", 1, "int32")

        def take() -> None:
            cta.store(taken, 0, 0)
            with cta.when(equal(cta.lane, 0)):
                cta.ptx("atom.shared.add.s32", taken[0], u32(self._turns + 4 * part), tiles)
            cta.store(taken, 0, first + cta.uniform("turn", taken[0]))

        take()
        with cta.while_(taken[0] < end):
            yield cta.let("first", taken[0])
            take()

    def _at(self, array: str, i: Expr) -> Expr:
        return self._function.index[self._function.number(array) + i]


class StagedTile(RowTile):
    """A row's entries whose columns are held come in fours, with 16-bit places. The others are plain CSR."""

    def __init__(
        self, function: Function, cta: Cta, part: Part, number: int, tile: Expr, strip: Strip, held: HeldRows
    ) -> None:
        super().__init__(function, cta, part, number, tile, strip)
        self._cta, self._held = cta, held
        self._quads = [cta.let("bound", self.at("near_starts", tile + i)) for i in (0, 1)]

    def walk(self, share: Share, *, exact: bool) -> None:
        cta, plan, product = self._cta, self.plan, self.product
        own, size = self._held.memory + cta.thread % plan.lanes * (plan.vector * product.itemsize), product.itemsize
        start, stride = cta.let("start", self._quads[0] + share.me), share.count * plan.unroll
        with cta.loop_of(tirx.ForKind.SERIAL, "step", tiles_of(self._quads[1] - start, stride)) as step:
            fetched = list[tuple[Expr, Expr]]()
            for ahead in range(plan.unroll):
                quad = start + step * stride + ahead * share.count
                quad = cta.let("quad", tirx.Select(quad < self._quads[1], quad, 0) if ahead else quad)  # 0 is padding
                places = self._loaded("global", T.address_of(self.at("near", quad * (QUAD // 2))), "uint16", QUAD)
                first = (self.stored("near_values", quad * QUAD + i) for i in range(0, QUAD, 16 // size))
                count = min(QUAD, 16 // size)
                values = [x for each in first for x in self._loaded("global", T.address_of(each), product.dtype, count)]
                fetched += zip(places, values, strict=True)
            for place, value in fetched:
                row, factor = own + tirx.Cast("int32", place) * self._held.pitch, tirx.Cast(product.sum_dtype, value)
                for u in range(plan.repeat):
                    address = u32(row + u * plan.lanes * plan.vector * size)
                    for v, x in enumerate(self._loaded("shared", address, product.dtype, plan.vector), u * plan.vector):
                        cta.store(self.accumulator, v, self.accumulator[v] + factor * tirx.Cast(product.sum_dtype, x))
        for p, valid in self.steps(self.start, self.end, share, max(2, QUAD // plan.repeat)):
            self.add(0, self.cols_at(p), self.stored("values", p), valid)

    def _loaded(self, space: str, address: Expr, dtype: str, count: int) -> list[Expr]:
        """So many elements, by one instruction."""
        is_whole, space = dtype in ("float32", "float64"), space + ".nc" * (space == "global")
        words = self._cta.registers("words", n := count if is_whole else count // 2, dtype if is_whole else "uint32")
        kind = f"v{n}." * (n > 1) + (dtype.replace("loat", "") if is_whole else "b32")
        self._cta.ptx(f"ld.{space}.{kind}", *(loaded := [words[i] for i in range(n)]), address)
        return loaded if is_whole else elements_of(loaded, dtype)
