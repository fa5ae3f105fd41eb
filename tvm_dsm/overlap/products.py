"""The GPU's GEMM with a persistent tile scheduler, which takes the tiles in the order of the communication."""

from dataclasses import dataclass, replace

from tvm import tirx

from ..codegen.cta import Cta
from ..codegen.emit import all_of
from ..codegen.host import Host, Program, params_of
from ..codegen.sm90.resources import Footprint
from ..codegen.sm90.roles import Consumers
from ..codegen.sm90.tile_schedulers import TileScheduler, WorkTile
from ..dense.footprint import gemm_footprint
from ..dense.kernels.gemm import Gemm, factors, gemm_kernel
from ..dense.kernels.output import Output
from ..dense.names import kernel_name
from ..dense.plan import GemmPlan
from ..dense.recognition import read_stages
from ..ir.arithmetic import ceil_div
from ..ir.expressions import cast
from ..ir.loops import Buffer, Expr, entry
from ..ir.operands import Matrix, Window
from .dispatch import blocks_ahead, finished_blocks, sorted_blocks
from .layout import Field
from .link import Link, Team
from .plan import TileOrder
from .primitives import consumer_tile_wait, producer_tile_notify
from .routing import EXPERT, TABLE_COLUMNS
from .transfers import announce_computed


@dataclass(frozen=True)
class OverlappedGemm:
    """It takes X, the weights and Y, then the ranks' table, and for a mixture the table of blocks."""

    order: TileOrder
    leads: bool = False
    """Whether it is the launch for a scatter's first bands."""

    @property
    def gemm(self) -> GemmPlan:
        assert isinstance(self.order.plan.gemm, GemmPlan)
        return self.order.plan.lead_gemm if self.leads else self.order.plan.gemm

    @property
    def bands(self) -> range:
        operation, plan = self.order.operation, self.order.plan
        if operation.experts:
            return range(operation.blocks(plan.block))
        return range(plan.lead) if self.leads else range(plan.lead, self.order.count)

    @property
    def blocks_per_band(self) -> int:
        """A band is the rows of one signal."""
        return 1 if self.order.operation.experts else self.order.plan.tile // self.order.plan.block

    @property
    def per_band(self) -> int:
        return self.blocks_per_band * ceil_div(self.order.operation.out_width, self.gemm.cols)

    @property
    def tiles(self) -> int:
        """Each is a cluster's work for a turn."""
        return self.per_band * len(self.bands)

    @property
    def clusters(self) -> int:
        return min(self.tiles, self.order.plan.gemm_ctas // self.gemm.cluster)

    @property
    def turns(self) -> int:
        return ceil_div(self.tiles, self.clusters)

    def footprint(self) -> Footprint:
        return gemm_footprint(self.order.operation.size, replace(self.gemm, turns=self.turns))

    def lower(self) -> Program:
        operation = self.order.operation
        graph = read_stages(entry(operation.product(operation.rows)))
        (stage,), stacked = graph.contractions, operation.out_width * max(1, operation.experts)
        weights = [replace(each.parts[0], rows=stacked) for each in stage.weights]
        shapes = [(operation.rows, operation.width), *[(stacked, operation.width)] * len(weights)]
        host = Host(params_of(graph.params, graph.outputs, [*shapes, (operation.rows, operation.out_width)]))
        host.bind(graph.params, host.arrays)
        tables = [host.scratch("ranks", int(Field.PEERS) + operation.ranks, "int64")]
        if operation.experts:
            tables.append(host.scratch("blocks", operation.blocks(self.order.plan.block) * TABLE_COLUMNS, "int32"))
        scheduler = _SCHEDULERS[bool(operation.experts), operation.gathers](self, tables)
        assert isinstance(stage.x, Matrix)
        parts = Output(host, stage, self.gemm), self.gemm, self.footprint(), scheduler
        operands = factors(host, stage, stage.x, weights, self.gemm)
        gemm_kernel(host, Gemm(operands, stage.x.dtype, *parts, f"overlapped_{kernel_name([stage])}"))
        # A kernel that started early would hold SMs while it waits, which the movers may need.
        return host.program(starts_early=False)


class _InBands(TileScheduler):
    def __init__(self, product: OverlappedGemm, tables: list[Buffer]) -> None:
        self.product, self.order, self.tables, self.plan = product, product.order, tables, product.gemm
        self.grid, self.turns = {"split": 1, "cluster": product.clusters}, product.turns

    def link(self, cta: Cta) -> Link:
        return Link(self.order.operation.layout, self.tables[0], Team(), cta)

    def link_of(self, consumers: Consumers) -> Link:
        return self.link(consumers.cta).by(Team(consumers.cta.thread, consumers.holders, lambda _: consumers.sync()))

    def band(self, cta: Cta, turn: Expr) -> Expr:
        return self._block_and_col(cta, turn)[0] // self.product.blocks_per_band

    def is_real(self, cta: Cta, turn: Expr) -> Expr | bool:
        """In the last turn some clusters repeat the last tile, and store nothing."""
        is_even = self.product.tiles % self.product.clusters == 0
        return is_even or turn * self.product.clusters + cta.in_grid["cluster"] < self.product.tiles

    def rows(self, cta: Cta, band: Expr) -> tuple[Expr, Expr]:
        raise NotImplementedError

    def work_tile(self, cta: Cta, turn: Expr) -> WorkTile:
        block, col = self._block_and_col(cta, turn)
        band, within = block // self.product.blocks_per_band, block % self.product.blocks_per_band
        row = (within * self.plan.cluster_rows + cta.in_cluster["row"]) * self.plan.rows
        (first, count), is_real = self.rows(cta, band), self.is_real(cta, turn)
        if self.product.gemm.staging:  # all tiles are whole, and one that is repeated stores the same values again
            return WorkTile(first + row, col * self.plan.cols)
        window = Window(
            first, count if is_real is True else tirx.Select(is_real, cast("int32", count), cast("int32", 0))
        )
        return WorkTile(row, col * self.plan.cols, window)

    def _block_and_col(self, cta: Cta, turn: Expr) -> tuple[Expr, Expr]:
        """Within a run of bands the rows go fastest, so that its weights are read once."""
        product = self.product
        tile = tirx.min(turn * product.clusters + cta.in_grid["cluster"], product.tiles - 1)
        tile += product.bands.start * product.per_band
        length = cta.let("run_length", self.order.run_length(tile // product.per_band))
        first = cta.let("first_band", tirx.truncdiv(tile // product.per_band, length) * length)
        within, blocks = tile - first * product.per_band, length * product.blocks_per_band
        return first * product.blocks_per_band + tirx.truncmod(within, blocks), tirx.truncdiv(within, blocks)


class _Gather(_InBands):
    """Our own rows come first, since they are there."""

    waits = True

    def rows(self, cta: Cta, band: Expr) -> tuple[Expr, Expr]:
        return self.order.arrived(self.link(cta).rank).rows((band + self.order.remote) % self.order.count)

    def before_loads(self, cta: Cta, turn: Expr) -> None:
        place, link = self.band(cta, turn) - self.order.per_shard, self.link(cta)
        with cta.when(place >= 0):
            consumer_tile_wait(link, self.order.arrived(link.rank), place)
            cta.ptx("fence.proxy.async.global")  # TMA is not ordered by the wait alone


class _Scatter(_InBands):
    def rows(self, cta: Cta, band: Expr) -> tuple[Expr, Expr]:
        return self.order.shards.rows(self.order.tile(self.order.receiver(self.link(cta).rank, band), band))

    def after_stores(self, consumers: Consumers, turn: Expr) -> None:
        cta, band, link = consumers.cta, self.band(consumers.cta, turn), self.link_of(consumers)
        with consumers.holding(), cta.when(all_of(self.is_real(cta, turn), band < self.order.remote)):
            announce_computed(link, self.order, band, self.product.leads)


class _Mixture(_InBands):
    waits = True

    def rows(self, cta: Cta, band: Expr) -> tuple[Expr, Expr]:
        return sorted_blocks(self.order).rows(band)

    def work_tile(self, cta: Cta, turn: Expr) -> WorkTile:
        expert = self.tables[1][self.band(cta, turn) * TABLE_COLUMNS + EXPERT]
        return replace(super().work_tile(cta, turn), weights_offset=expert * self.order.operation.out_width)

    def before_loads(self, cta: Cta, turn: Expr) -> None:
        link, block, ahead = self.link(cta), self.band(cta, turn), blocks_ahead(self.order)
        with cta.when(not ahead or block >= ahead):
            consumer_tile_wait(link.within_gpu(), sorted_blocks(self.order, link.rank), block)
            cta.ptx("fence.proxy.async.global")


class _ScatteredMixture(_Mixture):
    def after_stores(self, consumers: Consumers, turn: Expr) -> None:
        cta, link = consumers.cta, self.link_of(consumers).within_gpu()
        with consumers.holding(), cta.when(self.is_real(cta, turn)):
            producer_tile_notify(link, finished_blocks(self.order), self.band(cta, turn))


_SCHEDULERS: dict[tuple[bool, bool], type[_InBands]] = {
    (False, True): _Gather,
    (False, False): _Scatter,
    (True, True): _Mixture,
    (True, False): _ScatteredMixture,
}
"""By whether it has experts, and whether it gathers."""
