"""A rough time for a sparse plan on a CPU. The constants are estimates, which the learned model corrects."""

import bisect
import math

from tvm_dsm.ir.arithmetic import ceil_div

from ..formats.loads import Loads
from ..formats.packing import BAND
from ..formats.plan import SparsePlan, strip_team
from ..formats.statistics import Load

_CYCLES_PER_US, _LINE = 2800, 64
_LOG_BYTES, _CYCLES_PER_LINE = (0, 15, 17, 19.5, 21, 24, 99), (1.0, 1.0, 2.2, 2.6, 5.5, 7.5, 7.5)


def cpu_estimate(loads: Loads, plan: SparsePlan) -> tuple[float, dict[str, float]]:
    product, found = loads.product, loads.of(plan)
    terms = [(_wide_cycles if product.lane_index else _narrow_cycles)(loads, *each) for each in found]
    cycles = sum(math.hypot(*each[:3]) + each[3] for each in terms) * product.batches
    stores = loads.output_bytes / _LINE * (9 if plan.stream else 14 if loads.output_bytes > 2 << 20 else 5)
    copies = 0.0
    if plan.strips_outside:  # each thread makes its own, and both it and the output are walked in short pieces
        pieces = 1 + 2 / plan.repeat
        copies, stores = loads.cols * loads.row_bytes * product.batches / _LINE * 8 * pieces, stores * pieces
        copies /= strip_team(product, plan)
    total = _CYCLES_PER_US * (1 + 2 * (plan.threads > 1)) + (cycles + stores) / plan.threads**0.9 + copies
    sums = (*map(sum, zip(*terms, strict=True)), stores, copies * plan.threads)
    names = ("instructions", "waiting", "l2", "overhead", "stores", "copies")
    shares = {name: each / plan.threads / total for name, each in zip(names, sums, strict=True)}
    fit = {"held": plan.repeat * (plan.rows if product.reduction else 1), "reused_bytes": _reused_bytes(loads, plan)}
    return total / _CYCLES_PER_US, loads.counts(found) | shares | fit


def _cycles_per_line(reused_bytes: float) -> float:
    """By the level of cache that holds what is read again."""
    at = bisect.bisect(_LOG_BYTES, size := math.log2(1 + reused_bytes))
    (left, right), (low, high) = _LOG_BYTES[at - 1 : at + 1], _CYCLES_PER_LINE[at - 1 : at + 1]
    return low + (high - low) * (size - left) / (right - left)


def _reused_bytes(loads: Loads, plan: SparsePlan) -> float:
    row_bytes = plan.repeat * plan.vector * loads.itemsize if plan.strips_outside else loads.row_bytes
    return min(loads.cols, plan.panel or loads.cols) * row_bytes


def _narrow_cycles(loads: Loads, plan: SparsePlan, load: Load) -> tuple[float, ...]:
    """With no width, vectors run across a tile's rows, if the format has them side by side."""
    overhead = load.tiles * (10 + plan.rows * (1 + 2 * bool(plan.sort or plan.bucket)))
    memory = load.slots * 8 / _LINE * _cycles_per_line(8 * load.slots / plan.threads)
    if plan.level.interleaves_rows:
        return load.slots * (0.9 + 2 / plan.rows if plan.scalar_loads else 1.3 + 8 / plan.rows), 0, memory, overhead
    if not plan.level.has_blocks:
        return load.slots * (3 if len(plan.level.loops) == 1 else 7), 0, memory, overhead
    rest = loads.left_over(plan) * loads.statistics.entries
    per_column = max(3 + 1 / plan.cols, 0.15 * plan.rows) * (2 if plan.rows & (plan.rows - 1) else 1)
    overhead += 3.5 * rest + 10 * min(rest, load.tiles * plan.rows)
    return (load.gathers - rest) * per_column, 0, memory / 2, overhead


def _wide_cycles(loads: Loads, plan: SparsePlan, load: Load) -> tuple[float, ...]:
    product, lines = loads.product, max(1, loads.row_bytes / _LINE)
    vectors = ceil_div(product.width, plan.vector)
    strips, held = (ceil_div(vectors, plan.repeat), min(plan.repeat, vectors)) if product.reduction else (1, 1)
    per_line = _cycles_per_line(_reused_bytes(loads, plan))
    per_line *= 1 if plan.strips_outside or strips == 1 else 1 + 1 / held
    in_memory = product.reduction and (plan.level.lists_rows or plan.rows * held > 24)
    arithmetic = load.slots * vectors * (2.5 if in_memory else 0.8)
    chain = load.gathers * strips * (max(2.0, 4 / plan.rows) if plan.level.interleaves_rows else 4)
    if plan.uses_amx:  # an instruction takes 16 cycles, after the gathered rows have been paired
        arithmetic, chain = load.gathers * vectors * (1.5 + plan.rows / 32), load.slots * strips / 16
    if plan.format == "jammed":  # each loop that runs ends in a branch that is hard to predict
        chain += strips * min(load.gathers * 8, load.tiles * 2**plan.rows * 10)
    near, far = loads.misses(plan, 16), loads.misses(plan, 192)
    memory = load.gathers * lines * (far * per_line + max(0, near - far) * min(per_line, 2.4) + 1 - near)
    if product.reduction:
        overhead = load.tiles * strips * (14 + plan.rows * (1 + 2 * bool(plan.sort) + 14 * bool(plan.fill)))
        return arithmetic, chain, memory, overhead
    band = min(loads.statistics.rows, BAND * plan.panel or loads.statistics.rows)
    memory += (load.tiles if plan.panel else loads.statistics.rows) * lines * _cycles_per_line(band * loads.row_bytes)
    together = max(1, min(plan.unroll, load.slots / max(1, load.tiles)))  # entries whose loads overlap
    per_entry, share = 8 + 16 / plan.repeat / together + vectors * plan.level.lists_rows, 0.8 + 0.2 / together
    return arithmetic * share, chain, memory * share, load.tiles * (12 + vectors) + load.slots * per_entry
