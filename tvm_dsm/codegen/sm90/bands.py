"""Skips the tiles of keys that a mask hides from all of a cluster's rows."""

import functools
from collections.abc import Callable
from dataclasses import replace

import tvm
from tvm import tirx

from ...ir.arithmetic import ceil_div
from ...ir.expressions import as_choice, cast, dtype_of, substitute, with_loads
from ...ir.loops import Expr, find, uses
from ...ir.masks import Band
from ...ir.stages import Contraction
from ..cta import Cta, Group, can_pass_l1
from ..emit import all_of, tiles_of, u32
from ..host import Host
from .launch import batch_of
from .pipeline import Pipeline
from .roles import Consumers


class VisibleTiles:
    """The CTAs of `group` take them in turn. A row that sees nothing has its softmax over all the keys."""

    def __init__(
        self, host: Host, cta: Cta, scores: Contraction, band: Band, width: int, group: Group, may_load_any: bool
    ) -> None:
        self._host, self._cta, self._scores, self.band, self._width, self._group = host, cta, scores, band, width, group
        self._found = cta.registers("visible", 6, "int32")
        first, self.count, self._end, self._inner_first, self._inner_end, self._unusual = (
            self._found[i] for i in range(6)
        )
        self._first = first if band.firsts[1:] else 0
        self.sure = int(may_load_any and band.is_read and not band.firsts[1:])
        """The tiles that a CTA takes even if they are hidden, so that their loads need not wait for the band's."""
        # A summary's band has a cheaper score for the rows that have no holes.
        choice = as_choice(band.mask.shown)
        self._exception: Expr
        self._exception, _, self._usual = (
            choice if choice and _is_of_row(choice[0], scores) else (None, None, band.mask.shown)
        )

    def tile(self, turn: Expr) -> Expr:
        return self._first + turn * self._group.size + self._group.index

    @property
    def can_guess(self) -> bool:
        return can_pass_l1([*self.band.firsts, *self.band.ends])

    def find(self, top: Expr, rows: int, *, guess: bool = False) -> None:
        """In whole warps, for so many rows from `top`. A `guess` comes before the wait, and is fit only to prefetch."""
        cta, group, at = self._cta, self._group, self._scores.at
        last, zero = tirx.min(top + rows, self._scores.live_rows) - 1, cta.zero_after_wait()
        load = functools.partial(self._past_l1 if guess else self._host.element, zero=zero)
        of_row = [*self.band.firsts, *self.band.ends, *[self._exception] * (self._exception is not None)]
        if not any(uses(each, at.row) for each in of_row):
            picks = [last]
        elif self.band.is_read or self._exception is not None:
            picks = [tirx.min(top + i * 32 + cta.lane, last) for i in range(ceil_div(min(rows, self._scores.rows), 32))]
        else:  # the band's width is concave in the row, so the outer two decide
            picks = [tirx.min(top, last), last]

        def over_rows(extreme: str, values: list[Expr]) -> Expr:
            value = cta.let("extreme", functools.reduce(getattr(tirx, extreme), values))
            if not uses(picks[0], cta.thread):
                return value
            whole = cta.registers("of_warp", 1, "int32")
            cta.ptx(f"redux_sync.{extreme}.s32", whole[0], value, u32(0xFFFFFFFF))
            return whole[0]

        spans, cols = [self._span(row, load) for row in picks], cast("int32", self._scores.cols)
        first = over_rows("min", [tirx.Select(a < b, a, cast("int32", 0)) for a, b in spans]) // self._width
        end = over_rows("max", [tirx.Select(a < b, b, cols) for a, b in spans])
        count = tiles_of(tiles_of(end, self._width) - first - group.index, group.size)
        found = [first, tirx.max(count, self.sure), end]
        if not guess:
            found += [over_rows("max", [a for a, _ in spans]), over_rows("min", [b for _, b in spans])]
        if not guess and self._exception is not None:
            found.append(over_rows("max", [cast("int32", self._at(self._exception, row, load)) for row in picks]))
        for i, value in enumerate(found):
            cta.store(self._found, i, value)

    def cheaper_scores(self, col: Expr) -> list[tuple[Expr, Expr, bool]]:
        """For the tile from this column: a condition, the score under it, and whether the tile is then all inside."""
        is_usual = self._exception is None or tirx.EQ(self._unusual, 0)
        is_inner = all_of(is_usual, col >= self._inner_first, col + self._width <= self._inner_end)
        at_edge = [(is_usual, replace(self.band.mask, shown=self._usual).score, False)]
        return [(is_inner, self._usual, True), *at_edge * (self._exception is not None)]

    def clear_beyond(self, consumers: Consumers, ring: Pipeline, step: Expr) -> None:
        """Zeroes the values past the band's end in this step's tile: a weight of 0 would not stop a NaN there."""
        cta, tile = self._cta, ring.operands[0].tile
        kept = cta.let("kept", tirx.max(0, self._end - self.tile(step) * self._width))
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

    def _span(self, row: Expr, load: Callable[[Expr], Expr]) -> tuple[Expr, Expr]:
        """Both are from 0 to the number of columns."""
        firsts, ends = ([self._at(each, row, load) for each in some] for some in (self.band.firsts, self.band.ends))
        first = tirx.min(functools.reduce(tirx.max, firsts), cast("int64", self._scores.cols))
        end = tirx.max(functools.reduce(tirx.min, ends), cast("int64", 0))
        return self._cta.let("first", cast("int32", first)), self._cta.let("end", cast("int32", end))

    def _at(self, value: Expr, row: Expr, load: Callable[[Expr], Expr]) -> Expr:
        at = self._scores.at
        return with_loads(substitute(value, [(at.row, row), (at.batch, batch_of(self._cta))]), load)

    def _past_l1(self, load: Expr, zero: Expr) -> Expr:
        return self._cta.past_l1("guess", self._host.element(load, zero))


def _is_of_row(condition: Expr, scores: Contraction) -> bool:
    """Whether it is a plain comparison of what is read for each row."""
    is_plain = isinstance(condition, tirx.GT | tirx.LT) and all(
        isinstance(side, tvm.ir.TensorLoad | tirx.FloatImm) for side in (condition.a, condition.b)
    )
    loads = find(condition, tvm.ir.TensorLoad)
    return is_plain and all(dtype_of(each) == "float32" for each in loads) and not uses(condition, scores.at.col)
