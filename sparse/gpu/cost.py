"""A rough time for a sparse plan on a GPU. The constants are estimates, which the learned model corrects."""

import math
from dataclasses import replace
from typing import NamedTuple

from tvm_dsm.dense.cost import estimate
from tvm_dsm.dense.plan import GlobalPlan, Pipelining
from tvm_dsm.dense.sizes import GemmSize
from tvm_dsm.ir.arithmetic import ceil_div, round_up
from tvm_dsm.runtime.device import current_gpu

from ..formats.levels import QUAD
from ..formats.loads import Loads
from ..formats.ordering import BY_LENGTH, BY_LOCAL_LENGTH
from ..formats.plan import (
    WARP,
    WARPGROUP,
    SparsePlan,
    dense_footprint,
    gemm_plan,
    is_staged_warp,
    mma_strip,
    sampled_registers,
    strip_bytes,
)
from ..formats.statistics import Load

_L2_BYTES_PER_US, _L1_BYTES_PER_US, _WARP_INSTRUCTIONS_PER_US, _CTAS_PER_US = 5e6, 2e7, 6e5, 1500
_LAUNCH_US, _LOAD_US = 1.0, 0.3
_BARRIER_STALLS = 1.7  # in a layer on chip, every warp waits for its CTA's longest row; measured at width 128


class _PartWork(NamedTuple):
    """Of one part."""

    l1_bytes: float
    l2_bytes: float
    instructions: float
    waits: float
    """How often a warp waits for its loads, over all warps."""
    warps: float
    path_us: float
    registers: float
    steps: float
    strips: int


def gpu_estimate(loads: Loads, plan: SparsePlan) -> tuple[float, dict[str, float]]:
    found = loads.of(plan)
    if plan.is_dense:
        total, terms = _dense_estimate(loads, plan)
        return total, loads.counts(found) | terms
    work = _block_work if plan.level.has_blocks and loads.product.reduction is None else _work
    works = [(_staged_work if own.is_staged else work)(loads, own, load) for own, load in found]
    l1, l2, instructions, waits, warps, *_ = map(sum, zip(*works, strict=True))
    main, registers = max(works, key=lambda work: work.waits), max(work.registers for work in works)
    resident, ctas = min(64, 2048 / registers), warps * WARP / plan.threads
    if plan.shares:
        ctas = plan.shares * loads.product.batches
        resident = min(resident, ctas * plan.threads / WARP / current_gpu().sms)
    if plan.is_staged:
        ctas, per_sm = loads.bands(plan)[0] * main.strips, min(1024 // plan.threads, 228 // (plan.held_kb + 2))
        waves = ctas / (current_gpu().sms * per_sm)
        resident = per_sm * plan.threads / WARP * waves / (waves + 0.5)  # the last CTAs leave SMs idle
    least: float = loads.least_bytes
    if plan.offsets or plan.skew:
        least += sum(loads.matrix_bytes(*each) for each in found) - loads.statistics.entries * (4 + loads.itemsize)
    limits = {
        "l1": l1 / _L1_BYTES_PER_US,
        "l2": (l2 + loads.output_bytes) / _L2_BYTES_PER_US,
        "dram": _dram_bytes(loads, plan, main.strips, least) / current_gpu().dram_bytes_per_us,
        "waiting": waits * _LOAD_US / (current_gpu().sms * resident),
        "path": max(work.path_us for work in works),
        "instructions": instructions / _WARP_INSTRUCTIONS_PER_US,
        "overhead": ctas / _CTAS_PER_US * (1 + (plan.cluster > 1)),
    }
    total = _LAUNCH_US + 0.3 * (plan.cluster > 1) + math.hypot(*limits.values())
    total *= _BARRIER_STALLS if loads.product.projection else 1
    waves = warps / (current_gpu().sms * resident)
    # Unless the rows are in order of length, a long one may be among the last to start.
    last_us = _LOAD_US if plan.sort == BY_LENGTH else next((work for work in works if work.warps), main).path_us
    fit = {"warps": warps, "waves": waves, "steps": main.steps, "tail": last_us * max(0, min(1, waves - 1)) / total}
    fit |= {"group": plan.lanes * plan.sharers, "ahead": plan.sharers * plan.unroll, "l2_share": l2 / max(1, l1)}
    fit |= _occupancy(loads, plan, ctas, registers) | _tiling(loads, *found[works.index(main)], main.strips)
    return total, loads.counts(found) | fit | {name: each / total for name, each in limits.items()}


def _occupancy(loads: Loads, plan: SparsePlan, ctas: float, registers: float) -> dict[str, float]:
    """For the learned model: an SM holds whole CTAs, and the last wave may be nearly empty."""
    room = 4 * current_gpu().registers_per_partition // (round_up(math.ceil(registers), 8) * plan.threads)
    at_once, on_sm = max(1, min(room, 2048 // plan.threads)), max(1, ctas) / current_gpu().sms
    return {
        "ctas": ctas,
        "held": registers,
        "resident": at_once * plan.threads,
        "in_flight": at_once * plan.threads * plan.unroll * plan.vector * plan.repeat * loads.itemsize,
        "whole_waves": (waves := on_sm / at_once),
        "rounded_waves": math.ceil(waves) / waves,
        "rounded_ctas": math.ceil(on_sm) / on_sm,
    }


def _tiling(loads: Loads, plan: SparsePlan, load: Load, strips: int) -> dict[str, float]:
    """For the learned model: what L1 would have to keep, and how much short rows wait for long ones beside them."""
    group, skew = plan.lanes * plan.sharers, load.longest / max(1, load.gathers / max(1, load.tiles))
    uneven = 0 if plan.sort in (BY_LENGTH, BY_LOCAL_LENGTH) else min(skew - 1, 3 * loads.statistics.variation)
    return {
        "strips": strips,
        "strip_bytes": loads.row_bytes / strips,
        "strip_operand": loads.statistics.used_cols * loads.row_bytes / strips,
        "lane_bytes": plan.vector * plan.repeat * loads.itemsize,
        "line_bytes": plan.vector * plan.lanes * loads.itemsize,
        "rows_in_cta": plan.threads / group * plan.rows,
        "skew": skew,
        "idle_lanes": uneven * math.log2(max(1, WARP / group)),
        "idle_warps": uneven * math.log2(max(1, plan.threads / group)),
    }


def _dense_estimate(loads: Loads, plan: SparsePlan) -> tuple[float, dict[str, float]]:
    """As a product of a chain, with the dense operand already in L2."""
    depth = max(loads.cols, plan.unroll * plan.cols * plan.cluster)
    size = GemmSize(loads.statistics.rows, loads.product.width, depth, transposed=True)
    pipeline = Pipelining(ceil_div(dense_footprint(loads.product, plan).shared_bytes, 1024), prefetch=depth)
    return estimate((size,), GlobalPlan((replace(gemm_plan(plan), pipeline=pipeline),)))


def _dram_bytes(loads: Loads, plan: SparsePlan, strips: int, least: float) -> float:
    """Beside the `least` that it reads. Data that every SM reads has a copy in each half of L2."""
    room, gathered = current_gpu().l2_bytes / 2, loads.statistics.used_cols * loads.row_bytes
    reused = gathered / (strips if plan.strips_outside else 1)
    again = loads.statistics.entries * loads.row_bytes * loads.misses(plan, 192) * max(0, 1 - room / max(1, reused))
    again *= 1 - loads.bands(plan)[1] if plan.is_staged else 1
    return least * min(1, max(0, least / room - 1)) + again / 2


def _block_work(loads: Loads, plan: SparsePlan, load: Load) -> _PartWork:
    """Where each entry has an output, and tensor cores work out whole blocks."""
    warps, steps = load.tiles * loads.product.batches, loads.row_bytes / 64
    lines, sums = plan.rows + 8 * plan.repeat, plan.rows * plan.repeat / 4
    is_split = loads.itemsize == 4 and plan.tensor_cores == 1
    instructions = 40 + 6 * sums + steps * (lines * (1.7 if is_split else 0.3) + sums * (5 if is_split else 1))
    l1, rounds = warps * lines * loads.row_bytes, steps / plan.unroll
    l2 = warps * (8 * plan.repeat + plan.rows * min(1, 64 / plan.threads)) * loads.row_bytes + 4 * load.slots
    path = (2 + rounds) * _LOAD_US + instructions / 2000
    return _PartWork(
        l1, l2, warps * instructions, warps * (3 + rounds), warps, path, sampled_registers(plan), rounds, 1
    )


def _staged_work(loads: Loads, plan: SparsePlan, load: Load) -> _PartWork:
    _, near, held = loads.bands(plan)
    strips, sums = ceil_div(loads.row_bytes, strip_bytes(loads.product, plan)), plan.vector * plan.repeat
    warps, length = load.tiles * strips * plan.lanes * plan.sharers / WARP, load.gathers / max(1, load.tiles)
    quads, others = length * near / (QUAD * plan.sharers) + 0.5, length * (1 - near) / plan.sharers + 1
    by_mma, each = is_staged_warp(loads.product, plan), sums * (1 + (loads.itemsize == 2)) + plan.repeat
    rounds = quads / plan.unroll / (1 + by_mma) + 2 * others / max(2, QUAD // plan.repeat)
    instructions = 60 + others * (each + 10) + 2 * sums * math.log2(plan.sharers)
    instructions += 50 + 33 * quads if by_mma else quads * QUAD * (each + 4)
    row_bytes, matrix = max(32, loads.row_bytes), strips * load.slots * (loads.itemsize + 4 - 2 * near)
    l1, l2 = load.gathers * max(16, loads.row_bytes), load.gathers * row_bytes * (1 - near + held) + matrix
    path = 3 + load.longest / max(1, length) * (rounds * _LOAD_US + instructions / 2000)
    return _PartWork(l1, l2, warps * instructions, warps * (2 + rounds), warps, path, 64, rounds, strips)


def _work(loads: Loads, plan: SparsePlan, load: Load) -> _PartWork:
    product, group = loads.product, plan.lanes * plan.sharers
    row_bytes, sampled = max(16, loads.row_bytes) * product.batches, product.reduction is None
    in_blocks = plan.tensor_cores and not sampled
    span = mma_strip(plan) if in_blocks else plan.lanes * plan.vector * plan.repeat
    strips = product.batches * (1 if sampled else ceil_div(product.width, span))
    held = plan.vector * (ceil_div(product.width, span) if sampled else plan.repeat)
    sums = plan.rows * span / plan.lanes if in_blocks else held * (1 if sampled else plan.rows)
    if plan.tensor_cores and sampled:
        ahead, per_step = plan.unroll, plan.unroll * (8 + held / 2)
        registers = 24 + held / 4 + ahead * (4 + held / 2)
    elif in_blocks:
        ahead = 2 * plan.vector * plan.unroll
        per_step = 30 + plan.rows * (3.5 if loads.itemsize == 4 and plan.tensor_cores == 1 else 0.8)
        per_step = 30 + plan.unroll * (20 + 12 * plan.repeat) if plan.lanes == WARPGROUP else per_step
        per_step, registers = per_step + 200 * bool(plan.fill), 40 + sums + 5 * plan.unroll
    else:
        ahead = plan.unroll * plan.cols * (plan.rows if plan.level.interleaves_rows else 1)
        per_step = ahead * (8 + held * (load.slots / max(1, load.gathers) + (loads.itemsize == 2)))
        per_step *= 3 if plan.level.lists_rows and not sampled else 1
        registers = min(255, 20 + sums + ahead * (2 + held * loads.itemsize / 4))
    warps = load.tiles * strips * group / WARP
    steps = load.gathers / max(1, load.tiles) / (plan.sharers * ahead) + 0.5
    joins = steps * ahead * 2 * math.log2(plan.lanes) if sampled else (1 + math.log2(plan.sharers)) * sums * 2
    length = loads.statistics.entries / max(1, loads.statistics.rows)
    rows_in_cta = plan.threads / group * (load.gathers / max(1, load.tiles) / max(1, length) if sampled else plan.rows)
    rows_in_cta = max(rows_in_cta, loads.statistics.rows / plan.shares / 2) if plan.shares else rows_in_cta
    misses = 1.0 if plan.lanes == WARPGROUP else loads.misses(plan, rows_in_cta)
    l1 = load.gathers * row_bytes * (2 if sampled and (plan.level.lists_rows or held > 32) else 1)
    l1 += sampled * load.tiles * row_bytes
    l2 = load.gathers * row_bytes * (0.15 + 0.85 * misses) + strips * loads.matrix_bytes(plan, load)
    l2 += sampled * (load.tiles if plan.panel else loads.statistics.rows) * row_bytes
    path = load.longest / (plan.sharers * ahead) * (_LOAD_US + per_step / 2000) + 0.15 * (group > WARP) * (warps > 0)
    if product.projection:  # each 16 rows of a CTA read all the weights
        cols = product.extents[product.projection.index]
        weights = warps * WARP / plan.threads * ceil_div(plan.threads // group, 16) * row_bytes * cols
        l1, joins = l1 + weights, joins + weights / max(1, warps) / (40 if loads.itemsize == 2 else 10)
        path, registers = (
            path + _LOAD_US * row_bytes / 64 / min(plan.unroll, 4) * (warps > 0),
            max(registers, 56 + 18 * min(plan.unroll, 4)),
        )
    return _PartWork(
        l1, l2, warps * (40 + steps * per_step + joins), warps * (2 + steps), warps, path, registers, steps, strips
    )
