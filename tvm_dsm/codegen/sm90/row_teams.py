"""Runs row states: each thread steps through its columns, and those of a row merge by shuffles and through DSM."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...ir.arithmetic import ceil_div, round_up
from ...ir.expressions import cast
from ...ir.loops import Buffer, Expr
from ...ir.row_states import MOST_VALUES, RowState
from ...ir.stages import Placed, Reduced, RowStage
from ..cta import TILE_ALIGNMENT, Cta, Group
from ..elementwise import in_float32
from ..emit import u32
from .exchanges import Inbox
from .resources import Needs
from .runs import RowValues, Runs

_TEAM_BARRIER = 3
IN_FLIGHT = 32
"""The registers that a thread fills before it uses the first, when it cannot hold all of its columns."""


class RowTeams:
    """`threads` threads of a CTA, in teams of `lanes` for each row. The same team of each CTA of `group` shares it."""

    @staticmethod
    def needs(reductions: int, threads: int, lanes: int, members: int) -> Needs:
        if lanes <= 32 and members == 1:
            return Needs()
        inbox, remote = round_up(members * threads // 2, TILE_ALIGNMENT), reductions * (members > 1)
        return Needs(shared=reductions * inbox, exchanges=remote, sent=remote * (members - 1) * threads // 2)

    def __init__(self, cta: Cta, stage: RowStage, threads: int, lanes: int, group: Group) -> None:
        self._cta, self._stage, self._threads, self._lanes, self._group = cta, stage, threads, lanes, group
        spans_warps = lanes > 32 or group.size > 1
        self._inboxes = {each: Inbox(cta, group, threads // 32, 1) for each in stage.reductions if spans_warps}
        self.per_thread = ceil_div(stage.cols // stage.fetches.run.width, lanes * group.size)
        """Its runs of columns."""
        self._placed: dict[Expr, Callable[[Expr], Expr]] = {}
        self._held: Runs | None = None

    def reduce(self, values: RowValues, thread: Expr, *, holds: bool = False) -> None:
        """Makes all the passes. With `holds`, the row is fetched once, and stays in registers."""
        self._values, self._thread = values, thread
        if holds:
            self._held = Runs(values, range(len(self._stage.values)), self.per_thread)
            with self._cta.loop("slot", self.per_thread, unroll=True) as slot:
                self._held.fetch(slot, self._group_at(slot))
        for index, each in enumerate(self._stage.passes):
            if isinstance(each, Reduced):
                values.known[each.var] = self._reduced(index, each)
            else:
                self._place(index, each)

    @contextmanager
    def runs(self, index: int) -> Iterator[tuple[Expr, Expr, Buffer]]:
        """A loop over the thread's runs: the number, the first column, and the stage's value `index` at each column."""
        with self._slots(index) as (slot, runs, within):
            first, width = self._cta.let("col", self._group_at(slot) * self._values.width), self._values.width
            results = self._cta.registers("results", width)
            with runs.lanes(within, index) as (lane, fetched):
                placed = {var: read(slot * width + lane) for var, read in self._placed.items()}
                self._cta.store(results, lane, self._values.at(index, first + lane, fetched | placed))
            yield slot, first, results

    @contextmanager
    def _slots(self, index: int) -> Iterator[tuple[Expr, Runs, Expr]]:
        cta, groups = self._cta, self._values.groups
        if self._held:
            with cta.loop("slot", self.per_thread, unroll=True) as slot, cta.when(self._group_at(slot) < groups):
                yield slot, self._held, slot
            return
        fetches = self._stage.fetches
        words = sum(ceil_div(fetches.transforms[var].bytes, 4) for var in fetches.needed_by([fetches.exprs[index]]))
        count = min(self.per_thread, max(1, IN_FLIGHT // max(4, words)))
        in_registers = any(isinstance(each, Placed) and each.level == "register" for each in self._stage.passes)
        with cta.loop("chunk", ceil_div(self.per_thread, count), unroll=in_registers) as chunk:
            runs = Runs(self._values, [index], count)
            with cta.loop("i", count, unroll=True) as i:
                runs.fetch(i, self._group_at(chunk * count + i))
            with cta.loop("i", count, unroll=True) as i, cta.when(self._group_at(chunk * count + i) < groups):
                yield chunk * count + i, runs, i

    def _group_at(self, slot: Expr) -> Expr:
        return (slot * self._group.size + self._group.index) * self._lanes + self._thread % self._lanes

    def _reduced(self, index: int, reduced: Reduced) -> Expr:
        cta, rules = self._cta, reduced.state
        state = cta.registers("state", len(rules.init()))
        self._assign(state, rules.init())
        with self.runs(index) as (_, _, terms), cta.loop("lane", self._values.width, unroll=True) as lane:
            self._assign(state, rules.step(_values_of(state), terms[lane]))
        self._merge_lanes(state, rules, min(self._lanes, 32))
        if inbox := self._inboxes.get(reduced):
            self._merge_warps(state, rules, inbox)
        return cta.let("reduced", _on_registers(rules.finish(_values_of(state))))

    def _merge_lanes(self, state: Buffer, rules: RowState, lanes: int) -> None:
        for distance in (n for n in (16, 8, 4, 2, 1) if n < lanes):
            others = [self._cta.from_lane_across(value, distance) for value in _values_of(state)]
            self._assign(state, rules.merge(_values_of(state), others))

    def _merge_warps(self, state: Buffer, rules: RowState, inbox: Inbox) -> None:
        cta, members, warps = self._cta, self._group.size, self._lanes // 32
        with cta.when(cta.lane < members):
            quad = [*_values_of(state), *[cast("float32", 0)] * MOST_VALUES][:MOST_VALUES]
            inbox.send(cta.lane, [(0, quad)], self._thread // 32)
        cta.sync(_TEAM_BARRIER, self._threads)
        if members > 1:
            inbox.mailbox.receive(0, (members - 1) * inbox.slot_bytes)
        part, first = cta.registers("part", MOST_VALUES), self._thread // self._lanes * warps
        self._assign(state, rules.init())
        with cta.loop("i", ceil_div(members * warps, 32), unroll=True) as i:
            with cta.when((entry := i * 32 + cta.lane) < members * warps):
                address = inbox.address(entry // warps, 0, first + entry % warps)
                cta.ptx("ld.shared.v4.f32", *_values_of(part), u32(address))
                self._assign(state, rules.merge(_values_of(state), _values_of(part)[: len(rules.init())]))
        self._merge_lanes(state, rules, 32)

    def _place(self, index: int, placed: Placed) -> None:
        """A thread has the same columns in every pass, so what it keeps needs no synchronisation."""
        cta, width = self._cta, self._values.width
        if placed.level == "register":
            kept = cta.registers("placed", self.per_thread * width)
        else:
            mine = cta.allocate(4 * self.per_thread * width * self._threads, 4) + 4 * self._thread

        def read(element: Expr) -> Expr:
            if placed.level == "register":
                return kept[element]
            value = cta.registers("placed", 1)
            cta.ptx("ld.shared.f32", value[0], u32(mine + 4 * self._threads * element))
            return value[0]

        with self.runs(index) as (slot, _, results), cta.loop("lane", width, unroll=True) as lane:
            if placed.level == "register":
                cta.store(kept, slot * width + lane, results[lane])
            else:
                cta.ptx("st.shared.f32", u32(mine + 4 * self._threads * (slot * width + lane)), results[lane])
        self._placed[placed.var] = read

    def _assign(self, state: Buffer, values: list[Expr]) -> None:
        """All at once, as each new value may use any old one."""
        for i, value in enumerate([self._cta.let("next", _on_registers(value)) for value in values]):
            self._cta.store(state, i, value)


def _values_of(registers: Buffer) -> list[Expr]:
    return [registers[i] for i in range(int(registers.shape[0]))]


def _on_registers(expr: Expr) -> Expr:
    return in_float32(expr, lambda load: load, approximate=False)
