"""Extremes and sorting."""

import functools
import math
from typing import Any

from tvm import relax, te, tirx

from ..builder import Builder, Tensor, dtype_of, index, is_float, literal, replaced, shape_of
from .movement import axis_of, sliced
from .reductions import axes_of, reduced
from .registry import converts

_MAX_COUNTED = 512  # the longest rows that are sorted by counting, which takes the square of their length


def keys_of(b: Builder, x: Tensor, is_descending: bool = False, nan_is_greatest: bool = True) -> Tensor:
    """Integers in the order of the values, or in its reverse, for those of TVM's kernels that mistake a NaN."""
    bits = 64 if dtype_of(x).endswith("64") else 32
    dtype, most = f"int{bits}", literal(2 ** (bits - 1) - 1, f"int{bits}")

    def key(v: Any) -> Any:
        own = v.astype(dtype)
        if is_float(dtype_of(x)):
            raw = tirx.reinterpret(dtype, v)
            own = tirx.Select(
                tirx.isnan(v), most if nan_is_greatest else -most, tirx.Select(raw < 0, -(raw & most), raw)
            )
        return ~own if is_descending else own

    return b.map("keys", key, b.widened(x))


def values_of(b: Builder, keys: Tensor, dtype: str, is_descending: bool = False) -> Tensor:
    real = dtype_of(keys).replace("int", "float")

    def value(key: Any) -> Any:
        key = ~key if is_descending else key
        size = tirx.reinterpret(real, tirx.abs(key))
        return tirx.Select(key < 0, -size, size) if is_float(dtype) else key

    return b.cast(b.map("values", value, keys), dtype)


def _extreme(name: str, b: Builder, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    best = reduced(b, getattr(relax.op, name), _comparable(b, x), axes_of(x, dim))
    return b.reshape(b.cast(best, dtype_of(x)), b.shape)


def _position(name: str, b: Builder, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    x = b.reshape(x, [math.prod(shape_of(x))]) if dim is None or not x.ty.ndim else x
    return b.reshape(b.emit(getattr(relax.op, f"arg{name}")(_comparable(b, x), axis_of(x, dim or 0), True)), b.shape)


def _comparable(b: Builder, x: Tensor) -> Tensor:
    return b.widened(x) if is_float(dtype_of(x)) or dtype_of(x) == "int64" else b.cast(x, "int32")


def _both(name: str, b: Builder, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return [_extreme(name, b, x, dim), _position(name, b, x, dim)]


for _name in ("max", "min"):
    converts(f"a{_name}.default {_name}.default")(functools.partial(_extreme, _name))
    converts(f"arg{_name}.default")(functools.partial(_position, _name))
    converts(f"{_name}.dim")(functools.partial(_both, _name))


@converts("sort.default sort.stable")
def sort(b: Builder, x: Tensor, dim: int, descending: bool, stable: Any = None) -> list[Tensor]:
    """It is always stable, and gives as many as the result has."""
    if not x.ty.ndim:
        return [x, b.cast(0, "int64")]
    axis, keys = axis_of(x, dim), keys_of(b, x, descending)
    extent = shape_of(x)[axis]

    def rank(i: list[Any], v: Any) -> Any:
        other = v(*replaced(i, axis, k := te.reduce_axis((index(0), index(extent)), "k")))
        return te.sum(tirx.any(other < v(*i), tirx.all(other == v(*i), k < i[axis])).astype("int64"), k)

    def place(i: list[Any], ranks: Any) -> Any:
        k = te.reduce_axis((index(0), index(extent)), "k")
        return te.sum(tirx.Select(ranks(*replaced(i, axis, k)) == i[axis], k.var, index(0)), k)

    if isinstance(extent, int) and extent <= _MAX_COUNTED:
        order = b.compute("place", b.shape, place, b.compute("rank", shape_of(x), rank, keys))
    else:
        order = sliced(b, b.emit(relax.op.argsort(keys, axis, dtype="int64")), axis, 0, b.shape[axis])
    return [b.compute("sorted", b.shape, lambda i, v, n: v(*replaced(i, axis, n(*i))), x, order), order]


@converts("topk.default")
def topk(b: Builder, x: Tensor, k: Any, dim: int, largest: bool, sorted: bool) -> list[Tensor]:
    return sort(b, x, dim, largest)
