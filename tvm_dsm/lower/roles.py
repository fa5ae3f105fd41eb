"""Warp specialisation: warpgroups that multiply, and a warp that feeds each ring."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..dataflow.footprint import MMA_ROWS
from ..dataflow.plan import Release
from ..dataflow.sizes import ceil_div
from ..schedule.nest import Expr
from .cta import Cta
from .emit import u32
from .ring import Ring

_CONSUMER_BARRIER = 1


class Consumers:
    """The threads that hold a tile of `rows` rows in wgmma's accumulator layout.

    A warp has 16 rows. Of each group of 8 columns, a thread has two neighbours in `row`, and the same
    two in `row + 8`.
    """

    def __init__(self, cta: Cta, rows: int) -> None:
        self.cta = cta
        self.warps = 4 * ceil_div(rows, MMA_ROWS)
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
        self.cta.ptx("bar.sync", u32(_CONSUMER_BARRIER), u32(self.holders))


@contextmanager
def specialise(consumers: Consumers, rings: Sequence[Ring], release: Release) -> Iterator[None]:
    """Starts the CTA and runs the producers. The body is the consumers' work."""
    cta = consumers.cta
    if release == Release.AT_START:
        cta.release_next_launch()
    cta.start()
    with cta.when(cta.warp >= consumers.warps):
        for index, ring in enumerate(rings):
            with cta.one_thread_of(consumers.warps + index):
                ring.prime()
                cta.wait_for_previous_launch()
                if release == Release.AFTER_WAIT:
                    cta.release_next_launch()
                ring.produce()
                if release == Release.AFTER_LOADS and ring is rings[-1]:
                    cta.release_next_launch()
    with cta.otherwise():
        cta.wait_for_previous_launch()
        yield
