"""Sums, products, running sums, softmax and norms. 16-bit values are summed in float32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tvm import relax, te, tirx

from ..builder import Builder, Tensor, dtype_of, index, is_empty, is_float, literal, shape_of, wide
from ..refusal import Refusal
from .movement import axis_of
from .registry import converts

op = relax.op
PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), name="product")


def axes_of(x: Tensor, dim: Any) -> list[int]:
    """None and an empty list mean all."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ty.ndim)
    return sorted({axis_of(x, each) for each in dims}) if x.ty.ndim else []


def count_of(x: Tensor, axes: Sequence[int]) -> Any:
    return math.prod(shape_of(x)[axis] for axis in axes)


def reduced(b: Builder, function: Callable[..., Any], x: Tensor, axes: list[int], identity: Any = 0) -> Tensor:
    """It keeps the axes."""
    if is_empty(shape_of(x)):
        return b.full([1 if axis in axes else n for axis, n in enumerate(shape_of(x))], identity, dtype_of(x))
    return b.emit(function(x, axes, keepdims=True)) if axes else x


def _summands(b: Builder, x: Tensor) -> Tensor:
    return b.cast(b.cast(x, b.dtype), wide(b.dtype) if is_float(b.dtype) else "int64")


def _finished(b: Builder, x: Tensor) -> Tensor:
    return b.reshape(b.cast(x, b.dtype), b.shape)


@converts("sum.dim_IntList sum.default")
def total(b: Builder, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _finished(b, reduced(b, op.sum, _summands(b, x), axes_of(x, dim)))


@converts("prims::sum")
def primitive_total(b: Builder, x: Tensor, dims: list[int]) -> Tensor:
    return total(b, x, dims) if dims else x


@converts("prod.dim_int prod.default")
def product(b: Builder, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _finished(b, reduced(b, op.prod, _summands(b, x), axes_of(x, dim), 1))


def _mean(b: Builder, x: Tensor, axes: list[int], correction: Any = 0) -> Tensor:
    count, dtype = count_of(x, axes), dtype_of(x)
    if isinstance(count, int) and count and not correction:
        return reduced(b, op.mean, x, axes)
    divisor = max(0, count - correction) if isinstance(count, int) else tirx.max(literal(count, dtype) - correction, 0)
    return b.map("mean", lambda v, n: v / n, reduced(b, op.sum, x, axes), b.cast(divisor, dtype))


@converts("mean.dim mean.default")
def mean(b: Builder, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _finished(b, _mean(b, b.cast(x, wide(b.dtype)), axes_of(x, dim)))


def _moments(b: Builder, x: Tensor, axes: list[int], correction: Any) -> tuple[Tensor, Tensor]:
    """The variance, from the deviations so that a large mean does not cancel it, and the mean."""
    centre = _mean(b, x := b.widened(x), axes)
    squares = x if is_empty(shape_of(x)) else b.emit(op.square(op.subtract(x, centre)))
    return _mean(b, squares, axes, correction), centre


@converts("var_mean.correction")
def var_mean(b: Builder, x: Tensor, dim: Any, correction: Any, keepdim: bool) -> list[Tensor]:
    return [_finished(b, each) for each in _moments(b, x, axes_of(x, dim), 1 if correction is None else correction)]


@converts("var.correction")
def variance(b: Builder, x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Tensor:
    return var_mean(b, x, dim, correction, keepdim)[0]


@converts("any.default any.dim any.dims")
def any_(b: Builder, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    flags = b.cast(b.cast(x, "bool"), "int32")
    return _finished(b, reduced(b, op.max, flags, [] if dim == [] else axes_of(x, dim)))


@converts("cumsum.default")
def cumsum(b: Builder, x: Tensor, dim: int) -> Tensor:
    return _scan(b, op.cumsum, x, dim)


@converts("cumprod.default")
def cumprod(b: Builder, x: Tensor, dim: int) -> Tensor:
    return _scan(b, op.cumprod, x, dim)


def _scan(b: Builder, function: Callable[..., Any], x: Tensor, dim: int) -> Tensor:
    """PyTorch's CPU kernel runs in float64, so that a long scan does not drift."""
    terms = b.cast(b.cast(x, b.dtype), "float64" if is_float(b.dtype) else "int64")
    return b.cast(b.emit(function(terms, axis_of(x, dim))) if x.ty.ndim else terms, b.dtype)


@converts("_softmax.default")
def softmax(b: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _along(b, op.nn.softmax, x, dim)


@converts("_log_softmax.default")
def log_softmax(b: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _along(b, op.nn.log_softmax, x, dim)


def _along(b: Builder, function: Callable[..., Any], x: Tensor, dim: int) -> Tensor:
    return _finished(b, b.emit(function(b.reshape(b.widened(x), shape_of(x) or [1]), axis_of(x, dim))))


@converts("native_layer_norm.default")
def layer_norm(b: Builder, x: Tensor, normalized_shape: list[Any], weight: Any, bias: Any, eps: float) -> list[Tensor]:
    dtype, axes = wide(b.dtype), list(range(x.ty.ndim - len(normalized_shape), x.ty.ndim))
    variance, centre = _moments(b, x, axes, 0)
    scale = b.map("rsqrt", lambda v: tirx.rsqrt(v + literal(eps, dtype)), variance)
    if all(isinstance(extent, int) for extent in normalized_shape):
        gamma = b.cast(b.known(torch.ones(normalized_shape, device="cpu")) if weight is None else weight, dtype)
        beta = b.cast(b.known(torch.zeros(normalized_shape, device="cpu")) if bias is None else bias, dtype)
        y = b.emit(op.nn.layer_norm(b.widened(x), gamma, beta, axes, eps))
    else:
        affine = (b.cast(default if v is None else v, dtype) for v, default in ((weight, 1), (bias, 0)))
        y = b.map("layer_norm", lambda v, m, s, g, c: (v - m) * s * g + c, b.widened(x), centre, scale, *affine)
    statistics = b.described(b.node.meta["val"][1])[1]
    return [b.cast(y, b.dtype), b.cast(centre, statistics), b.cast(scale, statistics)]


@converts("histc.default")
def histogram(b: Builder, x: Tensor, bins: int, min: Any, max: Any) -> Tensor:
    if min >= max:
        raise Refusal("it needs min and max")
    dtype = wide(b.dtype) if is_float(b.dtype) else "float64"

    def element(i: list[Any], values: Any, width: Any) -> Any:
        v = values(k := te.reduce_axis((index(0), values.shape[0]), "k"))
        own = tirx.min(((v - literal(min, dtype)) * bins / width()).astype("int64"), bins - 1)
        return te.sum(tirx.all(v >= literal(min, dtype), v <= literal(max, dtype), own == i[0]).astype("int64"), k)

    flat = b.reshape(b.cast(x, dtype), [math.prod(shape_of(x))])
    return b.cast(b.compute("histogram", [bins], element, flat, b.cast(max - min, dtype)), b.dtype)
