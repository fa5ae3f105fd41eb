"""Finds the loops of any statement whose steps do not depend on each other."""

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ...ir.expressions import FUNCTIONS, function_name, substitute
from ...ir.loops import Expr, contains, find, uses
from .blocks import Axis


def independent_loops(stmt: tirx.Stmt) -> tuple[list[Axis], tirx.Stmt]:
    """Those among its outermost ones, and the statement without them."""
    loops = list[tirx.For]()
    while isinstance(stmt, tirx.For):
        loops.append(stmt)
        stmt = stmt.body
    accesses, axes = _accesses(stmt), list[Axis]()
    for i, loop in reversed(list(enumerate(loops))):
        var = loop.loop_var
        is_fixed = not any(uses([loop.min, loop.extent], outer.loop_var) for outer in loops[:i])
        is_apart = accesses is not None and all(_tells_apart(var, indices) for indices in accesses)
        is_declared = loop.kind == tirx.ForKind.PARALLEL and all(each.kind == loop.kind for each in loops[:i])
        if is_fixed and loop.step is None and (is_apart or is_declared):
            axes.insert(0, Axis(var, loop.extent))
            stmt = substitute(stmt, [(var, var + loop.min)])
        else:
            stmt = tirx.For(var, loop.min, loop.extent, loop.kind, stmt, None, loop.annotations, loop.step)
    return axes, stmt


def _accesses(body: tirx.Stmt) -> list[list[list[Expr]]] | None:
    """For each outer array that it writes, the indices of all accesses. None if it may touch memory in other ways."""
    realizes = find(body, s_tir.SBlockRealize)
    calls = (call for call in find(body, tvm.ir.Call) if function_name(call) not in FUNCTIONS)
    if any(each.block.match_buffers for each in realizes) or find(body, tirx.DeclBuffer) or any(map(_is_opaque, calls)):
        return None
    if find(body, (tirx.Break, tirx.Return, tirx.AssertStmt)):
        return None
    own = [each.buffer for each in find(body, tirx.AllocBuffer)]
    own += [buffer for each in realizes for buffer in each.block.alloc_buffers]
    stores = [(store.buffer, store.indices) for store in find(body, tirx.BufferStore)]
    every = stores + [(load.source, load.indices) for load in find(body, tvm.ir.TensorLoad)]
    for realize in realizes:  # the innermost first
        known = [(axis.var, value) for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True)]
        every = [(buffer, [substitute(index, known) for index in indices]) for buffer, indices in every]
    written = [buffer for buffer, _ in stores if not contains(own, buffer)]
    return [[list(indices) for buffer, indices in every if buffer.same_as(each)] for each in written]


def _is_opaque(call: Expr) -> bool:
    return not all(isinstance(arg.ty, tvm.ir.PrimType) for arg in call.args)


def _tells_apart(var: Expr, accesses: list[list[Expr]]) -> bool:
    return any(all(tvm_ffi.structural_equal(index, var) for index in axis) for axis in zip(*accesses, strict=True))
