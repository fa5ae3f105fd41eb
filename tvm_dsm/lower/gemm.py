"""One kernel for one product: each CTA streams its slice of the sum through a ring into one tile."""

from collections.abc import Sequence

from ..dataflow.chain import Stage
from ..dataflow.footprint import Footprint
from ..dataflow.plan import GemmPlan
from ..dataflow.sizes import Matrix, Weights
from .emit import equal
from .host import Host
from .launch import holding_row, launch, sources, tile_index
from .mma import Sums, accumulate, left_in_shared
from .output import Output
from .ring import Operand, Ring
from .roles import Consumers, specialise
from .tile import Tile


def gemm_kernel(
    host: Host, stage: Stage, x: Matrix, weights: Sequence[Weights], output: Output, plan: GemmPlan, size: Footprint
) -> None:
    steps = size.rings[0].steps
    x_tile = Tile(plan.rows, plan.depth)
    w_tile = Tile(plan.cols, plan.depth, len(weights), stage.size.transposed)
    x_sources, w_sources = sources(host, (x,), x_tile), sources(host, weights, w_tile)
    cluster = {"sum": plan.reducers, "col": plan.cluster_cols, "row": plan.cluster_rows}
    with launch(host, x, plan, size, cluster) as cta:
        row, col = tile_index(cta, "row") * plan.rows, tile_index(cta, "col") * plan.cols
        first_step = (cta.in_grid["split"] * plan.reducers + cta.in_cluster["sum"]) * steps
        operands = [
            Operand(
                x_tile,
                x_sources,
                lambda step: (row, (first_step + step) * plan.depth),
                cta.group(*["col"] * plan.multicast_input),
            ),
            Operand(
                w_tile,
                holding_row(w_sources, col),
                lambda step: (col, (first_step + step) * plan.depth),
                cta.group(*["row"] * plan.multicast_weights),
                prefetches=equal(row, 0),
                # The kernel before ours has waited for all earlier launches, and writes only our input.
                settled=stage.x is None,
            ),
        ]
        consumers = Consumers(cta, plan.rows)
        ring = Ring(cta, operands, size.rings[0], consumers.warps, plan.pipeline.prefetch)
        output.attach(consumers, size, ring)
        with specialise(consumers, [ring], plan.pipeline.release):
            sums = Sums.new(cta, "sums", plan.cols // 8, len(weights))
            sums.clear(cta)
            output.warm(sums, row, col)
            left = left_in_shared(consumers, x_tile, lambda step: ring.tile_address(0, step))
            accumulate(cta, sums, left, ring, 0, steps, stage.operand_dtype)
            output.write(sums, row, col)
