"""A softmax whose scores pass through an accumulator tile by tile, as FlashAttention's do."""

import functools
import math
from collections.abc import Callable

import numpy as np
from tvm import tirx

from ...ir.arithmetic import round_up
from ...ir.expressions import cast
from ...ir.loops import Buffer, Expr
from ..cta import TILE_ALIGNMENT, Group
from .exchanges import Inbox, Weigh
from .mainloop import Accumulator
from .resources import Needs
from .roles import Consumers
from .runs import pack_pair

REGISTERS = 8
_LOWEST = float(np.finfo("float32").min)


class OnlineSoftmax:
    """Each thread keeps the peak of its two rows so far, and its own part of their totals.

    The weights that it gives are relative to that peak. So the sums that they have made shrink whenever it rises, and
    are divided by the total at the end.
    """

    @staticmethod
    def needs(rows: int, members: int) -> Needs:
        if members == 1:
            return Needs()
        return Needs(shared=round_up(32 * rows * members, TILE_ALIGNMENT), exchanges=1, sent=32 * rows * (members - 1))

    def __init__(self, consumers: Consumers, group: Group, rows: int, least_peak: float, least_total: float) -> None:
        """The CTAs of `group` share the rows, and each has other columns. The product has so many `rows`."""
        self._consumers, self._cta = consumers, consumers.cta
        self._halves = 1 if rows <= 8 else 2  # a thread's second row is 8 after its first
        self._inbox = Inbox(self._cta, group, consumers.holders, 1) if group.size > 1 else None
        # A finite peak lets a row start with tiles of -inf.
        self._least_peak = tirx.const(max(least_peak, _LOWEST), "float32")
        self._least_total = tirx.const(least_total, "float32") if least_total > 0 else None

    def start(self) -> None:
        self._peaks, self._totals = self._cta.registers("peaks", 2), self._cta.registers("totals", 2)
        for half in range(2):
            self._cta.store(self._peaks, half, self._least_peak)
            self._cta.store(self._totals, half, 0)

    def step(self, scores: Accumulator, words: Buffer, dtype: str, sums: Accumulator | None) -> None:
        """Packs a tile's weights into `words`, and brings the `sums` of the tiles before to its peak."""
        cta, peaks, totals = self._cta, self._peaks, self._totals
        with cta.loop("group", scores.groups * (2 - self._halves), unroll=True) as group:
            cta.store(words, 2 * group + 1, 0)
        for half in range(self._halves):
            before = cta.let("before", peaks[half])
            with cta.loop("group", scores.groups, unroll=True) as group:
                cta.store(peaks, half, tirx.max(peaks[half], tirx.max(*scores.quad(group)[2 * half : 2 * half + 2])))
            self._across_row(peaks, half, tirx.max)
            shrink = self._exp(before - peaks[half])
            cta.store(totals, half, totals[half] * shrink)
            with cta.loop("group", scores.groups, unroll=True) as group:
                pair = [self._exp(each - peaks[half]) for each in scores.quad(group)[2 * half :][:2]]
                cta.store(totals, half, totals[half] + (pair[0] + pair[1]))
                pack_pair(cta, words[2 * group + half], pair[0], pair[1], dtype)
            if sums:
                self._scale(sums, half, shrink)

    def finish(self, sums: Accumulator) -> Weigh:
        """The result is the total of the group's sums, each times its factor. A CTA on its own needs none."""
        cta, totals = self._cta, self._totals
        for half in range(self._halves):
            self._across_row(totals, half, tirx.Add)
            if not self._inbox:
                self._scale(sums, half, cta.let("scale", cast("float32", 1) / self._floored(totals[half])))
        if not self._inbox:
            return tuple
        with self._consumers.holding():
            self._inbox.broadcast([(0, [self._peaks[0], self._peaks[1], totals[0], totals[1]])])
        return functools.partial(self._factors, self._inbox)

    def _factors(self, inbox: Inbox) -> list[list[Expr]]:
        """They are worked out while the sums are on their way."""
        cta, members = self._cta, range(inbox.group.size)
        inbox.receive(0)
        states, factors = inbox.read(members, 0), [[cast("float32", 0)] * 2 for _ in members]
        for half in range(self._halves):
            peak = cta.let("peak", functools.reduce(tirx.max, (states[4 * m + half] for m in members)))
            shrinks = [self._exp(states[4 * m + half] - peak) for m in members]
            total = functools.reduce(tirx.Add, (states[4 * m + 2 + half] * shrinks[m] for m in members))
            scale = cta.let("scale", cast("float32", 1) / self._floored(total))
            for m in members:
                factors[m][half] = cta.let("factor", shrinks[m] * scale)
        return factors

    def _across_row(self, values: Buffer, half: int, combine: Callable[[Expr, Expr], Expr]) -> None:
        """Four neighbouring lanes hold a row."""
        for distance in (1, 2):
            self._cta.store(values, half, combine(values[half], self._cta.from_lane_across(values[half], distance)))

    def _scale(self, sums: Accumulator, half: int, factor: Expr) -> None:
        with self._cta.loop("i", 2 * sums.groups, unroll=True) as i:
            at = i // 2 * 4 + 2 * half + i % 2
            self._cta.store(sums.registers, at, sums.registers[at] * factor)

    def _floored(self, total: Expr) -> Expr:
        """A NaN stays."""
        if self._least_total is None:
            return total
        return tirx.Select((total := self._cta.let("total", total)) < self._least_total, self._least_total, total)

    def _exp(self, x: Expr) -> Expr:
        """CUDA's __expf takes three more instructions, to keep results below 2**-126."""
        power = self._cta.registers("power", 1)
        self._cta.ptx("ex2.approx.ftz.f32", power[0], x * math.log2(math.e))
        return power[0]
