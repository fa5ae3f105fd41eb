"""One kernel for a whole chain: each CTA makes tiles of the hidden layer, and multiplies them into the output."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from ...codegen.cta import Cta
from ...codegen.emit import all_of, equal
from ...codegen.host import Host
from ...codegen.sm90.epilogue import Epilogue
from ...codegen.sm90.exchanges import AllExchange, HeldTiles
from ...codegen.sm90.launch import Input, batch_of, launch, loader_of, sources, tile_index
from ...codegen.sm90.mainloop import Accumulator, Left, accumulate, left_in_registers, left_in_shared, overread_bytes
from ...codegen.sm90.pipeline import Loader, Operand, Pipeline, Source
from ...codegen.sm90.resources import Footprint
from ...codegen.sm90.roles import Consumers, feed, specialise
from ...codegen.sm90.tile import Tile
from ...codegen.sm90.tile_schedulers import TileScheduler
from ...ir.loops import Buffer, Expr
from ...ir.operands import Weights
from ...ir.stages import Contraction
from ..plan import FusedPlan
from ..sizes import is_transposed
from .output import Output


def fused_kernel(
    host: Host,
    stages: Sequence[Contraction],
    x: Input,
    weights: Sequence[Sequence[Weights]],
    output: Output,
    plan: FusedPlan,
    size: Footprint,
    name: str,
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
    settled = [all(host.is_settled(part.buffer) for each in own for part in each.parts) for own in weights]
    with launch(host, name, TileScheduler(x, plan, size, up.batch).grid, size, cluster) as cta:
        walk = _Walk(cta, plan, size)
        up_operands, down_operands = walk.operands(tiles, maps, loader_of(x), settled)
        consumers = Consumers(cta, plan.rows)
        up_ring = Pipeline(cta, up_operands, size.rings[0], consumers.warps, plan.pipeline.prefetch)
        output.attach(consumers, size, up_ring, plan.col_steps)
        down_ring = Pipeline(cta, down_operands, size.rings[1], consumers.warps, plan.pipeline.prefetch)
        hidden = _Hidden(host, up, consumers, walk, up_ring)
        cta.allocate(overread_bytes(plan.rows), 16)
        release = plan.pipeline.release
        with specialise(consumers, release, lambda: feed(consumers, [up_ring, down_ring], release)):
            sums = Accumulator.new(cta, "sums", plan.cols // 8)
            with cta.when(plan.rounds > 1):
                sums.clear(cta)
            with cta.loop("round", plan.rounds) as turn:
                left = hidden.make(turn)
                with cta.loop("col_step", plan.col_steps) as step:
                    with cta.when(plan.rounds == 1):
                        sums.clear(cta)
                    first = (turn * plan.col_steps + step) * walk.slices
                    accumulate(cta, sums, left, down_ring, first, walk.slices, down.x.dtype)
                    hidden.release(equal(step, plan.col_steps - 1))
                    with cta.when(plan.rounds == 1):
                        output.write(sums, walk.row, walk.first_col + step * plan.cols, step)
            with cta.when(plan.rounds > 1):
                output.write(sums, walk.row, walk.first_col)
            hidden.drain()


class _Walk:
    """Which tiles a CTA visits, at each step of its two rings."""

    def __init__(self, cta: Cta, plan: FusedPlan, size: Footprint) -> None:
        self._cta, self.plan = cta, plan
        self.slices = plan.shufflers * plan.strip
        """The tiles of the hidden layer that it multiplies in a round."""
        self.up_steps = size.rings[0].steps // (plan.rounds * plan.strip)
        self.row = tile_index(cta, "row") * plan.rows
        self._first_slice = (cta.in_grid["split"] * plan.reducers + cta.in_cluster["sum"]) * plan.rounds * self.slices
        holder = cta.in_grid["col"] * plan.cluster_cols + cta.group("shuffle", "branch", "depth").index
        self.first_col = holder * plan.col_steps * plan.cols

    def hidden_col(self, tile: Expr) -> Expr:
        plan, first_of_round = self.plan, self._first_slice + tile // self.plan.strip * self.slices
        return (first_of_round + self._cta.in_cluster["shuffle"] * plan.strip + tile % plan.strip) * plan.hidden

    def operands(
        self, tiles: Sequence[Tile], maps: Sequence[list[Source]], loader: Loader | None, settled: Sequence[bool]
    ) -> tuple[list[Operand], list[Operand]]:
        """Those of each ring, given X's, the first weights' and the second's tiles and tensor maps."""
        cta, plan, first_maps = self._cta, self.plan, maps[1]
        if plan.branch_ctas > 1:
            first_maps = [
                replace(each, part=0, condition=equal(cta.in_cluster["branch"], each.part)) for each in maps[1]
            ]
        x_sharers = cta.group(*["sum", "shuffle"] * plan.multicast_input)
        sharers = cta.group(*["row"] * plan.multicast_weights)
        leads = all_of(equal(self.row, 0), equal(cta.in_grid["col"], 0))
        operand = functools.partial(Operand, batch=batch_of(cta))
        up = [
            operand(tiles[0], maps[0], lambda step: (self.row, self._up_term(step)), x_sharers, loader=loader),
            operand(tiles[1], first_maps, self._up_origin, sharers, leads, settled[0]),
        ]
        return up, [operand(tiles[2], maps[2], self._down_origin, sharers, equal(self.row, 0), settled[1])]

    def _up_term(self, step: Expr) -> Expr:
        return (self._cta.in_cluster["depth"] * self.up_steps + step % self.up_steps) * self.plan.depth

    def _up_origin(self, step: Expr) -> tuple[Expr, Expr]:
        return self.hidden_col(step // self.up_steps), self._up_term(step)

    def _down_origin(self, step: Expr) -> tuple[Expr, Expr]:
        plan, turn = self.plan, step // (self.slices * self.plan.col_steps)
        col = self.first_col + step // self.slices % plan.col_steps * plan.cols
        return col, (self._first_slice + turn * self.slices + step % self.slices) * plan.hidden


class _Hidden:
    """Makes a round's tiles of the hidden layer, and keeps them at the plan's level."""

    def __init__(self, host: Host, stage: Contraction, consumers: Consumers, walk: _Walk, ring: Pipeline) -> None:
        self._host, self._stage, self._consumers, self._walk, self._ring = host, stage, consumers, walk, ring
        self._cta, self._plan, self._branches = consumers.cta, walk.plan, ring.operands[1].tile.parts
        plan, joiners = walk.plan, consumers.cta.group("branch", "depth")
        self._exchange, self._held = None, None
        if joiners.size > 1:
            slots = self._branches * plan.hidden // 8
            self._exchange = AllExchange(consumers, joiners, slots, plan.branch_ctas, plan.rounds * plan.strip)
        if plan.placement != "register":
            self._held = HeldTiles(consumers, self._cta.group("shuffle"), Tile(plan.rows, plan.hidden), plan.strip)

    def make(self, turn: Expr) -> Left:
        cta, held, consumers = self._cta, self._held, self._consumers
        if held is None:
            return left_in_registers(cta, self._tile(turn))
        with cta.loop("tile", self._plan.strip) as tile:
            words = self._tile(turn * self._plan.strip + tile)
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

    def _tile(self, tile: Expr) -> Buffer:
        cta, plan, walk, ring = self._cta, self._plan, self._walk, self._ring
        sums = Accumulator.new(cta, "hidden", plan.hidden // 8, self._branches)
        sums.clear(cta)
        first = tile * walk.up_steps
        left = left_in_shared(self._consumers, ring.operands[0].tile, lambda k: ring.tile_address(0, first + k))
        accumulate(cta, sums, left, ring, first, walk.up_steps, self._stage.x.dtype)
        words = cta.registers("words", plan.hidden // 4, "uint32")
        with self._consumers.holding():
            sums = self._exchange(sums, tile) if self._exchange else sums
            overhangs = plan.splits * plan.reducers * plan.rounds * walk.slices * plan.hidden > self._stage.cols
            epilogue = Epilogue(self._host, self._consumers, self._stage, self._stage.stores[0])
            epilogue.pack(words, sums, walk.row, walk.hidden_col(tile), zero_tail=overhangs)
        return words
