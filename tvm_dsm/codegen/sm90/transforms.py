"""Loader warps that work out a product's input, such as a norm's result, straight into the pipeline's stages.

They first run the row states over the whole rows, while the weights fill the pipeline. Each element is then what the
program says, rounded where the program rounds it, so nothing can overflow that would not have.
"""

import math

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ...errors import ResourceError
from ...ir.arithmetic import ceil_div
from ...ir.definitions import size_of
from ...ir.expressions import bytes_of, dtype_of
from ...ir.loops import Expr, find, uses
from ...ir.stages import RowStage
from ...ir.transforms import VECTOR
from ..cta import Cta
from ..emit import equal, u32
from ..host import Host
from .pipeline import Pipeline
from .resources import LOADER_WARPS, Needs
from .row_teams import RowTeams
from .runs import RowValues, Runs, pack_pair
from .tile import Tile

_THREADS = 32 * LOADER_WARPS
_LINE = 64  # bytes that L2 fetches at once
_MOST_WORDS = 64  # that a thread has in flight
REGISTERS = _MOST_WORDS + 32


def lanes_for(rows: int) -> int:
    """All rows of a tile are worked on at once, and a thread keeps its row, so its state stays in registers."""
    return _THREADS >> (rows - 1).bit_length()


def runs_at_once(lanes: int, depth: int) -> int:
    """Of each thread. A team's runs make up whole steps."""
    least = depth // VECTOR // math.gcd(lanes, depth // VECTOR)
    return least * max(1, min(4, 64 // lanes) // least)


class Transformed:
    @staticmethod
    def needs(rows: int, depth: int, reductions: int, words: int, nbytes: int) -> Needs:
        """For tiles with so many real `rows`. A run takes `words` registers, and all CTAs' passes read `nbytes`."""
        lanes = lanes_for(rows)
        if runs_at_once(lanes, depth) * (words + VECTOR // 2) > _MOST_WORDS:
            raise ResourceError(
                "The input's tile is too large to be worked out in the kernel. Use fewer rows or terms."
            )
        return Needs.total(RowTeams.needs(reductions, _THREADS, lanes, 1), Needs(warps=LOADER_WARPS, l2=nbytes))

    def __init__(self, host: Host, stage: RowStage, batch: int) -> None:
        self._host, self._stage, self._rows = host, stage, stage.rows // batch
        self.live_rows = stage.live_rows if batch == 1 else self._rows

    def attach(self, cta: Cta, tile: Tile) -> None:
        self._lanes = lanes_for(min(self._rows, tile.rows))
        self._teams = RowTeams(cta, self._stage, _THREADS, self._lanes, cta.group())

    def prime(self, cta: Cta, thread: Expr) -> None:
        """A norm's weights would otherwise come from DRAM, one round after another."""
        at, loads = self._stage.at, find(self._stage.values, tvm.ir.TensorLoad)
        for vector in dict.fromkeys(each.source for each in loads if uses(each, at.col) and not uses(each, at.row)):
            size, line = min(size_of(vector), self._stage.cols), _LINE // bytes_of(dtype_of(vector))
            with cta.loop("line", ceil_div(size, line * _THREADS)) as i:
                with cta.when((first := (i * _THREADS + thread) * line) < size):
                    cta.ptx("prefetch.global.L2", T.address_of(self._host.array_of(vector)[first]))

    def fill(self, ring: Pipeline, thread: Expr) -> None:
        cta, operand, lanes, stage = ring.cta, ring.operands[0], self._lanes, self._stage
        across, count = operand.tile.depth // VECTOR, runs_at_once(lanes, operand.tile.depth)
        steps, own_row, last = lanes * count // across, thread // lanes, len(stage.passes)
        row = operand.batch * self._rows + tirx.min(operand.origin(0)[0] + own_row, self.live_rows - 1)
        values = RowValues(self._host, cta, stage, cta.let("row", row))
        runs, words = Runs(values, [last], count), cta.registers("words", count * VECTOR // 2, "uint32")

        def place(slot: Expr) -> tuple[Expr, Expr]:
            """The step of the round that a run belongs to, and its first term in that step."""
            run = slot * lanes + thread % lanes
            return run // across, run % across * VECTOR

        def col(turn: Expr, slot: Expr) -> Expr:
            return operand.origin(turn * steps + place(slot)[0])[1] + place(slot)[1]

        def fetch(turn: Expr) -> None:
            with cta.loop("slot", count, unroll=True) as slot:
                runs.fetch(slot, col(turn, slot) // VECTOR)

        fetch(0)
        self._teams.reduce(values, thread)
        with cta.loop("round", rounds := ceil_div(ring.size.steps, steps)) as turn:
            with cta.loop("slot", count, unroll=True) as slot:
                first, results = cta.let("col", col(turn, slot)), cta.registers("results", VECTOR)
                with runs.lanes(slot, last) as (lane, fetched):
                    value = values.at(last, tirx.min(first, stage.cols - VECTOR) + lane, fetched)
                    cta.store(results, lane, cta.choose(first < stage.cols, value, 0))
                for i in range(VECTOR // 2):
                    pack_pair(cta, words[slot * 4 + i], results[2 * i], results[2 * i + 1], stage.stores[0].to.dtype)
            with cta.when(turn + 1 < rounds):
                fetch(turn + 1)
            with cta.loop("step", steps, unroll=steps <= 4) as within:
                with cta.when((step := turn * steps + within) < ring.size.steps):
                    ring.acquire(step)
                    with cta.loop("slot", count, unroll=True) as slot, cta.when(equal(place(slot)[0], within)):
                        address = ring.tile_address(0, step) + operand.tile.swizzled(own_row, place(slot)[1])
                        cta.ptx("st.shared.v4.b32", u32(address), *(words[slot * 4 + i] for i in range(4)))
                    cta.ptx("fence.proxy.async.shared::cta")
                    ring.full.arrive(step % ring.size.stages)
