"""How dense functions are checked, lowered and explained."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from ..codegen.host import Program
from ..ir.loops import entry, params_in_words
from ..report import figures
from ..report.figures import text
from ..runtime.binary import Binary
from ..runtime.kernel import Kernel
from .analyzer import plan_of
from .chains import chain_size
from .footprint import footprints
from .lowering import lower_dense
from .plan import FusedPlan, GemmPlan, Plan
from .recognition import read_stages
from .row_plans import RowPlan
from .sizes import ChainSize
from .traffic import Traffic, unfused_traffic

_LEVELS = ("DRAM", "L2", "DSM", "Shared memory")


class DenseLowering:
    """It takes any function, and gives one with no plan to TVM's own lowering."""

    needs_rule: str | None = None

    def owns(self, func: tirx.PrimFunc) -> bool:
        return True

    def in_words(self, func: tirx.PrimFunc) -> str:
        return params_in_words(func)

    def check(self, func: tirx.PrimFunc, architecture: str | None) -> None:
        plan_of(read_stages(func))

    def lower(self, func: tirx.PrimFunc, target: Target) -> Program:
        return lower_dense(func, target)

    def identity(self, func: tirx.PrimFunc) -> str:
        return tvm.ir.save_json(func)

    def kernel(self, built: Binary, mod: tvm.IRModule) -> Kernel:
        return Kernel(built)

    def sections(self, mod: tvm.IRModule, plan: Any, traffic: Any) -> Iterator[str]:
        if isinstance(plan, RowPlan):
            yield text("p", f"The plan is {plan}. It moves {traffic}.")
        else:
            yield from _chain(chain_size(read_stages(entry(mod))), plan, traffic)


def _chain(size: ChainSize, plan: Plan, traffic: Traffic) -> Iterator[str]:
    yield text("h2", "Tiles and clusters")
    yield text("p", f"The plan is {plan}.")
    kernels: Sequence[GemmPlan | FusedPlan] = plan.kernels
    for kernel, footprint, stage in zip(kernels, footprints(size, plan), size[-len(kernels) :], strict=True):
        cols = kernel.cols * (kernel.col_steps if isinstance(kernel, FusedPlan) else kernel.turns)
        yield text(
            "p",
            f"An output of {stage.rows} x {stage.cols} in tiles of {kernel.rows} x {cols}. The marked ones are those "
            f"of one cluster of {kernel.cluster}. There are {footprint.ctas} CTAs, with "
            f"{footprint.shared_bytes >> 10} KB of shared memory each.",
        )
        yield figures.tiling(stage.rows, stage.cols, (kernel.rows, cols), (kernel.cluster_rows, kernel.cluster_cols))
    yield text("h2", "Bytes at each level")
    yield text("p", "Counted, not measured. The unfused program has a kernel for each operator, in 128 x 128 tiles.")
    pairs = zip(astuple(traffic), astuple(unfused_traffic(size)), strict=True)
    megabytes = {level: [each / 1e6 for each in pair] for level, pair in zip(_LEVELS, pairs, strict=True)}
    yield figures.bars(megabytes, ("this plan", "unfused"), "MB")
