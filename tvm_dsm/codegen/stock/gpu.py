"""One launch for each step. Every kernel has 256 threads and at most 17 KB of shared memory, whatever the shapes.

Each is right with its thread loops run one after another, too, which is how it is tested on a CPU.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import tvm
from tvm import tirx

from ...ir.expressions import substitute
from ...ir.loops import Buffer, Expr, find, uses
from .blocks import Axis, Bindings, Block, Product, size
from .writer import Writer

_SIDE = 16
_THREADS = _SIDE * _SIDE
_BUSY = 1 << 16  # threads that keep a large GPU at work


def block_kernel(block: Block) -> tirx.Stmt:
    writer, product = Writer(block), block.product
    if product and min(size(product.rows), size(product.cols)) >= _SIDE // 2:
        _tiled_product(writer, product)
    elif (lanes := _lanes(block)) > 1:
        _shared_reduction(writer, lanes)
    else:
        with _thread_for_each(writer, block.axes) as at:
            writer.element(at)
    return writer.body()


def loop_kernel(axes: Sequence[Axis], body: tirx.Stmt) -> tirx.Stmt:
    writer = Writer(None, axes)
    with _thread_for_each(writer, axes) as at:
        writer.add(substitute(body, at))
    return writer.body()


@contextmanager
def _grid(writer: Writer, ctas: Expr) -> Iterator[Expr]:
    """CUDA refuses an empty grid."""
    with writer.over(tirx.max(ctas, writer.index(1)), "blockIdx.x") as cta:
        yield cta


@contextmanager
def _thread_for_each(writer: Writer, axes: Sequence[Axis]) -> Iterator[Bindings]:
    with _grid(writer, writer.tiles(axes, _THREADS)) as cta, writer.over(_THREADS, "threadIdx.x") as thread:
        flat = cta * _THREADS + thread
        with writer.when(flat < writer.count(axes)):
            yield writer.point(axes, flat)


def _lanes(block: Block) -> int:
    """How many threads share one output's terms."""
    if not block.reduction:
        return 1
    depth = size(block.reduction.axes)
    wanted = max(_BUSY // max(1, size(block.axes)), 32 if block.reduction.reads_along_rows else 1)
    return 1 if depth < 32 else 1 << (min(wanted, depth // 2, _THREADS).bit_length() - 1)


def _shared_reduction(writer: Writer, lanes: int) -> None:
    """Each lane takes its share of the terms, and their results are merged in shared memory, 16 to one."""
    axes, terms, rows = writer.block.axes, writer.sums.axes, _THREADS // lanes
    with _grid(writer, writer.tiles(axes, rows)) as cta:
        partial = writer.array("partial", _THREADS, "shared")
        with writer.over(_THREADS, "threadIdx.x") as thread:
            along = writer.sums.reads_along_rows
            row, lane = (thread // lanes, thread % lanes) if along else (thread % rows, thread // rows)
            sums, output = writer.accumulators(1), cta * rows + row
            with writer.when(output < writer.count(axes)), writer.over(writer.tiles(terms, lanes)) as step:
                term = step * lanes + lane
                with writer.when(term < writer.count(terms)):
                    writer.step(sums, 0, writer.point(axes, output) + writer.point(terms, term))
            writer.store(partial, lane * rows + row, sums[0])
        if lanes > _SIDE:
            merged = writer.array("merged", _SIDE * rows, "shared")
            with writer.over(_THREADS, "threadIdx.x") as thread, writer.when(thread < _SIDE * rows):
                writer.store(merged, thread, _merge(writer, partial, thread, _SIDE * rows, lanes // _SIDE))
            partial, lanes = merged, _SIDE
        with writer.over(_THREADS, "threadIdx.x") as row:
            output = cta * rows + row
            with writer.when(tirx.all(row < rows, output < writer.count(axes))):
                writer.finish(writer.point(axes, output), _merge(writer, partial, row, rows, lanes))


def _merge(writer: Writer, partial: Buffer, first: Expr, stride: int, count: int) -> Expr:
    sums = writer.accumulators(1)
    with writer.over(count) as i:
        writer.combine(sums, 0, partial[first + i * stride])
    return sums[0]


def _tiled_product(writer: Writer, product: Product) -> None:
    """A CTA stages 16 terms of each factor in shared memory, and each thread keeps a square of sums."""
    left, right, batch, rows, cols = product
    each = next((n for n in (4, 2) if size(writer.block.axes) >= _BUSY * n * n // 2), 1)
    tile, terms = _SIDE * each, writer.sums.axes
    down, across = (tirx.max(writer.tiles(axes, tile), writer.index(1)) for axes in (rows, cols))
    with _grid(writer, writer.count(batch) * down * across) as cta:
        which, top, start = cta // (down * across), cta // across % down * tile, cta % across * tile
        at, exists = writer.point(batch, which), which < writer.count(batch)
        pitch = tile + 1  # so that a column spans all banks
        a, b = (writer.array(name, _SIDE * pitch, "shared") for name in ("left", "right"))

        def stage(buffer: Buffer, factor: Expr, axes: list[Axis], first: Expr, step: Expr) -> None:
            loads = (load for load in find(factor, tvm.ir.TensorLoad) if load.indices)
            along_terms = any(uses(load.indices[-1], terms[-1].var) for load in loads)
            with writer.over(each) as i, writer.over(_THREADS, "threadIdx.x") as thread:
                flat = i * _THREADS + thread
                own, k = (flat // _SIDE, flat % _SIDE) if along_terms else (flat % tile, flat // tile)
                term = step * _SIDE + k
                value = substitute(factor, at + writer.point(axes, first + own) + writer.point(terms, term))
                inside = tirx.all(exists, first + own < writer.count(axes), term < writer.count(terms))
                writer.store(buffer, k * pitch + own, tirx.if_then_else(inside, value, writer.sums.identity))

        with writer.over(_THREADS, "threadIdx.x") as thread:
            sums = writer.accumulators(each * each)

            def place(i: Expr) -> tuple[Expr, Expr]:
                return i // each * _SIDE + thread // _SIDE, i % each * _SIDE + thread % _SIDE

            with writer.over(writer.tiles(terms, _SIDE)) as step:
                stage(a, left, rows, top, step)
                stage(b, right, cols, start, step)
                with writer.over(_SIDE) as k, writer.over(each * each, tirx.ForKind.UNROLLED) as i:
                    row, col = place(i)
                    writer.combine(sums, i, a[k * pitch + row] * b[k * pitch + col])
            with writer.over(each * each) as i:
                row, col = top + place(i)[0], start + place(i)[1]
                with writer.when(tirx.all(exists, row < writer.count(rows), col < writer.count(cols))):
                    writer.finish(at + writer.point(rows, row) + writer.point(cols, col), sums[i])
