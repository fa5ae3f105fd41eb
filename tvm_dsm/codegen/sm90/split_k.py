"""Split-K between clusters."""

from tvm.script import tirx as T

from ...ir.arithmetic import ceil_div, round_up
from ...ir.loops import Expr
from ...ir.stages import Contraction
from ..cta import TILE_ALIGNMENT
from ..emit import all_of, equal, tiles_of, u32
from ..host import Host
from .copies import fill_with_zeros
from .epilogue import Epilogue
from .exchanges import ReduceScatter
from .mainloop import Accumulator
from .resources import Needs
from .roles import Consumers
from .tile_schedulers import Tiling

_ADD_IN_GLOBAL = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"
_GROUPS_PER_FINISHING_CTA = 2


class PartialSums:
    """Float32 sums that wait in global memory for the other clusters', in the accumulator's own layout."""

    @staticmethod
    def needs(plan: Tiling, branches: int, sums: int) -> Needs:
        if plan.splits == 1:
            return Needs()
        staged = round_up(ReduceScatter.share_bytes(plan.rows, plan.cols, branches, plan.reducers), TILE_ALIGNMENT)
        return Needs(shared=staged * plan.atomic, l2=4 * sums * (plan.splits + 2 if plan.atomic else 2 * plan.splits))

    def __init__(self, host: Host, stage: Contraction, plan: Tiling) -> None:
        self._host, self._stage, self._plan = host, stage, plan
        self._row_tiles, self._groups = ceil_div(stage.rows, plan.rows), ceil_div(stage.cols, 8)
        self._copies = 1 if plan.atomic else plan.splits
        quads = self._copies * self._row_tiles * len(stage.weights) * self._groups * 2 * plan.rows
        self._array = host.scratch("partial sums", 4 * quads, "float32")
        if plan.atomic:
            fill_with_zeros(host, self._array)

    def _address(self, copy: Expr, row_tile: Expr, branch: int, group: Expr, thread: Expr) -> Expr:
        slot = ((copy * self._row_tiles + row_tile) * len(self._stage.weights) + branch) * self._groups + group
        return T.address_of(self._array[(slot * 2 * self._plan.rows + thread) * 4])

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

    def finish(self) -> None:
        """A launch that adds the copies in order and applies the epilogue."""
        run, rows, branches = _GROUPS_PER_FINISHING_CTA, self._plan.rows, len(self._stage.weights)
        grid = {"row": tiles_of(self._stage.live_rows, rows), "run": ceil_div(self._groups, run)}
        with self._host.launch("split_k_sum", grid, {}, 2 * rows) as cta:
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
            for store in self._stage.stores:
                Epilogue(self._host, consumers, self._stage, store).store(
                    sums, cta.in_grid["row"] * rows, first * 8, run
                )
