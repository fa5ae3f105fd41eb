"""Small launches that prepare global memory for a kernel."""

from collections.abc import Callable

from tvm import tirx

from ...ir.arithmetic import round_up
from ...ir.expressions import dtype_of
from ...ir.loops import Expr
from ...ir.operands import Matrix, Window
from ...ir.patches import Patches
from ..cta import Cta
from ..emit import tiles_of
from ..host import Host
from .gathers import Gathered, Input

_THREADS, _PER_THREAD = 256, 8


def padded_matrix(host: Host, name: str, like: Input, cols: int, dtype: str) -> Matrix:
    """Scratch with the rows of `like`, which start on cache lines. TMA never reads the padding."""
    stride, window = round_up(cols, 64), like.window and Window(0, like.window.count)
    return Matrix(host.scratch(name, like.rows * stride, dtype), like.rows, cols, stride, window=window)


def repack(host: Host, matrix: Matrix) -> Matrix:
    """A copy of a matrix whose own strides TMA cannot address."""
    source = host.arrays[matrix.buffer]
    packed = padded_matrix(host, "repacked operand", matrix, matrix.cols, dtype_of(source))

    def copy(cta: Cta, i: Expr, zero: Expr) -> None:
        row, col = i // matrix.cols, i % matrix.cols
        value = source[matrix.start + row * matrix.row_stride + col * matrix.col_stride + zero]
        cta.store(host.arrays[packed.buffer], row * packed.row_stride + col, value)

    _for_each(host, matrix.live_rows * matrix.cols, copy)
    return packed


def readable(host: Host, patches: Patches, before: Matrix | None) -> Input:
    """Patches whose channels allow no wide loads are first copied to a matrix."""
    gathered = Gathered.of(host, patches, before)
    if patches.run > 1:
        return gathered
    packed = padded_matrix(host, "patches", gathered, patches.cols, dtype_of(gathered.image))

    def copy(cta: Cta, i: Expr, zero: Expr) -> None:
        row, col = cta.let("row", i // patches.cols), cta.let("col", i % patches.cols)
        index, inside = gathered.element(row, col)
        value = tirx.if_then_else(inside, gathered.image[index + zero], tirx.const(0, dtype_of(gathered.image)))
        cta.store(host.arrays[packed.buffer], row * packed.row_stride + col, value)

    _for_each(host, patches.rows * patches.cols, copy)
    return packed


def fill_with_zeros(host: Host, array: int) -> None:
    _for_each(host, int(host.arrays[array].shape[0]), lambda cta, i, _: cta.store(host.arrays[array], i, 0))


def _for_each(host: Host, count: Expr, body: Callable[[Cta, Expr, Expr], None]) -> None:
    with host.launch({"chunk": tiles_of(count, _THREADS * _PER_THREAD)}, {}, _THREADS) as cta:
        cta.wait_for_previous_launch()
        cta.release_next_launch()
        zero = cta.zero_after_wait()
        with cta.loop("i", _PER_THREAD, unroll=True) as i:
            index = (cta.in_grid["chunk"] * _PER_THREAD + i) * _THREADS + cta.thread
            with cta.when(index < count):
                body(cta, index, zero)
