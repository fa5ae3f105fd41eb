"""One product: each CTA streams its slice of the sum through a ring into a tile, or several."""

from collections.abc import Callable, Sequence

from ...codegen.emit import equal
from ...codegen.host import Host
from ...codegen.sm90.launch import Input, batch_of, holding_row, launch, loader_of, sources
from ...codegen.sm90.mainloop import Accumulator, accumulate, left_in_shared, overread_bytes
from ...codegen.sm90.pipeline import Operand, Pipeline
from ...codegen.sm90.resources import Footprint
from ...codegen.sm90.roles import Consumers, feed, specialise
from ...codegen.sm90.swapped import Swapped
from ...codegen.sm90.tile import Tile
from ...codegen.sm90.tile_schedulers import TileScheduler, WorkTile
from ...ir.loops import Expr
from ...ir.operands import Weights
from ...ir.stages import Contraction
from ..plan import GemmPlan
from ..sizes import is_transposed
from .output import Output


class Gemm:
    """Make it before the launch. Its ring has the steps of all its work tiles, and so loads a tile ahead."""

    def __init__(
        self,
        host: Host,
        stage: Contraction,
        operands: tuple[Input, Sequence[Weights]],
        output: Output,
        plan: GemmPlan,
        size: Footprint,
        scheduler: TileScheduler,
        name: str,
    ) -> None:
        self._stage, self._output, self.plan, self.size, self.scheduler = stage, output, plan, size, scheduler
        (self._x, weights), self.steps = operands, size.rings[0].steps // scheduler.turns
        self._tiles = Tile(plan.rows, plan.depth), Tile(plan.cols, plan.depth, len(weights), is_transposed(stage))
        self._sources = sources(host, (self._x,), self._tiles[0]), sources(host, weights, self._tiles[1])
        self._is_settled = all(host.is_settled(part.buffer) for each in weights for part in each.parts)
        self.name = name
        self.cluster = {"sum": plan.reducers, "col": plan.cluster_cols, "row": plan.cluster_rows}

    def attach(self, consumers: Consumers) -> None:
        """Takes its shared memory."""
        self.consumers, cta, plan = consumers, consumers.cta, self.plan
        self.first_term = (cta.in_grid["split"] * plan.reducers + cta.in_cluster["sum"]) * self.steps * plan.depth
        self.ring = Pipeline(cta, self._operands(), self.size.rings[0], consumers.warps, plan.pipeline.prefetch)
        self._swapped = Swapped(consumers, self.ring) if plan.swapped else None
        self._output.attach(consumers, self.size, self.ring, self.scheduler.turns)
        cta.allocate(overread_bytes(self._tiles[1].parts * plan.cols if plan.swapped else plan.rows), 16)

    def consume(self, after_sums: Callable[[Expr], None] = lambda turn: None) -> None:
        consumers, cta, scheduler = self.consumers, self.consumers.cta, self.scheduler
        ring, steps = self.ring, self.steps
        with cta.loop("turn", scheduler.turns) as turn:
            sums = Accumulator.new(cta, "sums", self.plan.cols // 8, self._tiles[1].parts)
            here = scheduler.work_tile(cta, turn)
            sums.clear(cta)
            self._output.warm(sums, here.row, here.col)
            if self._swapped:
                self._swapped.compute(sums, turn, steps, self._stage.x.dtype)
            else:
                left = left_in_shared(consumers, self._tiles[0], lambda k: ring.tile_address(0, turn * steps + k))
                accumulate(cta, sums, left, ring, turn * steps, steps, self._stage.x.dtype)
            after_sums(turn)
            # The compiler would work out a later tile's addresses early, in registers that the sums need.
            late = cta.zero_after_wait() if scheduler.turns > 1 else 0
            self._output.write(sums, here.row + late, here.col + late, turn, here.window)
            scheduler.after_stores(consumers, turn)
        self._output.drain()

    def _operands(self) -> list[Operand]:
        cta, plan, scheduler, steps = self.consumers.cta, self.plan, self.scheduler, self.steps
        first = scheduler.work_tile(cta, 0)

        def work_tile(step: Expr) -> WorkTile:
            return scheduler.work_tile(cta, step // steps) if scheduler.turns > 1 else first

        def term(step: Expr) -> Expr:
            return self.first_term + (step % steps if scheduler.turns > 1 else step) * plan.depth

        def gate(step: Expr) -> None:
            with cta.when(equal(step % steps, 0)):
                scheduler.before_loads(cta, step // steps)

        return [
            Operand(
                self._tiles[0],
                self._sources[0],
                lambda step: (work_tile(step).input_row, term(step)),
                cta.group(*["col"] * plan.multicast_input),
                gate=gate if scheduler.waits else None,
                loader=loader_of(self._x),
                batch=batch_of(cta),
            ),
            Operand(
                self._tiles[1],
                holding_row(self._sources[1], first.col),
                lambda step: (work_tile(step).weights_row, term(step)),
                cta.group(*["row"] * plan.multicast_weights),
                evicts=plan.evict,
                prefetches=equal(first.row, 0),
                settled=self._is_settled,
                batch=batch_of(cta),
            ),
        ]


def gemm_kernel(host: Host, gemm: Gemm) -> None:
    with launch(host, gemm.name, gemm.scheduler.grid, gemm.size, gemm.cluster) as cta:
        gemm.attach(Consumers(cta, gemm.plan.rows))
        consumers, release = gemm.consumers, gemm.plan.pipeline.release
        with specialise(consumers, release, lambda: feed(consumers, [gemm.ring], release)):
            gemm.consume()
