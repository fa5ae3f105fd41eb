"""A band of rows in one CTA, which first copies the dense operand's most used rows into shared memory."""

from collections.abc import Iterator

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import equal, tiles_of, u32
from tvm_dsm.codegen.sm90.runs import elements_of
from tvm_dsm.ir.loops import Buffer, Expr

from ..codegen.function import Function
from ..codegen.row_tiles import RowTile, Share, Strip
from ..formats.levels import QUAD
from ..formats.plan import Part, held_rows, strip_bytes
from .tensor_cores import multiply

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
        self._add_held(share)
        for p, valid in self.steps(self.start, self.end, share, max(2, QUAD // self.plan.repeat)):
            self.add(0, self.cols_at(p), self.stored("values", p), valid)

    def _add_held(self, share: Share) -> None:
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

    def _loaded(self, space: str, address: Expr, dtype: str, count: int) -> list[Expr]:
        """So many elements, by one instruction."""
        is_whole, space = dtype in ("float32", "float64"), space + ".nc" * (space == "global")
        words = self._cta.registers("words", n := count if is_whole else count // 2, dtype if is_whole else "uint32")
        kind = f"v{n}." * (n > 1) + (dtype.replace("loat", "") if is_whole else "b32")
        self._cta.ptx(f"ld.{space}.{kind}", *(loaded := [words[i] for i in range(n)]), address)
        return loaded if is_whole else elements_of(loaded, dtype)


class StagedWarpTile(StagedTile):
    """A warp's one row of 16-bit numbers, whose held entries go through the tensor cores 16 at a time.

    The left operand of an mma has 16 columns of each entry's row of X, and the right one the entries' values.
    Line n of an ldmatrix reads vector `j ^ n` of its row, so that no two lines meet in a bank. As they then belong to
    different columns, each value lies in column n of the right operand, among zeros.
    """

    def _add_held(self, share: Share) -> None:
        cta, sums = self._cta, self._cta.registers("products", 16)
        for i in range(16):
            cta.store(sums, i, 0)
        start, end = (QUAD // 2 * each for each in self._quads)  # in pairs of entries, of which 0 is padding
        with cta.loop_of(
            tirx.ForKind.SERIAL, "step", tiles_of(end - start, 8 * (ahead := 2 * self.plan.unroll))
        ) as step:
            firsts = [cta.let("pair", start + (step * ahead + i) * 8) for i in range(ahead)]
            for i, (first, fetched) in enumerate([(first, self._fetched(first, end)) for first in firsts]):
                with cta.when(not i or first < end):
                    self._multiply(sums, *fetched)
        own = self._in_own_columns(sums)
        with cta.when(T.cuda.any_sync(u32(0xFFFFFFFF), tirx.isnan(own[0] + own[1])) != 0):  # a zero met an infinity
            super()._add_held(share)
        with cta.otherwise():
            for v in range(8):
                cta.store(self.accumulator, v, tirx.Select(equal(share.me, v // 2), own[v % 2], self.accumulator[v]))

    def _fetched(self, first: Expr, end: Expr) -> tuple[Expr, Expr]:
        """The places for this lane's line, and the values for its column."""
        cta, words = self._cta, self._cta.registers("pairs", 2, "uint32")
        line, column = (tirx.Select(first + n < end, first + n, 0) for n in (cta.lane % 8, cta.lane // 4))
        for i, pair in enumerate((self.at("near", line), self.stored("near_values", 2 * column))):
            cta.ptx("ld.global.nc.b32", words[i], T.address_of(pair))
        return words[0], words[1]

    def _multiply(self, sums: Buffer, places: Expr, values: Expr) -> None:
        cta, lane, words = self._cta, self._cta.lane, self._cta.registers("halves", 3, "uint32")
        on_diagonal = equal(lane % 4, lane // 8)
        for i in range(2):  # 4 selects a byte of the zero
            selector = tirx.Select(equal(lane // 4 % 2, 0), 0x4410 + 0x22 * i, 0x1044 + 0x2200 * i)
            cta.ptx("prmt.b32", words[i], values, u32(0), u32(tirx.Select(on_diagonal, selector, 0x4444)))
        cta.ptx("prmt.b32", words[2], places, u32(0), u32(0x4410 + 0x22 * (lane // 16)))
        row = cta.let(
            "row", u32(self._held.memory + (lane // 8 % 2 ^ lane % 8) * 16) + words[2] * u32(self._held.pitch)
        )
        for m in range(4):
            fragment = cta.registers("left", 4, "uint32")
            left = [fragment[i] for i in range(4)]
            cta.ptx("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", *left, row ^ u32(32 * m))
            multiply(cta, self.function, sums, range(4 * m, 4 * m + 4), left, [words[0], words[1]])

    def _in_own_columns(self, sums: Buffer) -> list[Expr]:
        """The two whole sums that fall to this sharer, of the eight in its lane's vector."""
        cta, lane = self._cta, self._cta.lane
        totals = []  # of element `lane // 4` of vector `2 * (lane % 4) + half`
        for half in range(2):
            own, *others = (cta.let("part", sums[4 * m + 2 * half] + sums[4 * m + 3 - 2 * half]) for m in range(4))
            totals.append(cta.let("total", sum((cta.from_lane_across(x, m) for m, x in enumerate(others, 1)), own)))
        sources = (4 * (lane // 8 * 2 + i) + lane % 8 // 2 for i in range(2))
        pairs = [[cta.from_lane(each, source) for each in totals] for source in sources]
        return [cta.let("own", tirx.Select(equal(lane % 2, 0), *pair)) for pair in pairs]
