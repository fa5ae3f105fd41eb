"""Small launches that prepare global memory for a kernel."""

from collections.abc import Callable

from tvm import tirx

from ..dataflow.expressions import cast, dtype_of, substitute
from ..dataflow.patches import Patches
from ..dataflow.sizes import Matrix, Window, round_up
from ..schedule.nest import Expr
from .cta import Cta
from .emit import tiles_of
from .host import Host

_THREADS, _PER_THREAD = 256, 8


def padded_matrix(host: Host, name: str, like: Matrix, cols: int, dtype: str) -> Matrix:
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


def gather(host: Host, patches: Patches, before: Matrix | None) -> Matrix:
    """A matrix of the patches. `before` is the result of the stage before, if they are taken from that."""
    source = host.arrays[before.buffer] if before else host.array_of(patches.source)
    packed = padded_matrix(host, "patches", Matrix(0, patches.rows, 0, 0), patches.cols, dtype_of(source))
    run = patches.run

    def elements(first: Expr) -> Expr:
        return tirx.Ramp(cast("int32", first), 1, run) if run > 1 else first

    def copy(cta: Cta, i: Expr, zero: Expr) -> None:
        row, col = cta.let("row", i // (patches.cols // run)), cta.let("col", i % (patches.cols // run) * run)
        index, inside = (
            substitute(e, [(patches.row, row), (patches.col, col)]) for e in (patches.index, patches.inside)
        )
        if before:
            index = index // before.cols * before.row_stride + index % before.cols
        to = elements(row * packed.row_stride + col)
        nothing = tirx.const(0, dtype_of(source))
        loaded = tirx.BufferLoad(source, [elements(index + zero * run)])
        value = tirx.if_then_else(inside, loaded, tirx.Broadcast(nothing, run) if run > 1 else nothing)
        cta.add(tirx.BufferStore(host.arrays[packed.buffer], value, [to]))

    _for_each(host, patches.rows * patches.cols // run, copy, _PER_THREAD // run)
    return packed


def fill_with_zeros(host: Host, array: int) -> None:
    _for_each(host, int(host.arrays[array].shape[0]), lambda cta, i, _: cta.store(host.arrays[array], i, 0))


def _for_each(host: Host, count: Expr, body: Callable[[Cta, Expr, Expr], None], per_thread: int = _PER_THREAD) -> None:
    with host.launch({"chunk": tiles_of(count, _THREADS * per_thread)}, {}, _THREADS) as cta:
        cta.wait_for_previous_launch()
        cta.release_next_launch()
        zero = cta.zero_after_wait()
        with cta.loop("i", per_thread, unroll=True) as i:
            index = (cta.in_grid["chunk"] * per_thread + i) * _THREADS + cta.thread
            with cta.when(index < count):
                body(cta, index, zero)
