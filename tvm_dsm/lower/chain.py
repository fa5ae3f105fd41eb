"""Puts the parts together into the kernels of a chain's plan."""

from contextlib import AbstractContextManager

from ..dataflow.chain import Chain, Stage
from ..dataflow.footprint import Footprint, footprints, overread_bytes
from ..dataflow.plan import FusedPlan, GemmPlan, Plan
from ..dataflow.sizes import Matrix
from ..schedule.nest import Buffer, Expr
from .copies import padded_matrix, repack
from .cta import Cta
from .emit import all_of, equal
from .epilogue import Epilogue
from .exchange import AllExchange, HeldTiles
from .host import Host, Program
from .mma import Sums, accumulate, left_in_registers, left_in_shared
from .output import Output
from .ring import Operand, Ring, Source
from .roles import Consumers, specialise
from .tile import Tile

Weights = tuple[Matrix, ...]


def lower_chain(chain: Chain, plan: Plan) -> Program:
    host, first, last = Host(chain.graph), chain.stages[0], chain.stages[-1]
    assert first.x is not None
    x = first.x if first.x.row_major else repack(host, first.x)
    weights = [
        tuple(repack(host, w) for w in stage.weights) if stage.weights_need_repacking else stage.weights
        for stage in chain.stages
    ]
    y = Matrix(chain.output, last.rows, last.cols, last.cols)
    sizes = footprints(chain.size, plan)
    if isinstance(plan, FusedPlan):
        output = Output(host, last, y, plan)
        _fused_kernel(host, chain, x, weights, output, plan, sizes[0])
        output.finish()
        return host.program()
    hidden = [padded_matrix(host, "hidden layer", first.rows, first.cols, first.dtype)] if first is not last else []
    # All outputs first: one may add a launch, and the two kernels should follow each other closely.
    outputs = [Output(host, *each) for each in zip(chain.stages, [*hidden, y], plan.kernels, strict=True)]
    for i, left in enumerate([x, *hidden]):
        _gemm_kernel(host, chain.stages[i], left, weights[i], outputs[i], plan.kernels[i], sizes[i])
        outputs[i].finish()
    return host.program()


def _gemm_kernel(
    host: Host, stage: Stage, x: Matrix, weights: Weights, output: Output, plan: GemmPlan, size: Footprint
) -> None:
    """Each CTA streams its slice of the sum through one ring into one tile."""
    steps = size.rings[0].steps
    x_tile = Tile(plan.rows, plan.depth)
    w_tile = Tile(plan.cols, plan.depth, len(weights), stage.size.transposed)
    x_sources, w_sources = _sources(host, (x,), x_tile), _sources(host, weights, w_tile)
    cluster = {"sum": plan.reducers, "col": plan.cluster_cols, "row": plan.cluster_rows}
    with _launch(host, plan, size, cluster) as cta:
        row, col = _index(cta, "row") * plan.rows, _index(cta, "col") * plan.cols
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
                w_sources,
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
            left = left_in_shared(consumers, x_tile, lambda step: ring.tile_address(0, step))
            accumulate(cta, sums, left, ring, 0, steps, stage.operand_dtype)
            output.write(sums, row, col)
        _close(cta, plan, size)


def _fused_kernel(
    host: Host, chain: Chain, x: Matrix, weights: list[Weights], output: Output, plan: FusedPlan, size: Footprint
) -> None:
    """Each CTA makes tiles of the hidden layer, and multiplies them into its share of the output."""
    up, down = chain.stages
    tiles, slices = plan.rounds * plan.strip, plan.shufflers * plan.strip
    up_steps = size.rings[0].steps // tiles
    x_tile = Tile(plan.rows, plan.depth)
    up_tile = Tile(plan.hidden, plan.depth, len(weights[0]) // plan.branch_ctas, up.size.transposed)
    down_tile = Tile(plan.cols, plan.hidden, 1, down.size.transposed)
    x_sources, up_sources = _sources(host, (x,), x_tile), _sources(host, weights[0], up_tile)
    down_sources = _sources(host, weights[1], down_tile)
    cluster = {
        "sum": plan.reducers,
        "shuffle": plan.shufflers,
        "branch": plan.branch_ctas,
        "depth": plan.exchangers,
        "row": plan.cluster_rows,
    }
    with _launch(host, plan, size, cluster) as cta:
        at = cta.in_cluster
        row = _index(cta, "row") * plan.rows
        first_slice = (cta.in_grid["split"] * plan.reducers + at["sum"]) * plan.rounds * slices
        first_col = cta.in_grid["col"] * plan.cluster_cols + cta.group("shuffle", "branch", "depth").index
        first_col = first_col * plan.col_steps * plan.cols

        def hidden_col(tile: Expr) -> Expr:
            return (
                first_slice + tile // plan.strip * slices + at["shuffle"] * plan.strip + tile % plan.strip
            ) * plan.hidden

        def up_term(step: Expr) -> Expr:
            return (at["depth"] * up_steps + step % up_steps) * plan.depth

        def down_origin(step: Expr) -> tuple[Expr, Expr]:
            turn = step // (slices * plan.col_steps)
            col = first_col + step // slices % plan.col_steps * plan.cols
            return col, (first_slice + turn * slices + step % slices) * plan.hidden

        if plan.branch_ctas > 1:
            up_sources = [Source(each.tensor_map, 0, equal(at["branch"], each.part)) for each in up_sources]
        x_sharers = cta.group(*["sum", "shuffle"] * plan.multicast_input)
        w_sharers = cta.group(*["row"] * plan.multicast_weights)
        leads = all_of(equal(row, 0), equal(cta.in_grid["col"], 0))
        up_operands = [
            Operand(x_tile, x_sources, lambda step: (row, up_term(step)), x_sharers),
            Operand(up_tile, up_sources, lambda step: (hidden_col(step // up_steps), up_term(step)), w_sharers, leads),
        ]
        down_operands = [Operand(down_tile, down_sources, down_origin, w_sharers, equal(row, 0))]

        consumers = Consumers(cta, plan.rows)
        up_ring = Ring(cta, up_operands, size.rings[0], consumers.warps, plan.pipeline.prefetch)
        output.attach(consumers, size, up_ring, plan.col_steps)
        down_ring = Ring(cta, down_operands, size.rings[1], consumers.warps, plan.pipeline.prefetch)
        joiners, exchange, held = cta.group("branch", "depth"), None, None
        if joiners.size > 1:
            exchange = AllExchange(consumers, joiners, up_tile.parts * plan.hidden // 8, plan.branch_ctas, tiles)
        if plan.placement != "register":
            held = HeldTiles(consumers, cta.group("shuffle"), Tile(plan.rows, plan.hidden), plan.strip)

        def make_hidden(tile: Expr) -> Buffer:
            sums = Sums.new(cta, "hidden", plan.hidden // 8, up_tile.parts)
            sums.clear(cta)
            left = left_in_shared(consumers, x_tile, lambda k: up_ring.tile_address(0, tile * up_steps + k))
            accumulate(cta, sums, left, up_ring, tile * up_steps, up_steps, up.operand_dtype)
            words = cta.registers("words", plan.hidden // 4, "uint32")
            with consumers.holding():
                sums = exchange(sums, tile) if exchange else sums
                overhangs = plan.splits * plan.reducers * plan.rounds * slices * plan.hidden > up.cols
                Epilogue(host, consumers, up).pack(words, sums, row, hidden_col(tile), zero_tail=overhangs)
            return words

        with specialise(consumers, [up_ring, down_ring], plan.pipeline.release):
            sums = Sums.new(cta, "sums", plan.cols // 8)
            with cta.when(plan.rounds > 1):
                sums.clear(cta)
            with cta.loop("round", plan.rounds) as turn:
                if held is None:
                    left = left_in_registers(cta, make_hidden(turn))
                else:
                    with cta.loop("tile", plan.strip) as tile:
                        words = make_hidden(turn * plan.strip + tile)
                        with consumers.holding():
                            with cta.when(all_of(turn > 0, equal(tile, 0))):
                                held.wait_until_vacant(turn - 1)
                            held.write(tile, words)
                    with consumers.holding():
                        held.share(turn)
                    left = left_in_shared(consumers, held.tile, held.address)
                with cta.loop("col_step", plan.col_steps) as step:
                    with cta.when(plan.rounds == 1):
                        sums.clear(cta)
                    first = (turn * plan.col_steps + step) * slices
                    accumulate(cta, sums, left, down_ring, first, slices, down.operand_dtype)
                    if held is not None:
                        with consumers.holding(), cta.when(equal(step, plan.col_steps - 1)):
                            held.vacate()
                    with cta.when(plan.rounds == 1):
                        output.write(sums, row, first_col + step * plan.cols, step)
            with cta.when(plan.rounds > 1):
                output.write(sums, row, first_col)
            if held is not None and plan.shufflers > 1:
                with consumers.holding():
                    held.wait_until_vacant(plan.rounds - 1)
        _close(cta, plan, size)


def _sources(host: Host, matrices: Weights, tile: Tile) -> list[Source]:
    return [Source(host.tensor_map(matrix, tile.box, tile.transposed), i) for i, matrix in enumerate(matrices)]


def _launch(
    host: Host, plan: GemmPlan | FusedPlan, size: Footprint, cluster: dict[str, int]
) -> AbstractContextManager[Cta]:
    # Rows go fastest, so that the CTAs which read the same weights run at the same time.
    grid = {"col": size.col_clusters, "split": plan.splits, "row": size.row_clusters}
    return host.launch(grid, cluster, 32 * size.warps, min(size.per_sm, 2))


def _index(cta: Cta, axis: str) -> Expr:
    return cta.in_grid[axis] * cta.cluster[axis] + cta.in_cluster[axis]


def _close(cta: Cta, plan: GemmPlan | FusedPlan, size: Footprint) -> None:
    cta.allocate(overread_bytes(plan.rows), 16)
    assert cta.shared_bytes <= size.shared_bytes, (cta.shared_bytes, size.shared_bytes)
