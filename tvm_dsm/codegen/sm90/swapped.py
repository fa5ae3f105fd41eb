"""A product of few rows, turned round: the weights fill wgmma's 64 rows, and the input is its narrow side."""

from ...ir.arithmetic import ceil_div, round_up
from ...ir.loops import Expr
from ..cta import TILE_ALIGNMENT
from ..emit import u32
from .mainloop import Accumulator, descriptor, one_group, streaming, wgmma
from .pipeline import Pipeline
from .resources import MMA_ROWS, Needs
from .roles import Consumers


class Swapped:
    """The sums come back through shared memory to the usual layout, so that nothing after them differs."""

    @staticmethod
    def needs(rows: int, width: int) -> Needs:
        return Needs(shared=round_up(4 * rows * width, TILE_ALIGNMENT))

    def __init__(self, consumers: Consumers, ring: Pipeline) -> None:
        self._consumers, self._cta, self._ring = consumers, consumers.cta, ring
        self._x, self._w = (operand.tile for operand in ring.operands)
        self._width = self._w.parts * self._w.rows
        self._memory = self._cta.allocate(4 * self._x.rows * self._width)

    def compute(self, sums: Accumulator, turn: Expr, steps: int, dtype: str) -> None:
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
            self._put(block, n * MMA_ROWS)
        self._sync()
        with self._consumers.holding(), cta.loop("group", self._width // 8, unroll=True) as group:
            cta.ptx("ld.shared.v4.f32", *sums.quad(group), self._quad_address(group, cta.thread))

    def _put(self, block: Accumulator, first_col: int) -> None:
        cta, consumers = self._cta, self._consumers
        with cta.loop("i", block.count, unroll=True) as i:
            col, row = first_col + consumers.row + i // 2 % 2 * 8, i // 4 * 8 + consumers.col + i % 2
            holder, place = row // 16 * 32 + row % 8 * 4 + col % 8 // 2, row % 16 // 8 * 2 + col % 2
            with cta.when(col < self._width):
                cta.ptx("st.shared.f32", self._quad_address(col // 8, holder) + u32(4 * place), block.registers[i])

    def _quad_address(self, group: Expr, holder: Expr) -> Expr:
        return u32(self._memory + (group * self._consumers.holders + holder) * 16)

    def _sync(self) -> None:
        self._consumers.sync_all()
