"""Takes a CTA's partial sums to the output: through the cluster, between clusters, and the epilogue."""

from dataclasses import replace

import tvm

from ...codegen.emit import all_of
from ...codegen.host import Host
from ...codegen.sm90.epilogue import Epilogue
from ...codegen.sm90.exchanges import ReduceScatter, Weigh
from ...codegen.sm90.mainloop import Accumulator
from ...codegen.sm90.pipeline import Pipeline
from ...codegen.sm90.resources import Footprint
from ...codegen.sm90.roles import Consumers
from ...codegen.sm90.split_k import PartialSums
from ...codegen.sm90.staging import PANEL, Staging
from ...ir.loops import Expr, find
from ...ir.operands import Matrix, Window
from ...ir.stages import Contraction, Store, head_unit
from ..plan import FusedPlan, GemmPlan


class Output:
    """The end of a stage, for a kernel whose cluster has the axis "sum" and whose grid has "split"."""

    def __init__(self, host: Host, stage: Contraction, plan: GemmPlan | FusedPlan) -> None:
        self._host, self._stage, self._plan = host, stage, plan
        self._partials = PartialSums(host, stage, plan) if plan.splits > 1 else None
        self._scatter: ReduceScatter | None = None
        self._to_add: Expr = None
        self._staging: Staging | None = None
        out = stage.stores[0].to
        self._map = host.tensor_map(out, PANEL.box, False) if plan.staging and isinstance(out, Matrix) else None

    def attach(self, consumers: Consumers, footprint: Footprint, first_ring: Pipeline, uses: int = 1) -> None:
        """Takes its shared memory, for `uses` tiles."""
        self._consumers, plan, branches = consumers, self._plan, len(self._stage.weights)
        if plan.reducers > 1:
            ring = first_ring.memory if footprint.inbox_in_ring else None
            group, head = consumers.cta.group("sum"), head_unit(self._stage.stores)
            self._scatter = ReduceScatter(consumers, group, plan.cols // 8, branches, uses, ring, head)
        if plan.atomic:
            self._to_add = consumers.cta.allocate(
                ReduceScatter.share_bytes(plan.rows, plan.cols, branches, plan.reducers), 16
            )
        if plan.staging:
            self._staging = Staging(consumers, self._map, plan.staging)

    def warm(self, sums: Accumulator, row: Expr, col: Expr) -> None:
        """Call it while the first operands are on their way, for a tile that `write` will take."""
        for store in self._stage.stores:
            if not self._partials and find(store.values, tvm.ir.TensorLoad):
                with self._consumers.holding(), self._consumers.cta.when(self._meets(store, sums, col)):
                    self._epilogue(store).warm(sums, row, col)

    def write(
        self,
        sums: Accumulator,
        row: Expr,
        col: Expr,
        use: Expr = 0,
        window: Window | None = None,
        weigh: Weigh | None = None,
    ) -> None:
        groups: Expr = sums.groups
        with self._consumers.holding():
            if self._scatter:
                sums = self._scatter(sums, use, weigh)
                col, groups = col + 8 * self._scatter.first_group, groups - self._scatter.first_group
            if self._partials:
                self._partials.add(self._consumers, sums, (row, col), groups, self._to_add)
                return
            for store in self._stage.stores:
                if window and isinstance(store.to, Matrix):
                    store = replace(store, to=replace(store.to, window=window))
                has_share = not (self._scatter and store.heads.taken) or groups > 0
                with self._consumers.cta.when(all_of(has_share, self._meets(store, sums, col))):
                    self._epilogue(store).store(sums, row, col, groups, self._staging, use)

    def _epilogue(self, store: Store) -> Epilogue:
        return Epilogue(self._host, self._consumers, self._stage, store)

    def _meets(self, store: Store, sums: Accumulator, col: Expr) -> Expr | bool:
        """Whether the tile has any of this result's columns."""
        end = store.first_col + store.to.cols
        return all_of(
            not store.first_col or col + 8 * sums.groups > store.first_col, end == self._stage.cols or col < end
        )

    def drain(self) -> None:
        """Call it after the last tile."""
        if self._staging:
            self._staging.drain()

    def finish(self) -> None:
        """Call it after the kernel's launch."""
        if self._partials:
            self._partials.finish()
