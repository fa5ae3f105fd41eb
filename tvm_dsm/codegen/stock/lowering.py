"""A function for TVM's own lowering, with its temporaries made into hidden scratch."""

import functools
import json
import re
from collections.abc import Callable
from typing import Literal

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.target import Target

from ...ir.expressions import FLOAT8S, dtype_of
from ...ir.loops import Buffer, contains, entry, find, thread_tag
from ...runtime.signature import Param, Signature
from ...runtime.target import gpu_architecture
from ..divisions import with_safe_divisions
from ..float8 import with_float8_as_bits
from ..host import Program
from .numerics import in_float32, with_bfloat16_as_bits, with_exact_operations
from .writer import with_temporary

IS_STOCK = "stock"
"""An annotation of the root block of a stock schedule, whose temporaries are used whole."""
_ALIGNMENT = 64  # what TVM's buffers assume


def has_threads(code: tirx.PrimFunc | tirx.Stmt) -> bool:
    bound = any(thread_tag(loop) for loop in find(code, tirx.For))
    launches = ("thread_extent", "tirx.device_entry")
    return bound or any(attr.attr_key in launches for attr in find(code, tirx.AttrStmt))


def lower_stock(func: tirx.PrimFunc, target: Target) -> Program:
    architecture = gpu_architecture(target)
    params = tuple(_param(param, _role(func, param)) for param in func.params)
    named = {extent for param in params for extent in param.shape or () if isinstance(extent, str)}

    def is_sized(buffer: Buffer) -> bool:
        return all(isinstance(extent, int) or extent in named for extent in _param(buffer, "input").shape or ())

    lowered = with_scratch(func, target, is_sized).with_attr("global_symbol", "main")
    scratch = tuple(_param(buffer, "input") for buffer in list(lowered.params)[len(params) :])
    pipeline = "s_tir" if func.attrs.get("s_tir") else "tirx"
    name = " ".join(["stock", *(param.name for param in params if param.role != "input")])
    return Program(lowered, pipeline, Signature(params, scratch, architecture, _ALIGNMENT), name)


def with_scratch(func: tirx.PrimFunc, target: Target, is_sized: Callable[[Buffer], bool]) -> tirx.PrimFunc:
    """Ready to build. On a GPU, the temporaries whose size the caller can tell become further parameters."""
    on_gpu = bool(gpu_architecture(target))
    if func.attrs.get("s_tir"):
        func = _with_numerics(func, on_gpu)
    body, lifted = func.body, []
    if isinstance(body, s_tir.SBlockRealize) and (on_gpu or IS_STOCK in body.block.annotations):
        root = body.block
        # TVM would take these from a pool that two streams can share, and that a graph cannot capture.
        lifted = [each for each in root.alloc_buffers if on_gpu and each.scope() == "global" and is_sized(each)]
        rest = [each for each in root.alloc_buffers if not contains(lifted, each)]
        inner = on_one_thread(root.body) if on_gpu and not has_threads(func) else root.body
        if IS_STOCK in root.annotations:
            inner, rest = functools.reduce(lambda body, each: with_temporary(each, body), rest, inner), []
        annotations = {key: value for key, value in root.annotations.items() if key != IS_STOCK}
        root = s_tir.SBlock([], [], [], root.name_hint, inner, None, rest, root.match_buffers, annotations)
        body = s_tir.SBlockRealize([], True, root)
    elif on_gpu and not has_threads(func):
        body = on_one_thread(body)
    lowered = with_safe_divisions(tirx.PrimFunc([*func.params, *lifted], body, func.ret_type, func.attrs))
    return _with_plain_names(lowered) if on_gpu else lowered


def _with_numerics(func: tirx.PrimFunc, on_gpu: bool) -> tirx.PrimFunc:
    blocks = find(func.body, s_tir.SBlock)
    if on_gpu and any(block.init is not None for block in blocks):  # it knows a reduction only as it was written
        passes = [s_tir.transform.CanonicalizeLoop(), s_tir.transform.LowerCrossThreadReduction()]
        func = entry(tvm.transform.Sequential(passes)(tvm.IRModule({"main": func})))
    body = with_exact_operations(in_float32(func.body), on_gpu)
    # TOPI's scatters have a pragma that LLVM's generator warns about.
    body = tvm_ffi.structural_map(
        body, (tirx.AttrStmt, lambda attr: attr.body if attr.attr_key == "pragma_scope" else attr)
    )
    own = [each.buffer for each in find(body, tirx.AllocBuffer)] + [b for each in blocks for b in each.alloc_buffers]
    body = with_float8_as_bits(body, [each for each in own if dtype_of(each) in FLOAT8S])
    if not on_gpu:
        body = with_bfloat16_as_bits(body, [each for each in own if dtype_of(each) == "bfloat16"])
    return func.with_body(body)


def _with_plain_names(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM writes a variable's name into the CUDA source as it is."""
    graph, renamed = json.loads(tvm.ir.save_json(func)), False
    nodes = graph["nodes"]
    for var in [node["data"] for node in nodes if node["type"] == "ir.Var"]:
        name = nodes[var["name"]]["data"]
        if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
            var["name"], renamed = len(nodes), True
            nodes.append({"type": "ffi.String", "data": "v" + re.sub(r"\W", "_", name, flags=re.ASCII)})
    return tvm.ir.load_json(json.dumps(graph)) if renamed else func


def on_one_thread(body: tirx.Stmt) -> tirx.Stmt:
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
