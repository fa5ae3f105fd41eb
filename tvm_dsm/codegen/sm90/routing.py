"""Sorts a product's rows by their experts on the device, and cuts each expert's into blocks of a tile's rows.

An expert's rows come in any order. That changes no bit of the result, as a row's sums depend on no other row.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx
from tvm.script import tirx as T

from ...ir.arithmetic import ceil_div, round_up
from ...ir.expressions import cast, with_loads
from ...ir.loops import Expr
from ...ir.operands import Routes
from ..cta import Cta, can_pass_l1
from ..emit import u32
from ..host import Host

_COLUMNS = 3  # of a block in its table


def needs_sorting(rows: int, experts: int) -> bool:
    """With fewer rows, two seldom choose the same expert, so each is a block and the sort's launch is saved."""
    return rows * rows > experts


class Routing:
    """Rows that choose no expert make one more group, after the others."""

    def __init__(self, host: Host, routes: Routes, rows: int, sizes: Sequence[int]) -> None:
        """It launches the sort, for blocks of each of these sizes."""
        self._host, self.routes, self.rows, self._is_sorted = host, routes, rows, needs_sorting(rows, routes.count)
        if self._is_sorted:
            self._order = host.scratch("sorted rows", rows, "int32")
            self._tables = {n: host.scratch("blocks", self.blocks(n) * _COLUMNS, "int32") for n in dict.fromkeys(sizes)}
            self._sort()

    @property
    def can_read_early(self) -> bool:
        return self._is_sorted or can_pass_l1([self.routes.choice])

    def blocks(self, size: int) -> int:
        """The most that any choices need."""
        groups = min(self.routes.count + 1, self.rows)
        return (self.rows + (size - 1) * groups) // size if self._is_sorted else self.rows

    def block(self, cta: Cta, size: int, number: Expr) -> list[Expr]:
        """Its first sorted row, how many it has, and their group."""
        zero = cta.zero_after_wait()
        if self._is_sorted:
            return [cta.past_l1("block", self._tables[size][number * _COLUMNS + i + zero]) for i in range(_COLUMNS)]
        return [number, 1, self._group_of(cta, number, zero)]

    def row_at(self, place: Expr, zero: Expr) -> Expr:
        """In the sorted order. A place beyond the last gives any row."""
        return self._order[tirx.min(place, self.rows - 1) + zero] if self._is_sorted else place

    def _group_of(self, cta: Cta, row: Expr, zero: Expr) -> Expr:
        def load(node: Expr) -> Expr:
            element = self._host.element(node, zero)
            return cta.past_l1("choice", element) if is_early else element

        is_early = not self._is_sorted and self.can_read_early
        choice = cta.let("choice", with_loads(self.routes.choice_of(row), load))
        group = tirx.Select(self.routes.exists(choice), choice, cast("int64", self.routes.count))
        return cta.let("group", cast("int32", group))

    def _sort(self) -> None:
        """A counting sort in one CTA."""
        groups = self.routes.count + 1
        threads = min(1024, round_up(max(groups, self.rows), 32))
        with self._host.launch("sort_by_expert", {"all": 1}, {}, threads) as cta:
            counts, cursors = cta.allocate(4 * groups, 4), cta.allocate(4 * groups, 4)
            with cta.when(cta.thread < groups):
                cta.ptx("st.shared.u32", u32(counts + 4 * cta.thread), u32(0))
            cta.do(T.cuda.cta_sync())
            cta.wait_for_previous_launch()
            cta.release_next_launch()
            with self._counted(cta, threads, counts):
                pass
            cta.do(T.cuda.cta_sync())
            self._write_blocks(cta, threads, counts, cursors)
            cta.do(T.cuda.cta_sync())
            with self._counted(cta, threads, cursors) as (row, place):
                cta.store(self._order, place, row)

    @contextmanager
    def _counted(self, cta: Cta, threads: int, counters: Expr) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the rows, with the value that each finds in its group's counter."""
        zero, before = cta.zero_after_wait(), cta.registers("before", 1, "uint32")
        with cta.loop("i", ceil_div(self.rows, threads)) as i, cta.when((row := i * threads + cta.thread) < self.rows):
            cta.ptx("atom.shared.add.u32", before[0], u32(counters + 4 * self._group_of(cta, row, zero)), u32(1))
            yield row, cast("int32", before[0])

    def _write_blocks(self, cta: Cta, threads: int, counts: Expr, cursors: Expr) -> None:
        """Each thread adds up the groups before its own, in rows and in blocks of each size."""
        groups, sizes = self.routes.count + 1, [1, *self._tables]
        count, before, total = (cta.registers(name, len(sizes), "int32") for name in ("count", "before", "total"))
        for i in range(len(sizes)):
            cta.store(before, i, 0)
            cta.store(total, i, 0)
        with cta.loop("group", groups) as group:
            cta.ptx("ld.shared.s32", count[0], u32(counts + 4 * group))
            for i, size in enumerate(sizes):
                cta.store(total, i, total[i] + (count[0] + (size - 1)) // size)
                cta.store(before, i, tirx.Select(group < cta.thread, total[i], before[i]))
        with cta.when(cta.thread < groups):
            cta.ptx("st.shared.u32", u32(cursors + 4 * cta.thread), u32(before[0]))
            cta.ptx("ld.shared.s32", count[0], u32(counts + 4 * cta.thread))
            for i, (size, table) in enumerate(self._tables.items(), 1):
                with cta.loop_of(tirx.ForKind.SERIAL, "block", (count[0] + (size - 1)) // size) as block:
                    columns = before[0] + block * size, tirx.min(size, count[0] - block * size), cta.thread
                    for column, value in enumerate(columns):
                        cta.store(table, (before[i] + block) * _COLUMNS + column, value)
        for i, (size, table) in enumerate(self._tables.items(), 1):
            with cta.loop("i", ceil_div(self.blocks(size), threads)) as turn:
                with cta.when((unused := total[i] + turn * threads + cta.thread) < self.blocks(size)):
                    for column in range(_COLUMNS):
                        cta.store(table, unused * _COLUMNS + column, 0)
