"""Any other function: TVM's own rules and lowering, with its temporaries made into hidden scratch."""

import json
import math
import re
from typing import Literal

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.target import Target

from ..errors import ResourceError
from ..ir.expressions import dtype_of
from ..ir.graph import MAX_ELEMENTS
from ..ir.loops import Buffer, contains, entry, find, private_copy, thread_tag
from ..runtime.signature import Param, Signature
from ..runtime.target import HOPPER, gpu_architecture
from .cpu_loops import ParallelLoops
from .host import Program

_ALIGNMENT = 64  # what TVM's buffers assume


def has_threads(func: tirx.PrimFunc) -> bool:
    bound = any(thread_tag(loop) for loop in find(func.body, tirx.For))
    launches = ("thread_extent", "tirx.device_entry")
    return bound or any(attr.attr_key in launches for attr in find(func.body, tirx.AttrStmt))


def stock_schedule(mod: tvm.IRModule, target: Target) -> s_tir.Schedule:
    """The first of dlight's rules that takes the function and gives code that builds, or else no change."""
    from tvm.s_tir import dlight

    _check_sizes(entry(mod))
    architecture = gpu_architecture(target)
    if architecture is None:
        rules = [dlight.cpu.GEMV(), dlight.cpu.Reduction(), ParallelLoops()]
    else:
        gpu = dlight.gpu
        rules = [gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()]
    # dlight reads the architecture as a number, and would drop the tensor cores for "90a".
    view = Target({"kind": "cuda", "arch": "sm_90"}) if architecture == HOPPER else target
    for rule in () if has_threads(entry(mod)) or not entry(mod).attrs.get("s_tir") else rules:
        try:
            with view:
                sch = rule.apply(entry(private_copy(mod)), view, False)
            if sch is not None:
                program = lower_stock(entry(sch.mod), target)
                bound = tirx.transform.BindTarget(target)(tvm.IRModule({"main": program.func}))
                tirx.get_tir_pipeline(program.pipeline)[0](bound)
                return sch
        except Exception:  # a rule may raise anything at a function that it did not expect
            continue
    return s_tir.Schedule(private_copy(mod))


def lower_stock(func: tirx.PrimFunc, target: Target) -> Program:
    architecture = gpu_architecture(target)
    params = tuple(_param(param, _role(func, param)) for param in func.params)
    body, lifted = func.body, []
    if isinstance(body, s_tir.SBlockRealize):
        # TVM would take these from a pool that two streams can share, and that a graph cannot capture.
        named = {extent for param in params for extent in param.shape or () if isinstance(extent, str)}
        root = body.block
        lifted = [
            buffer
            for buffer in root.alloc_buffers
            if architecture
            and buffer.scope() == "global"
            and all(isinstance(e, int) or e in named for e in _param(buffer, "input").shape or ())
        ]
        rest = [buffer for buffer in root.alloc_buffers if not contains(lifted, buffer)]
        inner = root.body if architecture is None or has_threads(func) else _on_one_thread(root.body)
        root = s_tir.SBlock([], [], [], root.name_hint, inner, None, rest, root.match_buffers, root.annotations)
        body = s_tir.SBlockRealize([], True, root)
    elif architecture and not has_threads(func):
        body = _on_one_thread(body)
    lowered = tirx.PrimFunc([*func.params, *lifted], body, func.ret_type, func.attrs).with_attr("global_symbol", "main")
    scratch = tuple(_param(buffer, "input") for buffer in lifted)
    pipeline = "s_tir" if func.attrs.get("s_tir") else "tirx"
    return Program(with_plain_names(lowered), pipeline, Signature(params, scratch, architecture, _ALIGNMENT))


def with_plain_names(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM writes a variable's name into the CUDA source as it is."""
    graph, renamed = json.loads(tvm.ir.save_json(func)), False
    nodes = graph["nodes"]
    for var in [node["data"] for node in nodes if node["type"] == "ir.Var"]:
        name = nodes[var["name"]]["data"]
        if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
            var["name"], renamed = len(nodes), True
            nodes.append({"type": "ffi.String", "data": "v" + re.sub(r"\W", "_", name, flags=re.ASCII)})
    return tvm.ir.load_json(json.dumps(graph)) if renamed else func


def _check_sizes(func: tirx.PrimFunc) -> None:
    temporaries = [buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers]
    for buffer in (*filter(tirx.is_buffer_var, func.params), *temporaries):
        narrow = all(isinstance(extent, tirx.IntImm) and dtype_of(extent) == "int32" for extent in buffer.shape)
        if narrow and math.prod(map(int, buffer.shape)) > MAX_ELEMENTS:
            raise ResourceError(
                f"{buffer.name} has 2**31 elements or more, which 32-bit extents cannot index. "
                "Split the work into smaller calls, or give the shapes as int64."
            )


def _on_one_thread(body: tirx.Stmt) -> tirx.Stmt:
    var = tvm.ir.Var("thread", "int32")
    axis = tirx.IterVar(tvm.ir.Range(0, 1), var, tirx.IterVar.ThreadIndex, "threadIdx.x")
    return tirx.For(var, tirx.const(0), tirx.const(1), tirx.ForKind.THREAD_BINDING, body, axis)


def _param(param: Buffer, role: Literal["input", "output", "inout"]) -> Param:
    if not tirx.is_buffer_var(param):
        return Param(str(param.name), None, str(getattr(param.ty, "dtype", "handle")))
    shape = tuple(int(extent) if isinstance(extent, tirx.IntImm) else str(extent) for extent in param.shape)
    return Param(str(param.name), shape, dtype_of(param), role)


def _role(func: tirx.PrimFunc, param: Buffer) -> Literal["input", "output", "inout"]:
    """An array is an output if it is written before it is read."""
    accesses: list[bool] = []

    def note(buffer: Buffer, written: bool) -> None:
        if buffer.same_as(param):
            accesses.append(written)

    def enter(block: s_tir.SBlock) -> None:
        for store in find(block.init, tirx.BufferStore) if block.init is not None else ():
            note(store.buffer, True)

    def visit(node: tirx.Stmt) -> None:
        for load in find(node.value, tvm.ir.TensorLoad):
            note(load.source, False)
        note(node.buffer, True)

    tvm_ffi.structural_walk(func.body, [(s_tir.SBlock, enter), (tirx.BufferStore, visit)], order="pre")
    if True in accesses:
        return "output" if accesses[0] else "inout"
    declared = [region.source for block in find(func.body, s_tir.SBlock) for region in block.writes]
    return "output" if contains(declared, param) else "input"
