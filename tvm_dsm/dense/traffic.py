"""Counts the bytes that a plan moves across each level of memory."""

from dataclasses import dataclass

from ..codegen.sm90.resources import Footprint
from ..ir.arithmetic import ceil_div
from ..runtime.device import current_gpu
from .footprint import footprints
from .plan import FusedPlan, GemmPlan, Plan
from .sizes import ChainSize, GemmSize


@dataclass(frozen=True)
class Traffic:
    dram: int
    l2: int
    """Between L2 and the SMs. A multicast tile counts once."""
    dsm: int
    shared: int
    """What lands in shared memory."""

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.dram + other.dram, self.l2 + other.l2, self.dsm + other.dsm, self.shared + other.shared)

    def __str__(self) -> str:
        levels = {"DRAM": self.dram, "L2": self.l2, "DSM": self.dsm, "shared memory": self.shared}
        return ", ".join(f"{name} {nbytes / 1e6:.3g} MB" for name, nbytes in levels.items())


def least_bytes(size: ChainSize) -> int:
    """Each operand read once, and the output written once."""
    first, last = size[0], size[-1]
    ends = min(2 * first.rows * first.depth, first.image_bytes or 2**63) + last.out_bytes * last.rows * last.cols
    return ends + sum(stage.weight_bytes for stage in size)


def floor_us(size: ChainSize) -> float:
    flops = sum(stage.rows * stage.weight_bytes for stage in size)
    return max(least_bytes(size) / current_gpu().dram_bytes_per_us, flops / current_gpu().flops_per_us)


def traffic(size: ChainSize, plan: Plan) -> Traffic:
    prints = footprints(size, plan)
    repacked = 2 * sum(stage.repacked_bytes for stage in size)
    total = Traffic(least_bytes(size) + repacked, repacked, 0, 0)
    if isinstance(plan, FusedPlan):
        return total + fused_traffic(size, plan, prints[0])
    hidden = 2 * size[0].rows * size[0].cols if len(size) == 2 else 0
    total += Traffic(2 * hidden if hidden > current_gpu().l2_bytes // 2 else 0, 0, 0, 0)
    return sum(map(gemm_traffic, size, plan.kernels, prints), total)


def unfused_traffic(size: ChainSize) -> Traffic:
    """Of a kernel for each product, in 128 x 128 tiles with no cluster, and one for the activation between them."""
    total = Traffic(least_bytes(size), 0, 0, 0)
    for stage in size:
        inputs = 2 * stage.rows * stage.depth * ceil_div(stage.cols, 128) * stage.branches
        loads = inputs + stage.weight_bytes * ceil_div(stage.rows, 128)
        result = stage.out_bytes * stage.rows * stage.cols
        passes = 2 * stage.branches + 1 if stage is not size[-1] or stage.branches > 1 else 1
        spills = passes > 1 and result > current_gpu().l2_bytes // 2
        total += Traffic(spills * (passes + 1) * result, loads + passes * result, 0, loads)
    return total


def gemm_traffic(size: GemmSize, plan: GemmPlan, footprint: Footprint) -> Traffic:
    """The kernel's traffic on the chip."""
    inputs = 2 * size.rows * size.depth * footprint.col_clusters * plan.cluster_cols * plan.turns
    weights = size.weight_bytes * footprint.row_clusters * plan.cluster_rows
    loads = inputs // (plan.cluster_cols if plan.multicast_input else 1)
    loads += weights // (plan.cluster_rows if plan.multicast_weights else 1)
    return Traffic(0, loads, 0, inputs + weights) + _output_traffic(size, plan)


def fused_traffic(size: ChainSize, plan: FusedPlan, footprint: Footprint) -> Traffic:
    up, down = size
    repeats = footprint.col_clusters  # each makes the hidden layer anew
    inputs = 2 * up.rows * up.depth * ceil_div(up.cols, plan.hidden) * plan.branch_ctas * repeats
    weights = (up.weight_bytes * repeats + down.weight_bytes) * footprint.row_clusters * plan.cluster_rows
    loads = inputs // (plan.reducers * plan.shufflers if plan.multicast_input else 1)
    loads += weights // (plan.cluster_rows if plan.multicast_weights else 1)
    hidden, joiners = up.rows * up.cols * repeats, plan.exchangers * plan.branch_ctas
    dsm = 4 * hidden * up.branches * plan.exchangers * (joiners - 1) + 2 * hidden * joiners * (plan.shufflers - 1)
    held = 0 if plan.placement == "register" else 2 * hidden * joiners
    return Traffic(0, loads, dsm, inputs + weights + dsm + held) + _output_traffic(down, plan)


def _output_traffic(size: GemmSize, plan: GemmPlan | FusedPlan) -> Traffic:
    sums = 4 * size.branches * size.rows * size.cols
    dsm = sums * (plan.reducers - 1) * plan.splits
    partial = 0 if plan.splits == 1 else sums * (plan.splits + 2 if plan.atomic else 2 * plan.splits)
    return Traffic(0, size.out_bytes * size.rows * size.cols + partial, dsm, dsm)
