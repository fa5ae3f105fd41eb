"""One product: each CTA streams its slice of the sum through a ring into a tile, or several."""

from collections.abc import Callable, Sequence

from ..dataflow.chain import Stage
from ..dataflow.footprint import Footprint, overread_bytes
from ..dataflow.plan import GemmPlan
from ..dataflow.sizes import Weights
from ..schedule.nest import Expr
from .emit import equal
from .gathers import Gathered, Input
from .host import Host
from .launch import holding_row, launch, sources
from .mma import Sums, accumulate, left_in_shared
from .output import Output
from .ring import Operand, Ring
from .roles import Consumers, feed, specialise
from .swapped import Swapped
from .tile import Tile
from .tours import Stop, Tour


class Gemm:
    """Make it before the launch. Its ring has the steps of the whole tour, and so loads a tile ahead."""

    def __init__(
        self,
        host: Host,
        stage: Stage,
        operands: tuple[Input, Sequence[Weights]],
        output: Output,
        plan: GemmPlan,
        size: Footprint,
        tour: Tour,
    ) -> None:
        self._stage, self._output, self.plan, self.size, self.tour = stage, output, plan, size, tour
        (self._x, weights), self.steps = operands, size.rings[0].steps // tour.turns
        self._tiles = Tile(plan.rows, plan.depth), Tile(plan.cols, plan.depth, len(weights), stage.size.transposed)
        self._sources = sources(host, (self._x,), self._tiles[0]), sources(host, weights, self._tiles[1])
        self.cluster = {"sum": plan.reducers, "col": plan.cluster_cols, "row": plan.cluster_rows}

    def attach(self, consumers: Consumers) -> None:
        """Takes its shared memory."""
        self.consumers, cta, plan = consumers, consumers.cta, self.plan
        self.first_term = (cta.in_grid["split"] * plan.reducers + cta.in_cluster["sum"]) * self.steps * plan.depth
        self.ring = Ring(cta, self._operands(), self.size.rings[0], consumers.warps, plan.pipeline.prefetch)
        self._swapped = Swapped(consumers, self.ring) if plan.swapped else None
        self._output.attach(consumers, self.size, self.ring, self.tour.turns)
        cta.allocate(overread_bytes(plan, self._tiles[1].parts), 16)

    def consume(self, after_sums: Callable[[Expr], None] = lambda turn: None) -> None:
        consumers, cta, tour, ring, steps = self.consumers, self.consumers.cta, self.tour, self.ring, self.steps
        with cta.loop("turn", tour.turns) as turn:
            sums, here = Sums.new(cta, "sums", self.plan.cols // 8, self._tiles[1].parts), tour.stop(cta, turn)
            sums.clear(cta)
            self._output.warm(sums, here.row, here.col)
            if self._swapped:
                self._swapped.compute(sums, turn, steps, self._stage.operand_dtype)
            else:
                left = left_in_shared(consumers, self._tiles[0], lambda k: ring.tile_address(0, turn * steps + k))
                accumulate(cta, sums, left, ring, turn * steps, steps, self._stage.operand_dtype)
            after_sums(turn)
            # The compiler would work out a later tile's addresses early, in registers that the sums need.
            late = cta.zero_after_wait() if tour.turns > 1 else 0
            self._output.write(sums, here.row + late, here.col + late, turn, here.window)
            tour.after_stores(consumers, turn)
        self._output.drain()

    def _operands(self) -> list[Operand]:
        cta, plan, tour, steps = self.consumers.cta, self.plan, self.tour, self.steps
        first, patches = tour.stop(cta, 0), self._x if isinstance(self._x, Gathered) else None

        def stop(step: Expr) -> Stop:
            return tour.stop(cta, step // steps) if tour.turns > 1 else first

        def term(step: Expr) -> Expr:
            return self.first_term + (step % steps if tour.turns > 1 else step) * plan.depth

        def gate(step: Expr) -> None:
            with cta.when(equal(step % steps, 0)):
                tour.before_loads(cta, step // steps)

        return [
            Operand(
                self._tiles[0],
                self._sources[0],
                lambda step: (stop(step).input_row, term(step)),
                cta.group(*["col"] * plan.multicast_input),
                gate=gate if tour.waits else None,
                patches=patches,
            ),
            Operand(
                self._tiles[1],
                holding_row(self._sources[1], first.col),
                lambda step: (stop(step).weights_row, term(step)),
                cta.group(*["row"] * plan.multicast_weights),
                evicts=plan.evict,
                prefetches=equal(first.row, 0),
                # The kernel before ours has waited for all earlier launches, and writes only our input.
                settled=self._stage.x is None or bool(patches and patches.before),
            ),
        ]


def gemm_kernel(host: Host, gemm: Gemm) -> None:
    with launch(host, gemm.tour.grid, gemm.size, gemm.cluster) as cta:
        gemm.attach(Consumers(cta, gemm.plan.rows))
        consumers, release = gemm.consumers, gemm.plan.pipeline.release
        with specialise(consumers, release, lambda: feed(consumers, [gemm.ring], release)):
            gemm.consume()
