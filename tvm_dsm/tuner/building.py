"""From a scheduled module to a Kernel."""

from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from ..codegen.compiler import generate
from ..codegen.host import Program
from ..dense.lowering import lower_dense
from ..errors import OptionError
from ..ir.loops import entry
from ..runtime.device import planning_for
from ..runtime.kernel import Kernel
from ..runtime.target import gpu_of, parse_target
from ..sparse.kernel import SparseKernel
from ..sparse.logical import is_sparse_function, product_of, workload_of
from ..sparse.lowering import lower_sparse, plan_identity
from ..sparse.schedule import read_plan


def as_module(mod: object) -> tvm.IRModule:
    if isinstance(mod, tirx.PrimFunc):
        mod = tvm.IRModule({"main": mod})
    if not isinstance(mod, tvm.IRModule):
        raise OptionError(f"tune takes an IRModule or a PrimFunc, not {type(mod).__name__}.")
    if len(mod.functions) != 1 or not isinstance(entry(mod), tirx.PrimFunc):
        names = [var.name_hint for var in mod.functions]
        raise OptionError(
            f"Give a module with one TensorIR function, or a Relax one with a main. This one has {names}."
        )
    return mod


def lower(func: tirx.PrimFunc, target: Target) -> Program:
    with planning_for(gpu_of(target)):
        return lower_sparse(func, target) if is_sparse_function(func) else lower_dense(func, target)


def identity(func: tirx.PrimFunc) -> str:
    """Equal for functions that lower alike, as one sparse plan does for every matrix."""
    if is_sparse_function(func):
        return plan_identity(product_of(func), read_plan(func))
    return tvm.ir.save_json(func)


def build(sch: Schedule | tvm.IRModule, target: str | dict[str, Any] | Target) -> Kernel:
    """Builds a schedule, or a scheduled module, as it stands. It needs no GPU."""
    mod = sch.mod if isinstance(sch, Schedule) else sch
    if not isinstance(mod, tvm.IRModule) or not mod.functions:
        raise OptionError(f"build takes a Schedule or an IRModule with a function, not {type(sch).__name__}.")
    parsed = parse_target(target)
    built = generate(lower(entry(mod), parsed), parsed)
    return SparseKernel(built, workload_of(mod)) if is_sparse_function(entry(mod)) else Kernel(built)
