"""The user's elementwise expressions, rewritten to run on registers."""

from collections.abc import Callable

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ..ir.expressions import BINARY, FLOAT8S, NARROW, UNARY, cast, dtype_of, function_name, is_float
from ..ir.loops import Expr
from .float8 import rounded

Load = Callable[[Expr], Expr]

# CUDA's own fmaxf and fminf drop a NaN.
_EXTREME = """__forceinline__ __device__ float {op}_keeping_nan(float a, float b) {{
  float c; asm("{op}.NaN.f32 %0, %1, %2;" : "=f"(c) : "f"(a), "f"(b)); return c;
}}
"""


def in_float32(expr: Expr, load: Load, *, approximate: bool) -> Expr:
    """The expression with its 16-bit arithmetic widened; explicit casts still round.

    `load` replaces each load, whose indices are already rewritten. With `approximate`, exp and division
    use the special-function unit, which errs by about 1e-6: far below a 16-bit result's rounding.
    """

    def rewrite(node: Expr) -> Expr:
        if isinstance(node, tirx.FloatImm) and dtype_of(node) in NARROW:
            return tirx.const(node.value, "float32")
        if isinstance(node, tvm.ir.TensorLoad):
            return _widen(load(tirx.BufferLoad(node.source, [rewrite(index) for index in node.indices])))
        if isinstance(node, tirx.Cast):
            value = rewrite(node.value)
            if dtype_of(node) in NARROW and dtype_of(value) != "float32":
                value = cast("float32", value)
            if dtype_of(node) in FLOAT8S:  # CUDA's own conversion saturates
                return _widen(rounded(value, dtype_of(node)))
            return _widen(cast(dtype_of(node), value))
        if isinstance(node, tirx.Div):
            return divide(rewrite(node.a), rewrite(node.b))
        if isinstance(node, tirx.Max | tirx.Min) and is_float(dtype_of(node)):
            return _extreme(type(node), rewrite(node.a), rewrite(node.b))
        if isinstance(node, tirx.Sub) and is_float(dtype_of(node)):  # which TVM would cancel, as in x - x
            a, b = rewrite(node.a), rewrite(node.b)
            return tirx.Add(a, tirx.Mul(b, tirx.const(-1, dtype_of(b))))
        if type(node) in BINARY:
            return type(node)(rewrite(node.a), rewrite(node.b))
        if type(node) in UNARY:
            return type(node)(rewrite(node.a))
        if isinstance(node, tirx.Select):
            return tirx.Select(*map(rewrite, (node.condition, node.true_value, node.false_value)))
        if isinstance(node, tvm.ir.Call):
            return call(function_name(node), [rewrite(arg) for arg in node.args])
        return _widen(node)

    def divide(a: Expr, b: Expr) -> Expr:
        return T.cuda.fdividef(a, b) if approximate and dtype_of(a) == "float32" else tirx.Div(a, b)

    def call(name: str, args: list[Expr]) -> Expr:
        if name == "sigmoid":
            one = tirx.const(1, dtype_of(args[0]))
            return divide(one, one + call("exp", [-args[0]]))
        if name == "exp" and dtype_of(args[0]) == "float32":
            return tirx.call_pure_extern("float32", "__expf" if approximate else "expf", *args)
        if name == "pow" and isinstance(args[1], tirx.FloatImm) and args[1].value in (2, 3):
            return args[0] * args[0] if args[1].value == 2 else args[0] * args[0] * args[0]
        if name == "tanh" and dtype_of(args[0]) == "float32":
            return tirx.call_pure_extern("float32", "tanhf", *args)
        return getattr(tirx, "abs" if name == "fabs" else name)(*args)

    return rewrite(expr)


def before_rounding(expr: Expr) -> Expr:
    """Drops the last casts to a narrow type, which the store performs."""
    dtype = dtype_of(expr)
    while isinstance(expr, tirx.Cast) and dtype_of(expr) == dtype and dtype in NARROW:
        expr = expr.value
    return expr


def _extreme(kind: type, a: Expr, b: Expr) -> Expr:
    if dtype_of(a) != "float32":
        return tirx.Select(tirx.Or(tirx.isnan(a), tirx.isnan(b)), a + b, kind(a, b))
    op = kind.__name__.lower()
    return T.cuda.func_call(f"{op}_keeping_nan", a, b, source_code=_EXTREME.format(op=op), return_type="float32")


def _widen(value: Expr) -> Expr:
    return cast("float32", value) if dtype_of(value) in NARROW else value
