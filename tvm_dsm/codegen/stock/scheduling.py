"""The stock schedule of a function. It needs no trials, and keeps whatever it does not understand as it is written."""

import math

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from ...errors import ResourceError
from ...ir.expressions import dtype_of
from ...ir.graph import MAX_ELEMENTS
from ...ir.loops import Buffer, contains, entry, find, private_copy
from ...runtime.target import gpu_architecture, vector_bytes
from ..emit import sequence
from . import cpu, gpu
from .blocks import Block, Step, guess, read_steps
from .dependence import independent_loops
from .fusion import fused, in_parts
from .lowering import IS_STOCK, has_threads, on_one_thread


def stock_schedule(mod: tvm.IRModule, target: Target) -> s_tir.Schedule:
    return s_tir.Schedule(tvm.IRModule({"main": scheduled(entry(private_copy(mod)), target)}))


def scheduled(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    _check_sizes(func)
    steps, on_gpu = steps_of(func), bool(gpu_architecture(target))
    if not steps or (
        on_gpu and any(isinstance(step, tirx.Bind | tirx.AllocBuffer | tirx.DeclBuffer) for step in steps)
    ):
        return func
    parts = [_on_gpu(step) if on_gpu else _on_cpu(step, target) for step in steps if not _is_empty(step)]
    if on_gpu:
        if not any(map(has_threads, parts)):
            return func
        parts = [part if has_threads(part) else on_one_thread(part) for part in parts]
    used, inner = find(parts, tvm.ir.Var), [each.buffer for each in find(parts, (tirx.AllocBuffer, tirx.DeclBuffer))]
    outputs = [step.output for step in steps if isinstance(step, Block)]
    temporaries = dict.fromkeys([*_temporaries(func), *outputs])
    own = [each for each in temporaries if contains(used, each) and not contains([*func.params, *inner], each)]
    root = s_tir.SBlock([], [], [], "root", sequence(parts), None, own, [], {IS_STOCK: True})
    return func.with_body(s_tir.SBlockRealize([], True, root))


def steps_of(func: tirx.PrimFunc) -> list[Step]:
    """What gets a kernel each. Empty for a function that has a schedule, or that cannot be cut."""
    body, temporaries = func.body, _temporaries(func)
    if (
        _has_threads_throughout(func)
        or not func.attrs.get("s_tir")
        or any(each.scope() != "global" for each in temporaries)
    ):
        return []
    if temporaries:
        if body.block.match_buffers or body.block.iter_vars:
            return []
        body = body.block.body
    steps = fused(read_steps(body), temporaries)
    return [part for step in steps for part in (in_parts(step) if isinstance(step, Block) else [step])]


def _has_threads_throughout(func: tirx.PrimFunc) -> bool:
    """Some of TVM's own functions bind threads in one statement, and would leave the others to the host."""
    body = func.body.block.body if _temporaries(func) else func.body
    stores = (each for each in (body.seq if isinstance(body, tirx.SeqStmt) else [body]) if find(each, tirx.BufferStore))
    return has_threads(func) and all(map(has_threads, stores))


def iterations(stmt: tirx.Stmt) -> int:
    return math.prod(guess(loop.extent) for loop in find(stmt, tirx.For))


def _temporaries(func: tirx.PrimFunc) -> list[Buffer]:
    return list(func.body.block.alloc_buffers) if isinstance(func.body, s_tir.SBlockRealize) else []


def _is_empty(step: Step) -> bool:
    return isinstance(step, Block) and any(isinstance(e, tirx.IntImm) and int(e) <= 0 for _, e in step.axes)


def _on_gpu(step: Step) -> tirx.Stmt:
    if isinstance(step, Block):
        return gpu.block_kernel(step)
    if has_threads(step):
        return step
    axes, body = independent_loops(step)
    return gpu.loop_kernel(axes, body) if axes and all(guess(axis.extent) for axis in axes) else step


def _on_cpu(step: Step, target: Target) -> tirx.Stmt:
    if isinstance(step, Block):
        return cpu.block_loops(step, vector_bytes(target))
    if iterations(step) < cpu.WORTH_THREADS or any(loop.kind != tirx.ForKind.SERIAL for loop in find(step, tirx.For)):
        return step
    axes, body = independent_loops(step)
    return cpu.parallel_loops(axes, body) if axes else step


def _check_sizes(func: tirx.PrimFunc) -> None:
    temporaries = [buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers]
    for buffer in (*filter(tirx.is_buffer_var, func.params), *temporaries):
        narrow = all(isinstance(extent, tirx.IntImm) and dtype_of(extent) == "int32" for extent in buffer.shape)
        if narrow and math.prod(map(int, buffer.shape)) > MAX_ELEMENTS:
            raise ResourceError(
                f"{buffer.name} has 2**31 elements or more, which 32-bit extents cannot index. "
                "Split the work into smaller calls, or give the shapes as int64."
            )
