"""One kernel for a whole chain: each CTA makes tiles of the hidden layer, and multiplies them into the output."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import tirx

from ...codegen.cta import Cta
from ...codegen.emit import all_of, equal
from ...codegen.host import Host
from ...codegen.sm90.bands import VisibleTiles
from ...codegen.sm90.epilogue import Epilogue
from ...codegen.sm90.exchanges import AllExchange, HeldTiles
from ...codegen.sm90.launch import Input, are_settled, batch_of, launch, loader_of, sources, tile_index
from ...codegen.sm90.mainloop import Accumulator, Left, accumulate, left_in_registers, left_in_shared, overread_bytes
from ...codegen.sm90.online_softmax import OnlineSoftmax
from ...codegen.sm90.pipeline import Loader, Operand, Pipeline, Source
from ...codegen.sm90.resources import Footprint, PipelineSize
from ...codegen.sm90.roles import Consumers, feed, specialise
from ...codegen.sm90.tile import Tile
from ...codegen.sm90.tile_schedulers import LongestFirst, TileScheduler
from ...ir.loops import Buffer, Expr, find
from ...ir.masks import Band
from ...ir.operands import Weights
from ...ir.stages import Contraction
from ...runtime.device import current_gpu
from ..plan import FusedPlan
from ..sizes import is_transposed
from .output import Output


@dataclass(frozen=True)
class Softmax:
    """Makes the hidden layer a softmax of the first stage's results. `Attention` has the fields' meanings."""

    band: Band | None
    least_peak: float
    least_total: float
    before_loads: Callable[[Cta, Expr], None] | None = None
    """Runs in a producer's one thread, before it loads the keys or the values from this one on."""


def fused_kernel(
    host: Host,
    stages: Sequence[Contraction],
    x: Input,
    weights: Sequence[Sequence[Weights]],
    output: Output,
    plan: FusedPlan,
    size: Footprint,
    name: str,
    attention: Softmax | None,
) -> None:
    up, down = stages
    tiles = (
        Tile(plan.rows, plan.depth),
        Tile(plan.hidden, plan.depth, len(up.weights) // plan.branch_ctas, is_transposed(up)),
        Tile(plan.cols, plan.hidden, 1, is_transposed(down)),
    )
    maps = [sources(host, (x,), tiles[0]), *(sources(host, *each) for each in zip(weights, tiles[1:], strict=True))]
    cluster = {
        "sum": plan.reducers,
        "shuffle": plan.shufflers,
        "branch": plan.branch_ctas,
        "depth": plan.exchangers,
        "row": plan.cluster_rows,
    }
    settled = [are_settled(host, own) for own in weights]
    band, scheduler = attention.band if attention else None, TileScheduler(x, plan, size, up.batch)
    before_loads = attention.before_loads if attention else None
    if band:
        stored = sum(2 * part.distinct * part.rows * part.cols for own in weights for part in own[0].parts)
        scheduler = LongestFirst(x, plan, size, up.batch, 2 * stored <= current_gpu().l2_bytes and not before_loads)
    with launch(host, name, scheduler.grid, size, cluster) as cta:
        leads = equal(tile_index(cta, "row"), 0)
        scheduler.start(cta)
        visible = None
        if band and (plan.rounds > 1 or band.is_read):
            may_load_any = not before_loads and not any(each.paging for own in maps for each in own)
            visible = VisibleTiles(host, cta, up, band, plan.hidden, cta.group("sum"), may_load_any)
        walk, consumers = _Walk(cta, plan, size, visible), Consumers(cta, plan.rows)
        up_operands, down_operands = walk.operands(tiles, maps, loader_of(x), settled, leads)
        if before_loads:
            up_operands[1] = replace(up_operands[1], gate=functools.partial(walk.gate, before_loads, walk.up_steps))
            down_operands[0] = replace(down_operands[0], gate=functools.partial(walk.gate, before_loads, 1))
        # Queries are loaded once. A chain's input is too deep for that, and streams beside the weights.
        rings = [walk.resident(up_operands.pop(0), consumers)] if attention else []
        rings.append(up_ring := walk.ring(0, up_operands, consumers))
        output.attach(consumers, size, up_ring, plan.col_steps)
        rings.append(down_ring := walk.ring(1, down_operands, consumers))
        floors = attention and (attention.least_peak, attention.least_total)
        softmax = OnlineSoftmax(consumers, cta.group("sum"), up.rows, *floors) if floors else None
        hidden = _Hidden(host, up, consumers, walk, (rings[0], up_ring), softmax)
        cta.allocate(overread_bytes(plan.rows), 16)
        release, once = plan.pipeline.release, plan.rounds == 1 and not visible
        with specialise(
            consumers, release, lambda: feed(consumers, rings, release), lambda: walk.start(rings, consumers)
        ):
            sums = Accumulator.new(cta, "sums", plan.cols // 8)

            def write(step: Expr) -> None:
                weigh = softmax.finish(sums) if softmax else None
                output.write(sums, walk.row, walk.first_col + step * plan.cols, step, weigh=weigh)

            hidden.start()
            with cta.when(not once):
                sums.clear(cta)
            with cta.loop("round", walk.rounds) as turn:
                left = hidden.make(turn, None if once else sums)
                with cta.loop("col_step", plan.col_steps) as step:
                    with cta.when(once):
                        sums.clear(cta)
                    first = (turn * plan.col_steps + step) * walk.slices
                    if visible and visible.band.is_read:
                        visible.clear_beyond(consumers, down_ring, first)
                    accumulate(cta, sums, left, down_ring, first, walk.slices, down.x.dtype)
                    hidden.release(equal(step, plan.col_steps - 1))
                    if once:
                        write(step)
            if not once:
                write(0)
            hidden.drain()


class _Walk:
    """Which tiles a CTA visits, at each step of its two rings."""

    def __init__(self, cta: Cta, plan: FusedPlan, size: Footprint, visible: VisibleTiles | None) -> None:
        self._cta, self.plan, self._size, self.visible = cta, plan, size, visible
        self.slices = plan.shufflers * plan.strip
        """The tiles of the hidden layer that it multiplies in a round."""
        self.up_steps = size.rings[0].steps // (plan.rounds * plan.strip)
        self.row = tile_index(cta, "row") * plan.rows
        sharer = cta.in_grid["split"] * plan.reducers + cta.in_cluster["sum"]
        self.rounds: Expr = visible.count if visible else plan.rounds
        self._first_slice = sharer * plan.rounds * self.slices
        holder = cta.in_grid["col"] * plan.cluster_cols + cta.group("shuffle", "branch", "depth").index
        self.first_col = holder * plan.col_steps * plan.cols

    def start(self, rings: Sequence[Pipeline], consumers: Consumers) -> None:
        if not (visible := self.visible):
            return
        cta, rows, prefetch = self._cta, self.plan.cluster_rows * self.plan.rows, self.plan.pipeline.prefetch
        if visible.band.is_read:
            if prefetch and visible.can_guess:
                with cta.when(equal(cta.warp, 0)):
                    visible.find(cta.in_grid["row"] * rows, rows, guess=True)
                    with cta.one_thread_of(0):
                        for ring in rings[1:]:
                            ring.fetch_into_l2(ring.operands[0], 0, prefetch)
            sure = self.up_steps, visible.sure * self.up_steps, visible.sure
            for index, (ring, steps) in enumerate(zip(rings, sure, strict=True)):
                with cta.one_thread_of(consumers.warps + index):
                    ring.begin(steps)
            cta.wait_for_previous_launch()
        visible.find(cta.in_grid["row"] * rows, rows)

    def ring(self, index: int, operands: Sequence[Operand], consumers: Consumers) -> Pipeline:
        size, prefetch, visible = self._size.rings[index], self.plan.pipeline.prefetch, self.visible
        if visible:
            size = replace(size, steps=size.steps // self.plan.rounds * self.rounds)
            prefetch *= not visible.band.is_read
        return Pipeline(self._cta, operands, size, consumers.warps, prefetch, may_be_short=bool(visible))

    def resident(self, x: Operand, consumers: Consumers) -> Pipeline:
        size = PipelineSize(self.up_steps, x.tile.bytes, self.up_steps, self.up_steps * x.tile.bytes)
        return Pipeline(self._cta, [x], size, consumers.warps, 0)

    def hidden_col(self, tile: Expr) -> Expr:
        if self.visible:
            return self.visible.tile(tile) * self.plan.hidden
        plan, first_of_round = self.plan, self._first_slice + tile // self.plan.strip * self.slices
        return (first_of_round + self._cta.in_cluster["shuffle"] * plan.strip + tile % plan.strip) * plan.hidden

    def gate(self, before_loads: Callable[[Cta, Expr], None], steps_per_tile: int, step: Expr) -> None:
        with self._cta.when(equal(step % steps_per_tile, 0)):
            before_loads(self._cta, self.hidden_col(step // steps_per_tile))

    def operands(
        self,
        tiles: Sequence[Tile],
        maps: Sequence[list[Source]],
        loader: Loader | None,
        settled: Sequence[bool],
        leads: Expr | bool,
    ) -> tuple[list[Operand], list[Operand]]:
        """Those of each ring, given X's, the first weights' and the second's tiles and tensor maps.

        The CTAs that lead the rows prefetch.
        """
        cta, plan, first_maps = self._cta, self.plan, maps[1]
        if plan.branch_ctas > 1:
            first_maps = [
                replace(each, part=0, condition=equal(cta.in_cluster["branch"], each.part)) for each in maps[1]
            ]
        x_sharers = cta.group(*["sum", "shuffle"] * plan.multicast_input)
        sharers = cta.group(*["row"] * plan.multicast_weights)
        operand = functools.partial(Operand, batch=batch_of(cta))
        up = [
            operand(tiles[0], maps[0], lambda step: (self.row, self._up_term(step)), x_sharers, loader=loader),
            operand(
                tiles[1], first_maps, self._up_origin, sharers, all_of(leads, equal(cta.in_grid["col"], 0)), settled[0]
            ),
        ]
        return up, [operand(tiles[2], maps[2], self._down_origin, sharers, leads, settled[1])]

    def _up_term(self, step: Expr) -> Expr:
        return (self._cta.in_cluster["depth"] * self.up_steps + step % self.up_steps) * self.plan.depth

    def _up_origin(self, step: Expr) -> tuple[Expr, Expr]:
        return self.hidden_col(step // self.up_steps), self._up_term(step)

    def _down_origin(self, step: Expr) -> tuple[Expr, Expr]:
        plan, turn = self.plan, step // (self.slices * self.plan.col_steps)
        col = self.first_col + step // self.slices % plan.col_steps * plan.cols
        tile = self.visible.tile(turn) if self.visible else self._first_slice + turn * self.slices + step % self.slices
        return col, tile * plan.hidden


class _Hidden:
    """Makes a round's tiles of the hidden layer, and keeps them at the plan's level."""

    def __init__(
        self,
        host: Host,
        stage: Contraction,
        consumers: Consumers,
        walk: _Walk,
        rings: tuple[Pipeline, Pipeline],
        softmax: OnlineSoftmax | None,
    ) -> None:
        """`rings` bring the input and the weights, and may be the same."""
        (self._input, ring), self._softmax = rings, softmax
        self._host, self._stage, self._consumers, self._walk, self._ring = host, stage, consumers, walk, ring
        self._cta, self._plan, self._branches = consumers.cta, walk.plan, ring.operands[-1].tile.parts
        plan, joiners = walk.plan, consumers.cta.group("branch", "depth")
        self._exchange, self._held = None, None
        if joiners.size > 1:
            slots = self._branches * plan.hidden // 8
            self._exchange = AllExchange(consumers, joiners, slots, plan.branch_ctas, plan.rounds * plan.strip)
        if plan.placement != "register":
            self._held = HeldTiles(consumers, self._cta.group("shuffle"), Tile(plan.rows, plan.hidden), plan.strip)

    def start(self) -> None:
        if self._softmax:
            self._softmax.start()
            self._warm()
        if self._input is not self._ring:
            with self._cta.loop("step", self._walk.up_steps) as step:
                self._input.wait(step)

    def _warm(self) -> None:
        """A mask's or a bias's first tile, while the keys are on their way."""
        (store,), walk = self._stage.stores, self._walk
        if not walk.visible and find(store.value, tvm.ir.TensorLoad):
            unused = Accumulator.new(self._cta, "unused", self._plan.hidden // 8)
            unused.clear(self._cta)
            with self._consumers.holding():
                Epilogue(self._host, self._consumers, self._stage, store).warm(unused, walk.row, walk.hidden_col(0))

    def make(self, turn: Expr, so_far: Accumulator | None) -> Left:
        """`so_far` has the second product's sums of the rounds before."""
        cta, held, consumers = self._cta, self._held, self._consumers
        if held is None:
            return left_in_registers(cta, self._tile(turn, so_far))
        with cta.loop("tile", self._plan.strip) as tile:
            words = self._tile(turn * self._plan.strip + tile, so_far)
            with consumers.holding():
                with cta.when(all_of(turn > 0, equal(tile, 0))):
                    held.acquire(turn - 1)
                held.write(tile, words)
        with consumers.holding():
            held.share(turn)
        return left_in_shared(consumers, held.tile, held.address)

    def release(self, is_last_use: Expr | bool) -> None:
        if self._held:
            with self._consumers.holding(), self._cta.when(is_last_use):
                self._held.release()

    def drain(self) -> None:
        if self._held and self._plan.shufflers > 1:
            with self._consumers.holding():
                self._held.acquire(self._plan.rounds - 1)

    def _tile(self, tile: Expr, so_far: Accumulator | None) -> Buffer:
        cta, plan, walk, ring = self._cta, self._plan, self._walk, self._ring
        sums = Accumulator.new(cta, "hidden", plan.hidden // 8, self._branches)
        sums.clear(cta)
        first = tile * walk.up_steps
        left = left_in_shared(
            self._consumers, self._input.operands[0].tile, lambda k: self._input.tile_address(0, first + k)
        )
        accumulate(cta, sums, left, ring, first, walk.up_steps, self._stage.x.dtype)
        words = cta.registers("words", plan.hidden // 4, "uint32")
        (store,), origin = self._stage.stores, (walk.row, walk.hidden_col(tile))
        overhangs = plan.splits * plan.reducers * plan.rounds * walk.slices * plan.hidden > self._stage.cols
        with self._consumers.holding():
            sums = self._exchange(sums, tile) if self._exchange else sums
            if self._softmax:
                cheaper = walk.visible.cheaper_scores(origin[1]) if walk.visible else []
                if overhangs and not cheaper and plan.rounds > 1:
                    cheaper = [(origin[1] + plan.hidden <= self._stage.cols, store.value, True)]
                self._score(sums, origin, cheaper, store.value, overhangs)
                self._softmax.step(sums, words, store.to.dtype, so_far)
            else:
                Epilogue(self._host, self._consumers, self._stage, store).pack(
                    words, sums, *origin, zero_tail=overhangs
                )
        return words

    def _score(
        self, sums: Accumulator, at: tuple[Expr, Expr], cheaper: list[tuple[Expr, Expr, bool]], score: Expr, cut: bool
    ) -> None:
        """By the first of `cheaper` whose condition holds, or else by `score`. With `cut`, the tile may overhang."""
        if cheaper:
            (condition, value, is_inside), *rest = cheaper
            with self._cta.when(condition):
                self._score(sums, at, [], value, cut and not is_inside)
            with self._cta.otherwise():
                self._score(sums, at, rest, score, cut)
            return
        epilogue = Epilogue(self._host, self._consumers, self._stage, replace(self._stage.stores[0], value=score))
        epilogue.in_place(sums, *at, tirx.const(-math.inf, "float32") if cut else None)
