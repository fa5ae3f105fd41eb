"""From Relax operators to calls of TensorIR functions, and from those to an executable."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax.backend import cpu_generic, cuda
from tvm.target import Target

from ..codegen.stock.lowering import with_scratch
from ..codegen.stock.scheduling import scheduled
from ..errors import BuildError, Error
from ..ir.expressions import cast, dtype_of, substitute
from ..ir.loops import Buffer, contains, find
from ..runtime.binary import compiling_for
from ..runtime.target import gpu_architecture
from .meanings import with_safe_indices
from .outputs import with_own_outputs
from .rewriting import OPAQUE, Replacements, op_name, rewritten, with_scratch_outputs

_READY = "tvm_dsm.ready"
_passes = relax.transform


def legalized(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Constants are not folded: that would hold a second copy of a weight, and compute with TVM's own numerics."""
    with _reported(), target:
        mod = with_safe_indices(mod, bool(gpu_architecture(target)))
        fusion = [
            _passes.LegalizeOps(),
            _passes.AnnotateTIROpPattern(),
            _keep_apart,
            _passes.FuseOps(),
            _passes.FuseTIR(),
        ]
        dispatch = cuda.pipeline.library_dispatch_passes(target)
        mod = tvm.transform.Sequential([*dispatch, *fusion, _passes.RewriteDataflowReshape()])(mod)
        return with_own_outputs(_passes.DeadCodeElimination()(_with_outputs_as_views(mod)))


def compiled(mod: tvm.IRModule, target: Target) -> relax.VMExecutable:
    """With stock schedules for the functions that are left, and CUDA graphs on a GPU."""
    architecture = gpu_architecture(target)
    finishing = (cuda if architecture else cpu_generic).pipeline.finalize_passes(target)
    lowering = [_passes.ToNonDataflow(), _passes.RemovePurityChecking(), _passes.CallTIRRewrite(), *finishing]
    with _reported(), target, tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": bool(architecture)}):
        mod = _passes.DeadCodeElimination()(_with_scratch(mod, target) if architecture else mod)
        for var, func in list(mod.functions.items()):
            if isinstance(func, relax.Function):  # or a graph would keep the addresses of the first call's weights
                mod[var] = func.without_attr("num_input")
            elif isinstance(func, tirx.PrimFunc) and _READY not in func.attrs:
                mod[var] = with_scratch(_scheduled(func, target), target, lambda _: False)
        with compiling_for(architecture):
            return relax.build(mod, target, relax_pipeline=tvm.transform.Sequential(lowering))


def _with_outputs_as_views(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM makes a view only of a reshape that is not its block's output."""

    def is_reshape(call: relax.Expr) -> bool:
        if op_name(call) != "call_tir" or len(call.args) != 2 or len(call.args[1].fields) != 1:
            return False
        shapes = (getattr(each.ty, "shape", None) for each in (call.args[1].fields[0], call))
        sizes = [math.prod(each.values) for each in shapes if isinstance(each, relax.ShapeExpr)]
        is_whole = len(sizes) == 2 and tvm.sym.Analyzer().can_prove_equal(*(cast("int64", each) for each in sizes))
        return bool(is_whole and relax.analysis.has_reshape_pattern(mod[call.args[0]]))

    def plan(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> Replacements:
        outputs = (each for each in block.bindings if not isinstance(each.var, relax.DataflowVar))
        calls = {each.var: each.value for each in outputs if is_reshape(each.value)}
        return {var: functools.partial(relax.op.reshape, x.args[1].fields[0], x.ty.shape) for var, x in calls.items()}

    return rewritten(mod, plan)


@tirx.transform.prim_func_pass(opt_level=0)
def _keep_apart(func: tirx.PrimFunc, mod: tvm.IRModule, context: tvm.transform.PassContext) -> tirx.PrimFunc:
    """FuseTIR fails on some functions that take a number."""
    return func if all(map(tirx.is_buffer_var, func.params)) else func.with_attr("op_pattern", OPAQUE)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        raise BuildError(f"TVM could not compile the model: {error}") from error


def _scheduled(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    return func if func.attrs.get("tirx.is_scheduled") and not gpu_architecture(target) else scheduled(func, target)


def _with_scratch(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """A function's temporaries become further outputs: a CUDA graph cannot keep those of TVM's own pool."""

    @functools.cache
    def ready(builder: relax.BlockBuilder, var: tvm.ir.GlobalVar) -> tuple[tvm.ir.GlobalVar, list, list[Buffer]]:
        func = mod[var]
        given = [each for param in func.params for each in (param.shape if tirx.is_buffer_var(param) else [param])]

        def is_sized(buffer: Buffer) -> bool:
            return all(contains(given, each) for each in find(list(buffer.shape), tvm.ir.Var))

        lifted = with_scratch(_scheduled(func, target), target, is_sized).without_attr("global_symbol")
        params = list(lifted.params)
        own = builder.add_func(lifted.with_attr(_READY, True), var.name_hint)
        return own, params[: len(func.params)], params[len(func.params) :]

    def call_of(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        var, params, scratch = ready(builder, call.args[0])
        args, outputs = list(call.args[1].fields), list(getattr(call.ty, "fields", [call.ty]))
        known = list[Any]()
        for param, arg in zip(params, [*args, *outputs], strict=True) if scratch else ():
            shape: Any = getattr(getattr(arg, "ty", arg), "shape", None)
            known += zip(param.shape, shape.values, strict=True) if tirx.is_buffer_var(param) else [(param, arg)]
        types = [relax.TensorType([substitute(e, known) for e in each.shape], dtype_of(each)) for each in scratch]
        return with_scratch_outputs(builder, functools.partial(relax.call_tir, var, args), call.ty, types)

    def plan(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> Replacements:
        calls = (each for each in block.bindings if op_name(each.value) == "call_tir")
        return {each.var: functools.partial(call_of, builder, each.value) for each in calls}

    return rewritten(mod, plan)
