"""The kernel of a row program: a cluster for each row, which joins its reductions through DSM."""

import math
from collections.abc import Callable

from tvm import tirx

from ...codegen.cta import Cta
from ...codegen.elementwise import in_float32
from ...codegen.emit import all_of, equal, u32
from ...codegen.host import Host, Program
from ...ir.arithmetic import ceil_div
from ...ir.expressions import cast, flat_index, substitute
from ...ir.loops import Buffer, Expr, contains
from ..rows import RowProgram, Step

_SEND = "st_async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32"
_IDENTITIES = {tirx.Add: 0.0, tirx.Max: -math.inf, tirx.Min: math.inf}


def lower_rows(program: RowProgram) -> Program:
    host = Host(program.graph)
    with host.launch({"row": program.rows}, {"part": program.cluster}, program.threads) as cta:
        joins = {step: _Join(cta, program.threads // 32) for step in program.steps if step.combine}
        cta.start()
        cta.wait_for_previous_launch()
        cta.release_next_launch()
        kernel = _RowKernel(host, cta, program)
        for step in program.steps:
            if step.combine:
                kernel.reduce(step, joins[step])
            elif step.per_element:
                kernel.map(step)
            else:
                kernel.keep(step, kernel.value(step, 0, 0))
    return host.program()


class _Join:
    """An all-exchange of one value from each warp of the cluster."""

    def __init__(self, cta: Cta, warps: int) -> None:
        self._cta, self._warps, self._count = cta, warps, warps * cta.cluster_size
        self._inbox, self._arrived = cta.allocate(4 * self._count, 4), cta.barriers(1)

    def __call__(self, total: Buffer, combine: type) -> None:
        cta = self._cta
        self._across_warp(total, combine)
        mine = self._inbox + 4 * (cta.rank * self._warps + cta.thread // 32)
        with cta.when(cta.lane < cta.cluster_size):
            if cta.cluster_size > 1:
                cta.ptx(_SEND, cta.at_peer(mine, cta.lane), total[0], cta.at_peer(self._arrived.address(), cta.lane))
            else:
                cta.ptx("st.shared.f32", u32(mine), total[0])
        if cta.cluster_size > 1:
            with cta.when(equal(cta.thread, 0)):
                self._arrived.expect(0, 4 * self._count)
            self._arrived.wait(0, 0, for_peers=True)
        else:
            cta.ptx("bar.sync", u32(0))
        part = cta.registers("part", 1)
        cta.store(total, 0, tirx.const(_IDENTITIES[combine], "float32"))
        with cta.loop("i", ceil_div(self._count, 32), unroll=True) as i, cta.when(i * 32 + cta.lane < self._count):
            cta.ptx("ld.shared.f32", part[0], u32(self._inbox + 4 * (i * 32 + cta.lane)))
            cta.store(total, 0, combine(total[0], part[0]))
        self._across_warp(total, combine)

    def _across_warp(self, total: Buffer, combine: type) -> None:
        for distance in (16, 8, 4, 2, 1):
            self._cta.store(total, 0, combine(total[0], self._cta.from_lane_across(total[0], distance)))


class _RowKernel:
    """A thread has the same columns in every step, so what it holds needs no synchronisation."""

    def __init__(self, host: Host, cta: Cta, program: RowProgram) -> None:
        self._host, self._cta, self._program = host, cta, program
        self._zero, self._row = cta.zero_after_wait(), cta.in_grid["row"]
        self._held: dict[Buffer, Callable[[Expr], Expr]] = {}
        self._unroll = any(step.level == "register" and step.per_element for step in program.steps)

    def value(self, step: Step, slot: Expr, col: Expr) -> Expr:
        def load(node: Expr) -> Expr:
            if node.source in self._held:
                return self._held[node.source](slot)
            return self._host.array_of(node.source)[cast("int32", flat_index(node.source, node.indices)) + self._zero]

        value = in_float32(step.value, load, approximate=False)
        return cast("float32", substitute(value, [(self._program.row, self._row), (self._program.col, col)]))

    def reduce(self, step: Step, join: _Join) -> None:
        cta, combine = self._cta, step.combine
        assert combine is not None
        total = cta.registers("total", 1)
        cta.store(total, 0, tirx.const(_IDENTITIES[combine], "float32"))
        self._for_columns(lambda slot, col: cta.store(total, 0, combine(total[0], self.value(step, slot, col))))
        join(total, combine)
        self.keep(step, combine(tirx.const(step.init.value, "float32"), total[0]))

    def keep(self, step: Step, value: Expr) -> None:
        cta, buffer = self._cta, step.nest.block.body.buffer
        kept = cta.registers("kept", 1)
        cta.store(kept, 0, value)
        self._held[buffer] = lambda slot: kept[0]
        if contains(self._program.graph.outputs, buffer):
            with cta.when(all_of(equal(cta.rank, 0), equal(cta.thread, 0))):
                cta.store(self._host.array_of(buffer), self._row, kept[0])

    def map(self, step: Step) -> None:
        cta, program, buffer = self._cta, self._program, step.nest.block.body.buffer
        if step.level == "register":
            held = cta.registers("held", program.per_thread)
            self._for_columns(lambda slot, col: cta.store(held, slot, self.value(step, slot, col)))
            self._held[buffer] = lambda slot: held[slot]
        elif step.level == "shared":
            mine = cta.allocate(4 * program.per_thread * program.threads, 4) + 4 * cta.thread

            def read(slot: Expr) -> Expr:
                value = cta.registers("value", 1)
                cta.ptx("ld.shared.f32", value[0], u32(mine + 4 * program.threads * slot))
                return value[0]

            self._for_columns(
                lambda slot, col: cta.ptx(
                    "st.shared.f32", u32(mine + 4 * program.threads * slot), self.value(step, slot, col)
                )
            )
            self._held[buffer] = read
        else:
            out, first = self._host.array_of(buffer), self._row * program.cols
            self._for_columns(lambda slot, col: cta.store(out, first + col, self.value(step, slot, col)))

    def _for_columns(self, body: Callable[[Expr, Expr], None]) -> None:
        cta, program = self._cta, self._program
        with cta.loop("slot", program.per_thread, unroll=self._unroll) as slot:
            col = (cta.rank * program.per_thread + slot) * program.threads + cta.thread
            with cta.when(col < program.cols):
                body(slot, col)
