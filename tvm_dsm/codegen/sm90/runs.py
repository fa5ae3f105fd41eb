"""Works out a row stage's values for runs of neighbouring columns, from wide loads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ...ir.expressions import HALVES, bytes_of, cast, dtype_of, flat_index, substitute
from ...ir.loops import Buffer, Expr
from ...ir.stages import RowStage
from ..cta import Cta
from ..elementwise import before_rounding, in_float32
from ..emit import u32
from ..host import Host
from .mainloop import PTX_TYPES

_FROM_BITS = {"float16": "__ushort_as_half", "bfloat16": "__ushort_as_bfloat16", "float32": "__uint_as_float"}


class RowValues:
    """One thread's view of a row. Make it after the wait for the previous launch."""

    def __init__(self, host: Host, cta: Cta, stage: RowStage, row: Expr) -> None:
        self.host, self.cta, self.stage, self.row = host, cta, stage, row
        self.width = stage.fetches.run.width
        self.groups = stage.cols // self.width
        self.known: dict[Expr, Expr] = {}
        """The value of each reduction that has ended."""
        self._zero = cta.zero_after_wait()
        self._approximate = all(store.to.dtype in HALVES for store in stage.stores)

    def at(self, index: int, col: Expr, more: Mapping[Expr, Expr]) -> Expr:
        """One of the stage's values in float32. That of a store is not yet rounded."""
        stage, expr = self.stage, self.stage.fetches.exprs[index]
        expr = in_float32(
            before_rounding(expr) if index >= len(stage.passes) else expr, self.load, approximate=self._approximate
        )
        values = {stage.at.row: self.row, stage.at.col: col, **self.known, **more}
        return cast("float32", substitute(expr, list(values.items())))

    def load(self, load: Expr) -> Expr:
        return self.element(load.source, flat_index(load.source, load.indices))

    def element(self, buffer: Buffer, index: Expr) -> Expr:
        return self.host.array_of(buffer)[cast("int32", index) + self._zero]


class Runs:
    """Registers for `count` runs, of all that some of the stage's values fetch."""

    def __init__(self, values: RowValues, indices: Sequence[int], count: int) -> None:
        self._values, self._cta, fetches = values, values.cta, values.stage.fetches
        self._transforms = {
            var: fetches.transforms[var] for var in fetches.needed_by([fetches.exprs[i] for i in indices])
        }
        self._registers = {
            var: self._cta.registers("fetched", count, dtype_of(each.array))
            if each.count == 1
            else self._cta.registers("fetched", count * each.bytes // 4, "uint32")
            for var, each in self._transforms.items()
        }

    def fetch(self, slot: Expr, group: Expr) -> None:
        """A group beyond the row's end gets the last."""
        cta, values, stage = self._cta, self._values, self._values.stage
        at = [(stage.at.row, values.row), (stage.fetches.run.group, tirx.min(cast("int32", group), values.groups - 1))]
        for var, transform in self._transforms.items():
            first, registers = substitute(transform.first, at), self._registers[var]
            if transform.count == 1:
                cta.store(registers, slot, values.element(transform.array, first))
                continue
            words, per_word = transform.bytes // 4, 4 // bytes_of(dtype_of(transform.array))
            at_once = next(n for n in (4, 2, 1) if words % n == 0)
            for word in range(0, words, at_once):
                into = [registers[slot * words + word + i] for i in range(at_once)]
                address = T.address_of(values.element(transform.array, first + word * per_word))
                cta.ptx(f"ld.global{f'.v{at_once}' * (at_once > 1)}.b32", *into, address)

    @contextmanager
    def lanes(self, slot: Expr, index: int) -> Iterator[tuple[Expr, dict[Expr, Expr]]]:
        """A loop over the columns of a run, with what has been fetched for the value `index` at each."""
        cta, fetches, decoded = self._cta, self._values.stage.fetches, {}
        for var in fetches.needed_by([fetches.exprs[index]]):
            decoded[var] = cta.registers("decoded", self._values.width, dtype_of(var))
            for lane, value in enumerate(self._transforms[var].decode(self._elements(var, slot))):
                cta.store(decoded[var], lane, value)
        with cta.loop("lane", self._values.width, unroll=True) as lane:
            yield lane, {var: each[lane] for var, each in decoded.items()}

    def _elements(self, var: Expr, slot: Expr) -> list[Expr]:
        transform, registers = self._transforms[var], self._registers[var]
        if transform.count == 1:
            return [registers[slot]]
        words = transform.bytes // 4
        return elements_of([registers[slot * words + i] for i in range(words)], dtype_of(transform.array))


def elements_of(words: Sequence[Expr], dtype: str) -> list[Expr]:
    bits = tvm.DataType(dtype).bits
    fields = (word >> u32(shift) for word in words for shift in range(0, 32, bits))
    if dtype not in _FROM_BITS:
        return [cast(dtype, field) for field in fields]
    return [tirx.call_pure_extern(dtype, _FROM_BITS[dtype], cast(f"uint{bits}", field)) for field in fields]


def pack_pair(cta: Cta, word: Expr, low: Expr, high: Expr, dtype: str) -> None:
    """Rounds two float32 values into one word."""
    cta.ptx(f"cvt.rn.{PTX_TYPES[dtype]}x2.f32", word, high, low)
