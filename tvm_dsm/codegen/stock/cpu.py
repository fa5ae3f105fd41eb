"""Loops for a CPU. Threads share each large step, and sums advance side by side so that they can use vectors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from ...ir.expressions import bytes_of, dtype_of, is_float, substitute
from ...ir.loops import Expr
from .blocks import Axis, Bindings, Block, Product, size
from .writer import Writer

WORTH_THREADS = 1 << 15  # steps
_LANES, _STRIP = 16, 256  # sums of one output, and of neighbouring outputs
_ROWS = 6  # of a product's tile, whose 12 vectors leave 4 registers on the poorest CPUs
_BAND, _DEPTH = 504, 256  # the rows that share a packed panel, and its terms
_FEWEST = 3  # rows and columns that are worth a tile


class _CpuWriter(Writer):
    private = "global"  # TVM takes a local array from the heap, and keeps a small global one on the stack


def block_loops(block: Block, vector_bytes: int) -> tirx.Stmt:
    writer, product, sums = _CpuWriter(block), block.product, block.reduction
    is_large = block.steps >= WORTH_THREADS
    if is_large and product and min(size(product.rows), size(product.cols)) >= _FEWEST and _is_real(block):
        _packed_product(writer, product, vector_bytes // bytes_of(dtype_of(writer.sums.result)))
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
    writer = _CpuWriter(None, axes)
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


def _packed_product(writer: Writer, product: Product, lanes: int) -> None:
    """Some columns of the right factor are copied side by side, and then a few rows at a time pass over them."""
    left, right, batch, rows, cols = product
    (outer, *inner), height, width = writer.sums.axes, writer.count(rows), writer.count(cols)
    down, across = min(_ROWS, size(rows)), lanes * (1 + (size(cols) > lanes))
    bands, panels, depth = writer.tiles(rows, _BAND), writer.tiles(cols, across), max(1, _DEPTH // size(inner))

    @contextmanager
    def each_term() -> Iterator[tuple[Bindings, Expr]]:
        with (
            writer.over(tirx.min(writer.count([outer]) - first, writer.index(depth))) as flat,
            writer.nest(inner) as term,
        ):
            whole = [(outer.var, first + flat), *term]
            for axis, (_, value) in zip(inner, term, strict=True):
                flat = flat * writer.index(axis.extent) + value
            yield whole, flat * across

    with (
        writer.over(writer.count(batch) * bands * panels, tirx.ForKind.PARALLEL) as task,
        writer.temporary("panel", writer.count(inner) * depth * across) as panel,
    ):
        at = writer.point(batch, task // (bands * panels))
        band, start = writer.let("band", task // panels % bands * _BAND), writer.let("start", task % panels * across)
        count = writer.let("count", tirx.min(height - band, writer.index(_BAND)))
        groups, totals = (count + (down - 1)) // down, writer.array("totals", (_BAND + down) * across, writer.private)
        with writer.over(groups * down * across) as i:
            writer.store(totals, i, writer.sums.identity)
        with writer.over(writer.tiles([outer], depth)) as chunk:
            first = chunk * depth
            with writer.over(across) as j:  # past the last row or column, that one is computed again
                col = writer.point(cols, writer.let("col", tirx.min(start + j, width - 1)))
                with each_term() as (term, k):
                    writer.store(panel, k + j, substitute(right, at + col + term))
            with writer.over(groups) as group:
                # Only constants index these, so they are registers whatever LLVM thinks that other arrays overlap.
                sums = [writer.array("sums", across, writer.private) for _ in range(down)]
                for each in sums:
                    with writer.over(across, tirx.ForKind.VECTORIZED) as j:
                        writer.store(each, j, writer.sums.identity)
                places = (tirx.min(band + group * down + i, height - 1) for i in range(down))
                own = [writer.point(rows, writer.let("row", each)) for each in places]
                with each_term() as (term, k):
                    for each, row in zip(sums, own, strict=True):
                        factor = writer.let("factor", substitute(left, at + row + term))
                        with writer.over(across, tirx.ForKind.VECTORIZED) as j:
                            writer.combine(each, j, factor * panel[k + j])
                for i, each in enumerate(sums):
                    with writer.over(across, tirx.ForKind.VECTORIZED) as j:
                        writer.combine(totals, (group * down + i) * across + j, each[j])
        with writer.over(count) as i, writer.over(tirx.min(width - start, writer.index(across))) as j:
            writer.finish(at + writer.point(rows, band + i) + writer.point(cols, start + j), totals[i * across + j])
