"""A product of few rows, turned round: the weights fill wgmma's 64 rows, and the input is its narrow side."""

import itertools

from ...ir.arithmetic import ceil_div, round_up
from ...ir.loops import Expr
from ..cta import TILE_ALIGNMENT
from ..emit import equal, u32
from .decoded import Block, DecodedProducts
from .mainloop import Accumulator, descriptor, one_group, streaming, wgmma
from .pipeline import Pipeline
from .resources import MMA_ROWS, Needs
from .roles import Consumers


class Swapped:
    """The sums come back through shared memory to the usual layout, so that nothing after them differs."""

    @staticmethod
    def needs(rows: int, width: int) -> Needs:
        return Needs(shared=round_up(4 * rows * width, TILE_ALIGNMENT))

    def __init__(self, consumers: Consumers, ring: Pipeline, decoded: DecodedProducts | None) -> None:
        self._consumers, self._cta, self._ring, self._decoded = consumers, consumers.cta, ring, decoded
        self._x, self._w = (operand.tile for operand in ring.operands)
        self._width = self._w.parts * (decoded.cols if decoded else self._w.rows)
        self._memory = self._cta.allocate(4 * self._x.rows * self._width)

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
        """With two warpgroups, each takes half of the blocks, and all of the rows."""
        cta, consumers, cols, groups = self._cta, self._consumers, decoded.cols, self._consumers.warps // 4
        places = list(itertools.product(range(self._w.parts), range(0, cols, MMA_ROWS)))
        with cta.when(turn > 0):
            self._sync()
        for group in range(groups):
            with cta.when(groups == 1 or equal(cta.warp >> 2, group)):
                blocks = [Block(Accumulator.new(cta, "turned", self._x.rows // 8), *at) for at in places[group::groups]]
                for block in blocks:
                    block.sums.clear(cta)
                decoded.accumulate(consumers, self._ring, blocks, *origin, (turn * steps, steps))
                for block in blocks:
                    first = block.branch * cols
                    self._put(block.sums, first + block.first + consumers.row - group * MMA_ROWS, first + cols)

    def _put(self, block: Accumulator, own_col: Expr, end: int) -> None:
        cta = self._cta
        with cta.loop("i", block.count, unroll=True) as i:
            col, row = own_col + i // 2 % 2 * 8, i // 4 * 8 + self._consumers.col + i % 2
            holder, place = row // 16 * 32 + row % 8 * 4 + col % 8 // 2, row % 16 // 8 * 2 + col % 2
            with cta.when(col < end):
                cta.ptx("st.shared.f32", self._quad_address(col // 8, holder) + u32(4 * place), block.registers[i])

    def _quad_address(self, group: Expr, holder: Expr) -> Expr:
        return u32(self._memory + (group * self._consumers.holders + holder) * 16)

    def _sync(self) -> None:
        self._consumers.sync_all()
