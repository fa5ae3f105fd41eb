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
from .primitives import (
    consumer_tile_wait,
    copy_rows,
    producer_tile_notify,
)
from .transfers import MOVER_THREADS, announce_computed

EXPERT, TABLE_COLUMNS = 5, 6
"""The table of blocks has the columns of a TableMapping, and then the block's expert."""
_IN_FLIGHT = 8


@dataclass(frozen=True)
class _Blocks(AffineMapping):
    me: Expr = 0

    def rank(self, tile: Expr) -> Expr:
        return self.me

    def rows(self, tile: Expr) -> tuple[Expr, Expr]:
        return tile * self.tile_rows, tirx.const(self.tile_rows)


def sorted_blocks(order: TileOrder, me: Expr = 0) -> AffineMapping:
    """A gather signals each when its tokens are there, and a scatter when its results are."""
    operation, plan = order.operation, order.plan
    if operation.gathers:
        return _Blocks(plan.block, plan.block, 1, order.count, me)
    arrivals = plan.gemm.cluster_rows * ceil_div(operation.out_width, plan.gemm.cols) if plan.gemm else 1
    return _Blocks(plan.block, plan.block, arrivals, 2 * order.count, me)


@dataclass(frozen=True)
class Dispatch:
    """A CTA fills a block once the tiles with its tokens have come. It takes the table, and each row's token."""

    order: TileOrder

    def lower(self) -> Program:
        operation, plan = self.order.operation, self.order.plan
        count = operation.blocks(plan.block)
        table = new_buffer("blocks", [count, TABLE_COLUMNS], "int32", data_alignment=16)
        tokens = flat("tokens", count * plan.block, "int32")
        launch = KernelBuilder(operation.layout, [table, tokens], plan.movers, MOVER_THREADS, plan.pairs_movers)
        link, mapping, lanes = launch.link, TableMapping(table, plan.arrivals), min(32, launch.threads)
        with launch.each("block", count, Team(launch.cta, launch.ctas)) as block:
            consumer_tile_wait(link, mapping, block)
            first, rows = mapping.rows(block)
            with launch.each("row", rows, Team(link.team.index // lanes, launch.threads // lanes)) as row:
                warp = link.by(Team(link.team.index % lanes, lanes))
                copy_rows(warp, ("gathered", tokens[first + row], None), ("sorted", first + row, None), 1)
            producer_tile_notify(link.within_gpu(), sorted_blocks(self.order), block)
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
                    consumer_tile_wait(link.within_gpu(), sorted_blocks(order, link.rank), needed[place] + block)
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
        with launch.each("vector", count * across) as vector:
            token, col = code.let("token", first + vector // across), vector % across * width
            sums, loaded = code.registers("sums", width), code.registers("loaded", width, dtype)
            with code.loop("v", width, unroll=True) as v:
                code.store(sums, v, 0)
            with code.loop("choice", operation.top_k, unroll=operation.top_k <= _IN_FLIGHT) as choice:
                row = code.let("row", rows[token * operation.top_k + choice])
                start = code.let("start", tirx.min(row, operation.rows - 1) * across) * width + col
                with code.loop_of(tirx.ForKind.VECTORIZED, "v", width) as v:
                    code.store(loaded, v, results[start + v])
                share = code.let("share", shares[token % operation.shard * operation.top_k + choice])
                with code.loop("v", width, unroll=True) as v:
                    code.store(
                        sums,
                        v,
                        tirx.Select(row < operation.rows, sums[v] + share * cast("float32", loaded[v]), sums[v]),
                    )
            with code.loop("v", width, unroll=True) as v:
                code.store(loaded, v, sums[v])
            with code.loop_of(tirx.ForKind.VECTORIZED, "v", width) as v:
                code.store(partial, token * operation.out_width + col + v, loaded[v])


@dataclass(frozen=True)
class BlockSignal:
    """Around a CPU's product of a block: a gather's wait, or a scatter's notification."""

    order: TileOrder

    def lower(self) -> Program:
        launch = KernelBuilder(self.order.operation.layout, [block := tvm.ir.Var("block", "int32")])
        primitive = consumer_tile_wait if self.order.operation.gathers else producer_tile_notify
        primitive(launch.link, sorted_blocks(self.order, launch.link.rank), block)
        return launch.program("signal block")
