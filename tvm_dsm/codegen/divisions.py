"""Keeps TVM's analysis of indices away from the divisions that it gets wrong.

It rewrites `(7 - i) // 2` and `(8 * i + j + 13) // 8 % 2` into other indices when it flattens an array. It is right
where a dividend is a sum of loop variables with positive factors, and leaves alone what it cannot read.
"""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..ir.expressions import dtype_of
from ..ir.loops import Expr, entry, find

_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod)


def flatten_buffers() -> Any:
    """For a pipeline of ours, in place of TVM's pass."""

    def on_bodies(change: Callable[[tirx.Stmt], tirx.Stmt]) -> Any:
        return tirx.transform.prim_func_pass(lambda func, *_: func.with_body(change(func.body)), opt_level=0)

    def readable(body: tirx.Stmt) -> tirx.Stmt:
        return tvm_ffi.structural_map(body, (tirx.BitwiseOr, lambda x: x.a if _is_zero(x.b) else x))

    return tvm.transform.Sequential([on_bodies(_opaque_dividends), tirx.transform.FlattenBuffer(), on_bodies(readable)])


def with_safe_divisions(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """For one of TVM's own pipelines. The divisions that simplify away go first, so that their loads stay vectors."""
    if _opaque_dividends(func.body).same_as(func.body):
        return func
    if func.attrs.get("s_tir"):
        func = entry(s_tir.transform.StmtSimplify()(tvm.IRModule({"main": func})))
    return func.with_body(_opaque_dividends(func.body))


def _opaque_dividends(body: tirx.Stmt) -> tirx.Stmt:
    """Each doubtful one becomes `x | 0`, which LLVM and NVRTC see through."""
    counters = {loop.loop_var for loop in find(body, tirx.For) if _is_zero(loop.min)}
    counters |= {each.node.var for each in find(body, tirx.AttrStmt) if each.attr_key == "thread_extent"}

    def is_plain(x: Expr) -> bool:
        if isinstance(x, tirx.Add):
            return is_plain(x.a) and is_plain(x.b)
        if isinstance(x, tirx.Mul):
            return any(isinstance(b, tirx.IntImm) and b.value > 0 and is_plain(a) for a, b in ((x.a, x.b), (x.b, x.a)))
        if isinstance(x, tirx.Cast):
            return is_plain(x.value)
        return is_plain(x.a) if isinstance(x, _DIVISIONS) else x in counters or _is_zero(x)

    def note(realize: s_tir.SBlockRealize) -> None:
        bindings = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        counters.update(axis.var for axis, value in bindings if is_plain(value))

    def opaque(x: Expr) -> Expr:
        if "int" not in dtype_of(x) or "x" in dtype_of(x) or is_plain(x.a):
            return x
        return type(x)(tirx.BitwiseOr(x.a, tirx.const(0, dtype_of(x))), x.b)

    tvm_ffi.structural_walk(body, (s_tir.SBlockRealize, note), order="pre")
    return tvm_ffi.structural_map(body, (_DIVISIONS, opaque))


def _is_zero(x: Expr) -> bool:
    return isinstance(x, tirx.IntImm) and x.value == 0
