"""Fits a plan to the device. Its parts say what they need, and the pipelines get the shared memory that is left."""

from dataclasses import replace

from ..codegen.cta import BARRIER_BYTES
from ..codegen.sm90 import online_softmax, transforms
from ..codegen.sm90.codes import code_tile
from ..codegen.sm90.decoded import Teams
from ..codegen.sm90.exchanges import AllExchange, HeldTiles, ReduceScatter
from ..codegen.sm90.float8 import ScaledProducts
from ..codegen.sm90.gathers import Gathered
from ..codegen.sm90.mainloop import overread_bytes
from ..codegen.sm90.pipeline import Pipeline
from ..codegen.sm90.resources import LENDINGS, PANEL_COLS, Footprint, Needs, PipelineSize
from ..codegen.sm90.roles import Consumers
from ..codegen.sm90.split_k import PartialSums
from ..codegen.sm90.staging import Staging
from ..codegen.sm90.swapped import Swapped
from ..codegen.sm90.tile import Tile
from ..errors import ResourceError, ScheduleError
from ..ir.arithmetic import ceil_div, round_up
from ..ir.operands import TMA_ALIGNMENT
from ..ir.transforms import VECTOR
from ..runtime.device import cached_per_gpu, current_gpu
from .plan import FusedPlan, GemmPlan, GlobalPlan, Pipelining, Plan
from .sizes import ChainSize, GemmSize

TILE_ROWS = (16, 32, 64, 128)
MMA_MAX_COLS = 256
MAX_STAGES = 24
MOST_SWAPPED_ROWS = 32


def footprints(size: ChainSize, plan: Plan) -> tuple[Footprint, ...]:
    """One for each kernel. Raises ScheduleError if the plan is illegal or does not fit."""
    if isinstance(plan, FusedPlan):
        return (fused_footprint(size, plan),)
    if plan.persistent:
        return _persistent_footprints(size, plan)
    return tuple(map(gemm_footprint, size, plan.kernels))


@cached_per_gpu(1 << 14)
def gemm_footprint(size: GemmSize, plan: GemmPlan) -> Footprint:
    _check_gemm(size, plan)
    rows, cols = grid = _grid(size, plan, plan.turns * plan.cols)
    width, across = size.branches * plan.cols, cols * plan.cluster_cols
    inputs = size.input_bytes * across * plan.turns, plan.cluster_cols if plan.multicast_input else 1
    parts = [
        Consumers.needs(plan.rows, width // 2, plan.warpgroups),
        Pipeline.needs(inputs, _weight_loads(size.weight_bytes * rows, plan)),
        _loader_needs(size, plan, across * plan.reducers * plan.splits),
        Staging.needs(plan.rows, plan.staging),
    ]
    steps = plan.turns * ceil_div(size.depth, plan.depth * plan.reducers * plan.splits)
    x, weights = (Tile(lines, plan.depth * size.input_width // 2) for lines in (plan.rows, width))
    turned, reused = Swapped.needs(plan.rows, width * plan.swapped), 0
    if codes := size.codes:
        teams = Teams.of(plan.rows, plan.cols, size.branches, plan.warpgroups)
        x = replace(x, rows=loaded_rows(size.routed or size.rows, plan))
        turned = Swapped.needs(plan.rows, width, teams.slices)
        weights = code_tile(plan.cols, plan.depth, size.branches, codes.bits, codes.packed, codes.along_terms)
        parts.append(teams.needs(plan.depth, width // 2))
        turned, reused = (Needs(), turned.shared) if plan.turns == 1 else (turned, 0)
    else:
        parts.append(Needs(shared=overread_bytes(width if plan.swapped else plan.rows)))
    parts += [turned, *[ScaledProducts.needs(width)] * bool(size.float8)]
    return _fit(plan, size, grid, [(steps, x.bytes + weights.bytes)], parts, 1, reused)


@cached_per_gpu(1 << 14)
def fused_footprint(size: ChainSize, plan: FusedPlan) -> Footprint:
    up, down = size
    branches, slices, joiners = (
        up.branches // plan.branch_ctas,
        plan.shufflers * plan.strip,
        plan.exchangers * plan.branch_ctas,
    )
    _check_fused(up, plan)
    _check_tile(plan, plan.hidden, 16, branches)
    _check_tile(plan, plan.cols, down.col_unit, 1)
    rows, repeats = grid = _grid(down, plan, plan.cols * plan.col_steps)  # each column of clusters makes H anew
    first, second = up.branches * plan.hidden // 2, plan.cols // 2
    fragments = plan.hidden // 4 if plan.placement == "register" else 0
    live = second + first + fragments // 2 if plan.rounds > 1 else max(first + fragments // 2, second + fragments)
    live = second + first + fragments // 2 + online_softmax.REGISTERS if down.softmax else live
    readers = ceil_div(up.cols, plan.hidden) * plan.branch_ctas * repeats
    inputs = up.input_bytes * readers, plan.reducers * plan.shufflers if plan.multicast_input else 1
    first_weights, x_bytes = _weight_loads(up.weight_bytes * repeats * rows, plan), Tile(plan.rows, plan.depth).bytes
    parts = [
        Consumers.needs(plan.rows, live),
        Pipeline.needs(first_weights) if down.softmax else Pipeline.needs(inputs, first_weights),
        Pipeline.needs(_weight_loads(down.weight_bytes * rows, plan)),
        _loader_needs(up, plan, repeats * plan.splits * plan.cluster // plan.cluster_rows),
        AllExchange.needs(
            plan.rows * plan.hidden * branches, joiners, plan.rounds * plan.strip, up.sums * repeats * plan.exchangers
        ),
        Needs(shared=overread_bytes(plan.rows)),
    ]
    if down.softmax:
        queries = Pipeline.needs((up.input_bytes * repeats * plan.reducers, 1))
        parts += [queries, Needs(shared=x_bytes * ceil_div(up.depth, plan.depth))]
        parts.append(online_softmax.OnlineSoftmax.needs(plan.rows, plan.reducers))
    if plan.placement != "register":
        elements = up.sums // up.branches * repeats * joiners
        parts.append(HeldTiles.needs(Tile(plan.rows, plan.hidden), plan.shufflers, plan.strip, plan.rounds, elements))
    steps = plan.rounds * plan.strip * ceil_div(up.depth, plan.depth * plan.exchangers)
    rings = [
        (steps, x_bytes * (not down.softmax) + Tile(branches * plan.hidden, plan.depth).bytes),
        (plan.rounds * plan.col_steps * slices, Tile(plan.cols, plan.hidden).bytes),
    ]
    return _fit(plan, down, grid, rings, parts, plan.col_steps)


def loaded_rows(rows: int, plan: GemmPlan) -> int:
    """Of the input's tile for quantised weights, in a product of so many `rows`."""
    return 8 if rows <= 8 and plan.rows == TILE_ROWS[0] else plan.rows


def reads_in_place(size: ChainSize) -> bool:
    return not any(stage.repacked_bytes or stage.gathered or stage.transform or stage.batch > 1 for stage in size)


def can_transform(size: GemmSize) -> bool:
    return size.transform is not None and size.transform.width == VECTOR and not size.transform.placed


def _persistent_footprints(size: ChainSize, plan: GlobalPlan) -> tuple[Footprint, ...]:
    """The second stage takes over the first one's shared memory, and one more warp handles the signals."""
    up, down = plan.kernels
    if (up.rows, up.cluster) != (down.rows, down.cluster):
        raise ScheduleError("In a persistent kernel, both products need the same rows in a tile and CTAs in a cluster.")
    if up.reducers * up.splits * down.splits > 1 or up.staging or not reads_in_place(size):
        raise ScheduleError(
            "A persistent kernel has no inter_cluster_reduce, no batch, and no repacked, gathered or computed operand. "
            "Its first product has no dsm_reduce_scatter and no dsm.staging. Use two kernels."
        )
    prints = list(map(gemm_footprint, size, plan.kernels))
    if max(each.ctas for each in prints) > (most := current_gpu().clusters_at_once[up.cluster - 1] * up.cluster):
        raise ResourceError(f"All CTAs of a persistent kernel run at once, and {most} do. Give each more columns.")
    warps, registers = prints[0].warps + 1, max(each.registers for each in prints)
    _check_registers(warps, registers)
    shared_bytes = max(each.shared_bytes for each in prints)
    return tuple(replace(each, warps=warps, shared_bytes=shared_bytes, registers=registers) for each in prints)


def _grid(size: GemmSize, plan: GemmPlan | FusedPlan, cols: int) -> tuple[int, int]:
    """The clusters along the rows and the columns of one product of the batch."""
    return ceil_div(size.rows, plan.rows * plan.cluster_rows), ceil_div(size.cols, cols * plan.cluster_cols)


def _weight_loads(nbytes: int, plan: GemmPlan | FusedPlan) -> tuple[int, int]:
    return nbytes * plan.cluster_rows, plan.cluster_rows if plan.multicast_weights else 1


def _loader_needs(size: GemmSize, plan: GemmPlan | FusedPlan, readers: int) -> Needs:
    """So many CTAs work on each row."""
    if plan.multicast_input and (size.gathered or plan.transforms):
        raise ScheduleError("multicast: each CTA gathers or works out this input itself, so it cannot share it.")
    if not plan.transforms:
        return Gathered.needs() if size.gathered else Needs()
    if not (size.transform and can_transform(size)):
        raise ScheduleError(f"dsm.transform needs an input that the function computes, with its terms in {VECTOR}s.")
    *passes, words = size.transform.words
    passed = size.batch * size.rows * size.depth // VECTOR * 4 * sum(passes) * readers
    return transforms.Transformed.needs(min(size.rows, plan.rows), plan.depth, len(passes), words, passed)


def _fit(
    plan: GemmPlan | FusedPlan,
    out: GemmSize,
    grid: tuple[int, int],
    rings: list[tuple[int, int]],
    parts: list[Needs],
    tiles: int,
    reused: int = 0,
) -> Footprint:
    """With the parts that end each of a CTA's `tiles`. So many bytes of the first ring are `reused` after its steps."""
    if plan.cluster > (most := current_gpu().max_cluster):
        raise ResourceError(f"The cluster has {plan.cluster} CTAs, and at most {most} fit. Shrink it.")
    if plan.splits > 1 and out.batch > 1:
        raise ScheduleError("inter_cluster_reduce takes no batch of products. Split the sum by dsm_reduce_scatter.")
    if plan.splits > 1 and out.head > 1:
        raise ScheduleError("inter_cluster_reduce takes no epilogue over heads. Split the sum by dsm_reduce_scatter.")
    scatter = ReduceScatter.needs(
        plan.rows, plan.cols, out.branches, plan.reducers, tiles, out.sums * plan.splits, out.head
    )
    own = Needs(shared=BARRIER_BYTES, l2=out.result_bytes)
    needs = Needs.total(*parts, own, scatter, PartialSums.needs(plan, out.branches, out.sums))
    warps, registers = needs.warps, max(needs.registers, transforms.REGISTERS if plan.transforms else 0)
    is_halved = out.routed and out.branches == 2 and not (out.transposed or out.float8)  # with a wgmma for each branch
    lending, may_borrow = LENDINGS.get(round_up(warps, 4)), plan.rows == 128 and (out.codes or is_halved)
    if may_borrow and not plan.transforms and lending and _register_limit(warps) < registers <= lending.consumers:
        warps, registers = round_up(warps, 4), _register_limit(warps)
    else:
        lending = None
    _check_registers(warps, registers)
    inbox, fixed = scatter.shared, needs.shared - scatter.shared
    room = _budget(plan.pipeline) - fixed
    sizes = _deal(rings, room - inbox, reused)
    shared, aliased = fixed + inbox + sum(ring.bytes for ring in sizes), False
    if inbox:
        deeper = _deal(rings, room, max(inbox, reused))
        if shared > fixed + room or sum(ring.stages for ring in deeper) > sum(ring.stages for ring in sizes):
            sizes, shared, aliased = deeper, fixed + sum(ring.bytes for ring in deeper), True
    if shared > _budget(plan.pipeline):
        raise ResourceError(
            f"The plan needs {ceil_div(shared, 1024)} KB of shared memory, and a CTA has "
            f"{plan.pipeline.shared_kb} KB. Use smaller tiles."
        )
    ctas = out.batch * grid[0] * grid[1] * plan.splits * plan.cluster
    return Footprint(*grid, ctas, warps, sizes, aliased, shared, registers, needs, lending)


def _deal(rings: list[tuple[int, int]], room: int, first_at_least: int) -> tuple[PipelineSize, ...]:
    """Gives each ring two stages, and then one more at a time to the smallest, while there is room."""
    if len(rings) == 1:
        ((steps, stage),) = rings
        count = min(steps, max(2, min(MAX_STAGES, room // stage)))
        return (PipelineSize(steps, stage, count, max(count * stage, first_at_least)),)
    stages, growing = [min(steps, 2) for steps, _ in rings], [0, 1]
    while growing:
        i = min(growing, key=lambda i: stages[i] * rings[i][1])
        stages[i] += 1
        used = max(first_at_least, stages[0] * rings[0][1]) + stages[1] * rings[1][1]
        if stages[i] > min(rings[i][0], MAX_STAGES) or used > room:
            stages[i] -= 1
            growing.remove(i)
    return tuple(
        PipelineSize(steps, stage, count, max(count * stage, 0 if i else first_at_least))
        for i, ((steps, stage), count) in enumerate(zip(rings, stages, strict=True))
    )


def _budget(pipeline: Pipelining) -> int:
    if not 0 < pipeline.shared_kb << 10 <= current_gpu().shared_per_cta or pipeline.prefetch < 0:
        raise ResourceError(
            f"dsm.shared_kb must be from 1 to {current_gpu().shared_per_cta >> 10}, and dsm.prefetch not negative."
        )
    return pipeline.shared_kb << 10


def _register_limit(warps: int) -> int:
    return min(255, current_gpu().registers_per_partition // ceil_div(warps, 4) // 32 // 8 * 8)


def _check_registers(warps: int, registers: int) -> None:
    if registers > (limit := _register_limit(warps)):
        raise ResourceError(f"The tiles need {registers} registers a thread, and there are {limit}. Narrow them.")


def _check_gemm(size: GemmSize, plan: GemmPlan) -> None:
    _check_tile(plan, plan.cols, size.col_unit, size.branches)
    if size.seam % (cols := plan.turns * plan.cols):
        raise ScheduleError(f"A CTA's {cols} columns would span two weights. Split by a divisor of {size.seam}.")
    if plan.turns > 1 and plan.reducers * plan.splits > 1:
        raise ScheduleError("CTAs that split a sum make one tile each. Bind the serial column loop to blockIdx.")
    if size.codes and not (plan.swapped and plan.depth % 64 == 0):
        raise ScheduleError("Quantised weights need dsm.swapped, and steps of a multiple of 64 terms.")
    if plan.warpgroups > 1 and not (size.codes and plan.rows < 128):
        raise ScheduleError("dsm.warpgroups is for quantised weights, in tiles of up to 64 rows.")
    if size.float8 and (plan.swapped or plan.depth % 32 or (size.float8 % plan.depth and size.depth > size.float8)):
        raise ScheduleError(
            f"8-bit floats need steps of 32 to {size.float8} terms that divide that, and no dsm.swapped."
        )
    if size.routed and plan.cluster_rows * plan.splits > 1:
        raise ScheduleError("Experts take no cluster along the rows, and no inter_cluster_reduce.")
    if plan.swapped and not size.codes and (plan.rows > MOST_SWAPPED_ROWS or size.transposed):
        raise ScheduleError(f"dsm.swapped needs tiles of up to {MOST_SWAPPED_ROWS} rows, and [out, in] weights.")
    if not 0 <= plan.staging <= plan.cols // PANEL_COLS:
        raise ScheduleError(f"dsm.staging counts panels of {PANEL_COLS} columns, and a tile has {plan.cols}.")
    if plan.staging and (plan.reducers * plan.splits > 1 or not size.tma_can_store):
        raise ScheduleError(f"dsm.staging needs whole sums, and one 16-bit matrix with columns in {TMA_ALIGNMENT}s.")


def _check_tile(plan: GemmPlan | FusedPlan, cols: int, unit: int, branches: int) -> None:
    if plan.rows not in TILE_ROWS:
        raise ScheduleError(f"A tile has {plan.rows} rows. Split the rows by one of {TILE_ROWS}.")
    if cols % unit or cols * branches > MMA_MAX_COLS:
        raise ScheduleError(
            f"A tile has {cols} columns. Split them by a multiple of {unit}, up to {MMA_MAX_COLS // branches}."
        )
    if plan.depth % 16 or plan.depth > 256:
        raise ScheduleError(f"A step sums {plan.depth} terms. Split the sum by a multiple of 16, up to 256.")


def _check_fused(up: GemmSize, plan: FusedPlan) -> None:
    if plan.branch_ctas > up.branches:
        raise ScheduleError("dsm_all_exchange without a loop needs a gated chain.")
    if plan.rounds > 1 and plan.col_steps > 1:
        raise ScheduleError(
            "A CTA cannot take several rounds over the hidden axis and several tiles of the output, because only "
            "one tile of partial sums fits in registers. Move one of the two loops to the grid."
        )
    if (plan.placement == "dsm") != (plan.shufflers > 1):
        raise ScheduleError('The hidden layer is in "dsm" exactly when a dsm_shuffle of two or more CTAs moves it.')
    if plan.placement == "register" and plan.strip > 1:
        raise ResourceError(f'Registers hold one tile of the hidden layer, not {plan.strip}. Place it in "shared".')
    if plan.splits * plan.reducers * plan.rounds * plan.shufflers * plan.strip * plan.hidden < up.cols:
        raise ScheduleError("The tiles of the two products do not line up along the hidden axis.")
