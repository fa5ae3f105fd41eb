"""Small launches that prepare global memory for a kernel."""

from collections.abc import Callable
from dataclasses import replace

from tvm import tirx

from ...ir.arithmetic import round_up
from ...ir.layouts import merged
from ...ir.loops import Buffer, Expr
from ...ir.operands import Matrix
from ...ir.patches import Patches
from ..cta import Cta
from ..emit import tiles_of
from ..host import Host
from .gathers import Gathered
from .launch import Input

_THREADS, _PER_THREAD = 256, 8


def padded_matrix(host: Host, name: str, like: Matrix) -> Matrix:
    """Scratch for such a matrix, with rows that start on cache lines. TMA never reads the padding."""
    stride = round_up(like.cols, 64)
    size, batch = like.rows * stride, list[tuple[int, int]]()
    for extent, old in reversed(like.batch):
        batch.insert(0, (extent, size * bool(old)))
        size *= extent if old else 1
    array = host.scratch(name, size, like.dtype)
    return Matrix(array, like.rows, like.cols, stride, window=like.window, batch=merged(batch))


def repack(host: Host, matrix: Matrix) -> Matrix:
    """A copy of a matrix whose own strides TMA cannot address."""
    source, packed = host.array_of(matrix.buffer), padded_matrix(host, "repacked operand", matrix)
    distinct = [replace(each, batch=tuple(digit for digit in each.batch if digit[1])) for each in (matrix, packed)]

    def copy(cta: Cta, i: Expr, zero: Expr) -> None:
        row, col = i // matrix.cols, i % matrix.cols
        at = (row // matrix.rows, row % matrix.rows, col) if matrix.batch else (0, row, col)
        cta.store(packed.buffer, distinct[1].index(*at), source[distinct[0].index(*at) + zero])

    _for_each(host, "repack", matrix.distinct * matrix.live_rows * matrix.cols, copy)
    return packed


def readable(host: Host, patches: Patches) -> Input:
    """Patches whose channels allow no wide loads are first copied to a matrix."""
    gathered = Gathered(patches, host.array_of(patches.buffer))
    if patches.run > 1:
        return gathered
    packed = padded_matrix(host, "patches", Matrix(patches.buffer, patches.rows, patches.cols, patches.cols))

    def copy(cta: Cta, i: Expr, zero: Expr) -> None:
        row, col = cta.let("row", i // patches.cols), cta.let("col", i % patches.cols)
        index, inside = gathered.element(row, col)
        value = tirx.if_then_else(inside, gathered.image[index + zero], tirx.const(0, patches.dtype))
        cta.store(packed.buffer, packed.index(0, row, col), value)

    _for_each(host, "im2col", patches.rows * patches.cols, copy)
    return packed


def fill_with_zeros(host: Host, array: Buffer) -> None:
    _for_each(host, "clear", int(array.shape[0]), lambda cta, i, _: cta.store(array, i, 0))


def _for_each(host: Host, name: str, count: Expr, body: Callable[[Cta, Expr, Expr], None]) -> None:
    with host.launch(name, {"chunk": tiles_of(count, _THREADS * _PER_THREAD)}, {}, _THREADS) as cta:
        cta.wait_for_previous_launch()
        cta.release_next_launch()
        zero = cta.zero_after_wait()
        with cta.loop("i", _PER_THREAD, unroll=True) as i:
            index = (cta.in_grid["chunk"] * _PER_THREAD + i) * _THREADS + cta.thread
            with cta.when(index < count):
                body(cta, index, zero)
