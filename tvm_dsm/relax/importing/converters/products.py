"""Matrix products, convolutions and attention. Their operands stay in 16 bits, and their sums are float32."""

import math
import operator
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ..builder import Builder, Tensor, dtype_of, index, is_empty, is_float, literal, replaced, shape_of, wide
from ..refusal import Refusal
from .movement import flipped, padded
from .registry import converts

op = relax.op


def _sums(b: Builder, x: Tensor, y: Tensor, shape: list[Any]) -> Tensor:
    dtype = wide(b.dtype)
    if is_empty(shape_of(x)):
        return b.full(shape, 0, dtype)
    depth = shape_of(y)[-min(2, y.ty.ndim)]
    return b.emit(op.matmul(b.retyped(x, [*shape_of(x)[:-1], depth]), y, out_dtype=dtype))


def _biased(b: Builder, sums: Tensor, bias: Tensor | None) -> Tensor:
    return b.cast(sums if bias is None else b.emit(op.add(sums, b.cast(bias, dtype_of(sums)))), b.dtype)


@converts("matmul.default")
def matmul(b: Builder, x: Tensor, other: Tensor) -> Tensor:
    return b.cast(_sums(b, x, other, b.shape), b.dtype)


@converts("mm.default bmm.default mm.dtype bmm.dtype _int_mm.default")
def mm(b: Builder, x: Tensor, mat2: Tensor, out_dtype: Any = None) -> Tensor:
    return matmul(b, x, mat2)


@converts("linear.default")
def linear(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _biased(b, _sums(b, x, b.permute(weight, range(weight.ty.ndim)[::-1]), b.shape), bias)


@converts("addmm.default")
def addmm(b: Builder, bias: Tensor, mat1: Tensor, mat2: Tensor, beta: Any, alpha: Any) -> Tensor:
    def scaled(x: Tensor, factor: Any) -> Tensor:
        return x if factor == 1 else b.emit(op.multiply(b.cast(x, wide(b.dtype)), b.cast(factor, wide(b.dtype))))

    return _biased(b, scaled(_sums(b, mat1, mat2, b.shape), alpha), scaled(bias, beta) if beta else None)


@converts("baddbmm.default")
def baddbmm(b: Builder, bias: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any) -> Tensor:
    return addmm(b, bias, batch1, batch2, beta, alpha)


@converts("_grouped_mm.default transformers::grouped_mm_fallback")
def grouped(b: Builder, x: Tensor, offs: Any, mat2: Tensor = None, weight: Tensor = None) -> Tensor:
    """Runs of rows, which end at the offsets, each with its own matrix. Rows past the last are zeros."""
    matrices, dtype = weight if mat2 is None else mat2, wide(b.dtype)
    if offs is None or (x.ty.ndim, matrices.ty.ndim) != (2, 3):
        raise Refusal("it takes only rows, a stack of matrices, and offsets")
    count, depth = map(index, shape_of(matrices)[:2])

    def group(i: list[Any], ends: Any) -> Any:
        return te.sum((ends(k := te.reduce_axis((index(0), count), "k")) <= i[0]).astype("int64"), k)

    def element(i: list[Any], rows: Any, stack: Any, groups: Any) -> Any:
        k, own = te.reduce_axis((index(0), depth), "k"), groups(i[0])
        term = rows(i[0], k).astype(dtype) * stack(tirx.min(own, count - 1), k, i[1]).astype(dtype)
        return te.sum(tirx.Select(own < count, term, literal(0, dtype)), k)

    groups = b.compute("groups", b.shape[:1], group, offs)
    return b.cast(b.compute("grouped_matmul", b.shape, element, x, matrices, groups), b.dtype)


@converts("convolution.default")
def convolution(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    rank = x.ty.ndim - 2
    stride, padding, dilation = (list(each) * (rank // len(each)) for each in (stride, padding, dilation))
    if transposed:
        x, weight = _as_direct(b, x, weight, stride, padding, dilation, groups)
        stride, padding = [1] * rank, [0] * rank
    if rank == 1:  # as an image of one row, which has plans
        x, weight = (b.reshape(each, replaced(shape_of(each), 2, 1, shape_of(each)[2])) for each in (x, weight))
        stride, padding, dilation = [1, *stride], [0, *padding], [1, *dilation]
    convolve = op.nn.conv3d if rank == 3 else op.nn.conv2d
    sums = b.emit(convolve(x, weight, stride, padding, dilation, groups, out_dtype=wide(b.dtype)))
    y = _biased(b, sums, None if bias is None else b.reshape(bias, [1, b.shape[1], *[1] * max(2, rank)]))
    return b.reshape(y, b.shape) if rank == 1 else y


def _as_direct(b: Builder, x: Tensor, weight: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """A transposed convolution is a direct one of the input with zeros between its pixels, by the mirrored filter."""
    (stride, padding, dilation, groups), (inputs, outputs, *window) = options, shape_of(weight)
    reach = [step * (size - 1) for step, size in zip(dilation, window, strict=True)]

    def spread(i: list[Any], v: Any) -> Any:
        offsets = [n - far + cut for n, far, cut in zip(i[2:], reach, padding, strict=True)]
        is_pixel = (n % step == 0 for n, step in zip(offsets, stride, strict=True))
        return padded(v, [*i[:2], *map(operator.floordiv, offsets, stride)], literal(0, dtype_of(x)), *is_pixel)

    x = b.compute("spread", [*shape_of(x)[:2], *map(operator.add, b.shape[2:], reach)], spread, x)
    taps = list(range(3, 3 + len(window)))
    weight = b.permute(b.reshape(weight, [groups, inputs // groups, outputs, *window]), [0, 2, 1, *taps])
    return x, b.reshape(flipped(b, weight, taps), [groups * outputs, inputs // groups, *window])


@converts("scaled_dot_product_attention.default")
def attention(
    b: Builder, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, is_causal: bool, scale: Any, enable_gqa: bool
) -> Tensor:
    """Relax's own operator gives NaN for a row that is wholly masked, where PyTorch gives zeros."""
    dtype, depth = wide(b.dtype), shape_of(query)[-1]
    if enable_gqa:
        key, value = (_shared_heads(b, each, shape_of(query)[-3]) for each in (key, value))
    shape = [*b.shape[:-1], shape_of(key)[-2]]
    if is_empty(shape):
        return b.full(b.shape, 0, b.dtype)
    if scale is None:
        scale = 1 / math.sqrt(depth or 1) if isinstance(depth, int) else tirx.rsqrt(depth.astype(dtype))
    scores = _sums(b, query, b.permute(key, [*range(key.ty.ndim - 2), key.ty.ndim - 1, key.ty.ndim - 2]), shape)
    scores, hidden = b.emit(op.multiply(scores, b.cast(scale, dtype))), b.cast(-math.inf, dtype)
    if is_causal:
        scores = b.emit(op.where(b.compute("causal", shape[-2:], lambda i: i[1] <= i[0]), scores, hidden))
    if attn_mask is None:
        weights = b.emit(op.nn.softmax(scores))
    else:
        mask = b.aligned(attn_mask, shape)
        masked = op.add(scores, b.cast(mask, dtype)) if is_float(dtype_of(mask)) else op.where(mask, scores, hidden)
        weights = _safe_softmax(b, b.emit(masked))
    return b.cast(_sums(b, b.cast(weights, b.dtype), value, b.shape), b.dtype)


def _safe_softmax(b: Builder, scores: Tensor) -> Tensor:
    """A row of -inf gives zeros. Any other has a total of at least 1."""
    dtype = dtype_of(scores)
    peak = op.maximum(op.max(scores, -1, keepdims=True), b.cast(float(np.finfo(dtype).min), dtype))
    powers = b.emit(op.exp(op.subtract(scores, peak)))
    return b.emit(op.divide(powers, op.maximum(op.sum(powers, -1, keepdims=True), b.cast(1, dtype))))


def _shared_heads(b: Builder, x: Tensor, heads: int) -> Tensor:
    *batch, own, length, width = shape_of(x)
    copies = b.expand(b.reshape(x, [*batch, own, 1, length, width]), [*batch, own, heads // own, length, width])
    return b.reshape(copies, [*batch, heads, length, width])
