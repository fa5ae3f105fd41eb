"""Fits a plan to the device: its grid, ring depths, shared memory and registers. What overflows is pruned."""

from dataclasses import replace

from ..codegen.cta import BARRIER_BYTES, TILE_ALIGNMENT
from ..codegen.sm90.resources import GATHERING_WARPS, MMA_ROWS, PANEL_COLS, Footprint, PipelineSize, Release, tile_bytes
from ..errors import ResourceError, ScheduleError
from ..ir.arithmetic import ceil_div, round_up
from ..ir.operands import TMA_ALIGNMENT
from ..runtime.device import cached_per_gpu, current_gpu
from .plan import FusedPlan, GemmPlan, GlobalPlan, Pipelining, Plan
from .sizes import ChainSize, GemmSize

TILE_ROWS = (16, 32, 64, 128)
MMA_MAX_COLS = 256
MAX_STAGES = 24
MOST_SWAPPED_ROWS = 32
_ADDRESS_REGISTERS = 30  # what a consumer needs beside its accumulators, read from ptxas


def footprints(size: ChainSize, plan: Plan) -> tuple[Footprint, ...]:
    """One for each kernel. Raises ScheduleError if the plan is illegal or does not fit."""
    if isinstance(plan, GlobalPlan):
        if len(size) == 2 and plan.kernels[0].pipeline.release == Release.AT_START:
            raise ScheduleError(
                "The first of two kernels cannot release the second at its start, because the second loads its "
                "weights at once. Use a dsm.release of 1 or 2."
            )
        if plan.persistent:
            return _persistent_footprints(size, plan)
        return tuple(gemm_footprint(*pair) for pair in zip(size, plan.kernels, strict=True))
    return (fused_footprint(size, plan),)


@cached_per_gpu(1 << 14)
def gemm_footprint(size: GemmSize, plan: GemmPlan) -> Footprint:
    _check_tile(plan, plan.cols, size.col_unit, size.branches)
    if size.seam % (cols := plan.turns * plan.cols):
        raise ScheduleError(f"A CTA's {cols} columns would span two weights. Split by a divisor of {size.seam}.")
    if plan.turns > 1 and plan.reducers * plan.splits > 1:
        raise ScheduleError("CTAs that split a sum make one tile each. Bind the serial column loop to blockIdx.")
    steps = plan.turns * ceil_div(size.depth, plan.depth * plan.reducers * plan.splits)
    stage = tile_bytes(plan.rows, plan.depth) + tile_bytes(size.branches * plan.cols, plan.depth)
    width = size.branches * plan.cols
    held, live = plan.staging * tile_bytes(plan.rows, PANEL_COLS), width // 2
    if plan.staging:
        _check_staging(size, plan)
    if plan.swapped:
        if plan.rows > MOST_SWAPPED_ROWS or size.transposed:
            raise ScheduleError(f"dsm.swapped needs tiles of up to {MOST_SWAPPED_ROWS} rows, and [out, in] weights.")
        held += round_up(4 * plan.rows * width, TILE_ALIGNMENT)
    return _fit(plan, size, cols, [(steps, stage)], held, live, size.gathered)


def reads_in_place(size: ChainSize) -> bool:
    return not any(stage.repacked_bytes or stage.gathered for stage in size)


def _persistent_footprints(size: ChainSize, plan: GlobalPlan) -> tuple[Footprint, ...]:
    """The second stage takes over the first one's shared memory, and one more warp handles the signals."""
    up, down = plan.kernels
    if (up.rows, up.cluster) != (down.rows, down.cluster):
        raise ScheduleError("In a persistent kernel, both products need the same rows in a tile and CTAs in a cluster.")
    if up.reducers * up.splits * down.splits > 1 or up.staging or not reads_in_place(size):
        raise ScheduleError(
            "A persistent kernel has no inter_cluster_reduce and no repacked or gathered operand, and its first "
            "product has no dsm_reduce_scatter and no dsm.staging. Use two kernels."
        )
    prints = list(map(gemm_footprint, size, plan.kernels))
    if max(each.ctas for each in prints) > (most := current_gpu().clusters_at_once[up.cluster - 1] * up.cluster):
        raise ResourceError(f"All CTAs of a persistent kernel run at once, and {most} do. Give each more columns.")
    warps, registers = prints[0].warps + 1, max(each.registers for each in prints)
    _check_registers(warps, registers)
    shared_bytes = max(each.shared_bytes for each in prints)
    return tuple(replace(each, warps=warps, shared_bytes=shared_bytes, registers=registers) for each in prints)


@cached_per_gpu(1 << 14)
def fused_footprint(size: ChainSize, plan: FusedPlan) -> Footprint:
    up, down = size
    branches = up.branches // plan.branch_ctas
    _check_fused(up, plan)
    _check_tile(plan, plan.hidden, 16, branches)
    _check_tile(plan, plan.cols, down.col_unit, 1)
    slices = plan.shufflers * plan.strip
    up_steps = plan.rounds * plan.strip * ceil_div(up.depth, plan.depth * plan.exchangers)
    rings = [
        (up_steps, tile_bytes(plan.rows, plan.depth) + tile_bytes(branches * plan.hidden, plan.depth)),
        (plan.rounds * plan.col_steps * slices, tile_bytes(plan.cols, plan.hidden)),
    ]
    held = 0 if plan.placement == "register" else slices * tile_bytes(plan.rows, plan.hidden)
    peers = plan.exchangers * plan.branch_ctas
    held += peers * 4 * plan.rows * plan.hidden * branches if peers > 1 else 0
    first = up.branches * plan.hidden // 2
    fragments = plan.hidden // 4 if plan.placement == "register" else 0
    second = plan.cols // 2
    live = second + first + fragments // 2 if plan.rounds > 1 else max(first + fragments // 2, second + fragments)
    return _fit(plan, down, plan.cols * plan.col_steps, rings, held, live, up.gathered)


def share_bytes(plan: GemmPlan | FusedPlan, branches: int) -> int:
    """The float32 columns that one CTA owns after a reduce-scatter: whole groups of 8."""
    return 4 * plan.rows * 8 * ceil_div(plan.cols // 8, plan.reducers) * branches


def overread_bytes(plan: GemmPlan | FusedPlan, branches: int) -> int:
    """Room after the last tile, into which wgmma reads the rows that a short tile lacks."""
    return -(branches * plan.cols if plan.swapped else plan.rows) % MMA_ROWS * 128


def _fit(
    plan: GemmPlan | FusedPlan,
    out: GemmSize,
    cols: int,
    rings: list[tuple[int, int]],
    held: int,
    live: int,
    gathers: bool,
) -> Footprint:
    if plan.cluster > current_gpu().max_cluster:
        raise ResourceError(
            f"The cluster has {plan.cluster} CTAs, and at most {current_gpu().max_cluster} fit. Shrink it."
        )
    if gathers and plan.multicast_input:
        raise ScheduleError("multicast: each CTA gathers a convolution's patches itself, so it cannot share them.")
    warps = 4 * ceil_div(plan.rows, MMA_ROWS) + len(rings) + gathers * GATHERING_WARPS
    _check_registers(warps, registers := live + _ADDRESS_REGISTERS)
    share = share_bytes(plan, out.branches)
    inbox = round_up(plan.reducers * share, TILE_ALIGNMENT) if plan.reducers > 1 else 0
    staging = round_up(share, TILE_ALIGNMENT) if plan.atomic else 0
    fixed = BARRIER_BYTES + overread_bytes(plan, out.branches) + held + staging
    room = _budget(plan.pipeline) - fixed
    sizes = _deal(rings, room - inbox, 0)
    shared, aliased = fixed + inbox + sum(ring.bytes for ring in sizes), False
    if inbox:
        deeper = _deal(rings, room, inbox)
        if shared > fixed + room or sum(ring.stages for ring in deeper) > sum(ring.stages for ring in sizes):
            sizes, shared, aliased = deeper, fixed + sum(ring.bytes for ring in deeper), True
    if shared > _budget(plan.pipeline):
        raise ResourceError(
            f"The plan needs {ceil_div(shared, 1024)} KB of shared memory, and a CTA has "
            f"{plan.pipeline.shared_kb} KB. Use smaller tiles."
        )
    row_clusters = ceil_div(out.rows, plan.rows * plan.cluster_rows)
    col_clusters = ceil_div(out.cols, cols * plan.cluster_cols)
    ctas = row_clusters * col_clusters * plan.splits * plan.cluster
    return Footprint(row_clusters, col_clusters, ctas, warps, sizes, aliased, shared, registers)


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


def _check_registers(warps: int, registers: int) -> None:
    limit = min(255, current_gpu().registers_per_partition // ceil_div(warps, 4) // 32 // 8 * 8)
    if registers > limit:
        raise ResourceError(f"The tiles need {registers} registers a thread, and there are {limit}. Narrow them.")


def _check_staging(size: GemmSize, plan: GemmPlan) -> None:
    if not 0 < plan.staging <= plan.cols // PANEL_COLS:
        raise ScheduleError(f"dsm.staging counts panels of {PANEL_COLS} columns, and a tile has {plan.cols}.")
    if plan.reducers * plan.splits > 1 or not size.tma_can_store:
        raise ScheduleError(f"dsm.staging needs whole sums, and a 16-bit result with columns in {TMA_ALIGNMENT}s.")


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
