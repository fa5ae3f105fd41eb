"""The grouped GEMM of experts: each CTA takes one block of the rows that chose the same weights."""

from dataclasses import replace

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ...codegen.cta import Cta
from ...codegen.emit import equal
from ...codegen.host import Host
from ...codegen.sm90.epilogue import Epilogue
from ...codegen.sm90.exchanges import Weigh
from ...codegen.sm90.gathers import Gathered
from ...codegen.sm90.mainloop import Accumulator
from ...codegen.sm90.resources import Footprint
from ...codegen.sm90.roles import Consumers
from ...codegen.sm90.routing import Routing
from ...codegen.sm90.tile_schedulers import TileScheduler, WorkTile
from ...ir.expressions import cast
from ...ir.loops import Buffer, Expr
from ...ir.operands import Matrix, Window
from ...ir.patches import Patches
from ...ir.stages import Contraction, Store
from ..plan import GemmPlan
from .output import Output


class ExpertBlocks(TileScheduler):
    """The columns go fastest, so that a block's rows and its expert's weights stay in L2 until they are done with."""

    holds_registers = True

    def __init__(self, routing: Routing, plan: GemmPlan, size: Footprint, is_settled: bool) -> None:
        """`is_settled` says that a launch before has waited for the routing."""
        self.routing, self.plan, self.turns = routing, plan, plan.turns
        self.grid = {"block": routing.blocks(plan.rows), "split": 1, "col": size.col_clusters}
        self._is_early = is_settled and routing.can_read_early

    def start(self, cta: Cta) -> None:
        self._block = cta.registers("block", 3, "int32")
        self.first, self.count, self.group = (self._block[i] for i in range(3))
        cta.in_grid |= {"row": 0, "batch": tirx.min(self.group, self.routing.routes.count - 1)}

    def locate(self, cta: Cta) -> None:
        if not self._is_early:
            cta.wait_for_previous_launch()
        for i, value in enumerate(self.routing.block(cta, self.plan.rows, cta.in_grid["block"])):
            cta.store(self._block, i, value)
        with cta.when(equal(self.count, 0)):
            cta.do(T.thread_return())

    def work_tile(self, cta: Cta, turn: Expr) -> WorkTile:
        return replace(super().work_tile(cta, turn), window=Window(self.first, self.count))

    def has_rows(self, consumers: Consumers) -> Expr | bool:
        return consumers.warps == 4 or consumers.first_mma_row < consumers.cta.uniform("count", self.count)

    def gathered(self, host: Host, x: Matrix | Patches) -> Gathered:
        if isinstance(x, Matrix):
            row, col = tvm.ir.Var("row", "int32"), tvm.ir.Var("col", "int32")
            x = Patches(x.buffer, x.rows, x.cols, x.index(0, row, col), tirx.const(True), row, col)
        return Gathered(x, host.array_of(x.buffer), self.row_of)

    def row_of(self, in_tile: Expr, zero: Expr) -> Expr:
        return self.if_real(in_tile, self.routing.row_at(self.first + in_tile, zero))

    def if_real(self, in_tile: Expr, row: Expr) -> Expr:
        """One past the last row, where the block has fewer."""
        return tirx.max(row, tirx.Select(in_tile < self.count, cast("int32", 0), cast("int32", self.routing.rows)))


class GroupedOutput(Output):
    """With `is_sorted` the rows are stored in their sorted order, from which TMA can load an expert's."""

    def __init__(self, host: Host, stage: Contraction, plan: GemmPlan, blocks: ExpertBlocks, is_sorted: bool) -> None:
        super().__init__(host, stage, plan)
        self._blocks, self._is_sorted = blocks, is_sorted

    def warm(self, sums: Accumulator, row: Expr, col: Expr) -> None:
        cta, blocks = self._consumers.cta, self._blocks
        self._rows, zero = cta.registers("rows", 4, "int32"), cta.zero_after_wait()
        for half in range(2):
            cta.store(self._rows, half, blocks.row_of(own := self._consumers.row + 8 * half, zero))
            cta.store(
                self._rows, 2 + half, blocks.if_real(own, blocks.first + own) if self._is_sorted else self._rows[half]
            )
        super().warm(sums, row, col)

    def write(
        self,
        sums: Accumulator,
        row: Expr,
        col: Expr,
        use: Expr = 0,
        window: Window | None = None,
        weigh: Weigh | None = None,
    ) -> None:
        with self._consumers.cta.when(equal(self._blocks.group, self._blocks.routing.routes.count)):
            sums.clear(self._consumers.cta)
        super().write(sums, row, col, use)

    def _epilogue(self, store: Store) -> Epilogue:
        return _ByRows(self._host, self._consumers, self._stage, store, self._rows)


class _ByRows(Epilogue):
    def __init__(self, host: Host, consumers: Consumers, stage: Contraction, store: Store, rows: Buffer) -> None:
        super().__init__(host, consumers, stage, store)
        self._own = rows

    def _rows(self, first: Expr, half: Expr) -> tuple[Expr, Expr]:
        return self._own[half], self._own[2 + half]
