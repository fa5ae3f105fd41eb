"""How sparse products are checked, lowered and explained."""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from tvm_dsm.codegen.host import Program
from tvm_dsm.ir.loops import params_in_words
from tvm_dsm.report import figures
from tvm_dsm.report.figures import text
from tvm_dsm.runtime.binary import Binary
from tvm_dsm.runtime.kernel import Kernel

from .kernel import SparseKernel
from .legality import check
from .logical import is_sparse_function, product_of, workload_of
from .lowering import lower_sparse, plan_identity
from .schedule import read_plan


class SparseLowering:
    needs_rule: str | None = "A sparse product needs tvm_dsm.meta_schedule_rules.SparseFormats()"

    def owns(self, func: tirx.PrimFunc) -> bool:
        return is_sparse_function(func)

    def in_words(self, func: tirx.PrimFunc) -> str:
        return f"{product_of(func).text} of {params_in_words(func)}"

    def check(self, func: tirx.PrimFunc, architecture: str | None) -> None:
        check(product_of(func), read_plan(func), architecture)

    def lower(self, func: tirx.PrimFunc, target: Target) -> Program:
        return lower_sparse(func, target)

    def identity(self, func: tirx.PrimFunc) -> str:
        """One plan lowers alike for every matrix."""
        return plan_identity(product_of(func), read_plan(func))

    def kernel(self, built: Binary, mod: tvm.IRModule) -> Kernel:
        return SparseKernel(built, workload_of(mod))

    def sections(self, mod: tvm.IRModule, plan: Any, traffic: Any) -> Iterator[str]:
        pattern = workload_of(mod).pattern
        yield text("h2", "The pattern and its format")
        yield text("p", f"It has {pattern.nnz:,} entries in {' x '.join(map(str, pattern.shape))}.")
        yield figures.pattern(pattern.shape, pattern.coords)
        yield text("p", f"The plan is {plan}. It reads {traffic}.")
