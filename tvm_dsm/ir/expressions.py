"""Small tools for TensorIR expressions, and their value in NumPy."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import scipy.special
import tvm
import tvm_ffi
from tvm import tirx

from ..errors import PatternError
from .loops import Buffer, Expr, find

HALVES = ("float16", "bfloat16")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
NARROW = (*HALVES, *FLOAT8S)

BINARY: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: lambda a, b: a / b if np.result_type(a, b).kind == "f" else (a - np.fmod(a, b)) // b,
    tirx.Mod: np.fmod,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
    tirx.BitwiseAnd: np.bitwise_and,
    tirx.BitwiseOr: np.bitwise_or,
    tirx.BitwiseXor: np.bitwise_xor,
    tirx.LShift: np.left_shift,
    tirx.RShift: np.right_shift,
}
_OF_INDICES = BINARY.keys() - {tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor, tirx.LShift, tirx.RShift}
UNARY: dict[type, Callable[[Any], Any]] = {tirx.Not: np.logical_not, tirx.BitwiseNot: np.invert}

_SAME_IN_NUMPY = (
    "ceil copysign cos cosh exp exp2 fabs floor fmod hypot isnan log log10 log1p log2 sin sinh sqrt tan tanh trunc"
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "erf": scipy.special.erf,
    "exp10": lambda x: 10.0**x,
    "if_then_else": np.where,
    "nearbyint": np.rint,
    "pow": np.power,
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": scipy.special.expit,
}


def dtype_of(node: Expr | Buffer) -> str:
    return str(node.dtype if tirx.is_buffer_var(node) else node.ty.dtype)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def numpy_dtype(dtype: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def function_name(call: Expr) -> str:
    return str(getattr(call.op, "name", call.op)).rpartition(".")[2]


def cast(dtype: str, value: Expr) -> Expr:
    if isinstance(value, int):
        return tirx.const(value, dtype)
    return value if dtype_of(value) == dtype else tirx.Cast(dtype, value)


def unwidened(expr: Expr) -> Expr:
    while isinstance(expr, tirx.Cast) and dtype_of(expr) == "float32" and dtype_of(expr.value) in HALVES:
        expr = expr.value
    return expr


def as_choice(expr: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Its condition and its two values, in either spelling."""
    if isinstance(expr, tirx.Select):
        return expr.condition, expr.true_value, expr.false_value
    return tuple(expr.args) if isinstance(expr, tvm.ir.Call) and function_name(expr) == "if_then_else" else None


def bytes_of(dtype: str) -> int:
    return numpy_dtype(dtype).itemsize


def substitute(expr: Expr, values: Sequence[tuple[Expr, Expr]]) -> Expr:
    """Replaces variables, all at once."""

    def replace(var: Expr) -> Expr:
        return next((cast(dtype_of(var), new) for old, new in values if old.same_as(var)), var)

    return tvm_ffi.structural_map(expr, (tvm.ir.Var, replace))


# Or TVM would turn it into a RuntimeError on its way out of a callback.
tvm_ffi.register_error(f"{PatternError.__module__}.{PatternError.__name__}", PatternError)


def with_loads(expr: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    return tvm_ffi.structural_map(expr, (tvm.ir.TensorLoad, replace))


def replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    """With `new` for each part that equals `old`."""
    same = type(old), lambda node: new if tvm_ffi.structural_equal(node, old) else node
    return tvm_ffi.structural_map(expr, same)


def in_int64(value: Expr) -> Expr:
    """An integer, less any cast that has narrowed it."""
    is_narrowed = isinstance(value, tirx.Cast) and (dtype_of(value), dtype_of(value.value)) == ("int32", "int64")
    return value.value if is_narrowed else cast("int64", int(value) if isinstance(value, tirx.IntImm) else value)


def with_wide_indices(expr: Expr) -> Expr:
    """Does in 64 bits the arithmetic on integers that were narrowed to 32, and all indexing."""

    def widen(node: Expr) -> Expr:
        if isinstance(node, tvm.ir.TensorLoad):
            return tirx.BufferLoad(node.source, list(map(in_int64, node.indices)))
        if type(node) not in _OF_INDICES or dtype_of(node.a) != "int32":
            return node
        if not any(isinstance(each, tirx.Cast) and dtype_of(each.value) == "int64" for each in (node.a, node.b)):
            return node
        return cast(dtype_of(node), type(node)(in_int64(node.a), in_int64(node.b)))

    return tvm_ffi.structural_map(expr, (tvm.ir.Expr, widen))


def flatten(indices: Sequence[Expr], extents: Sequence[int]) -> Expr:
    flat: Expr = 0
    for extent, index in zip(extents, indices, strict=True):
        flat = flat * int(extent) + index
    return flat


def flat_index(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    flat = flatten(indices, buffer.shape)
    return tirx.const(flat) if isinstance(flat, int) else flat


def unflatten(flat: Expr, extents: Sequence[int]) -> list[Expr]:
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(flat % extent)
        flat = flat // extent
    return [flat, *reversed(indices)][: len(extents)]


def evaluate(expr: Expr, values: Mapping[Any, Any]) -> Any:
    """The expression in float64, given arrays for its variables and buffers.

    A cast to a type narrower than float32 rounds; nothing else does.
    """

    def value(node: Expr) -> Any:
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return np.array(node.value)
        if isinstance(node, tvm.ir.Var) and node in values:
            return values[node]
        if isinstance(node, tvm.ir.TensorLoad):
            # A load that its condition guards may be out of bounds where it is not used.
            flat = value(flat_index(node.source, node.indices))
            loaded = np.take(values[node.source], flat, mode="clip")
            return loaded.astype(
                np.float64 if is_float(dtype := dtype_of(node)) else bool if dtype == "bool" else np.int64
            )
        if isinstance(node, tirx.Cast):
            dtype = dtype_of(node)
            result = value(node.value).astype(np.float64 if dtype == "float32" else numpy_dtype(dtype))
            return result.astype(np.float64) if is_float(dtype) else result
        if type(node) in BINARY:
            return BINARY[type(node)](value(node.a), value(node.b))
        if type(node) in UNARY:
            return UNARY[type(node)](value(node.a))
        if isinstance(node, tirx.Select):
            return np.where(value(node.condition), value(node.true_value), value(node.false_value))
        if isinstance(node, tvm.ir.Call) and function_name(node) in FUNCTIONS:
            return FUNCTIONS[function_name(node)](*map(value, node.args))
        raise PatternError(f"it uses {node}, which is not elementwise arithmetic on its arrays")

    with np.errstate(all="ignore"):
        return value(expr)


def check_arithmetic(expr: Expr) -> None:
    """Raises PatternError unless `evaluate` knows all that the expression does."""
    values = {var: np.ones(1, "float64" if is_float(dtype_of(var)) else "int64") for var in find(expr, tvm.ir.Var)}
    evaluate(expr, values)
