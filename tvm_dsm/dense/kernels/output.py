"""Takes a CTA's partial sums to the output: through the cluster, between clusters, and the epilogue."""

from dataclasses import replace

import tvm
from tvm.script import tirx as T

from ...codegen.emit import all_of, equal, tiles_of, u32
from ...codegen.host import Host
from ...codegen.sm90.copies import fill_with_zeros
from ...codegen.sm90.epilogue import Epilogue
from ...codegen.sm90.exchanges import ReduceScatter
from ...codegen.sm90.mainloop import Accumulator
from ...codegen.sm90.pipeline import Pipeline
from ...codegen.sm90.resources import Footprint
from ...codegen.sm90.roles import Consumers
from ...codegen.sm90.staging import PANEL, Staging
from ...ir.arithmetic import ceil_div
from ...ir.loops import Expr, find
from ...ir.operands import Matrix, Window
from ...ir.stages import Stage
from ..footprint import share_bytes
from ..plan import FusedPlan, GemmPlan

_ADD_IN_GLOBAL = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"
_GROUPS_PER_FINISHING_CTA = 2


class PartialSums:
    """Float32 sums that wait in global memory for the other clusters', in the accumulator's own layout."""

    def __init__(self, host: Host, stage: Stage, plan: GemmPlan | FusedPlan) -> None:
        self._host, self._stage, self._plan = host, stage, plan
        self._row_tiles, self._groups = ceil_div(stage.rows, plan.rows), ceil_div(stage.cols, 8)
        self._copies = 1 if plan.atomic else plan.splits
        quads = self._copies * self._row_tiles * len(stage.weights) * self._groups * 2 * plan.rows
        self._array = host.scratch("partial sums", 4 * quads, "float32")
        if plan.atomic:
            fill_with_zeros(host, self._array)

    def _address(self, copy: Expr, row_tile: Expr, branch: int, group: Expr, thread: Expr) -> Expr:
        slot = ((copy * self._row_tiles + row_tile) * len(self._stage.weights) + branch) * self._groups + group
        return T.address_of(self._host.arrays[self._array][(slot * 2 * self._plan.rows + thread) * 4])

    def add(self, consumers: Consumers, sums: Accumulator, at: tuple[Expr, Expr], groups: Expr, staging: Expr) -> None:
        cta, row_tile = consumers.cta, at[0] // self._plan.rows
        for branch in range(sums.branches):
            with cta.loop("group", sums.groups, unroll=True) as g:
                group = at[1] // 8 + g
                with cta.when(all_of(g < groups, row_tile < self._row_tiles, group < self._groups)):
                    copy = 0 if self._plan.atomic else cta.in_grid["split"]
                    address = self._address(copy, row_tile, branch, group, cta.thread)
                    if not self._plan.atomic:
                        cta.ptx("st.global.v4.f32", address, *sums.quad(g, branch))
                    else:
                        staged = u32(staging + ((branch * sums.groups + g) * consumers.holders + cta.thread) * 16)
                        cta.ptx("st.shared.v4.f32", staged, *sums.quad(g, branch))
                        cta.ptx("fence.proxy.async.shared::cta")
                        cta.sync_warp()
                        with cta.when(equal(cta.lane, 0)):
                            cta.ptx(_ADD_IN_GLOBAL, address, staged, u32(32 * 16))
        if self._plan.atomic:
            cta.ptx("cp.async.bulk.commit_group")
            cta.ptx("cp.async.bulk.wait_group", 0)
            cta.sync_warp()

    def finish(self, out: Matrix) -> None:
        """A launch that adds the copies in order and applies the epilogue."""
        run, rows, branches = _GROUPS_PER_FINISHING_CTA, self._plan.rows, len(self._stage.weights)
        grid = {"row": tiles_of(out.live_rows, rows), "run": ceil_div(self._groups, run)}
        with self._host.launch(grid, {}, 2 * rows) as cta:
            consumers = Consumers(cta, rows)
            cta.wait_for_previous_launch()
            cta.release_next_launch()
            sums, part = Accumulator.new(cta, "sums", run, branches), cta.registers("part", 4)
            sums.clear(cta)
            first = cta.in_grid["run"] * run
            with cta.loop("copy", self._copies, unroll=self._copies <= 16) as copy:
                for branch in range(branches):
                    for g in range(run):
                        group = T.min(first + g, self._groups - 1)
                        address = self._address(copy, cta.in_grid["row"], branch, group, cta.thread)
                        cta.ptx("ld.global.v4.f32", *(part[i] for i in range(4)), address)
                        for i, total in enumerate(sums.quad(g, branch)):
                            cta.store(sums.registers, total.indices[0], total + part[i])
            Epilogue(self._host, consumers, self._stage).store(out, sums, cta.in_grid["row"] * rows, first * 8, run)


class Output:
    """The end of a stage, for a kernel whose cluster has the axis "sum" and whose grid has "split"."""

    def __init__(self, host: Host, stage: Stage, out: Matrix, plan: GemmPlan | FusedPlan) -> None:
        self._host, self._stage, self._out, self._plan = host, stage, out, plan
        self._partials = PartialSums(host, stage, plan) if plan.splits > 1 else None
        self._scatter: ReduceScatter | None = None
        self._to_add: Expr = None
        self._staging: Staging | None = None
        self._map = host.tensor_map(out, PANEL.box, False) if plan.staging else None

    def attach(self, consumers: Consumers, footprint: Footprint, first_ring: Pipeline, uses: int = 1) -> None:
        """Takes its shared memory, for `uses` tiles."""
        self._consumers, plan, branches = consumers, self._plan, len(self._stage.weights)
        if plan.reducers > 1:
            ring = first_ring.memory if footprint.inbox_in_ring else None
            self._scatter = ReduceScatter(consumers, consumers.cta.group("sum"), plan.cols // 8, branches, uses, ring)
        if plan.atomic:
            self._to_add = consumers.cta.allocate(share_bytes(plan, branches), 16)
        if plan.staging:
            self._staging = Staging(consumers, self._map, plan.staging)

    def warm(self, sums: Accumulator, row: Expr, col: Expr) -> None:
        """Call it while the first operands are on their way, for a tile that `write` will take."""
        if not self._partials and find(self._stage.epilogue, tvm.ir.TensorLoad):
            with self._consumers.holding():
                Epilogue(self._host, self._consumers, self._stage).warm(sums, row, col)

    def write(self, sums: Accumulator, row: Expr, col: Expr, use: Expr = 0, window: Window | None = None) -> None:
        out = replace(self._out, window=window) if window else self._out
        groups: Expr = sums.groups
        with self._consumers.holding():
            if self._scatter:
                sums = self._scatter(sums, use)
                col, groups = col + 8 * self._scatter.first_group, groups - self._scatter.first_group
            if self._partials:
                self._partials.add(self._consumers, sums, (row, col), groups, self._to_add)
            else:
                Epilogue(self._host, self._consumers, self._stage).store(
                    out, sums, row, col, groups, self._staging, use
                )

    def drain(self) -> None:
        """Call it after the last tile."""
        if self._staging:
            self._staging.drain()

    def finish(self) -> None:
        """Call it after the kernel's launch."""
        if self._partials:
            self._partials.finish(self._out)
