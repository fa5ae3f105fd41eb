"""Arithmetic as NumPy and PyTorch do it, where TVM's code generators would give other numbers."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T

from ...ir.expressions import FUNCTIONS, NARROW, cast, dtype_of, function_name
from ...ir.loops import Buffer, Expr, find
from ..emit import u32, widened

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.FloorDiv, tirx.FloorMod, tirx.Mod, tirx.Min, tirx.Max)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_WIDE = ("float32", "float64")
# TVM has formulas that cancel for some of these, and approximate instructions for others.
_FROM_LIBM = "acosh asinh atanh cos cosh exp log log10 log1p log2 pow sin sinh tan tanh"
_EXTREME = (
    "template <class F> __forceinline__ __device__ F {name}(F a, F b) {{ return a {wins} b || a != a ? a : b; }}\n"
)


def wide_type(dtype: str) -> str:
    return "float32" if dtype in NARROW else dtype


def in_float32(node: Any) -> Any:
    """Narrower arithmetic is done in float32. Only casts and stores round, so an expression's result does not."""
    unrounded: dict[int, Expr] = {}

    def widen(value: Expr) -> Expr:
        if isinstance(value, tirx.FloatImm):
            return tirx.const(value.value, wide_type(dtype_of(value)))
        return value.value if value.__chandle__() in unrounded else cast(wide_type(dtype_of(value)), value)

    def narrow(like: Expr, value: Expr) -> Expr:
        if dtype_of(like) in NARROW:
            value = tirx.Cast(dtype_of(like), value)
            unrounded[value.__chandle__()] = value
        return value

    def binary(op: Expr) -> Expr:
        return narrow(op, type(op)(widen(op.a), widen(op.b))) if dtype_of(op.a) in NARROW else op

    def select(op: Expr) -> Expr:
        if dtype_of(op) not in NARROW:
            return op
        return narrow(op, tirx.Select(op.condition, widen(op.true_value), widen(op.false_value)))

    def call(op: Expr) -> Expr:
        if function_name(op) not in FUNCTIONS or dtype_of(op.args[-1]) not in NARROW:
            return op
        return narrow(op, tvm.ir.Call(op.op, list(map(widen, op.args)), ret_ty=wide_type(dtype_of(op))))

    def convert(op: Expr) -> Expr:
        if dtype_of(op) not in NARROW and dtype_of(op.value) not in NARROW:
            return op
        wide = cast("float32", widen(op.value))
        is_exact = isinstance(wide, tirx.Cast) and dtype_of(wide.value) == dtype_of(op)
        return wide.value if is_exact else cast(dtype_of(op), wide)

    rules = [((*_ARITHMETIC, *_COMPARISONS), binary), (tirx.Select, select), (tvm.ir.Call, call), (tirx.Cast, convert)]
    mapped = tvm_ffi.structural_map(node, rules)
    return mapped if isinstance(mapped, tirx.Stmt) else widen(mapped)


def with_exact_operations(body: tirx.Stmt, on_gpu: bool) -> tirx.Stmt:
    """For float32 and float64: a NaN survives max and min, is unequal to all, and nothing cancels."""

    def extreme(op: Expr) -> Expr:
        if (dtype := dtype_of(op)) not in _WIDE:
            return op
        name, wins = ("maximum", ">") if isinstance(op, tirx.Max) else ("minimum", "<")
        if not on_gpu:
            return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", op.a, op.b)
        source = _EXTREME.format(name=f"stock_{name}", wins=wins)
        return T.cuda.func_call(f"stock_{name}", op.a, op.b, source_code=source, return_type=dtype)

    def uncancelled(op: Expr) -> Expr:
        """TVM would simplify `(x + y) - y` and `x == x` as if they were of integers."""
        if dtype_of(op.a) not in _WIDE:
            return op
        minus = tirx.const(-1, dtype_of(op.a))
        if isinstance(op, tirx.Sub):
            return tirx.Add(op.a, tirx.Mul(op.b, minus))
        equal = tirx.EQ(op.a, tirx.Mul(tirx.Mul(op.b, minus), minus))
        return equal if isinstance(op, tirx.EQ) else _negated(equal)

    def negation(op: Expr) -> Expr:
        compares_floats = any(dtype_of(each.a) in _WIDE for each in find(op.a, _COMPARISONS))
        return _negated(op.a) if compares_floats else op

    def convert(op: Expr) -> Expr:
        if dtype_of(op) == "bool" and (dtype := dtype_of(op.value)) in _WIDE:
            return _negated(tirx.EQ(op.value, tirx.const(0, dtype)))
        return op

    def call(op: Expr) -> Expr:
        name = function_name(op)
        if name not in (*_FROM_LIBM.split(), "sigmoid") or (dtype := dtype_of(op)) not in _WIDE:
            return op
        suffix, one = "f" * (dtype == "float32"), tirx.const(1, dtype)
        if name == "sigmoid":
            return one / (one + tirx.call_pure_extern(dtype, f"exp{suffix}", -op.args[0]))
        if name == "pow" and isinstance(exponent := op.args[1], tirx.FloatImm) and exponent.value in (2, 3):
            x = tvm.ir.Var("base", dtype)
            return tirx.Let(x, op.args[0], x * x if exponent.value == 2 else x * x * x)
        return tirx.call_pure_extern(dtype, name + suffix, *op.args)

    rules = [
        ((tirx.Max, tirx.Min), extreme),
        ((tirx.Sub, tirx.EQ, tirx.NE), uncancelled),
        (tirx.Not, negation),
        (tirx.Cast, convert),
    ]
    return tvm_ffi.structural_map(body, [*rules, (tvm.ir.Call, call)])


def with_bfloat16_as_bits(body: tirx.Stmt, temporaries: list[Buffer]) -> tirx.Stmt:
    """TVM's own pass for a CPU drops casts that round, and converts some loads as if they were integers."""
    wider = {each: tirx.decl_buffer(each.shape, "float32", each.name, scope=each.scope()) for each in temporaries}

    def load(op: Expr) -> Expr:
        if op.source not in wider.values():
            return op
        bits = tirx.reinterpret("uint32", tirx.BufferLoad(op.source, op.indices))
        return tirx.reinterpret("bfloat16", tirx.Cast("uint16", bits >> u32(16)))

    def store(op: tirx.BufferStore) -> tirx.Stmt:
        value = op.value
        if isinstance(value, tirx.FloatImm) and dtype_of(value) == "bfloat16":
            value = _rounded(tirx.const(value.value, "float32"))
        if dtype_of(value) != dtype_of(op.buffer) and op.buffer in wider.values():
            value = widened(value)
        return op if value.same_as(op.value) else tirx.BufferStore(op.buffer, value, op.indices)

    def convert(op: Expr) -> Expr:
        if dtype_of(op) == "bfloat16":
            return _rounded(op.value)
        return widened(op.value) if dtype_of(op.value) == "bfloat16" else op

    if wider:
        body = tvm_ffi.structural_map(body, (tvm.ir.Var, lambda var: wider.get(var, var)))
    return tvm_ffi.structural_map(body, [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.Cast, convert)])


def _rounded(value: Expr) -> Expr:
    """To the nearest even. It names the value once, as TVM takes exponential time over nested lets."""
    # The two bounds keep a NaN of either sign from carrying over.
    bits = tirx.min(tirx.reinterpret("int32", value), tirx.const(0x7FFF0000))
    bits = tirx.min(tirx.reinterpret("uint32", bits), u32(0xFFFF0000))
    upper = tirx.nearbyint(tirx.Cast("float64", bits) * tirx.const(2**-16, "float64"))
    return tirx.reinterpret("bfloat16", tirx.Cast("uint16", upper))


def _negated(condition: Expr) -> Expr:
    """TVM would turn `not a < b` into `b <= a`, and its `!=` on a CPU is false for a NaN."""
    return tirx.EQ(tirx.Cast("int32", condition), tirx.const(0))
