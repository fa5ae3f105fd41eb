"""Reads a convolution's patches from its image, so that they need not exist as a matrix."""

from dataclasses import dataclass

from tvm import tirx
from tvm.script import tirx as T

from ...ir.arithmetic import ceil_div
from ...ir.expressions import cast, substitute
from ...ir.loops import Buffer, Expr
from ...ir.operands import Matrix
from ...ir.patches import VECTOR, Patches
from ..cta import Cta
from ..emit import all_of, u32
from ..host import Host
from .resources import GATHERING_WARPS
from .tile import Tile


@dataclass(frozen=True, eq=False)
class Gathered:
    patches: Patches
    image: Buffer
    before: Matrix | None
    """The result of the stage before, if that is the image."""
    window = None

    @staticmethod
    def of(host: Host, patches: Patches, before: Matrix | None) -> "Gathered":
        return Gathered(patches, host.arrays[before.buffer] if before else host.array_of(patches.source), before)

    @property
    def rows(self) -> int:
        return self.patches.rows

    live_rows = rows

    def element(self, row: Expr, col: Expr) -> tuple[Expr, Expr]:
        """Its index in the image, and whether it is there at all."""
        patches, before = self.patches, self.before
        index, inside = (
            substitute(e, [(patches.row, row), (patches.col, col)]) for e in (patches.index, patches.inside)
        )
        if before and before.row_stride != before.cols:
            index = index // before.cols * before.row_stride + index % before.cols
        return cast("int32", index), inside

    def copy_tile(self, cta: Cta, thread: Expr, tile: Tile, address: Expr, origin: tuple[Expr, Expr]) -> None:
        """Starts this thread's copies. It keeps its rows from step to step, so their pixels are worked out once."""
        across, patches = tile.depth // VECTOR, self.patches
        down = 32 * GATHERING_WARPS // across
        term = cta.let("term", thread % across * VECTOR)
        col = cta.let("col", origin[1] + term)
        with cta.loop("i", ceil_div(tile.rows, down), unroll=True) as i:
            row = cta.let("row", thread // across + i * down)
            with cta.when(all_of(thread < across * down, row < tile.rows)):
                index, inside = self.element(tirx.min(origin[0] + row, patches.rows - 1), col)
                inside = cta.let("inside", all_of(inside, col < patches.cols))
                source = T.address_of(self.image[tirx.Select(inside, index, cast("int32", 0))])
                nbytes = tirx.Select(inside, u32(2 * VECTOR), u32(0))  # the rest is filled with zeros
                target = u32(address + tile.swizzled(row, term))
                cta.ptx("cp.async.cg.shared.global", target, source, 2 * VECTOR, nbytes)


Input = Matrix | Gathered
