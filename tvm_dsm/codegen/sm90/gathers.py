"""Gathers an input that is no matrix in memory: a convolution's patches (implicit GEMM), or an expert's tokens."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx
from tvm.script import tirx as T

from ...ir.arithmetic import ceil_div
from ...ir.expressions import cast, substitute
from ...ir.loops import Buffer, Expr
from ...ir.patches import Patches
from ...ir.transforms import VECTOR
from ..cta import Cta
from ..emit import all_of, u32
from .pipeline import Pipeline
from .resources import LOADER_WARPS, Needs
from .tile import Tile


@dataclass(frozen=True, eq=False)
class Gathered:
    patches: Patches
    image: Buffer
    rows: Callable[[Expr, Expr], Expr] | None = None
    """From a row of the CTA's tile and `Cta.zero_after_wait`, its row of the patches. One past the last is none."""

    @staticmethod
    def needs() -> Needs:
        return Needs(warps=LOADER_WARPS)

    @property
    def live_rows(self) -> int:
        return self.patches.rows

    def element(self, row: Expr, col: Expr) -> tuple[Expr, Expr]:
        """Its index in the image, and whether it is there at all."""
        at = [(self.patches.row, row), (self.patches.col, col)]
        return cast("int32", substitute(self.patches.index, at)), substitute(self.patches.inside, at)

    def attach(self, cta: Cta, tile: Tile) -> None:
        """It has no memory of its own."""

    def prime(self, cta: Cta, thread: Expr) -> None:
        """The launch before may still be writing all that it reads."""

    def fill(self, ring: Pipeline, thread: Expr) -> None:
        cta, operand = ring.cta, ring.operands[0]
        chosen = self._chosen_rows(cta, thread, operand.tile)
        with cta.loop("step", ring.size.steps) as step:
            ring.acquire(step)
            self._copy_tile(cta, thread, operand.tile, ring.tile_address(0, step), operand.origin(step), chosen)
            cta.ptx("cp.async.mbarrier.arrive.noinc.shared.b64", ring.full.address(step % ring.size.stages))
        cta.ptx("cp.async.wait_all")

    def _chosen_rows(self, cta: Cta, thread: Expr, tile: Tile) -> Buffer | None:
        if not self.rows:
            return None
        across, zero = tile.depth // VECTOR, cta.zero_after_wait()
        chosen = cta.registers("chosen", count := ceil_div(tile.rows, down := 32 * LOADER_WARPS // across), "int32")
        with cta.loop("i", count, unroll=True) as i:
            cta.store(chosen, i, self.rows(thread // across + i * down, zero))
        return chosen

    def _copy_tile(
        self, cta: Cta, thread: Expr, tile: Tile, address: Expr, origin: tuple[Expr, Expr], chosen: Buffer | None
    ) -> None:
        """Starts this thread's copies. It keeps its rows from step to step, so their pixels are worked out once."""
        across, patches = tile.depth // VECTOR, self.patches
        down = 32 * LOADER_WARPS // across
        term = cta.let("term", thread % across * VECTOR)
        col = cta.let("col", origin[1] + term)
        with cta.loop("i", ceil_div(tile.rows, down), unroll=True) as i:
            row = cta.let("row", thread // across + i * down)
            with cta.when(all_of(thread < across * down, row < tile.rows)):
                own = origin[0] + row if chosen is None else chosen[i]
                index, inside = self.element(tirx.min(own, patches.rows - 1), col)
                inside = cta.let("inside", all_of(inside, col < patches.cols, chosen is None or own < patches.rows))
                source = T.address_of(self.image[tirx.Select(inside, index, cast("int32", 0))])
                nbytes = tirx.Select(inside, u32(2 * VECTOR), u32(0))  # the rest is filled with zeros
                target = u32(address + tile.swizzled(row, term))
                cta.ptx("cp.async.cg.shared.global", target, source, 2 * VECTOR, nbytes)
