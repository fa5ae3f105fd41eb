"""From a scheduled module to a Kernel."""

from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from ..codegen.compiler import generate
from ..codegen.host import Program
from ..errors import OptionError
from ..ir.loops import entry
from ..meta_schedule_rules.families import lowering_of
from ..runtime.device import planning_for
from ..runtime.kernel import Kernel
from ..runtime.target import gpu_of, parse_target
from ..sparse.composite import is_composite
from ..sparse.logical import is_program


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
        return lowering_of(func).lower(func, target)


def identity(func: tirx.PrimFunc) -> str:
    return lowering_of(func).identity(func)


def build(sch: Schedule | tvm.IRModule, target: str | dict[str, Any] | Target) -> Kernel:
    """Builds a schedule, or a scheduled module, as it stands. It needs no GPU."""
    mod = sch.mod if isinstance(sch, Schedule) else sch
    if not isinstance(mod, tvm.IRModule) or not mod.functions:
        raise OptionError(f"build takes a Schedule or an IRModule with a function, not {type(sch).__name__}.")
    if is_program(mod) or is_composite(mod):
        raise OptionError("A sparse program is built from its steps' plans. Use tune(mod, target).build().")
    parsed = parse_target(target)
    built = generate(lower(entry(mod), parsed), parsed)
    return finished(lowering_of(entry(mod)).kernel(built, mod), parsed)


def finished(built: Any, target: Target) -> Any:
    """LLVM makes machine code at a function's first lookup, which would stall the first call on this CPU."""
    if isinstance(built, Kernel) and target.kind.name == "llvm" and "mtriple" not in target.attrs:
        built._binary.module["main"]
    return built
