"""Counts the bytes that a plan moves across each level of memory."""

from dataclasses import dataclass

from ..codegen.sm90.resources import Needs
from ..ir.arithmetic import ceil_div
from ..runtime.device import current_gpu
from .footprint import footprints
from .plan import Plan
from .row_plans import row_needs, usual_plan
from .sizes import ChainSize


@dataclass(frozen=True)
class Traffic:
    dram: int
    l2: int
    """Between L2 and the SMs. A multicast tile counts once."""
    dsm: int
    shared: int
    """What lands in shared memory."""

    @staticmethod
    def of(needs: Needs, dram: int = 0) -> "Traffic":
        return Traffic(dram, needs.l2, needs.dsm, needs.landed)

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.dram + other.dram, self.l2 + other.l2, self.dsm + other.dsm, self.shared + other.shared)

    def __str__(self) -> str:
        levels = {"DRAM": self.dram, "L2": self.l2, "DSM": self.dsm, "shared memory": self.shared}
        return ", ".join(f"{name} {nbytes / 1e6:.3g} MB" for name, nbytes in levels.items())


def least_bytes(size: ChainSize) -> int:
    """Each operand read once, and the output written once."""
    first = size[0]
    inputs = first.transform.input_bytes if first.transform else min(first.input_bytes, first.image_bytes or 2**63)
    return inputs + size[-1].result_bytes + least_weight_bytes(size)


def least_weight_bytes(size: ChainSize) -> int:
    return sum(stage.weight_bytes // stage.weight_sharers for stage in size)


def floor_us(size: ChainSize) -> float:
    gpu = current_gpu()
    flops = sum(stage.flops * stage.input_width / 2 for stage in size)  # 8-bit floats go twice as fast
    return max(least_bytes(size) / gpu.dram_bytes_per_us, flops / gpu.flops_per_us)


def traffic(size: ChainSize, plan: Plan) -> Traffic:
    repacked, transform = 2 * sum(stage.repacked_bytes for stage in size), size[0].transform
    total = Traffic(least_bytes(size) + repacked, repacked, 0, 0)
    if transform and not plan.kernels[0].transforms:
        total += Traffic.of(row_needs(transform, usual_plan(transform)))
    if len(plan.kernels) == 2 and size[0].result_bytes > current_gpu().l2_bytes // 2:
        total += Traffic(2 * size[0].result_bytes, 0, 0, 0)
    return sum((Traffic.of(each.needs) for each in footprints(size, plan)), total)


def unfused_traffic(size: ChainSize) -> Traffic:
    """Of a kernel for each product, in 128 x 128 tiles with no cluster, and one for each other stage."""
    transform = size[0].transform
    total = Traffic(least_bytes(size), transform.input_bytes + transform.output_bytes if transform else 0, 0, 0)
    for stage in size:
        inputs = stage.input_bytes * ceil_div(stage.cols, 128) * stage.branches
        loads, result = inputs + stage.weight_bytes * ceil_div(stage.rows, 128), stage.result_bytes
        passes = 2 * stage.branches + 1 if stage is not size[-1] or stage.branches > 1 else 1
        spills = passes > 1 and result > current_gpu().l2_bytes // 2
        total += Traffic(spills * (passes + 1) * result, loads + passes * result, 0, loads)
    return total
