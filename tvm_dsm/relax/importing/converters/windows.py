"""Pooling over any number of trailing axes, and resizing with antialiasing."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tvm import te, tirx

from ..builder import Builder, Tensor, index, is_float, literal, replaced, shape_of, wide
from ..refusal import Refusal
from .movement import flattened, padded
from .registry import converts


@dataclass(frozen=True)
class Window:
    """Along one axis. `start` and `stop` take an output's position, and may lie in the padding."""

    start: Callable[[Any], Any]
    stop: Callable[[Any], Any]
    taps: Any
    """At the most."""
    dilation: int = 1


def _sliding(rank: int, size: list[int], stride: list[int], padding: list[int], dilation: list[int]) -> list[Window]:
    def window(taps: int, step: int, before: int, gap: int) -> Window:
        return Window(lambda i: i * step - before, lambda i: i * step - before + (taps - 1) * gap + 1, taps, gap)

    return list(map(window, *(list(each) * (rank // len(each)) for each in (size, stride or size, padding, dilation))))


def _adaptive(b: Builder, x: Tensor, rank: int) -> list[Window]:
    def window(old: Any, new: Any) -> Window:
        return Window(lambda i: i * old // new, lambda i: ((i + 1) * old + new - 1) // new, (old + new - 1) // new + 1)

    return list(map(window, shape_of(x)[-rank:], b.shape[-rank:]))


def _taps(i: list[Any], windows: list[Window]) -> tuple[list[Any], list[Any], list[Any]]:
    """The axes to reduce over, the position that they read, and the conditions of its being in the window."""
    axes, own = [te.reduce_axis((index(0), index(each.taps)), "k") for each in windows], i[-len(windows) :]
    places = [window.start(n) + k * window.dilation for window, n, k in zip(windows, own, axes, strict=True)]
    inside = [place < window.stop(n) for window, n, place in zip(windows, own, places, strict=True)]
    return axes, [*i[: -len(windows)], *places], inside


def _greatest(b: Builder, x: Tensor, windows: list[Window]) -> list[Tensor]:
    sides, dtype = shape_of(x)[-len(windows) :], wide(b.dtype)
    least = literal(-math.inf, dtype) if is_float(dtype) else tirx.min_value(dtype)

    def greatest(i: list[Any], v: Any) -> Any:
        axes, position, inside = _taps(i, windows)
        return te.max(padded(v, position, least, *inside), axes)

    def first(i: list[Any], v: Any, best: Any) -> Any:
        axes, position, inside = _taps(i, windows)
        inside += [bound for n, extent in zip(position, v.shape, strict=True) for bound in (n >= 0, n < extent)]
        is_best = tirx.any(v(*position) == best(*i), tirx.isnan(v(*position)))
        flat, none = flattened(sides, *position[-len(sides) :]), index(math.prod(sides))
        return te.min(tirx.if_then_else(tirx.all(*inside), tirx.Select(is_best, flat, none), none), axes)

    best = b.compute("max_pool", b.shape, greatest, x := b.widened(x))
    return [b.cast(best, b.dtype), b.compute("max_pool_indices", b.shape, first, x, best)]


def _average(b: Builder, x: Tensor, windows: list[Window], divisor: Callable[[list[Any]], Any]) -> Tensor:
    dtype = wide(b.dtype)

    def total(i: list[Any], v: Any) -> Any:
        axes, position, inside = _taps(i, windows)
        return te.sum(padded(v, position, literal(0, dtype), *inside), axes)

    def mean(i: list[Any], v: Any) -> Any:
        return (tirx.div if is_float(dtype) else tirx.truncdiv)(v(*i), literal(divisor(i[-len(windows) :]), dtype))

    return b.cast(b.compute("mean", b.shape, mean, b.compute("sum_pool", b.shape, total, b.widened(x))), b.dtype)


def max_pool(
    rank: int, b: Builder, x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Tensor]:
    """`ceil_mode` changes only the result's shape."""
    return _greatest(b, x, _sliding(rank, kernel_size, stride, padding, dilation))


def avg_pool(
    rank: int,
    b: Builder,
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    windows = _sliding(rank, kernel_size, stride, padding, [1])

    def counted(window: Window, n: Any, extent: Any) -> Any:
        margin = -window.start(0) if count_include_pad else 0
        return tirx.min(window.stop(n), index(extent + margin)) - tirx.max(window.start(n), index(-margin))

    return _average(
        b, x, windows, lambda i: divisor_override or math.prod(map(counted, windows, i, shape_of(x)[-rank:]))
    )


def adaptive_max_pool(rank: int, b: Builder, x: Tensor, output_size: Any) -> list[Tensor]:
    return _greatest(b, x, _adaptive(b, x, rank))


def adaptive_avg_pool(rank: int, b: Builder, x: Tensor, output_size: Any) -> Tensor:
    windows = _adaptive(b, x, rank)
    return _average(b, x, windows, lambda i: math.prod(w.stop(n) - w.start(n) for w, n in zip(windows, i, strict=True)))


for _rank in (2, 3):
    converts(f"max_pool{_rank}d_with_indices.default")(functools.partial(max_pool, _rank))
    converts(f"avg_pool{_rank}d.default")(functools.partial(avg_pool, _rank))
    converts(f"adaptive_max_pool{_rank}d.default")(functools.partial(adaptive_max_pool, _rank))
    converts(f"_adaptive_avg_pool{_rank}d.default")(functools.partial(adaptive_avg_pool, _rank))


@converts("_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default")
def antialiased(b: Builder, x: Tensor, output_size: Any, align_corners: bool, scales_h: Any, scales_w: Any) -> Tensor:
    """It is linear along each axis, so PyTorch's result for an identity matrix gives the weights."""
    if not is_float(b.dtype) or not all(isinstance(n, int) for n in (*shape_of(x)[2:], *b.shape[2:])):
        raise Refusal("it takes only floating-point images of a fixed size")
    x, dtype = b.widened(x), wide(b.dtype)
    for axis, scale in ((3, scales_w), (2, scales_h)):
        old, new = shape_of(x)[axis], b.shape[axis]
        identity = torch.eye(old, dtype=getattr(torch, dtype), device="cpu").view(1, old, 1, old)
        weights = b.known(b.node.target(identity, [1, new], align_corners, None, scale).view(old, new))

        def element(i: list[Any], v: Any, w: Any, axis: int = axis) -> Any:
            share = w(k := te.reduce_axis((index(0), w.shape[0]), "k"), i[axis])
            return te.sum(tirx.Select(share == 0, share, share * v(*replaced(i, axis, k))), k)

        x = b.compute("resize", replaced(shape_of(x), axis, new), element, x, weights)
    return b.cast(x, b.dtype)
