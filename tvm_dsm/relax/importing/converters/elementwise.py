"""Arithmetic, comparisons and functions of one element. PyTorch's result gives the type to compute in."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from tvm import relax, te, tirx

from ..builder import Builder, Tensor, at, dtype_of, is_float, is_tensor, literal, wide
from ..constants import dtype_name
from .reductions import PRODUCT
from .registry import converts

op = relax.op
_OF_LIBM = """sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh hypot
              exp2 expm1 log2 log10 log1p erfc lgamma floor ceil trunc"""


def applied(b: Builder, function: Callable[..., Any], dtype: str, *operands: Any) -> Tensor:
    """A Relax operator on operands of one type."""
    return b.emit(function(*(_operand(b, each, dtype) for each in operands)))


def _operand(b: Builder, value: Any, dtype: str) -> Tensor:
    x = b.cast(value, dtype)
    return b.aligned(x, b.shape) if len(b.shape) >= x.ty.ndim and b.extents.variables else x


def _arithmetic(b: Builder, function: Callable[..., Any], *operands: Any) -> Tensor:
    """Two 16-bit tensors stay so, since one operation rounds alike in either type. A number keeps its precision."""
    is_native = all(is_tensor(each) and dtype_of(each) == b.dtype for each in operands)
    dtype = "int8" if b.dtype == "bool" else b.dtype if is_native else wide(b.dtype)
    operands = tuple(b.cast(x, b.dtype) if is_tensor(x) and x.ty.ndim else x for x in operands)
    return b.cast(applied(b, function, dtype, *operands), b.dtype)


def _is_degenerate(b: Builder, value: Any) -> bool:
    """TVM would rewrite a product with this scalar as if there were no NaN, and refuse a division by it."""
    if is_tensor(value) and value in b.values and not value.ty.ndim:
        value = b.values[value].item()
    return is_float(b.dtype) and isinstance(value, int | float) and not 1e-37 < abs(value) < 1e37


def _opaque(b: Builder, name: str, function: Callable[..., Any], *operands: Any) -> Tensor:
    """Numbers are read from memory, where TVM cannot see them."""
    dtype = wide(b.dtype)
    return b.cast(b.map(name, function, *(b.cast(each, dtype) for each in operands)), b.dtype)


def _scaled(b: Builder, x: Any, alpha: Any) -> Any:
    if isinstance(alpha, int | float) and alpha == 1:
        return x
    return b.map("scale", operator.mul, *(b.cast(b.cast(each, b.dtype), wide(b.dtype)) for each in (x, alpha)))


@converts("add.Tensor add.Scalar")
def add(b: Builder, x: Any, other: Any, alpha: Any = 1) -> Tensor:
    if b.dtype == "bool":
        return _arithmetic(b, op.maximum, x, other if alpha else False)
    if (scaled := _scaled(b, other, alpha)) is other:
        return _arithmetic(b, op.add, x, other)
    return b.cast(applied(b, op.add, wide(b.dtype), x, scaled), b.dtype)


@converts("sub.Tensor sub.Scalar")
def subtract(b: Builder, x: Any, other: Any, alpha: Any) -> Tensor:
    if not (isinstance(alpha, int | float) and alpha == 1):
        return add(b, x, other, -alpha)
    return _arithmetic(b, op.subtract, x, other)


@converts("mul.Tensor mul.Scalar")
def multiply(b: Builder, x: Any, other: Any) -> Tensor:
    if _is_degenerate(b, x) or _is_degenerate(b, other):
        return _opaque(b, "multiply", operator.mul, x, other)
    return _arithmetic(b, op.multiply, x, other)


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def divide(b: Builder, x: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode and not is_float(b.dtype):
        return _whole_division(b, tirx.floordiv if rounding_mode == "floor" else tirx.truncdiv, x, other)
    if rounding_mode == "floor":
        return _opaque(b, "floor_divide", _floor_divide, x, other)
    if rounding_mode == "trunc":
        return b.map("trunc", lambda v: tirx.trunc(v.astype(wide(b.dtype))).astype(b.dtype), divide(b, x, other))
    # TVM multiplies by a number's reciprocal, as PyTorch does on a GPU. Whole quotients would then be off by a bit.
    is_inexact = isinstance(other, int | float) and math.frexp(other)[0] not in (0.5, -0.5) and wide(b.dtype) == b.dtype
    if is_inexact or _is_degenerate(b, x) or _is_degenerate(b, other):
        return _opaque(b, "divide", operator.truediv, x, other)
    return _arithmetic(b, op.divide, x, other)


@converts("floor_divide.default floor_divide.Scalar")
def floor_divide(b: Builder, x: Any, other: Any) -> Tensor:
    return divide(b, x, other, "floor")


@converts("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(b: Builder, x: Any, other: Any) -> Tensor:
    if not is_float(b.dtype):
        return _whole_division(b, tirx.floormod, x, other)

    def element(v: Any, divisor: Any) -> Any:
        rest = libm("fmod", v, divisor)
        return tirx.Select(_is_past(rest, divisor), rest + divisor, rest)

    return _opaque(b, "remainder", element, x, other)


@converts("fmod.Tensor fmod.Scalar")
def fmod(b: Builder, x: Any, other: Any) -> Tensor:
    if not is_float(b.dtype):
        return _whole_division(b, tirx.truncmod, x, other)
    return _opaque(b, "fmod", functools.partial(libm, "fmod"), x, other)


def _is_past(rest: Any, divisor: Any) -> Any:
    return tirx.any(tirx.all(rest < 0, divisor > 0), tirx.all(rest > 0, divisor < 0))


def _floor_divide(v: Any, divisor: Any) -> Any:
    """As in Python, it agrees with the remainder even where the rounded quotient is whole."""
    rest = libm("fmod", v, divisor)
    quotient = libm("rint", (v - rest) / divisor) - _is_past(rest, divisor).astype(v.ty.dtype)
    return tirx.Select(divisor == 0, v / divisor, quotient)


def _whole_division(b: Builder, function: Callable[[Any, Any], Any], x: Any, other: Any) -> Tensor:
    """A CPU traps on a division by zero, and on the least integer's by -1."""
    x, divisor = (b.cast(b.cast(each, b.dtype), "int64") for each in (x, other))
    is_known = divisor in b.values
    zeros = b.known(b.values[divisor] == 0) if is_known else b.map("is_zero", lambda d: d == 0, divisor)
    b.refuse_where(zeros, "an integer is divided by zero")

    def element(v: Any, d: Any) -> Any:
        safe = function(v, tirx.Select(tirx.any(d == 0, d == -1), literal(1, "int64"), d))
        return tirx.Select(d == -1, -safe, safe)

    return b.cast(b.map("whole_division", element, x, divisor), b.dtype)


@converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(b: Builder, x: Any, exponent: Any) -> Tensor:
    is_number = isinstance(exponent, int | float)
    if is_float(b.dtype):
        if is_number and (root := {0.5: op.sqrt, -0.5: op.rsqrt, 2: op.square}.get(exponent)):
            return _function(root, b, x)
        return b.cast(applied(b, op.power, wide(b.dtype), x, exponent), b.dtype)
    base, exponent = (b.cast(b.cast(each, b.dtype), "int64") for each in (x, exponent))

    def element(i: list[Any], bases: Any, exponents: Any) -> Any:
        v, n = at(bases, i), at(exponents, i)
        # An even base has vanished after 64 factors, and only the powers of 1 and -1 fit that long.
        count = tirx.Select(tirx.any(n > 64, n < 0), 64 + n % 2, n)
        k = te.reduce_axis((0, 65), "k")
        factor = tirx.Select(tirx.all(n < 0, tirx.abs(v) > 1), literal(0, "int64"), v)
        return PRODUCT(tirx.Select(k < count, factor, literal(1, "int64")), axis=k)

    overflows = b.map("overflows", lambda v, n: tirx.all(n > 64, tirx.abs(v) > 1, v % 2 == 1), base, exponent)
    b.refuse_where(overflows, "an integer power overflows")
    return b.cast(b.compute("power", b.shape, element, base, exponent), b.dtype)


def libm(name: str, *args: Any) -> Any:
    """C's function, on a CPU or a GPU. For several of them TVM's own are rough approximations."""
    dtype = str(args[0].ty.dtype)
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *args)


def _function(function: Callable[..., Any], b: Builder, x: Tensor) -> Tensor:
    return b.cast(applied(b, function, wide(b.dtype), x), b.dtype)


def _of_libm(name: str, b: Builder, x: Tensor, other: Any = None) -> Tensor:
    if not is_float(b.dtype):  # rounding an integer
        return x
    return _opaque(b, name, functools.partial(libm, name), *(each for each in (x, other) if each is not None))


for _name in ["exp", "log", "sqrt", "rsqrt", "sigmoid", "tanh", "erf"]:
    converts(f"{_name}.default")(functools.partial(_function, getattr(op, _name)))
converts("silu.default")(functools.partial(_function, op.nn.silu))
converts("round.default")(functools.partial(_of_libm, "rint"))
for _name in _OF_LIBM.split():
    converts(f"{_name}.default")(functools.partial(_of_libm, _name))
converts("copysign.Tensor copysign.Scalar")(functools.partial(_of_libm, "copysign"))


@converts("gelu.default")
def gelu(b: Builder, x: Tensor, approximate: str) -> Tensor:
    return _function(op.nn.gelu_tanh if approximate == "tanh" else op.nn.gelu, b, x)


@converts("relu.default")
def relu(b: Builder, x: Tensor) -> Tensor:
    return _function(op.nn.relu, b, x)


@converts("neg.default")
def negative(b: Builder, x: Tensor) -> Tensor:
    return subtract(b, 0, x, 1) if b.dtype == "uint8" else _function(op.negative, b, x)


@converts("abs.default")
def absolute(b: Builder, x: Tensor) -> Tensor:
    return x if b.dtype in ("uint8", "bool") else _function(op.abs, b, x)


@converts("reciprocal.default")
def reciprocal(b: Builder, x: Tensor) -> Tensor:
    return _arithmetic(b, op.divide, 1, x)


@converts("maximum.default")
def maximum(b: Builder, x: Any, other: Any) -> Tensor:
    return _arithmetic(b, op.maximum, x, other)


@converts("minimum.default")
def minimum(b: Builder, x: Any, other: Any) -> Tensor:
    return _arithmetic(b, op.minimum, x, other)


@converts("clamp.default clamp.Tensor")
def clamp(b: Builder, x: Tensor, min: Any, max: Any) -> Tensor:
    x = x if min is None else maximum(b, x, min)
    return x if max is None else minimum(b, x, max)


@converts("where.self")
def where(b: Builder, condition: Tensor, self: Any, other: Any) -> Tensor:
    return applied(b, functools.partial(op.where, _operand(b, condition, "bool")), b.dtype, self, other)


def _compare(name: str, b: Builder, x: Any, other: Any) -> Tensor:
    traced = (each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in b.node.args[:2])
    samples = ({torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(each), each) for each in traced)
    common = dtype_name(torch.result_type(*samples))
    dtype = "int8" if common == "bool" else wide(common)
    x, other = (b.cast(b.cast(each, common), dtype) for each in (x, other))
    if name in ("gt", "lt"):
        return applied(b, op.greater if name == "gt" else op.less, dtype, x, other)

    def element(u: Any, v: Any) -> Any:
        """TVM reasons about comparisons as if there were no NaN."""
        holds = {"eq": tirx.EQ, "ne": tirx.NE, "ge": tirx.GE, "le": tirx.LE}[name](u, v)
        if not is_float(dtype):
            return holds
        unordered = tirx.any(tirx.isnan(u), tirx.isnan(v))
        return tirx.any(holds, unordered) if name == "ne" else tirx.all(holds, tirx.Not(unordered))

    return b.map(name, element, x, other)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    converts(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_compare, _name))


@converts("isnan.default")
def isnan(b: Builder, x: Tensor) -> Tensor:
    return b.map("isnan", tirx.isnan, b.widened(x)) if is_float(dtype_of(x)) else b.full(b.shape, False, "bool")


@converts("signbit.default")
def signbit(b: Builder, x: Tensor) -> Tensor:
    x = b.widened(x) if is_float(dtype_of(x)) else b.cast(x, "float32")
    return b.map("signbit", lambda v: libm("copysign", literal(1, dtype_of(x)), v) < 0, x)


def _bitwise(function: Callable[..., Any], b: Builder, x: Any, other: Any) -> Tensor:
    dtype = "int8" if b.dtype == "bool" else b.dtype
    return b.cast(b.map("bitwise", function, *(b.cast(b.cast(each, b.dtype), dtype) for each in (x, other))), b.dtype)


for _name in ("and", "or", "xor"):
    _overloads = " ".join(f"bitwise_{_name}.{each}" for each in ("Tensor", "Scalar", "Scalar_Tensor"))
    converts(f"logical_{_name}.default {_overloads}")(functools.partial(_bitwise, getattr(tirx, f"bitwise_{_name}")))


@converts("logical_not.default bitwise_not.default")
def invert(b: Builder, x: Tensor) -> Tensor:
    return _bitwise(tirx.bitwise_xor, b, x, -1)


def _shift(is_left: bool, b: Builder, x: Any, other: Any) -> Tensor:
    """Past the type's width, all bits are gone."""

    def element(v: Any, count: Any) -> Any:
        v, count = v.astype("int64"), count.astype("int64")
        is_far = tirx.any(count < 0, count > 63)
        steps = tirx.Select(is_far, literal(63, "int64"), count)
        return (tirx.Select(is_far, literal(0, "int64"), v << steps) if is_left else v >> steps).astype(b.dtype)

    return _bitwise(element, b, x, other)


converts("bitwise_left_shift __lshift__")(functools.partial(_shift, True))
converts("bitwise_right_shift __rshift__")(functools.partial(_shift, False))
