"""Applies a stage's elementwise tail to sums in registers, and stores the result."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.script import tirx as T

from ...ir.arithmetic import ceil_div
from ...ir.definitions import in_range
from ...ir.expressions import HALVES, cast, flat_index, substitute, with_loads
from ...ir.heads import Partner
from ...ir.loops import Buffer, Expr
from ...ir.stages import Contraction, Store
from ..elementwise import before_rounding, in_float32
from ..emit import all_of, equal, u32
from ..host import Host
from .launch import batch_of
from .mainloop import Accumulator
from .roles import Consumers
from .runs import pack_pair
from .staging import Staging


class Epilogue:
    """For one of a stage's stores. Make it after the wait for the previous launch."""

    def __init__(self, host: Host, consumers: Consumers, stage: Contraction, store: Store) -> None:
        self._host, self._consumers, self._cta, self._stage, self._store = host, consumers, consumers.cta, stage, store
        self._load = functools.partial(host.element, zero=self._cta.zero_after_wait())
        self._expr = self._on_registers(before_rounding(store.value))
        self._of_heads: dict[Expr, Buffer] = {}

    def warm(self, sums: Accumulator, row: Expr, col: Expr) -> None:
        """Brings the tile's biases and residuals into L1, by working out one result for each 16 columns."""
        cta = self._cta
        self._of_heads = {each.var: sums.registers for each in self._store.heads.taken}
        results = cta.registers("warming", count := 2 * ceil_div(sums.groups, 8))
        for i in range(count):
            across = i // 2 * 64 + cta.lane % 4 * 16 - self._consumers.col
            cta.store(results, i, self._value(sums, row, col + across, 0, i % 2 * 2)[0])
        for i in range(count):
            cta.touch(results[i])
        if self._store.scatter:
            with self._inside(True, self._rows(row, 0)[1], col) as index:  # and the places
                cta.store(place := cta.registers("place", 1, "int32"), 0, index)
                cta.touch(place[0])

    def in_place(self, sums: Accumulator, row: Expr, col: Expr, tail: Expr | None) -> None:
        """Replaces the sums of the tile at (row, col) by their results, and by any `tail` beyond the last column."""
        with self._cta.loop("i", 4 * sums.groups, unroll=True) as i:
            value, _, at = self._value(sums, row, col, i // 4, i % 4)
            self._cta.store(
                sums.registers, i, value if tail is None else self._cta.choose(at < self._stage.cols, value, tail)
            )

    def pack(self, words: Buffer, sums: Accumulator, row: Expr, col: Expr, *, zero_tail: bool = False) -> None:
        """The results of the tile at (row, col) as pairs of 16-bit values, two words for each group."""
        with self._cta.loop("word", 2 * sums.groups, unroll=True) as word:
            pair = []
            for i in range(2):
                value, _, at = self._value(sums, row, col, word // 2, word % 2 * 2 + i)
                # Beyond the last column the weights are zero, but f(0) may be infinite.
                pair.append(self._cta.choose(at < self._stage.cols, value, 0) if zero_tail else value)
            pack_pair(self._cta, words[word], pair[0], pair[1], self._store.to.dtype)

    def store(
        self, sums: Accumulator, row: Expr, col: Expr, groups: Expr, staging: Staging | None = None, use: Expr = 0
    ) -> None:
        """Stores the first `groups` groups of the tile at (row, col), which is the n-th `use` of any staging."""
        cta, out = self._cta, self._store.to
        self._take_from_heads(sums, row, col)
        scatter = self._store.scatter
        has_runs = out.row_major and self._store.first_col % 8 == 0 and (not scatter or scatter.keeps_runs)
        if has_runs and out.dtype in HALVES:
            words = cta.registers("words", 2 * sums.groups, "uint32")
            self.pack(words, sums, row, col)
            first = staging.store(words, (row, col), use) if staging else 0
            for run in (4, 2, 1):
                with cta.loop("run", (sums.groups - first) // run, unroll=True) as i:
                    self._store_run(words, first + i * run, run, (row, col), groups)
                first += (sums.groups - first) // run * run
            return
        if has_runs:
            self._store_pairs(sums, row, col, groups)
            return
        with cta.loop("i", 4 * sums.groups, unroll=True) as i:
            value, at_row, at_col = self._value(sums, row, col, i // 4, i % 4)
            with self._inside(i // 4 < groups, at_row, at_col) as index:
                cta.store(self._host.array_of(self._store.buffer), index, value)

    @contextmanager
    def _inside(self, is_due: Expr | bool, row: Expr, col: Expr) -> Iterator[Expr]:
        """Where the stage's element goes, if the result has it."""
        out, first = self._store.to, self._store.first_col
        with self._cta.when(all_of(is_due, row < out.live_rows, not first or col >= first, col < first + out.cols)):
            index = out.index(batch_of(self._cta), row, col - first)
            if not (scatter := self._store.scatter):
                yield index
                return
            indices = scatter.indices_of(self._cta.let("index", index))
            with self._cta.when(with_loads(in_range(scatter.buffer, indices), self._load)):
                yield cast("int32", with_loads(flat_index(scatter.buffer, indices), self._load))

    def _rows(self, first: Expr, half: Expr) -> tuple[Expr, Expr]:
        """One of a thread's two rows of the stage, and the row of the result that stores it."""
        row = first + self._consumers.row + half * 8
        return row, row

    def _on_registers(self, value: Expr) -> Expr:
        return cast("float32", in_float32(value, self._load, approximate=self._store.to.dtype in HALVES))

    def _take_from_heads(self, sums: Accumulator, row: Expr, col: Expr) -> None:
        """Each variable gets registers laid out as the sums are. The compiler drops the copies."""
        cta, groups = self._cta, self._store.heads.width // 8
        for taken in self._store.heads.taken:
            own = cta.registers(taken.var.name, 4 * sums.groups)
            with cta.loop("head", sums.groups // groups, unroll=True) as head, cta.loop("half", 2, unroll=True) as half:
                slots = [4 * (head * groups + i // 2) + 2 * half + i % 2 for i in range(2 * groups)]
                if isinstance(taken, Partner):
                    for slot, source in zip(slots, taken.sources, strict=True):
                        cta.store(own, slot, sums.registers[slots[source]])
                else:
                    total, term = cta.registers("total", 1), self._on_registers(taken.value)
                    cta.store(total, 0, 0)
                    with cta.loop("i", 2 * groups, unroll=True) as i:
                        value = self._value(sums, row, col, head * groups + i // 2, 2 * half + i % 2, term)[0]
                        cta.store(total, 0, total[0] + value)
                    for distance in (1, 2):  # four neighbouring lanes hold a row
                        cta.store(total, 0, total[0] + cta.from_lane_across(total[0], distance))
                    with cta.loop("i", 2 * groups, unroll=True) as i:
                        cta.store(own, 4 * (head * groups + i // 2) + 2 * half + i % 2, total[0])
            self._of_heads[taken.var] = own

    def _value(
        self, sums: Accumulator, row: Expr, col: Expr, group: Expr, i: Expr, expr: Expr = None
    ) -> tuple[Expr, Expr, Expr]:
        stage, first = self._stage, self._store.first_col
        (row, place), col = self._rows(row, i // 2), col + group * 8 + self._consumers.col + i % 2
        values = [(var, sums.registers[(b * sums.groups + group) * 4 + i]) for b, var in enumerate(stage.sums)]
        values += [(var, registers[group * 4 + i]) for var, registers in self._of_heads.items()]
        # Clamped, so that a bias or a residual is never read out of bounds.
        inside = tirx.min(tirx.max(col - first, 0) if first else col, self._store.to.cols - 1)
        values += [(stage.at.row, tirx.min(row, stage.live_rows - 1)), (stage.at.col, inside)]
        values.append((stage.at.batch, batch_of(self._cta)))
        return substitute(self._expr if expr is None else expr, values), place, col

    def _store_pairs(self, sums: Accumulator, row: Expr, col: Expr, groups: Expr) -> None:
        """Of float32 results. The four threads of a row fill a sector."""
        cta = self._cta
        with cta.loop("half", 2, unroll=True) as half, cta.loop("group", sums.groups, unroll=True) as group:
            (first, *at), (second, *_) = (self._value(sums, row, col, group, 2 * half + i) for i in range(2))
            with self._inside(group < groups, *at) as index:
                cta.ptx("st.global.v2.f32", T.address_of(self._host.array_of(self._store.buffer)[index]), first, second)

    def _store_run(self, words: Buffer, first: Expr, run: int, origin: tuple[Expr, Expr], groups: Expr) -> None:
        """The four threads of a row trade words, so that each stores `run` neighbouring ones at once."""
        cta = self._cta
        for half in range(2):
            mine = cta.registers("mine", run, "uint32")
            for i in range(run):
                cta.store(mine, i, words[(first + i) * 2 + half])
            for bit in (1, 2):
                for low in (i for i in range(run) if not i & bit and i + bit < run):
                    self._trade(mine, low, low + bit, bit)
            group = first + cta.lane % run
            row = self._rows(origin[0], half)[1]
            col = origin[1] + group * 8 + cta.lane % 4 // run * run * 2
            with self._inside(group < groups, row, col) as index:
                address = T.address_of(self._host.array_of(self._store.buffer)[index])
                cta.ptx(f"st.global{f'.v{run}' if run > 1 else ''}.b32", address, *(mine[i] for i in range(run)))

    def _trade(self, words: Buffer, low: int, high: int, bit: int) -> None:
        cta = self._cta
        is_lower = equal(cta.lane // bit % 2, 0)
        got = cta.registers("got", 1, "uint32")
        sent = tirx.Select(is_lower, words[high], words[low])
        cta.ptx("shfl_sync.bfly.b32", got[0], sent, u32(bit), u32(31), u32(0xFFFFFFFF))
        cta.store(words, low, tirx.Select(is_lower, words[low], got[0]))
        cta.store(words, high, tirx.Select(is_lower, got[0], words[high]))
