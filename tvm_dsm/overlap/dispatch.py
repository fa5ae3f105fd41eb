"""The kernels that a mixture of experts adds: they sort the tokens as those arrive, and add up their results."""

from dataclasses import dataclass

import tvm
from tvm import tirx

from ..codegen.emit import new_buffer
from ..codegen.host import Program
from ..ir.arithmetic import ceil_div
from ..ir.expressions import cast, numpy_dtype
from ..ir.loops import Buffer, Expr
from .instructions import array_at
from .kernels import KernelBuilder, flat
from .layout import VECTOR
from .link import Team
from .mappings import AffineMapping, TableMapping
from .plan import TileOrder
from .primitives import consumer_tile_wait, copy_between, producer_tile_notify
from .routing import TABLE_COLUMNS
from .transfers import MOVER_THREADS, announce_computed

_IN_FLIGHT = 8
_AT_ONCE = 2  # vectors of a result that a thread adds up


@dataclass(frozen=True)
class _Blocks(AffineMapping):
    me: Expr = 0

    def rank(self, tile: Expr) -> Expr:
        return self.me

    def rows(self, tile: Expr) -> tuple[Expr, Expr]:
        return tile * self.tile_rows, tirx.const(self.tile_rows)


def sorted_blocks(order: TileOrder, me: Expr = 0) -> AffineMapping:
    """Each is signalled when its rows are in the sorted matrix."""
    return _Blocks(order.plan.block, order.plan.block, 1, 2 * order.count, me)


def finished_blocks(order: TileOrder, me: Expr = 0) -> AffineMapping:
    """A scatter signals each when its results are there."""
    operation, plan = order.operation, order.plan
    arrivals = plan.gemm.cluster_rows * ceil_div(operation.out_width, plan.gemm.cols) if plan.gemm else 1
    return _Blocks(plan.block, plan.block, arrivals, 2 * order.count + operation.blocks(plan.block), me)


def blocks_ahead(order: TileOrder) -> int:
    """Those that a scatter sorts before its product starts: two waves', while `Dispatch` gets going."""
    operation, plan = order.operation, order.plan
    count = 0 if operation.gathers else operation.blocks(plan.block)
    if not plan.gemm:
        return count
    return min(count, ceil_div(2 * plan.gemm_ctas, finished_blocks(order).arrivals))


@dataclass(frozen=True)
class Dispatch:
    """A CTA fills a block, in a gather once the tiles with its tokens have come.

    It takes the table of blocks, each sorted row's source, and the address of the matrix that has those.
    """

    order: TileOrder

    def lower(self) -> Program:
        operation, plan, ahead = self.order.operation, self.order.plan, blocks_ahead(self.order)
        count, row_bytes = operation.blocks(plan.block), operation.layout.region("sorted")[0].row_bytes
        table = new_buffer("blocks", [count, TABLE_COLUMNS], "int32", data_alignment=16)
        sources = flat("sources", count * plan.block, "int32")
        x = tvm.ir.Var("x", "int64")
        launch = KernelBuilder(operation.layout, [table, sources, x], plan.movers, MOVER_THREADS, plan.pairs_movers)
        link, mapping, lanes = launch.link, TableMapping(table, plan.arrivals), min(32, launch.threads)
        with launch.each("block", count - ahead, Team(launch.cta, launch.ctas)) as block:
            if operation.gathers:
                consumer_tile_wait(link, mapping, block)
            first, rows = mapping.rows(ahead + block)
            with launch.each("row", rows, Team(link.team.index // lanes, launch.threads // lanes)) as row:
                warp, origin = link.by(Team(link.team.index % lanes, lanes)), cast("int64", sources[first + row])
                copy_between(warp, x + origin * row_bytes, link.row_address("sorted", first + row), 1, row_bytes)
            producer_tile_notify(link.within_gpu(), sorted_blocks(self.order), ahead + block)
        return launch.program("dispatch tokens")


@dataclass(frozen=True)
class Combine:
    """Adds up each token's results by their shares, tile by tile, as the blocks with those results are done.

    It takes the sorted row of each choice, and for each place the number of blocks that the places before it need.
    """

    order: TileOrder
    is_own: bool
    """Whether it takes this rank's tiles, after the product and on its SMs, or the others' beside it."""

    def lower(self) -> Program:
        order, operation = self.order, self.order.operation
        tables = [flat("rows", operation.tokens * operation.top_k, "int32"), flat("needed", order.count + 1, "int32")]
        ctas = order.plan.gemm_ctas if self.is_own else order.plan.movers
        launch = KernelBuilder(operation.layout, tables, ctas, MOVER_THREADS, order.plan.pairs_movers)
        code, link, (rows, needed) = launch.code, launch.link, tables
        places = (order.per_shard, order.remote) if self.is_own else (order.remote, 0)
        with code.loop_of(tirx.ForKind.SERIAL, "place", *places) as place:
            if not self.is_own:
                with code.loop_of(tirx.ForKind.SERIAL, "block", needed[place + 1] - needed[place]) as block:
                    consumer_tile_wait(link.within_gpu(), finished_blocks(order, link.rank), needed[place] + block)
            self._add_up(launch, rows, order.receiver(link.rank, place), place)
            if not self.is_own:
                announce_computed(link, order, place)
        return launch.program("combine experts")

    def _add_up(self, launch: KernelBuilder, rows: Buffer, owner: Expr, place: Expr) -> None:
        operation, code, link = self.order.operation, launch.code, launch.link
        dtype, width = operation.dtype, VECTOR // numpy_dtype(operation.dtype).itemsize
        results, partial = (array_at(code, link.row_address(name, 0), dtype) for name in ("results", "partial"))
        shares = array_at(code, link.row_address("routing", 2 * owner + 1), "float32")
        (first, count), across = self.order.shards.rows(self.order.tile(owner, place)), operation.out_width // width
        apart = ceil_div(across, _AT_ONCE)
        with launch.each("vector", count * apart) as vector:
            token = code.let("token", first + vector // apart)
            cols = [code.let("col", tirx.min(vector % apart + n * apart, across - 1)) * width for n in range(_AT_ONCE)]
            sums, loaded = code.registers("sums", held := _AT_ONCE * width), code.registers("loaded", held, dtype)
            with code.loop("v", held, unroll=True) as v:
                code.store(sums, v, 0)
            with code.loop("choice", operation.top_k, unroll=operation.top_k <= _IN_FLIGHT) as choice:
                row = code.let("row", rows[token * operation.top_k + choice])
                start = code.let("start", tirx.min(row, operation.rows - 1) * across) * width
                for n, col in enumerate(cols):
                    with code.loop_of(tirx.ForKind.VECTORIZED, "v", width) as v:
                        code.store(loaded, n * width + v, results[start + col + v])
                share = code.let("share", shares[token % operation.shard * operation.top_k + choice])
                with code.loop("v", held, unroll=True) as v:
                    more = sums[v] + share * cast("float32", loaded[v])
                    code.store(sums, v, tirx.Select(row < operation.rows, more, sums[v]))
            with code.loop("v", held, unroll=True) as v:
                code.store(loaded, v, sums[v])
            for n, col in enumerate(cols):
                with code.loop_of(tirx.ForKind.VECTORIZED, "v", width) as v:
                    code.store(partial, token * operation.out_width + col + v, loaded[n * width + v])


@dataclass(frozen=True)
class BlockSignal:
    """Around a CPU's product of a block: a gather's wait, or a scatter's notification."""

    order: TileOrder

    def lower(self) -> Program:
        launch = KernelBuilder(self.order.operation.layout, [block := tvm.ir.Var("block", "int32")])
        if self.order.operation.gathers:
            consumer_tile_wait(launch.link, sorted_blocks(self.order, launch.link.rank), block)
        else:
            producer_tile_notify(launch.link, finished_blocks(self.order), block)
        return launch.program("signal block")
