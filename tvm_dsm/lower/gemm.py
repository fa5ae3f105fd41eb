"""One kernel for one product: each CTA streams its slice of the sum through a ring into a tile, or several."""

from collections.abc import Sequence

from ..dataflow.chain import Stage
from ..dataflow.footprint import Footprint
from ..dataflow.plan import GemmPlan
from ..dataflow.sizes import Matrix, Weights
from ..schedule.nest import Expr
from .emit import equal
from .host import Host
from .launch import holding_row, launch, sources
from .mma import Sums, accumulate, left_in_shared
from .output import Output
from .ring import Operand, Ring
from .roles import Consumers, specialise
from .tile import Tile
from .tours import Stop, Tour


def gemm_kernel(
    host: Host,
    stage: Stage,
    operands: tuple[Matrix, Sequence[Weights]],
    output: Output,
    plan: GemmPlan,
    size: Footprint,
    tour: Tour,
) -> None:
    """The ring of `size` has the steps of the whole tour, so that it loads a tile during the epilogue before."""
    (x, weights), steps = operands, size.rings[0].steps // tour.turns
    x_tile = Tile(plan.rows, plan.depth)
    w_tile = Tile(plan.cols, plan.depth, len(weights), stage.size.transposed)
    x_sources, w_sources = sources(host, (x,), x_tile), sources(host, weights, w_tile)
    cluster = {"sum": plan.reducers, "col": plan.cluster_cols, "row": plan.cluster_rows}
    with launch(host, tour.grid, plan, size, cluster) as cta:
        first_step, first = (cta.in_grid["split"] * plan.reducers + cta.in_cluster["sum"]) * steps, tour.stop(cta, 0)

        def stop(step: Expr) -> Stop:
            return tour.stop(cta, step // steps) if tour.turns > 1 else first

        def term(step: Expr) -> Expr:
            return (first_step + (step % steps if tour.turns > 1 else step)) * plan.depth

        def gate(step: Expr) -> None:
            with cta.when(equal(step % steps, 0)):
                tour.before_loads(cta, step // steps)

        loaded = [
            Operand(
                x_tile,
                x_sources,
                lambda step: (stop(step).input_row, term(step)),
                cta.group(*["col"] * plan.multicast_input),
                gate=gate if tour.waits else None,
            ),
            Operand(
                w_tile,
                holding_row(w_sources, first.col),
                lambda step: (stop(step).weights_row, term(step)),
                cta.group(*["row"] * plan.multicast_weights),
                prefetches=equal(first.row, 0),
                # The kernel before ours has waited for all earlier launches, and writes only our input.
                settled=stage.x is None,
            ),
        ]
        consumers = Consumers(cta, plan.rows)
        ring = Ring(cta, loaded, size.rings[0], consumers.warps, plan.pipeline.prefetch)
        output.attach(consumers, size, ring, tour.turns)
        with specialise(consumers, [ring], plan.pipeline.release), cta.loop("turn", tour.turns) as turn:
            sums, here = Sums.new(cta, "sums", plan.cols // 8, len(weights)), tour.stop(cta, turn)
            sums.clear(cta)
            output.warm(sums, here.row, here.col)
            left = left_in_shared(consumers, x_tile, lambda step: ring.tile_address(0, turn * steps + step))
            accumulate(cta, sums, left, ring, turn * steps, steps, stage.operand_dtype)
            # The compiler would work out a later tile's addresses early, in registers that the sums need.
            late = cta.zero_after_wait() if tour.turns > 1 else 0
            output.write(sums, here.row + late, here.col + late, turn, here.window)
            tour.after_stores(consumers, turn)
