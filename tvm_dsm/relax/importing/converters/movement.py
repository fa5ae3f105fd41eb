"""Views and copies that move elements by fixed rules."""

import itertools
import math
import operator
from typing import Any

import sympy
import torch
from tvm import relax, tirx

from ..builder import Builder, Tensor, dtype_of, index, is_empty, literal, replaced, same_shape, shape_of
from ..refusal import Refusal
from .registry import converts


def axis_of(x: Tensor, dim: int) -> int:
    return dim % max(1, x.ty.ndim)


@converts("view.default _unsafe_view.default unsqueeze.default prims::squeeze")
def reshape(b: Builder, x: Tensor, size: Any = None, dim: Any = None, dimensions: Any = None) -> Tensor:
    return b.reshape(x, b.shape)


@converts("squeeze")
def squeeze(b: Builder, x: Tensor, dim: Any = None) -> Tensor:
    """The trace keeps an axis whose extent varies, which is right only where that is not 1."""
    traced = b.node.args[0].meta["val"].shape or [1]
    for extent in traced if dim is None else [traced[axis] for axis in ([dim] if isinstance(dim, int) else dim)]:
        if not isinstance(b.extents.value(extent), int):
            b.extents.require(sympy.Ne(extent.node.expr, 1))
    return b.reshape(x, b.shape)


@converts("prims::collapse_view prims::split_dim")
def regroup(
    b: Builder, x: Tensor, start: Any = None, end: Any = None, dim: Any = None, outer_length: Any = None
) -> Any:
    return b.reshape(x, b.shape)


@converts("permute.default")
def permute(b: Builder, x: Tensor, dims: list[int]) -> Tensor:
    return b.permute(x, [axis_of(x, dim) for dim in dims])


@converts("expand.default")
def expand(b: Builder, x: Tensor, size: Any, implicit: bool) -> Tensor:
    return b.expand(x, b.shape)


@converts("prims::broadcast_in_dim")
def broadcast_in_dim(b: Builder, x: Tensor, shape: Any, broadcast_dimensions: list[int]) -> Tensor:
    own = dict(zip(broadcast_dimensions, shape_of(x), strict=True))
    return b.expand(b.reshape(x, [own.get(axis, 1) for axis in range(len(shape))]), b.shape)


def sliced(b: Builder, x: Tensor, axis: int, start: Any, count: Any, step: Any = 1) -> Tensor:
    shape = replaced(shape_of(x), axis, count)
    if same_shape(shape, shape_of(x)):
        return x
    if is_empty(shape):
        return b.full(shape, 0, dtype_of(x))
    if all(isinstance(each, int) for each in (start, count, step, shape_of(x)[axis])):
        return b.emit(relax.op.strided_slice(x, [axis], [start], [start + (count - 1) * step + 1], [step]))
    return b.compute("slice", shape, lambda i, v: v(*replaced(i, axis, start + i[axis] * step)), x)


def _start(start: Any, extent: Any) -> Any:
    """Where a slice starts, by Python's rules."""
    if isinstance(start := 0 if start is None else start, int) and (isinstance(extent, int) or not start):
        return slice(start, None).indices(extent)[0] if start else 0
    start, extent = index(start), index(extent)
    return tirx.Select(start < 0, tirx.max(start + extent, index(0)), tirx.min(start, extent))


@converts("slice.Tensor")
def slice_(b: Builder, x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    axis = axis_of(x, dim)
    return sliced(b, x, axis, _start(start, shape_of(x)[axis]), b.shape[axis], step)


@converts("select.int")
def select(b: Builder, x: Tensor, dim: int, index: Any) -> Tensor:
    axis = axis_of(x, dim)
    return b.reshape(sliced(b, x, axis, _start(index, shape_of(x)[axis]), 1), b.shape)


@converts("split_with_sizes.default")
def split(b: Builder, x: Tensor, split_sizes: list[Any], dim: int) -> list[Tensor]:
    starts = itertools.accumulate(split_sizes, initial=0)
    return [sliced(b, x, axis_of(x, dim), start, size) for start, size in zip(starts, split_sizes, strict=False)]


@converts("slice_scatter.default")
def slice_scatter(b: Builder, x: Tensor, src: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    axis = axis_of(x, dim)
    first, count = _start(start, shape_of(x)[axis]), shape_of(src)[axis]
    if is_empty(shape_of(src)):
        return x

    def element(i: list[Any], old: Any, new: Any) -> Any:
        offset = i[axis] - first
        inside = tirx.all(offset >= 0, offset % step == 0, offset // step < count)
        return tirx.if_then_else(inside, new(*replaced(i, axis, offset // step)), old(*i))

    return b.compute("slice_scatter", b.shape, element, x, b.cast(src, b.dtype))


@converts("select_scatter.default")
def select_scatter(b: Builder, x: Tensor, src: Tensor, dim: int, index: Any) -> Tensor:
    return slice_scatter(b, x, b.reshape(src, replaced(b.shape, axis_of(x, dim), 1)), dim, index, None, 1)


@converts("cat.default")
def concatenate(b: Builder, tensors: list[Tensor], dim: int) -> Tensor:
    axis, parts = dim % len(b.shape), [b.cast(x, b.dtype) for x in tensors if not is_empty(shape_of(x))]
    parts = [b.retyped(x, replaced(b.shape, axis, shape_of(x)[axis])) for x in parts]
    return b.emit(relax.op.concat(parts, axis)) if len(parts) > 1 else parts[0]


@converts("repeat.default")
def repeat(b: Builder, x: Tensor, repeats: Any) -> Tensor:
    own = shape_of(x)
    return b.compute("repeat", b.shape, lambda i, v: v(*map(tirx.floormod, i[len(i) - len(own) :], own)), x)


@converts("flip.default")
def flip(b: Builder, x: Tensor, dims: list[int]) -> Tensor:
    return flipped(b, x, [axis_of(x, dim) for dim in dims])


def flipped(b: Builder, x: Tensor, axes: list[int]) -> Tensor:
    shape = shape_of(x)
    return b.compute("flip", shape, lambda i, v: v(*(shape[a] - 1 - n if a in axes else n for a, n in enumerate(i))), x)


@converts("constant_pad_nd.default")
def pad(b: Builder, x: Tensor, pad: list[Any], value: Any) -> Tensor:
    before = [0] * (x.ty.ndim - len(pad) // 2) + pad[-2::-2]
    if is_empty(shape_of(x)):
        return b.full(b.shape, value, b.dtype)
    moved = lambda i: [n - shift for n, shift in zip(i, before, strict=True)]  # noqa: E731
    return b.compute("pad", b.shape, lambda i, v: padded(v, moved(i), literal(value, b.dtype)), x)


def padded(x: Any, position: list[Any], outside: Any, *conditions: Any) -> Any:
    """An element of a TE tensor, or `outside`."""
    inside = [bound for i, extent in zip(position, x.shape, strict=True) for bound in (i >= 0, i < extent)]
    return tirx.if_then_else(tirx.all(*inside, *conditions), x(*position), outside) if position else x()


def flattened(shape: list[Any], *position: Any) -> Any:
    """A position's offset in row-major order."""
    return sum(n * math.prod(shape[axis + 1 :]) for axis, n in enumerate(position))


@converts("unfold.default")
def unfold(b: Builder, x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.ty.ndim:
        return b.reshape(x, b.shape)
    axis = axis_of(x, dimension)
    return b.compute("unfold", b.shape, lambda i, v: v(*replaced(i[:-1], axis, i[axis] * step + i[-1])), x)


@converts("diagonal.default")
def diagonal(b: Builder, x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    def element(i: list[Any], v: Any) -> Any:
        rest, on = iter(i), {axis_of(x, dim1): i[-1] + max(0, -offset), axis_of(x, dim2): i[-1] + max(0, offset)}
        return v(*(on[axis] if axis in on else next(rest) for axis in range(v.ndim)))

    return b.compute("diagonal", b.shape, element, x)


@converts("diagonal_scatter.default")
def diagonal_scatter(b: Builder, x: Tensor, src: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    axes = axis_of(x, dim1), axis_of(x, dim2)

    def element(i: list[Any], old: Any, new: Any) -> Any:
        rest = (n for axis, n in enumerate(i) if axis not in axes)
        return tirx.if_then_else(i[axes[1]] - i[axes[0]] == offset, new(*rest, i[axes[offset < 0]]), old(*i))

    return x if is_empty(shape_of(src)) else b.compute("diagonal_scatter", b.shape, element, x, b.cast(src, b.dtype))


@converts("as_strided.default")
def as_strided(b: Builder, x: Tensor, size: list[Any], stride: list[Any], storage_offset: Any) -> Tensor:
    """It reads the memory under its operand, so that operand must be all of it."""
    traced, count = b.node.args[0].meta["val"], math.prod(shape_of(x))
    strides, first = [b.extents.value(each) for each in traced.stride()], b.extents.value(traced.storage_offset())
    is_fixed = all(isinstance(each, int) for each in (*strides, *size, *stride, count, first, storage_offset or 0))
    if not is_fixed or not torch._prims_common.is_non_overlapping_and_dense_or_false(traced):
        raise Refusal("its operand must be dense, and of a fixed shape")
    start = 0 if storage_offset is None else storage_offset - first
    if start < 0 or start + sum((n - 1) * step for n, step in zip(size, stride, strict=True)) >= count:
        raise Refusal("it reads memory outside its operand")
    flat = b.reshape(b.permute(x, sorted(range(len(strides)), key=lambda axis: -strides[axis])), [count])
    return b.compute("as_strided", size, lambda i, v: v(sum(map(operator.mul, i, stride), index(start))), flat)
