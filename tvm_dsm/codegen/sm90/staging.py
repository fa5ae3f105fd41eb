"""Stores results through shared memory and TMA, so that they drain while the next tile is multiplied."""

from tvm.script import tirx as T

from ...ir.loops import Buffer, Expr
from ..emit import equal, u32
from .resources import PANEL_COLS, Needs
from .roles import Consumers
from .tile import Tile

PANEL = Tile(16, PANEL_COLS)
"""Each warp stores its own rows, and so waits for no other."""
_STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"


class Staging:
    @staticmethod
    def needs(rows: int, slots: int) -> Needs:
        return Needs(shared=rows // PANEL.rows * slots * PANEL.bytes)

    def __init__(self, consumers: Consumers, tensor_map: Expr, slots: int) -> None:
        self._cta, self._map, self._slots = consumers.cta, tensor_map, slots
        self._memory = self._cta.allocate(consumers.holders // 32 * slots * PANEL.bytes)

    def store(self, words: Buffer, origin: tuple[Expr, Expr], use: Expr) -> int:
        """Stores the n-th tile's whole panels, and returns their groups of 8 columns. TMA clips them to the matrix."""
        cta, panels = self._cta, 4 * int(words.shape[0]) // PANEL_COLS
        for panel in range(panels):
            slot = self._memory + (cta.warp * self._slots + (use * panels + panel) % self._slots) * PANEL.bytes
            with cta.when(equal(cta.lane, 0)):
                cta.ptx("cp.async.bulk.wait_group.read", self._slots - 1)
            cta.sync_warp()
            for col in range(0, PANEL_COLS, 16):
                line, first = PANEL.swizzled(cta.lane % 16, col + cta.lane // 16 * 8), (panel * PANEL_COLS + col) // 4
                quad = (words[first + i] for i in range(4))
                cta.ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16", u32(slot + line), *quad)
            cta.ptx("fence.proxy.async.shared::cta")
            cta.sync_warp()
            with cta.when(equal(cta.lane, 0)):
                at = origin[1] + panel * PANEL_COLS, origin[0] + cta.warp * PANEL.rows
                cta.ptx(_STORE, T.address_of(self._map), *at, u32(slot))
                cta.ptx("cp.async.bulk.commit_group")
        return panels * PANEL_COLS // 8

    def drain(self) -> None:
        """Due before the CTA exits."""
        self._cta.ptx("cp.async.bulk.wait_group.read", 0)
