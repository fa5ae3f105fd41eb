"""Loops for a CPU. Threads share each large step, and sums advance side by side so that they can use vectors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from ...ir.expressions import dtype_of, is_float, substitute
from ...ir.loops import Expr
from .blocks import Axis, Bindings, Block, Product, size
from .writer import Writer

WORTH_THREADS = 1 << 15  # steps
_LANES, _STRIP = 16, 256  # sums of one output, and of neighbouring outputs
_ROWS, _COLS, _BAND = 4, 32, 512  # a product's tile in registers, and the rows that share a packed panel


def block_loops(block: Block) -> tirx.Stmt:
    writer, product, sums = Writer(block), block.product, block.reduction
    is_large = block.steps >= WORTH_THREADS
    if (
        is_large
        and product
        and size(product.rows) >= _ROWS - 1
        and size(product.cols) >= _COLS // 4
        and _is_real(block)
    ):
        _packed_product(writer, product)
    elif sums and sums.reads_along_rows and size(sums.axes[-1:]) >= 2 * _LANES:
        with _shared_out(writer, block.axes, is_large) as at:
            _in_lanes(writer, at)
    elif sums and is_large and size(block.axes[-1:]) >= _LANES // 2:
        _in_strips(writer)
    else:
        outer = block.axes[:-1] if size(block.axes[:-1]) > 1 else block.axes
        with _shared_out(writer, outer, is_large) as at, writer.nest(block.axes[len(outer) :]) as last:
            writer.element(at + last)
    return writer.body()


def parallel_loops(axes: Sequence[Axis], body: tirx.Stmt) -> tirx.Stmt:
    writer = Writer(None, axes)
    with _shared_out(writer, axes, True) as at:
        writer.add(substitute(body, at))
    return writer.body()


def _is_real(block: Block) -> bool:
    return is_float(dtype_of(block.output)) and block.guard is None


@contextmanager
def _shared_out(writer: Writer, axes: Sequence[Axis], is_large: bool) -> Iterator[Bindings]:
    if is_large and axes:
        with writer.over(writer.count(axes), tirx.ForKind.PARALLEL) as flat:
            yield writer.point(axes, flat)
    else:
        with writer.nest(axes) as at:
            yield at


def _in_lanes(writer: Writer, at: Bindings) -> None:
    *outer, last = writer.sums.axes
    sums, depth = writer.accumulators(_LANES), writer.count([last])
    with writer.nest(outer) as term:
        with writer.over(depth // _LANES) as step, writer.over(_LANES) as lane:
            writer.step(sums, lane, [*at, *term, (last.var, step * _LANES + lane)])
        with writer.over(depth % _LANES) as lane:
            writer.step(sums, lane, [*at, *term, (last.var, depth // _LANES * _LANES + lane)])
    with writer.over(_LANES - 1) as lane:
        writer.combine(sums, 0, sums[lane + 1])
    writer.finish(at, sums[0])


def _in_strips(writer: Writer) -> None:
    *outer, last = writer.block.axes
    strips = writer.tiles([last], _STRIP)
    with writer.over(writer.count(outer) * strips, tirx.ForKind.PARALLEL) as task:
        at, start = writer.point(outer, task // strips), task % strips * _STRIP
        sums, width = writer.accumulators(_STRIP), tirx.min(writer.count([last]) - start, writer.index(_STRIP))
        with writer.nest(writer.sums.axes) as term, writer.over(width) as i:
            writer.step(sums, i, [*at, *term, (last.var, start + i)])
        with writer.over(width) as i:
            writer.finish([*at, (last.var, start + i)], sums[i])


def _packed_product(writer: Writer, product: Product) -> None:
    """Some columns of the right factor are copied side by side, and then a few rows at a time pass over them."""
    left, right, batch, rows, cols = product
    terms, height, width = writer.sums.axes, writer.count(rows), writer.count(cols)
    bands, panels = writer.tiles(rows, _BAND), writer.tiles(cols, _COLS)

    @contextmanager
    def each_term() -> Iterator[tuple[Bindings, Expr]]:
        with writer.nest(terms) as term:
            flat = writer.index(0)
            for axis, (_, value) in zip(terms, term, strict=True):
                flat = flat * writer.index(axis.extent) + value
            yield term, flat * _COLS

    with (
        writer.over(writer.count(batch) * bands * panels, tirx.ForKind.PARALLEL) as task,
        writer.temporary("panel", writer.count(terms) * _COLS) as panel,
    ):
        at = writer.point(batch, task // (bands * panels))
        band, start = task // panels % bands * _BAND, task % panels * _COLS
        with writer.over(_COLS) as j:  # past the last row or column, that one is computed again
            col = writer.point(cols, writer.let("col", tirx.min(start + j, width - 1)))
            with each_term() as (term, k):
                writer.store(panel, k + j, substitute(right, at + col + term))
        with writer.over((tirx.min(height - band, writer.index(_BAND)) + (_ROWS - 1)) // _ROWS) as group:
            top, sums = band + group * _ROWS, writer.accumulators(_ROWS * _COLS)
            own = [writer.point(rows, writer.let("row", tirx.min(top + i, height - 1))) for i in range(_ROWS)]
            with each_term() as (term, k):
                for i, row in enumerate(own):
                    factor = writer.let("factor", substitute(left, at + row + term))
                    with writer.over(_COLS, tirx.ForKind.VECTORIZED) as j:
                        writer.combine(sums, i * _COLS + j, factor * panel[k + j])
            with (
                writer.over(tirx.min(height - top, writer.index(_ROWS))) as i,
                writer.over(tirx.min(width - start, writer.index(_COLS))) as j,
            ):
                writer.finish(at + writer.point(rows, top + i) + writer.point(cols, start + j), sums[i * _COLS + j])
