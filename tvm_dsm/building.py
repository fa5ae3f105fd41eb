"""From a scheduled module, or an exported file, to a Kernel."""

import os
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from .errors import OptionError
from .kernel import Kernel
from .lower import binary
from .lower.dense import lower_dense
from .lower.host import Program
from .schedule.nest import entry
from .sparse.kernel import SparseKernel
from .sparse.levels import read_plan
from .sparse.logical import is_sparse_function, product_of, workload_of
from .sparse.lowering import lower_sparse, plan_identity
from .target import parse_target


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
    built = binary.generate(lower(entry(mod), parsed), parsed)
    return SparseKernel(built, workload_of(mod)) if is_sparse_function(entry(mod)) else Kernel(built)


def load(path: str | os.PathLike[str]) -> Any:
    """Opens the export of a kernel or a model. The file is native code, so load only those that you trust."""
    built = binary.load_exported(Path(path))
    if built.module.implements_function("vm_load_executable"):
        from .relax.model import Model  # late, as Relax takes a while to import

        return Model(built)
    return SparseKernel.of_export(built, Path(path)) if built.signature.recipe else Kernel(built)
