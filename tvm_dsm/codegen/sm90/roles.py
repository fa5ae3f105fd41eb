"""Warp specialisation: warpgroups that multiply, and a warp that feeds each ring."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ...ir.arithmetic import ceil_div
from ...ir.loops import Expr
from ..cta import Cta
from ..emit import all_of
from .pipeline import Pipeline
from .resources import LOADER_WARPS, MMA_ROWS, Lending, Needs, Release

_CONSUMER_BARRIER, _WARPGROUP_BARRIER = 1, 2
_ADDRESS_REGISTERS = 30  # what a consumer needs beside its accumulators, read from ptxas


class Consumers:
    """The threads that hold a tile of `rows` rows in wgmma's accumulator layout.

    A warp has 16 rows. Of each group of 8 columns, a thread has two neighbours in `row`, and the same
    two in `row + 8`.
    """

    @staticmethod
    def needs(rows: int, held: int, warpgroups: int = 1) -> Needs:
        """With `held` registers of accumulators and fragments."""
        return Needs(registers=held + _ADDRESS_REGISTERS, warps=4 * max(warpgroups, ceil_div(rows, MMA_ROWS)))

    def __init__(self, cta: Cta, rows: int, warpgroups: int = 1) -> None:
        """There are `warpgroups` at least, of which those beyond the rows hold none."""
        self.cta = cta
        self.warps = self.needs(rows, 0, warpgroups).warps
        self.holders = 2 * rows
        """The threads that have real rows. In a short tile the other warps only keep wgmma company."""
        self.row = cta.thread // 32 * 16 + cta.lane // 4
        self.col = cta.lane % 4 * 2
        self.first_mma_row: Expr = 0
        if self.warps > 4:
            self.first_mma_row = (cta.warp >> 2) * MMA_ROWS

    @contextmanager
    def holding(self) -> Iterator[None]:
        with self.cta.when(self.holders == 32 * self.warps or self.cta.thread < self.holders):
            yield

    def sync(self) -> None:
        self.cta.sync(_CONSUMER_BARRIER, self.holders)

    def sync_all(self) -> None:
        """With the warps that have no rows."""
        self.cta.sync(_WARPGROUP_BARRIER, 32 * self.warps)


@contextmanager
def specialise(
    consumers: Consumers,
    release: Release,
    others: Callable[[], None],
    common: Callable[[], None] = lambda: None,
    lending: Lending | None = None,
) -> Iterator[None]:
    """Starts the CTA. After the `common` work, the body is the consumers', and `others` that of the remaining warps."""
    cta = consumers.cta
    if release == Release.AT_START:
        cta.release_next_launch()
        cta.releases_early = True
    cta.start()
    common()
    with cta.when(cta.warp >= consumers.warps):
        if lending:
            cta.ptx("setmaxnreg.dec.sync.aligned.u32", lending.others)
        others()
    with cta.otherwise():
        if lending:
            cta.ptx("setmaxnreg.inc.sync.aligned.u32", lending.consumers)
        cta.wait_for_previous_launch()
        yield


def feed(consumers: Consumers, rings: Sequence[Pipeline], release: Release) -> None:
    """A producer for each ring, and after those the first ring's loader warps."""
    cta = consumers.cta
    for index, ring in enumerate(rings):
        with cta.one_thread_of(consumers.warps + index):
            ring.prime()
            with producing(cta, release, is_last=ring is rings[-1]):
                ring.produce()
    if loader := rings[0].loader:
        first = consumers.warps + len(rings)
        # Registers are lent by whole warpgroups, so a CTA may end with warps that have no work.
        with cta.when(all_of(cta.warp >= first, cta.warps == first + LOADER_WARPS or cta.warp < first + LOADER_WARPS)):
            loader.prime(cta, cta.thread - 32 * first)
            cta.wait_for_previous_launch()
            loader.fill(rings[0], cta.thread - 32 * first)


@contextmanager
def producing(cta: Cta, release: Release, is_last: bool = True) -> Iterator[None]:
    """Around the loads that must wait for the launch before."""
    cta.wait_for_previous_launch()
    if release == Release.AFTER_WAIT:
        cta.release_next_launch()
    yield
    if release == Release.AFTER_LOADS and is_last:
        cta.release_next_launch()
