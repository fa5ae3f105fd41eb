"""What ATen's operators compute, in TE. A function takes the shape of the result, and then the operator's arguments."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te, tirx, topi

from ..ir.expressions import cast, dtype_of
from ..ir.loops import Expr

Shape = Sequence[Any]


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return 0.5 * x * (1.0 + tirx.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1.0 + tirx.erf(x * 0.5**0.5))


def _shifted_right(value: Expr, count: Expr) -> Expr:
    last = tvm.DataType(dtype_of(value)).bits - 1
    return tirx.RShift(value, tirx.Select(tirx.And(count >= 0, count <= last), count, cast(dtype_of(count), last)))


COMPARISONS = {name: getattr(tirx, name.upper()) for name in ("gt", "lt", "ge", "le")}
EXACT: dict[str, Callable[..., Expr]] = {
    **{"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "eq": tirx.EQ, "ne": tirx.NE},
    **{"bitwise_and": tirx.BitwiseAnd, "bitwise_or": tirx.BitwiseOr, "bitwise_xor": tirx.BitwiseXor},
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _shifted_right),
    **COMPARISONS,
}
"""On integers: positions, and the codes of quantised weights."""
LOGICAL: dict[str, Callable[..., Expr]] = {
    f"{kind}_{name}": getattr(tirx, name.capitalize())
    for kind in ("bitwise", "logical")
    for name in ("and", "or", "not")
}
ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{name: getattr(tirx, name) for name in ("abs", "erf", "exp", "log", "rsqrt", "sigmoid", "sqrt", "tanh")},
    **{
        "add": tirx.Add,
        "sub": tirx.Sub,
        "mul": tirx.Mul,
        "div": tirx.Div,
    },
    **COMPARISONS,
    **{"maximum": tirx.Max, "clamp_min": tirx.Max, "minimum": tirx.Min, "clamp_max": tirx.Min},
    "pow": lambda x, y: tvm.ir.Call("tirx.pow", [x, y], ret_ty="float32"),  # tirx.pow prints a warning for a cube
    "neg": operator.neg,
    "reciprocal": lambda x: 1.0 / x,
    "relu": lambda x: tirx.Max(x, tirx.const(0, "float32")),
    "silu": lambda x: x * tirx.sigmoid(x),
    "gelu": _gelu,
    "where": tirx.Select,
    "convert_element_type": lambda x: x,
}


def elementwise(name: str, dtype: str, shape: Shape, *args: Any, **options: Any) -> te.Tensor:
    """In float32, as PyTorch computes with 16-bit values. Only `where` takes booleans, and only first."""

    def element(*at: Expr) -> Expr:
        values = [_at(each, at) if isinstance(each, te.Tensor) else tirx.const(each, "float32") for each in args]
        values = [cast(dtype, each) if "int" in dtype_of(each) else each for each in values]
        values = [each if name == "where" and not i else cast("float32", each) for i, each in enumerate(values)]
        return cast(dtype, ELEMENTWISE[name](*values, **options))

    return te.compute(shape, element, name)


def exact(function: Callable[..., Expr], dtype: str, shape: Shape, *args: Any) -> te.Tensor:
    """On operands of one type. CUDA's narrow integers wrap only where they are cast."""
    wide = dtype if dtype in ("bool", "int64") else "int32"

    def element(*at: Expr) -> Expr:
        values = (cast(dtype, _at(each, at) if isinstance(each, te.Tensor) else each) for each in args)
        value = function(*(cast(wide, int(each) if isinstance(each, tirx.IntImm) else each) for each in values))
        return value if dtype_of(value) == "bool" else cast(dtype, value)

    return te.compute(shape, element, "exact")


def as_float8(dtype: str, largest: float | None, shape: Shape, x: te.Tensor) -> te.Tensor:
    def element(*at: Expr) -> Expr:
        value = _wide(x(*at))
        return cast(dtype, tirx.min(tirx.max(value, -largest), largest) if largest else value)

    return te.compute(shape, element, "rounded")


def picked(shape: Shape, x: te.Tensor, index: te.Tensor) -> te.Tensor:
    """Along its first axis. The index is in range."""
    return te.compute(shape, lambda *at: x(cast("int64", index(*at[: index.ndim])), *at[index.ndim :]), "picked")


def scaled_product(dtype: str, shape: Shape, x: te.Tensor, weights: te.Tensor, *others: te.Tensor) -> te.Tensor:
    """`_scaled_mm`, with a scale for each operand or for each of its rows, and perhaps a bias."""
    k, (x_scale, scale, *bias) = te.reduce_axis((cast("int64", 0), x.shape[-1]), "k"), others
    sums = te.compute(shape, lambda i, j: te.sum(_wide(x[i, k]) * _wide(weights[k, j]), k), "product")

    def element(*at: Expr) -> Expr:
        return cast(dtype, sum((_wide(_at(b, at)) for b in bias), sums(*at) * _at(x_scale, at) * _at(scale, at)))

    return te.compute(shape, element, "linear")


def counting(shape: Shape, dtype: str, start: int, step: int) -> te.Tensor:
    return te.compute(shape, lambda i: cast(dtype, i * step + start), "iota")


def wrapped(shape: Shape, index: te.Tensor, axis: int, extent: int) -> te.Tensor:
    """The index along one of the axes. A negative one counts from the end."""
    return te.compute(shape, lambda *at: tirx.Select((i := _at(index, [at[axis]])) < 0, i + extent, i), "places")


def product(shape: Shape, *args: te.Tensor) -> te.Tensor:
    """`mm`, `bmm`, or `addmm` with its bias first."""
    *bias, x, weights = args
    k = te.reduce_axis((cast("int64", 0), x.shape[-1]), "k")
    sums = te.compute(
        shape, lambda *at: te.sum(_wide(x(*at[:-1], k)) * _wide(weights(*at[:-2], k, at[-1])), k), "product"
    )
    return te.compute(
        shape, lambda *at: cast(str(x.dtype), sum((_wide(_at(b, at)) for b in bias), sums(*at))), "linear"
    )


def attention(
    shape: Shape, q: te.Tensor, k: te.Tensor, v: te.Tensor, bias: te.Tensor | None, is_causal: bool, scale: float | None
) -> te.Tensor:
    """A row that sees nothing gives zeros."""
    group, depth, keys = int(q.shape[1]) // int(k.shape[1]), int(q.shape[3]), k.shape[2]
    rows, factor = list(q.shape[:3]), tirx.const(depth**-0.5 if scale is None else scale, "float32")

    def reduced(name: str, shape: Shape, reducer: Any, extent: Expr, term: Callable[..., Expr]) -> te.Tensor:
        j = te.reduce_axis((cast("int64", 0), extent), "j")
        return te.compute(shape, lambda *at: reducer(term(*at, j.var), j), name)

    def score(*at: Expr) -> Expr:
        value = dots(*at) * factor if bias is None else dots(*at) * factor + _wide(_at(bias, at))
        return tirx.Select(at[3] <= at[2], value, tirx.const(-math.inf, "float32")) if is_causal else value

    def dot(b: Expr, h: Expr, i: Expr, j: Expr, d: Expr) -> Expr:
        return _wide(q[b, h, i, d]) * _wide(k[b, h // group, j, d])

    def share(b: Expr, h: Expr, i: Expr, d: Expr, j: Expr) -> Expr:
        return _wide(weights[b, h, i, j]) * _wide(v[b, h // group, j, d])

    dots = reduced("dots", [*rows, keys], te.sum, q.shape[3], dot)
    scores = te.compute(dots.shape, score, "scores")
    peak = reduced("peak", rows, te.max, keys, scores)
    lowest = tirx.const(float(np.finfo("float32").min), "float32")
    powers = te.compute(dots.shape, lambda *at: tirx.exp(scores(*at) - tirx.Max(peak(*at[:3]), lowest)), "powers")
    total, one = reduced("total", rows, te.sum, keys, powers), tirx.const(1, "float32")
    weights = te.compute(
        dots.shape, lambda *at: cast(str(q.dtype), powers(*at) / tirx.Max(total(*at[:3]), one)), "weights"
    )
    mixed = reduced("mixed", shape, te.sum, keys, share)
    return te.compute(shape, lambda *at: cast(str(q.dtype), mixed(*at)), "attention")


def convolution(shape: Shape, x: te.Tensor, weights: te.Tensor, bias: te.Tensor | None, *steps: Any) -> te.Tensor:
    stride, padding, dilation = ((*each, *each)[:2] for each in steps[:3])  # one number may stand for both
    sums = topi.nn.conv2d_nchw(x, weights, stride, padding, dilation, "float32")

    def element(*at: Expr) -> Expr:
        return cast(str(x.dtype), sums(*at) if bias is None else sums(*at) + _wide(bias[at[1]]))

    return te.compute(shape, element, "convolution")


def along_rows(name: str, x: te.Tensor) -> list[te.Tensor]:
    """A reduction over the last axis, which stays. `var_mean` has no correction."""
    shape, count = [*x.shape[:-1], cast("int64", 1)], float(int(x.shape[-1]))

    def reduced(reducer: Any, term: Callable[[Expr, Sequence[Expr]], Expr]) -> te.Tensor:
        k = te.reduce_axis((cast("int64", 0), x.shape[-1]), "k")
        return te.compute(shape, lambda *at: reducer(term(_wide(x(*at[:-1], k.var)), at), k), name)

    def result(total: te.Tensor, divisor: float) -> te.Tensor:
        return te.compute(shape, lambda *at: cast(str(x.dtype), total(*at) / divisor), "result")

    total = reduced(te.max if name == "amax" else te.sum, lambda value, at: value)
    if name != "var_mean":
        return [result(total, count if name == "mean" else 1.0)]
    squares = reduced(te.sum, lambda value, at: (value - total(*at) / count) * (value - total(*at) / count))
    return [result(squares, count), result(total, count)]


def permuted(shape: Shape, x: te.Tensor, axes: Sequence[int]) -> te.Tensor:
    places = [axis % len(axes) for axis in axes]
    return te.compute(shape, lambda *at: x(*(at[places.index(i)] for i in range(len(at)))), "permuted")


def sliced(shape: Shape, x: te.Tensor, axis: int, start: int, step: int = 1) -> te.Tensor:
    """With one axis fewer than `x`, it is the slice at `start`."""

    def element(*at: Expr) -> Expr:
        if len(at) < len(x.shape):
            return x(*at[:axis], cast("int64", start), *at[axis:])
        return x(*at[:axis], at[axis] * step + start, *at[axis + 1 :])

    return te.compute(shape, element, "sliced")


def expanded(shape: Shape, x: te.Tensor) -> te.Tensor:
    return te.compute(shape, lambda *at: _at(x, at), "expanded")


def padded(shape: Shape, x: te.Tensor, value: float) -> te.Tensor:
    """At the end of its last axis."""
    other = tirx.const(value, str(x.dtype))
    return te.compute(shape, lambda *at: tirx.if_then_else(at[-1] < x.shape[-1], x(*at), other), "padded")


def concatenated(shape: Shape, axis: int, *parts: te.Tensor) -> te.Tensor:
    return topi.concatenate(parts, axis)


def _wide(value: Any) -> Expr:
    value = value.asobject() if isinstance(value, te.TensorSlice) else value
    return value if dtype_of(value) == "float64" else cast("float32", value)


def _at(x: te.Tensor, at: Sequence[Expr]) -> Expr:
    """The element that broadcasting puts there."""
    pairs = zip(x.shape, at[len(at) - len(x.shape) :], strict=True)
    return x(*(cast("int64", 0) if isinstance(n, tirx.IntImm) and int(n) == 1 else i for n, i in pairs))
