"""What ATen's operators compute, in TE. A function takes the shape of the result, and then the operator's arguments."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import te, tirx, topi

from ..ir.expressions import cast, dtype_of
from ..ir.loops import Expr

Shape = Sequence[Any]


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return 0.5 * x * (1.0 + tirx.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1.0 + tirx.erf(x * 0.5**0.5))


ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{name: getattr(tirx, name) for name in ("abs", "erf", "exp", "log", "rsqrt", "sigmoid", "sqrt", "tanh")},
    **{"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "div": tirx.Div, "gt": tirx.GT, "lt": tirx.LT},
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
        values = [each if name == "where" and not i else cast("float32", each) for i, each in enumerate(values)]
        return cast(dtype, ELEMENTWISE[name](*values, **options))

    return te.compute(shape, element, name)


def product(shape: Shape, *args: te.Tensor) -> te.Tensor:
    """`mm`, or `addmm` with its bias first."""
    *bias, x, weights = args
    k = te.reduce_axis((cast("int64", 0), x.shape[1]), "k")
    sums = te.compute(shape, lambda i, j: te.sum(_wide(x[i, k]) * _wide(weights[k, j]), k), "product")
    return te.compute(
        shape, lambda *at: cast(str(x.dtype), sum((_wide(_at(b, at)) for b in bias), sums(*at))), "linear"
    )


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


def columns(shape: Shape, x: te.Tensor, start: int) -> te.Tensor:
    return te.compute(shape, lambda *at: x(*at[:-1], at[-1] + start), "columns")


def _wide(value: Any) -> Expr:
    value = value.asobject() if isinstance(value, te.TensorSlice) else value
    return value if dtype_of(value) == "float64" else cast("float32", value)


def _at(x: te.Tensor, at: Sequence[Expr]) -> Expr:
    """The element that broadcasting puts there."""
    pairs = zip(x.shape, at[len(at) - len(x.shape) :], strict=True)
    return x(*(cast("int64", 0) if isinstance(n, tirx.IntImm) and int(n) == 1 else i for n, i in pairs))
