"""The time of a chain's plan, from its byte counts and a few rates and latencies."""

import functools
import math
from dataclasses import dataclass

from ..codegen.sm90.decoded import FEW_ROWS, Teams
from ..codegen.sm90.resources import MMA_ROWS, Footprint, PipelineSize, Release
from ..codegen.sm90.row_teams import IN_FLIGHT
from ..codegen.sm90.transforms import lanes_for
from ..ir.arithmetic import ceil_div, round_up
from ..ir.transforms import VECTOR
from ..runtime.device import H100, cached_per_gpu, current_gpu
from .footprint import footprints, fused_footprint, gemm_footprint
from .plan import FusedPlan, GemmPlan, Plan
from .row_plans import row_estimate, usual_plan
from .sizes import ChainSize, GemmSize
from .traffic import floor_us

_HIDDEN_US = 0.6
_SORT_US = 3.0  # of rows by their experts; an estimate
_DECODING_STALLS = 0.6  # cycles for each instruction of a warp that has its scheduler to itself
_DECODING_STEP = 50  # instructions of a warp for its barriers, addresses and scales
_DECODING_CROWDED = 0.7  # of one more CTA's work, for an SM that has room to take it from another
_SOFTMAX_CYCLES = 4.5  # for a column of scores: a warp's 16 rows of exp, at 4 a cycle, and the rest
_TERMS = ("dram", "l2", "intake", "mma", "boxes", "refills", "tail", "start")


@dataclass(frozen=True, eq=False)
class Rates:
    """Microseconds, bytes for each microsecond, and plain factors, from training/fit_rates.py or single timings."""

    launch: float = 0.519
    cold_start: float = 0.783
    cluster: float = 0.0325
    per_cta: float = 0.00206
    l2: float = 1.72e07
    sm_intake: float = 2.92e05
    dram: float = 3.06e06
    dram_latency: float = 0.462
    cycle: float = 0.000516
    step: float = 0.043
    tma_box: float = 0.00944
    refill: float = 0.508
    refill_from_dram: float = 0.0245
    refill_in_lockstep: float = 0.177
    exchange: float = 0.0932
    exchange_rate: float = 2.26e04
    exchange_peer: float = 0.00341
    handover: float = 0.357
    store_rate: float = 6.67e04
    finish: float = 2.96
    second_product: float = 0.0869
    held: float = 0.151
    crowding: float = 0.0466
    narrow: float = 1.17
    prefetch_window: float = 3.97e06
    prefetch_excess: float = 0.31
    early_release: float = 0.312
    late_release: float = 0.0274
    fill: float = 6.72
    full_gpu: float = 0.0152
    softness: float = 2.87
    gather_rate: float = 7.62e04
    transpose: float = 0.0694
    staged_rate: float = 7.2e04
    signals: float = 3.0
    evict_once: float = 1.06
    evict_reread: float = 0.97
    row_load: float = 0.4
    transform_run: float = 0.05


_FITTED = Rates()


@dataclass(frozen=True, eq=False)
class _Work:
    """What a kernel's slowest SM does, with no rates applied."""

    plan: GemmPlan | FusedPlan
    footprint: Footprint
    ctas_per_sm: int
    weight_bytes: int
    prefetchable: float
    intake_bytes: float
    preloaded: float
    """The share of the loads that can come before the wait."""
    mma_cycles: float
    boxes: int
    store_bytes: float
    partial_bytes: int
    gathered_bytes: int
    row_loads: int
    """Those that a loader thread waits for in turn, before it has a row's state."""
    transformed_runs: int
    seen: float = 1.0
    """The share of its rings' steps that no mask hides."""


def predict_us(size: ChainSize, plan: Plan, rates: Rates = _FITTED) -> float:
    return estimate(size, plan, rates)[0]


def estimate(size: ChainSize, plan: Plan, rates: Rates = _FITTED) -> tuple[float, dict[str, float]]:
    """The time for each call in a stream of calls with cold weights, and the terms that it comes from.

    Raises ScheduleError for an illegal plan.
    """
    if isinstance(plan, FusedPlan):
        works = [_fused_work(size, plan)]
    else:
        if plan.persistent:
            footprints(size, plan)
        works = [_gemm_work(stage, each, i > 0) for i, (stage, each) in enumerate(zip(size, plan.kernels, strict=True))]
    kernels = [_kernel_terms(work, works[i - 1], rates) for i, work in enumerate(works)]
    total = 0.0
    if plan.placement == "persistent":
        kernels[1], total = _terms(works[1], 1.0, rates), rates.signals - rates.launch
    total += sum(terms["us"] for terms in kernels)
    total += sum(rates.finish + 2 * stage.repacked_bytes / rates.dram for stage in size if stage.repacked_bytes)
    total += _own_kernel_us(size[0], plan.kernels[0]) + _SORT_US * (size[0].routed > size[0].batch)
    floor, counts = floor_us(size), dict[str, float]()
    for i, terms in enumerate(kernels):
        counts.update(zip(_numbered(i, tuple(terms)), terms.values(), strict=True))
    return max(total, floor), counts | {"floor_share": floor / total}


@functools.cache
def _numbered(number: int, names: tuple[str, ...]) -> list[str]:
    return [f"{number}.{name}" for name in names]


def predict_kernel_us(size: GemmSize, plan: GemmPlan, second: bool, rates: Rates = _FITTED) -> float:
    """One kernel of a plan, as if the kernel before it were the same size."""
    work = _gemm_work(size, plan, second)
    return _kernel_terms(work, work, rates)["us"] + _own_kernel_us(size, plan)


def _own_kernel_us(size: GemmSize, plan: GemmPlan | FusedPlan) -> float:
    """Of the kernel that works out the input. The product's first loads hide a part of it."""
    if size.transform is None or plan.transforms:
        return 0
    return row_estimate(size.transform, usual_plan(size.transform))[0] - _HIDDEN_US


def _kernel_terms(work: _Work, before: _Work, rates: Rates) -> dict[str, float]:
    return _terms(work, _overlap(work.footprint, before.footprint) if before.plan.splits == 1 else 1.0, rates)


@cached_per_gpu(1 << 14)
def _terms(work: _Work, hidden: float, rates: Rates) -> dict[str, float]:
    """`hidden` is the share of its start that the kernel before hides."""
    plan, footprint, load = work.plan, work.footprint, work.ctas_per_sm
    fetched = min(work.prefetchable, rates.prefetch_window)
    cold = 1 - fetched / work.weight_bytes
    early = 1 - hidden * work.preloaded
    waves = ceil_div(load, footprint.per_sm)
    steps = round(sum(ring.steps for ring in footprint.rings) * work.seen)
    sharers = (plan.cluster_cols if plan.multicast_input else 1) * plan.cluster_rows
    refill = rates.refill + rates.refill_from_dram * cold + rates.refill_in_lockstep * math.log2(sharers)
    narrow = 1 + rates.narrow * (plan.depth < 64)
    gpu = current_gpu()  # the rates were fitted on an H100
    dram, l2 = rates.dram * gpu.dram_bytes_per_us / H100.dram_bytes_per_us, rates.l2 * gpu.sms / H100.sms
    if isinstance(plan, GemmPlan) and plan.evict:
        dram *= rates.evict_once if footprint.row_clusters == 1 else rates.evict_reread
    limits = (
        cold * work.weight_bytes / dram,
        early * narrow * work.seen * footprint.needs.l2 / l2,
        early * narrow * load * work.intake_bytes / rates.sm_intake,
        load * work.mma_cycles * rates.cycle + waves * steps * rates.step,
        early * waves * work.seen * work.boxes * rates.tma_box
        + load * work.gathered_bytes / rates.gather_rate
        + waves * work.transformed_runs * rates.transform_run,
        waves * work.seen * max(_refills(ring) for ring in footprint.rings) * refill,
    )
    stream = sum(limit**rates.softness for limit in limits) ** (1 / rates.softness)
    tail = footprint.needs.exchanges * (rates.exchange + rates.exchange_peer * plan.cluster)
    tail += rates.handover * footprint.inbox_in_ring + rates.transpose * plan.swapped * plan.turns
    if isinstance(plan, FusedPlan):
        tail += work.seen * plan.rounds * plan.col_steps * rates.second_product
        tail += plan.rounds * plan.strip * rates.held * (plan.placement != "register")
    store_rate = rates.staged_rate if plan.staging else rates.store_rate
    tail = waves * tail + load * (footprint.needs.sent / rates.exchange_rate + work.store_bytes / store_rate)
    start = rates.launch + rates.cluster * (plan.cluster > 1) + rates.per_cta * footprint.ctas
    start += (waves - hidden) * rates.cold_start + rates.dram_latency * min(1.0, 4 * cold)
    start += rates.fill * footprint.rings[0].stage_bytes / rates.sm_intake
    start += waves * work.row_loads * rates.row_load
    # A cluster starts only when a GPC has room for all of it.
    busy = min(1.0, footprint.ctas / current_gpu().sms)
    start += rates.full_gpu * math.log2(plan.cluster) * busy**2 * (1 - hidden / 2)
    start += rates.prefetch_excess * (work.prefetchable - fetched) / rates.dram
    if plan.pipeline.release == Release.AFTER_LOADS:
        start += rates.late_release
    else:  # the next kernel's CTAs take room, and their prefetches take bandwidth
        start += rates.early_release * (stream / 10 + (plan.pipeline.release == Release.AT_START))
    finish = rates.finish * (1 + plan.atomic) + work.partial_bytes / l2 if plan.splits > 1 else 0
    # Where two CTAs fit on an SM, some land together while other SMs stay idle.
    crowding = 1 + rates.crowding * (footprint.per_sm > load) * busy
    total = start + crowding * (stream + tail) + finish
    shares = {name: each / total for name, each in zip(_TERMS, (*limits, tail, start), strict=True)}
    fit = {"ctas": footprint.ctas, "per_sm": footprint.per_sm, "load": load, "cluster": plan.cluster}
    ring = {"stages": footprint.rings[0].stages, "steps": steps, "shared_bytes": footprint.shared_bytes}
    overlap = {"hidden": hidden, "cold": cold, "prefetched_bytes": work.prefetchable, "weight_bytes": work.weight_bytes}
    return {"us": total, **shares, **fit, **ring, **overlap}


def _refills(ring: PipelineSize) -> float:
    return (ring.steps - ring.stages) / max(1, ring.stages - 1)


def _overlap(footprint: Footprint, before: Footprint) -> float:
    """The share of a kernel's CTAs that find room while the kernel before still runs."""
    shared = [each.shared_bytes + current_gpu().shared_reserved_per_cta for each in (footprint, before)]
    registers = [each.warps * 32 * round_up(each.registers, 8) for each in (footprint, before)]
    others = ceil_div(before.ctas, current_gpu().sms)
    beside = min(
        (current_gpu().shared_per_sm - others * shared[1]) // shared[0],
        (4 * current_gpu().registers_per_partition - others * registers[1]) // registers[0],
    )
    idle = max(0, current_gpu().sms - before.ctas)
    return min(1.0, (idle * footprint.per_sm + (current_gpu().sms - idle) * max(0, beside)) / footprint.ctas)


@cached_per_gpu(1 << 16)
def _gemm_work(size: GemmSize, plan: GemmPlan, second: bool) -> _Work:
    footprint, second = gemm_footprint(size, plan), second or size.settled
    (ring,) = footprint.rings
    cols = size.branches * plan.cols
    load, terms = _ctas_per_sm(footprint, plan.cluster), ring.steps * plan.depth
    cycles = _mma_cycles(*((cols, plan.rows) if plan.swapped else (plan.rows, cols)), terms * size.input_width // 2)
    stored_rows, stored_cols = plan.rows * size.input_width // 2, cols * size.weight_bits // 16
    if size.codes:
        teams = Teams.of(plan.rows, plan.cols, size.branches, plan.warpgroups)
        warps, is_few = min(load, footprint.per_sm) * teams.warpgroups, plan.rows <= FEW_ROWS  # on a scheduler
        issue = (
            teams.blocks * terms / 4 * (size.codes.instructions - is_few)
            + _DECODING_STEP * ring.steps * teams.warpgroups
        )
        crowding = 1 + _DECODING_CROWDED / load * (footprint.per_sm > load)
        cycles = max(
            teams.blocks * terms / 16 * (0 if is_few else max(32, plan.rows / 2)),
            issue * (1 + _DECODING_STALLS / warps) * crowding,
        )
    weight_share = stored_cols / (stored_cols + stored_rows)
    return _Work(
        plan,
        footprint,
        load,
        size.weight_bytes,
        prefetchable=size.weight_bytes * min(1, (second * ring.stages + plan.pipeline.prefetch) / ring.steps),
        intake_bytes=ring.steps * 2 * plan.depth * (stored_rows + stored_cols),
        preloaded=second * weight_share * ring.stages / ring.steps,
        mma_cycles=cycles,
        boxes=ring.steps * _boxes(size, plan.cols, plan.depth, 1 / plan.cluster_cols),
        store_bytes=plan.turns * _store_bytes(size, plan),
        partial_bytes=4 * size.sums * plan.splits,
        gathered_bytes=size.gathered
        * 2
        * ring.steps
        * min(plan.rows, size.rows if size.routed else plan.rows)
        * plan.depth,
        **_transform_work(size, plan, ring.steps),
    )


@cached_per_gpu(1 << 16)
def _fused_work(size: ChainSize, plan: FusedPlan) -> _Work:
    up, down = size
    footprint = fused_footprint(size, plan)
    first, second = footprint.rings
    cols, tiles = up.branches // plan.branch_ctas * plan.hidden, plan.rounds * plan.strip
    x_steps = first.steps // plan.rounds if down.softmax else first.steps
    depths = round(first.steps * plan.depth * up.seen), round(second.steps * plan.hidden * up.seen)
    load = _ctas_per_sm(footprint, plan.cluster)
    # Another warpgroup's products hide most of a softmax.
    exposed = 1.0 if plan.rows <= MMA_ROWS and min(load, footprint.per_sm) == 1 else 0.4
    return _Work(
        plan,
        footprint,
        load,
        up.weight_bytes + down.weight_bytes,
        prefetchable=sum(
            stage.weight_bytes * min(1, plan.pipeline.prefetch / ring.steps)
            for stage, ring in zip(size, footprint.rings, strict=True)
        ),
        intake_bytes=2 * (x_steps * plan.depth * plan.rows + depths[0] * cols + depths[1] * plan.cols),
        preloaded=0,
        mma_cycles=_mma_cycles(plan.rows, cols, depths[0])
        + _mma_cycles(plan.rows, plan.cols, depths[1])
        + down.softmax * exposed * _SOFTMAX_CYCLES * depths[1],
        boxes=first.steps * _boxes(up, plan.hidden, plan.depth, 1)
        + second.steps * _boxes(down, plan.cols, plan.hidden, 0),
        store_bytes=plan.col_steps * _store_bytes(down, plan) + tiles * plan.rows * cols,
        partial_bytes=4 * down.sums * plan.splits,
        gathered_bytes=up.gathered * 2 * first.steps * plan.rows * plan.depth,
        **_transform_work(up, plan, x_steps),
        seen=up.seen,
    )


def _transform_work(size: GemmSize, plan: GemmPlan | FusedPlan, steps: int) -> dict[str, int]:
    if not (size.transform and plan.transforms):
        return {"row_loads": 0, "transformed_runs": 0}
    lanes = lanes_for(min(size.rows, plan.rows))
    loads = sum(
        ceil_div(size.depth // VECTOR * max(4, words), lanes * IN_FLIGHT) for words in size.transform.words[:-1]
    )
    runs = ceil_div(steps * plan.depth // VECTOR, lanes)
    # With fewer than 8 threads for a row, a warp's load touches more cache lines than it fills.
    return {"row_loads": loads, "transformed_runs": steps + runs * max(1, 8 // lanes)}


def _ctas_per_sm(footprint: Footprint, cluster: int) -> int:
    return ceil_div(footprint.ctas // cluster, current_gpu().clusters_at_once[cluster - 1])


def _mma_cycles(rows: int, cols: int, depth: int) -> float:
    """A wgmma is limited by the tensor cores, or by reading its operands at 128 bytes a cycle."""
    return ceil_div(rows, MMA_ROWS) * depth / 16 * max(cols / 2, 16 + cols / 4)


def _boxes(size: GemmSize, cols: int, depth: int, inputs: float) -> int:
    panels = depth // math.gcd(depth, 64)
    return round(inputs * panels + size.branches * (cols // math.gcd(cols, 64) if size.transposed else panels))


def _store_bytes(size: GemmSize, plan: GemmPlan | FusedPlan) -> float:
    owned = 8 * ceil_div(plan.cols // 8, plan.reducers)
    return plan.rows * owned * size.branches * (4 if plan.splits > 1 else size.out_bytes)
