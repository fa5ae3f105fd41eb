"""The functions in a Relax module that we can tune, and their built kernels in its calls."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.target import Target

from ..codegen.compiler import generate
from ..dense.chains import check_chain
from ..dense.recognition import read_stages
from ..dense.varying import is_varying, read_varying
from ..errors import PatternError
from ..ir.loops import nests
from ..runtime.binary import Binary
from ..sparse.kernel import SparseKernel
from ..sparse.logical import code_of, is_program, module_of
from ..sparse.notation.program import Program
from ..sparse.program_kernel import ProgramKernel
from ..tuner.programs import ProgramUnit
from ..tuner.result import Result
from ..tuner.settings import Settings
from ..tuner.units import Unit
from .fusing import LAYER
from .rewriting import OPAQUE, Replacements, op_name, rewritten, with_scratch_outputs
from .sparse_calls import read_sparse_call

Named = tuple[str, tvm.IRModule]


@dataclass(eq=False)
class Callee:
    name: str
    mod: tvm.IRModule
    unit: Unit | ProgramUnit
    bindings: list[relax.VarBinding] = field(default_factory=list)


def with_opaque_chains(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM's fusion then leaves the module's own TensorIR chains as they are."""
    mod = mod.clone()
    for var, func in list(mod.functions.items()):
        if isinstance(func, tirx.PrimFunc) and LAYER not in func.attrs and _is_chain(func):
            mod[var] = func.with_attr("op_pattern", OPAQUE)
    return mod


def find_callees(mod: tvm.IRModule, target: Target, settings: Settings) -> tuple[tvm.IRModule, list[Callee]]:
    """The module in the form that `with_kernels` takes, and each distinct function that it calls."""
    found: list[Callee] = []
    function = functools.cache(functools.partial(_function, mod))

    def note(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> Replacements:
        for binding in block.bindings:
            if isinstance(binding, relax.VarBinding) and (called := _called(binding.value, function)):
                same = (each for each in found if tvm_ffi.structural_equal(code_of(each.mod), code_of(called[1])))
                if not (callee := next(same, None)):
                    unit = (ProgramUnit if is_program(called[1]) else Unit).of(called[1], target, settings)
                    found.append(callee := Callee(*called, unit))
                callee.bindings.append(binding)
        return {}

    return rewritten(mod, note), found


def with_kernels(mod: tvm.IRModule, callees: Sequence[Callee], results: Sequence[Sequence[Result]]) -> tvm.IRModule:
    """Each tuned callee becomes an external module, so that the rest can go through any of TVM's pipelines."""
    built: dict[relax.Var, tuple[str, Binary]] = {}
    libraries = list(mod.attrs.get("external_mods", []))
    for callee, tasks in zip(callees, results, strict=True):
        if not all(task.fallback_reason for task in tasks):
            program = callee.unit.program(tasks)
            digest = hashlib.sha256(tvm.ir.save_json(program.func).encode()).hexdigest()[:12]
            symbol = f"tvm_dsm_{len(libraries)}_{digest}"
            binary = generate(program, tasks[0].target, symbol, f"_{symbol}")
            libraries.append(binary.module)
            built |= {binding.var: (symbol, binary) for binding in callee.bindings}

    def plan(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> Replacements:
        calls = (binding for binding in block.bindings if binding.var in built)
        return {b.var: lambda b=b: _call(builder, b, *built[b.var]) for b in calls}  # type: ignore[misc]

    mod = relax.transform.DeadCodeElimination()(rewritten(mod, plan))
    return mod.with_attr("external_mods", libraries) if libraries else mod


def _called(value: relax.Expr, function: Callable[[tvm.ir.GlobalVar], Named | None]) -> Named | None:
    if sparse := read_sparse_call(value):
        return sparse[0].product.text, module_of(sparse[0])
    if op_name(value) != "call_tir" or len(value.args) != 2:
        return None
    return function(value.args[0])


def _function(mod: tvm.IRModule, var: tvm.ir.GlobalVar) -> Named | None:
    func = mod[var]
    if not isinstance(func, tirx.PrimFunc) or not (LAYER in func.attrs or _is_chain(func)):
        return None
    bare = func.without_attr(LAYER).without_attr("op_pattern").with_attr("global_symbol", "main")
    return str(func.attrs.get(LAYER, var.name_hint)), tvm.IRModule({"main": bare})


def _is_chain(func: tirx.PrimFunc) -> bool:
    if not all(map(tirx.is_buffer_var, func.params)) or not any(nest.reduced for nest in nests(func)):
        return False
    try:
        graph = check_chain(read_stages(read_varying(func).functions[0] if is_varying(func) else func))
    except PatternError:
        return False
    return graph.outputs == graph.params[-1:] and not func.attrs.get("tirx.is_scheduled")


def _call(builder: relax.BlockBuilder, binding: relax.VarBinding, symbol: str, binary: Binary) -> relax.Expr:
    if sparse := read_sparse_call(binding.value):
        kernel = (ProgramKernel if isinstance(sparse[0].product, Program) else SparseKernel)(binary, sparse[0])
        hidden, binary = kernel._constants, kernel._binary
        arrays = (relax.const(tvm.runtime.tensor(x)) if isinstance(x, np.ndarray) else int(x) for x in hidden)
        args = [*(relax.prim_value(x) if isinstance(x, int) else x for x in arrays), *sparse[1]]
    else:
        args = list(binding.value.args[1].fields)
    scratch = [relax.TensorType(each.shape, each.dtype) for each in binary.signature.scratch]
    return with_scratch_outputs(
        builder, functools.partial(relax.call_dps_packed, symbol, args), binding.value.ty, scratch
    )
