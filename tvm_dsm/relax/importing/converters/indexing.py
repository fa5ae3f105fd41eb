"""Reads and writes at indices that are data. Each index is checked, and clamped so that it touches no other memory."""

import functools
import math
from typing import Any

from tvm import relax, tirx

from ..builder import (
    Builder,
    Tensor,
    at,
    broadcast,
    dtype_of,
    equal,
    is_empty,
    is_float,
    is_tensor,
    replaced,
    shape_of,
    wide,
)
from ..builder import index as as_index
from ..refusal import Refusal
from .movement import axis_of, flattened, padded, sliced
from .ordering import keys_of, values_of
from .registry import converts


def _positions(b: Builder, indices: Tensor, extent: Any, wraps: bool) -> Tensor:
    """Indices in range. With `wraps`, negative ones count from the end."""
    if dtype_of(indices) in ("bool", "uint8"):
        raise Refusal("the shape of its result depends on the values of a mask. Use torch.where")
    if is_empty([extent]):
        raise Refusal("it indexes an empty axis")
    indices, low, problem = b.cast(indices, "int64"), -extent if wraps else 0, "an index is out of range"
    if indices in b.values and isinstance(extent, int):
        known = b.values[indices]
        b.refuse_where(b.known((known < low) | (known >= extent)), problem)
        return b.known(known % extent)
    b.refuse_where(
        b.map("outside", lambda n: tirx.any(n < low, n >= extent), indices), f"{problem} for {extent} entries"
    )
    last = as_index(extent - 1)
    return b.map("positions", lambda n: tirx.max(tirx.min(tirx.Select(n < 0, n + extent, n), last), 0), indices)


def _at_least_1d(b: Builder, x: Tensor) -> Tensor:
    return b.reshape(x, shape_of(x) or [1])


def _take(b: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    positions = _positions(b, indices, shape_of(x := _at_least_1d(b, x))[axis], wraps=False)
    return b.reshape(b.emit(relax.op.take(x, _at_least_1d(b, positions), axis, mode="clip")), b.shape)


@converts("embedding.default")
def embedding(
    b: Builder, weight: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Any:
    """The options concern only the gradient."""
    return _take(b, weight, indices, 0)


@converts("index_select.default")
def index_select(b: Builder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _take(b, x, index, axis_of(x, dim))


@converts("gather.default")
def gather(b: Builder, x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    axis, x = axis_of(x, dim), _at_least_1d(b, x)
    positions = _positions(b, _at_least_1d(b, index), shape_of(x)[axis], wraps=False)
    gathered = b.compute("gather", shape_of(positions), lambda i, v, n: v(*replaced(i, axis, n(*i))), x, positions)
    return b.reshape(gathered, b.shape)


class _Subscript:
    """NumPy's rule: the indices' common shape stands where they do if they are neighbours, and else first."""

    def __init__(self, b: Builder, x: Tensor, indices: list[Tensor | None]) -> None:
        shape = shape_of(x)
        self.positions = {a: _positions(b, n, shape[a], wraps=True) for a, n in enumerate(indices) if n is not None}
        self.axes, self.common = list(self.positions), broadcast(*map(shape_of, self.positions.values()))
        rest = [axis for axis in range(len(shape)) if axis not in self.axes]
        lead = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        self.before, self.after = rest[:lead], rest[lead:]


@converts("index.Tensor _unsafe_index.Tensor")
def index(b: Builder, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    s = _Subscript(b, x, indices)

    def element(i: list[Any], v: Any, *positions: Any) -> Any:
        start, stop = len(s.before), len(s.before) + len(s.common)
        place = dict(zip((*s.before, *s.after), (*i[:start], *i[stop:]), strict=True))
        place |= {axis: at(n, i[start:stop]) for axis, n in zip(s.axes, positions, strict=True)}
        return v(*(place[axis] for axis in range(v.ndim)))

    return b.compute("index", b.shape, element, x, *s.positions.values())


@converts("index_put.default _unsafe_index_put.default")
def index_put(b: Builder, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    given, shape, values = [n for n in indices if n is not None], shape_of(x), b.cast(values, b.dtype)
    if any(is_empty(shape_of(n)) for n in given):
        return x
    if len(given) == 1 and dtype_of(given[0]) == "bool":
        return _put_where(b, x, [n is None for n in indices].index(False), given[0], values, accumulate)
    s = _Subscript(b, x, indices)
    before, indexed, after = ([shape[axis] for axis in axes] for axes in (s.before, s.axes, s.after))
    count, order = math.prod(s.common), [*s.before, *s.axes, *s.after]
    flat = b.map("flattened", functools.partial(flattened, indexed), *s.positions.values())
    flat = b.reshape(flat, [count, *[1] * len(after)])
    full = [*before, *s.common, *after]
    values = b.expand(b.reshape(values, shape_of(values)[max(0, values.ty.ndim - len(full)) :]), full)
    updates = b.reshape(values, [*before, count, *after])
    old = b.reshape(b.permute(x, order), [*before, math.prod(indexed), *after])
    new = _scattered(b, old, len(before), b.expand(flat, shape_of(updates)), updates, "add" if accumulate else "update")
    return b.permute(b.reshape(new, [*before, *indexed, *after]), [order.index(axis) for axis in range(len(order))])


def _put_where(b: Builder, x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """A mask takes the same values at each of its places."""
    trailing = x.ty.ndim - axis - mask.ty.ndim
    own = shape_of(values)[max(0, values.ty.ndim - trailing) :] if trailing else []
    if not equal(math.prod(own), math.prod(shape_of(values))):
        raise Refusal("the number of its values depends on those of a mask. Use torch.where")

    def element(hit: Any, new: Any, old: Any) -> Any:
        return tirx.Select(hit, old + new if accumulate else new, old)

    dtype = "int32" if b.dtype == "bool" else wide(b.dtype)
    operands = b.reshape(mask, [*shape_of(mask), *[1] * trailing]), b.cast(b.reshape(values, own), dtype)
    return b.cast(b.map("put_where", element, *operands, b.cast(x, dtype)), b.dtype)


def _scattered(b: Builder, x: Tensor, axis: int, positions: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """The positions and the updates have the extents of x, but for the axis."""
    dtype, is_least = dtype_of(x), reduction == "min"
    if reduction in ("min", "max"):
        x, updates = (keys_of(b, each, is_least, not is_least) for each in (x, updates))
        return values_of(b, b.emit(relax.op.scatter_elements(x, positions, updates, axis, "max")), dtype, is_least)
    inner = "int32" if dtype == "bool" else dtype if reduction == "update" else wide(dtype)
    made = b.emit(relax.op.scatter_elements(b.cast(x, inner), positions, b.cast(updates, inner), axis, reduction))
    return b.cast(made, dtype)


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    b: Builder, x: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None, reduce: Any = None
) -> Any:
    if is_empty(shape_of(index)):
        return x
    axis, old, index = axis_of(x, dim), _at_least_1d(b, x), _at_least_1d(b, index)
    shape, positions = shape_of(index), _positions(b, index, shape_of(old)[axis], wraps=False)
    updates = _at_least_1d(b, src) if is_tensor(src) else b.full(shape, value, b.dtype)
    corner = old
    for each, extent in enumerate(shape):
        updates = sliced(b, updates, each, 0, extent)
        corner = corner if each == axis else sliced(b, corner, each, 0, extent)
    new = _scattered(b, corner, axis, positions, updates, {None: "update", "multiply": "mul"}.get(reduce, reduce))
    if corner is not old:
        new = b.compute("corner", shape_of(old), lambda i, part, whole: padded(part, i, whole(*i)), new, old)
    return b.reshape(new, b.shape)


@converts("scatter_add.default")
def scatter_add(b: Builder, x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter(b, x, dim, index, src, reduce="add")


@converts("scatter_reduce.two")
def scatter_reduce(b: Builder, x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool) -> Any:
    if not include_self:  # any of the updates starts an extreme
        x = scatter(b, x, dim, index, None if reduce in _IDENTITIES else src, _IDENTITIES.get(reduce))
    reduction = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}[reduce]
    made = scatter(b, x, dim, index, src, reduce=reduction)
    if reduce != "mean":
        return made
    dtype = wide(b.dtype) if is_float(b.dtype) else "int64"
    ones = b.full(shape_of(index), 1, dtype)
    counts = scatter(b, b.full(b.shape, int(include_self), dtype), dim, index, ones, reduce="add")
    divided = tirx.div if is_float(dtype) else tirx.floordiv
    return b.cast(b.map("mean", lambda v, n: divided(v, tirx.max(n, 1)), b.cast(made, dtype), counts), b.dtype)


_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1}
