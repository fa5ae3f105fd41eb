"""Skips the tiles of keys that a mask hides from all of a cluster's rows."""

import functools

from tvm import tirx

from ...ir.expressions import cast, substitute, with_loads
from ...ir.loops import Expr
from ...ir.masks import Band
from ...ir.stages import Contraction
from ..cta import Cta, Group
from ..emit import all_of, tiles_of, u32
from ..host import Host
from .launch import batch_of
from .pipeline import Pipeline
from .roles import Consumers


class VisibleTiles:
    """The CTAs of `group` take equal runs of them. A row that sees nothing has its softmax over all the keys."""

    def __init__(self, host: Host, cta: Cta, scores: Contraction, band: Band, width: int, group: Group) -> None:
        self._host, self._cta, self._scores, self.band, self._width, self._group = host, cta, scores, band, width, group
        self._found = cta.registers("visible", 3, "int32")
        self.first, self.count, self._end = (self._found[i] for i in range(3))

    def find(self, top: Expr, rows: int) -> None:
        """In every thread, for so many rows from `top`."""
        cta, group, scores = self._cta, self._group, self._scores
        if self.band.is_read:
            cta.wait_for_previous_launch()
        # The band's width is concave in the row, so all rows see something if the outer two do.
        spans = [self._span(row) for row in (top, tirx.min(top + rows, scores.live_rows) - 1)]
        is_band = cta.let("is_band", all_of(*(first < end for first, end in spans)))
        first = cta.let("first", cast("int32", tirx.Select(is_band, spans[0][0], cast("int64", 0))) // self._width)
        end = cta.let("end", cast("int32", tirx.Select(is_band, spans[1][1], cast("int64", scores.cols))))
        tiles = cta.let("tiles", tiles_of(end, self._width) - first)
        share = cta.let("share", tiles_of(tiles, group.size))
        count = tirx.max(0, tirx.min(share, tiles - group.index * share))
        for i, value in enumerate((first + group.index * share, count, end)):
            cta.store(self._found, i, value)

    def clear_beyond(self, consumers: Consumers, ring: Pipeline, step: Expr) -> None:
        """Zeroes the values past the band's end in this step's tile: a weight of 0 would not stop a NaN there."""
        cta, tile = self._cta, ring.operands[0].tile
        kept = cta.let("kept", self._end - (self.first + step) * self._width)
        with cta.when(kept < self._width):
            ring.wait(step)
            threads, across = 32 * consumers.warps, tile.rows // 8 if tile.transposed else tile.rows
            count = (self._width - kept) * across
            with cta.loop_of(tirx.ForKind.SERIAL, "i", tiles_of(count, threads)) as i:
                with cta.when((n := i * threads + cta.thread) < count):
                    start, term, row = ring.tile_address(0, step), kept + n // across, n % across
                    if tile.transposed:
                        cta.ptx("st.shared.v4.b32", u32(start + tile.unswizzled(8 * row, term)), *[u32(0)] * 4)
                    else:
                        cta.ptx("st.shared.b16", u32(start + tile.swizzled(row, term)), cast("uint16", 0))
            cta.ptx("fence.proxy.async.shared::cta")
            consumers.sync_all()

    def _span(self, row: Expr) -> tuple[Expr, Expr]:
        cta, at = self._cta, self._scores.at
        zero = cta.zero_after_wait() if self.band.is_read else 0

        def here(bound: Expr) -> Expr:
            placed = substitute(bound, [(at.row, row), (at.batch, batch_of(cta))])
            return with_loads(placed, lambda load: self._host.element(load, zero))

        first = functools.reduce(tirx.max, map(here, self.band.firsts))
        return cta.let("first", first), cta.let("end", functools.reduce(tirx.min, map(here, self.band.ends)))
