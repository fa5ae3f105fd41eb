"""The kernels that a mixture of experts adds: they share the routing, and sort the tokens as they arrive."""

from dataclasses import dataclass

import tvm
from tvm import tirx

from ..codegen.emit import new_buffer
from ..codegen.host import Program
from ..ir.loops import Expr
from .kernels import KernelBuilder, flat
from .layout import WorkspaceLayout
from .link import Team
from .mappings import AffineMapping, TableMapping
from .plan import TileOrder
from .primitives import (
    consumer_tile_wait,
    copy_rows,
    peer_tile_notify,
    peer_tile_wait,
    producer_tile_notify,
    tile_push_data,
)
from .transfers import MOVER_THREADS

EXPERT, TABLE_COLUMNS = 5, 6
"""The table of blocks has the columns of a TableMapping, and then the block's expert."""


@dataclass(frozen=True)
class _Blocks(AffineMapping):
    me: Expr = 0

    def rank(self, tile: Expr) -> Expr:
        return self.me

    def rows(self, tile: Expr) -> tuple[Expr, Expr]:
        return tile * self.tile_rows, tirx.const(self.tile_rows)


def sorted_blocks(order: TileOrder, me: Expr = 0) -> AffineMapping:
    """The blocks of the matrix "sorted", whose channels come after the gather's."""
    return _Blocks(order.plan.block, order.plan.block, 1, order.count, me)


@dataclass(frozen=True)
class ShareRouting:
    layout: WorkspaceLayout

    def lower(self) -> Program:
        launch = KernelBuilder(self.layout, threads=256)
        link, ranks = launch.link, self.layout.ranks
        with launch.code.loop_of(tirx.ForKind.SERIAL, "hop", ranks - 1, 1) as hop:
            tile_push_data(link, AffineMapping(1, 1), link.rank, "routing", "routing", (link.rank + hop) % ranks)
            peer_tile_notify(link, 0, (link.rank + hop) % ranks)
        with launch.code.loop_of(tirx.ForKind.SERIAL, "hop", ranks - 1, 1) as hop:
            peer_tile_wait(link, 0, (link.rank + hop) % ranks)
        return launch.program("share routing")


@dataclass(frozen=True)
class Dispatch:
    """A CTA fills a block once the tiles with its tokens have come. It takes the table, and each row's token."""

    order: TileOrder

    def lower(self) -> Program:
        operation, plan = self.order.operation, self.order.plan
        count = operation.blocks(plan.block)
        table = new_buffer("blocks", [count, TABLE_COLUMNS], "int32", data_alignment=16)
        tokens = flat("tokens", count * plan.block, "int32")
        launch = KernelBuilder(operation.layout, [table, tokens], plan.movers, MOVER_THREADS)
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
class AwaitBlock:
    order: TileOrder

    def lower(self) -> Program:
        launch = KernelBuilder(self.order.operation.layout, [block := tvm.ir.Var("block", "int32")])
        consumer_tile_wait(launch.link, sorted_blocks(self.order, launch.link.rank), block)
        return launch.program("await block")
