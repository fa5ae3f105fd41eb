"""A product of few rows, turned round: the weights fill wgmma's 64 rows, and the input is its narrow side."""

from ...ir.arithmetic import ceil_div, round_up
from ...ir.loops import Expr
from ..cta import TILE_ALIGNMENT
from ..emit import u32
from .decoded import DecodedProducts
from .mainloop import Accumulator, descriptor, one_group, streaming, wgmma
from .pipeline import Pipeline
from .resources import MMA_ROWS, Needs
from .roles import Consumers


class Swapped:
    """The sums come back through shared memory to the usual layout, so that nothing after them differs."""

    @staticmethod
    def needs(rows: int, width: int, slices: int = 1) -> Needs:
        return Needs(shared=round_up(4 * rows * width * slices, TILE_ALIGNMENT))

    def __init__(self, consumers: Consumers, ring: Pipeline, decoded: DecodedProducts | None, turns: int) -> None:
        """The sums of quantised weights, which may be many, reuse the ring if it has no further tile to load."""
        self._consumers, self._cta, self._ring, self._decoded = consumers, consumers.cta, ring, decoded
        self._x, self._w = (operand.tile for operand in ring.operands)
        self._width = self._w.parts * (decoded.cols if decoded else self._w.rows)
        self._slices, self._bytes = decoded.teams.slices if decoded else 1, 2 * consumers.holders * self._width
        self._is_in_ring = bool(decoded) and turns == 1
        self._memory = ring.memory if self._is_in_ring else self._cta.allocate(self._slices * self._bytes)

    def compute(self, sums: Accumulator, turn: Expr, steps: int, dtype: str, origin: tuple[Expr, Expr]) -> None:
        """`origin` is the tile's first column and term."""
        cta = self._cta
        if self._decoded:
            self._decode_and_multiply(self._decoded, turn, steps, origin)
        else:
            self._multiply(turn, steps, dtype)
        self._sync()
        with self._consumers.holding(), cta.loop("group", self._width // 8, unroll=True) as group:
            cta.ptx("ld.shared.v4.f32", *sums.quad(group), self._quad_address(group, cta.thread))
            for first in range(self._bytes, self._slices * self._bytes, self._bytes):
                more = cta.registers("more", 4)
                cta.ptx("ld.shared.v4.f32", *(more[i] for i in range(4)), self._quad_address(group, cta.thread, first))
                for i in range(4):
                    cta.store(sums.registers, 4 * group + i, sums.registers[4 * group + i] + more[i])

    def _multiply(self, turn: Expr, steps: int, dtype: str) -> None:
        cta, ring, first = self._cta, self._ring, turn * steps
        blocks = [Accumulator.new(cta, "turned", self._x.rows // 8) for _ in range(ceil_div(self._width, MMA_ROWS))]
        for block in blocks:
            block.clear(cta)
        with streaming(cta, blocks, ring, first, steps) as k:
            x, weights = descriptor(cta, self._x, ring.tile_address(0, first + k)), ring.tile_address(1, first + k)
            lefts = [descriptor(cta, self._w, weights + self._w.offset(0, n * MMA_ROWS)) for n in range(len(blocks))]
            ring.wait(first + k)
            with one_group(cta):
                for term in range(0, self._x.depth, 16):
                    for block, left in zip(blocks, lefts, strict=True):
                        wgmma(cta, block, [left(term)], x(term), False, dtype)
        with cta.when(turn > 0):
            self._sync()
        for n, block in enumerate(blocks):
            self._put(block, n * MMA_ROWS + self._consumers.row, self._width)

    def _decode_and_multiply(self, decoded: DecodedProducts, turn: Expr, steps: int, origin: tuple[Expr, Expr]) -> None:
        cta, own = self._cta, self._cta.thread // 32 % 4 * 16 + decoded.place(self._cta.lane // 4)
        for blocks in decoded.accumulated(self._consumers, self._ring, origin, turn * steps, steps):
            with cta.when(self._is_in_ring or turn > 0):
                self._sync()
            for block in blocks:
                first, offset = block.branch * decoded.cols, decoded.slice_of(cta) * self._bytes
                self._put(block.sums, first + block.first + own, first + decoded.cols, offset)

    def _put(self, block: Accumulator, own_col: Expr, end: int, offset: Expr = 0) -> None:
        cta = self._cta
        with cta.loop("i", block.count, unroll=True) as i:
            col, within = own_col + i // 2 % 2 * 8, self._consumers.col + i % 2
            row = i // 4 * 8 + (self._decoded.place(within) if self._decoded else within)
            holder, place = row // 16 * 32 + row % 8 * 4 + col % 8 // 2, row % 16 // 8 * 2 + col % 2
            with cta.when(col < end):
                address = self._quad_address(col // 8, holder, offset) + u32(4 * place)
                cta.ptx("st.shared.f32", address, block.registers[i])

    def _quad_address(self, group: Expr, holder: Expr, offset: Expr = 0) -> Expr:
        return u32(self._memory + offset + (group * self._consumers.holders + holder) * 16)

    def _sync(self) -> None:
        self._consumers.sync_all()
