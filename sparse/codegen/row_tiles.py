"""One thread's work on a tile of rows: walk the format's levels, reduce the terms, apply the epilogue."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.emit import Code, all_of
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr

from ..formats.blocks import add_remainder
from ..formats.plan import Part
from ..notation.operations import IDENTITIES, literal
from ..notation.parser import Node, accesses
from .function import At, Function

StoreVector = Callable[[Buffer, Expr], None]
PREFETCHED = 128  # bytes, by one call of `prefetch_row`
_ALONG = 8  # lanes; a row's last entries are added one by one, so more would leave more of those


@dataclass(frozen=True)
class Strip:
    """A thread's columns: `repeat` vectors, `step` apart."""

    first: Expr
    step: int
    repeat: int
    vector: int
    batch: Expr


@dataclass(frozen=True)
class Share:
    """This thread is number `me` of the `count` that split a tile's entries."""

    me: Expr = 0
    count: int = 1


ALONE = Share()


class RowTile:
    more_state = 0
    """Registers after the sums. With any, two sharers' are joined by `merge`, and not one by one."""

    def __init__(self, function: Function, code: Code, part: Part, number: int, tile: Expr, strip: Strip) -> None:
        """Loads only the packed matrix, which no other launch writes."""
        assert function.product.reduction is not None
        self.function, self.code, self.part, self.plan, self.strip = function, code, part, part.plan, strip
        self.product, self.reduction = function.product, function.product.reduction
        self._prefix, self.number = f"{number}.", tile
        self.count = self.held_rows * strip.repeat * strip.vector + self.more_state
        self.accumulator = code.registers("sums", self.count, self.product.sum_dtype)
        self.rows = code.registers("rows", self.held_rows, "int32")
        self._find_rows()
        self.start, self.end = self.plan.level.bounds(self)

    def _find_rows(self) -> None:
        total = math.prod(self.function.extent(index) for index in self.product.row_indices)
        with self.code.loop("r", self.held_rows, unroll=True) as r:
            slot = self.number * self.plan.rows + self.row_in_tile(r)
            natural = slot if self.plan.rows == 1 else tirx.Select(slot < total, slot, -1)
            self.code.store(self.rows, r, self.at("rows", slot) if self.part.listed else natural)

    @property
    def held_rows(self) -> int:
        return self.plan.rows

    def row_in_tile(self, r: Expr) -> Expr:
        return r

    def noted(self, name: str) -> Expr:
        return self.function.number(self._prefix + name)

    def at(self, array: str, i: Expr) -> Expr:
        return self.function.index[self.noted(array) + i]

    def stored(self, array: str, i: Expr) -> Expr:
        return self.function.values[self.noted(array) + i]

    def value_if_read(self, i: Expr) -> list[Expr]:
        """Nothing, if the expression needs only the pattern."""
        return [self.stored("values", i)] if self.product.reads_values else []

    def prefetch(self, share: Share) -> None:
        """On a GPU, while the launch ahead still runs. ptxas would move a load whose value is not yet used."""
        if slots := self.plan.level.first_slots(self, first := self.start + share.me):
            with self.code.when(first < self.end):
                for each in slots:
                    self.code.ptx("prefetch.global.L1", T.address_of(each))

    def prefetch_operands(self, p: Expr) -> None:
        """A CPU's own prefetcher cannot foresee a row, but follows one whose first lines have been asked for."""
        at = {**self._place(0, 0), **dict(zip(self.product.coordinates, self.cols_at(p), strict=True))}
        prefetch_gathered(self.function, self.code, self.reduction.body, at)

    def reduce(self, share: Share) -> None:
        """Padding is zero, and multiplying it is fastest. That is wrong only where it meets an infinity or a NaN,
        and then the sum is NaN: such a tile is done again, skipping the padding."""
        code, hopeful = self.code, self.plan.level.pads and self.product.ignores_zeros
        self._clear()
        if hopeful:
            self.walk_with_padding(share)
            with code.when(self._has_nan()):
                self._clear()
                self.walk(share, exact=True)
        else:
            self.walk(share, exact=True)
        if self.plan.fill:
            add_remainder(self, share)

    def walk_with_padding(self, share: Share) -> None:
        self.walk(share, exact=False)

    def walk(self, share: Share, *, exact: bool) -> None:
        self.plan.level.iterate(self, share, exact)

    def add(
        self,
        r: Expr,
        cols: Sequence[Expr],
        value: Expr,
        valid: Expr | bool,
        gathered: Mapping[Node, Buffer] | None = None,
    ) -> None:
        """Adds one entry to row `r`. `gathered` has operands that are already loaded for each row."""
        with self.code.loop("u", self.strip.repeat, unroll=True) as u:
            self.add_vector(r, u, cols, value, valid, gathered)

    def add_vector(
        self,
        r: Expr,
        u: Expr,
        cols: Sequence[Expr],
        value: Expr,
        valid: Expr | bool = True,
        gathered: Mapping[Node, Buffer] | None = None,
    ) -> None:
        function, code, body = self.function, self.code, self.reduction.body
        at = {**self._place(r, u), **dict(zip(self.product.coordinates, cols, strict=True))}
        staged = function.load_vectors(code, body, at, self.strip.vector)
        with function.each_lane(code, self.strip.vector) as v:
            known = {self.product.sparse: value} | {access: vector[v] for access, vector in staged.items()}
            known |= {access: vector[r] for access, vector in (gathered or {}).items()}
            i = (r * self.strip.repeat + u) * self.strip.vector + v
            term = function.value(code, body, function.shifted(at, v), known)
            # Named first on a GPU, so that its loads do not wait behind a branch.
            term = code.let("term", term) if function.architecture and valid is not True else term
            total = function.operations[self.reduction.op](self.accumulator[i], term)
            code.store(self.accumulator, i, total if valid is True else tirx.Select(valid, total, self.accumulator[i]))

    def finish(self, store_vector: StoreVector | None = None) -> None:
        """`store_vector` stores a contiguous vector, given it and its offset in the output."""
        function, code, product = self.function, self.code, self.product
        out, axes = function.arrays[product.output.name], product.output.indices
        if not (self._is_across(False) and self.plan.rows > 1 and len(axes) == 1 and self.reduction.op == "sum"):
            return self._finish_rows(store_vector)
        if self.part.listed:  # again, or they would be spilled for the length of the tile's loop
            self._find_rows()

        def place(r: Expr) -> At:
            return {axes[0]: self.rows[r] if self.part.listed else self.number * self.plan.rows + r}

        # A whole tile needs no check of each row, and one of neighbouring rows is a vector.
        with code.when(self.rows[self.plan.rows - 1] >= 0):
            with self.each_row(self.part.listed) as r:
                value = function.output(code, place(r), {self.reduction: self.accumulator[r]})
                code.store(out, function.offset(axes, place(r)), value)
            function.after_store(place, self.plan.rows)
        with code.otherwise():
            self._finish_rows(store_vector)

    def _finish_rows(self, store_vector: StoreVector | None) -> None:
        function, code, product, strip = self.function, self.code, self.product, self.strip
        out, axes = function.arrays[product.output.name], product.output.indices
        with code.loop("r", self.held_rows, unroll=True) as r, code.loop("u", strip.repeat, unroll=True) as u:
            inside = all_of(self.plan.rows == 1 or self.rows[r] >= 0, strip.first + u * strip.step < function.width)
            with code.when(inside):
                whole = (
                    store_vector
                    and strip.vector > 1
                    and product.along_lanes(axes)
                    and product.output.name not in product.wide
                )
                result = code.registers("result", strip.vector, product.dtype) if whole else None
                for v, at, known in self.results(r, u, product.value):
                    value = function.output(code, at, known)
                    if result is None:
                        code.store(out, function.offset_in(product.output, at), value)
                    else:
                        code.store(result, v, value)
                if store_vector and result is not None:
                    store_vector(result, function.offset_in(product.output, self._place(r, u)))
                function.after_store(lambda _: self._place(r, u), 1)

    def results(self, r: Expr, u: Expr, value: Node) -> Iterator[tuple[Expr, At, dict[Node, Expr]]]:
        """Iterating over it emits a loop over a vector's lanes, each with its place and what is known of `value`."""
        function, code, strip, at = self.function, self.code, self.strip, self._place(r, u)
        staged = function.load_vectors(code, value, at, strip.vector, skip=self.reduction)
        with function.each_lane(code, strip.vector) as v:
            total = self.accumulator[(r * strip.repeat + u) * strip.vector + v]
            if self.reduction.op != "sum":
                entries = function.index[function.number("entries") + self.rows[r]]
                total = tirx.Select(entries > 0, total, self._empty())
            yield v, function.shifted(at, v), {self.reduction: total} | {x: each[v] for x, each in staged.items()}

    def merge(self, other: Buffer) -> None:
        raise NotImplementedError

    def _empty(self) -> Expr:
        empty = self.reduction.empty
        return literal(empty, self.product.sum_dtype) if empty else self.function.constant(0)

    def _place(self, r: Expr, u: Expr) -> At:
        """A row or a column beyond the edge is clamped, so that it can be loaded; it is never stored."""
        product, strip = self.product, self.strip
        row = self.rows[r] if self.plan.rows == 1 else tirx.max(self.rows[r], 0)
        at = self.function.unflatten(row, product.row_indices) | self.function.unflatten(
            strip.batch, product.batch_indices
        )
        if product.lane_index:
            col = cast("int32", strip.first + u * strip.step)
            at[product.lane_index] = (
                tirx.min(col, self.function.width - strip.vector) if self.function.architecture else col
            )
        return at

    def cols_at(self, p: Expr, known: int = 0) -> list[Expr]:
        """The coordinates that follow those that are known."""
        return [self.at(f"col{axis}", p) for axis in range(len(self.product.coordinates) - known)]

    def steps(
        self, start: Expr, end: Expr, share: Share = ALONE, unroll: int = 1
    ) -> Iterator[tuple[Expr, Expr | bool]]:
        """Iterating over it emits the loop. Unrolled, it repeats the last position and says that it is not valid,
        so that all the loads of a step can be in flight together."""
        code, stride = self.code, share.count * unroll
        start, end = code.let("start", start + share.me), code.let("end", end)
        with code.loop_of(tirx.ForKind.SERIAL, "step", tirx.truncdiv(end - start + stride - 1, stride)) as step:
            with code.loop("ahead", unroll, unroll=True) as ahead:
                p = start + step * stride + ahead * share.count
                yield (code.let("p", p), True) if unroll == 1 else (code.let("p", tirx.min(p, end - 1)), p < end)

    def _is_across(self, exact: bool) -> bool:
        """With no width to put a CPU's vectors along, they go across the rows."""
        return not (self.function.architecture or exact or self.product.lane_index or self.product.has_inner_loops)

    def each_row(self, exact: bool) -> AbstractContextManager[Expr]:
        if self._is_across(exact):
            return self.function.each_lane(self.code, self.held_rows, "r")
        return self.code.loop("r", self.held_rows, unroll=True)

    def gather(self, slot: Expr, exact: bool) -> dict[Node, Buffer]:
        """Loads each vector operand for all of a slot's rows, by the CPU's gather instruction."""
        gathered: dict[Node, Buffer] = {}
        for access in accesses(self.reduction.body) if self.product.itemsize >= 4 and self._is_across(exact) else ():
            if access.indices == self.product.col_indices[:1] and access != self.product.sparse:
                gathered[access] = self.code.registers("gathered", self.plan.rows, self.product.dtype)
                places = (gathered[access][0], self.function.arrays[access.name][0], self.at("col0", slot))
                self.code.do(
                    tirx.call_extern(
                        "void", f"gather_{self.plan.rows}_{self.product.dtype}", *map(T.address_of, places)
                    )
                )
        return gathered

    @property
    def fills_lanes(self) -> bool:
        """Whether a CPU's vector can have an entry in each lane, from operands that `load_each` takes."""
        own = (set(self.product.axes(x)) for x in accesses(self.reduction.body) if x != self.product.sparse)
        shared = {*self.product.row_indices, *self.product.batch_indices}
        return self._is_across(False) and all(each <= shared or each.isdisjoint(shared) for each in own)

    def load_each(self, count: int, cols: Callable[[Expr], Sequence[Expr]]) -> dict[Node, Buffer]:
        """Fills a vector for each operand that depends on the column, by a load for each lane."""
        loaded: dict[Node, Buffer] = {}
        for access in dict.fromkeys(accesses(self.reduction.body)):
            if access != self.product.sparse and set(self.product.axes(access)) & set(self.product.coordinates):
                loaded[access] = self.code.registers("loaded", count, self.product.sum_dtype)
                with self.code.loop("r", count, unroll=True) as r:
                    at = dict(zip(self.product.coordinates, cols(r), strict=True))
                    self.code.store(loaded[access], r, self.function.value(self.code, access, at, {}))
        return loaded

    def add_along(self) -> Expr:
        """Sums whole vectors of a single row's entries, and gives the position of the first entry that is left."""
        function, code, count = self.function, self.code, (self.end - self.start) // _ALONG
        with code.when(count > 0):
            sums = code.registers("lanes", _ALONG, self.product.sum_dtype)
            with function.each_lane(code, _ALONG) as v:
                code.store(sums, v, function.constant(0))
            with code.loop_of(tirx.ForKind.SERIAL, "step", count) as step:
                first = self.start + step * _ALONG
                loaded = self.load_each(_ALONG, lambda r: self.cols_at(first + r))
                with function.each_lane(code, _ALONG) as v:
                    known = {self.product.sparse: self.stored("values", first + v)} | {x: loaded[x][v] for x in loaded}
                    code.store(sums, v, sums[v] + function.value(code, self.reduction.body, self._place(0, 0), known))
            code.store(self.accumulator, 0, self.accumulator[0] + fold_lanes(function, code, sums))
        return self.start + count * _ALONG

    def _vectors(self) -> tuple[int, int]:
        width = self.strip.vector if self.product.lane_index else self.count
        return self.count // width, width

    def _clear(self) -> None:
        count, width = self._vectors()
        with self.code.loop("i", count, unroll=True) as i, self.function.each_lane(self.code, width) as v:
            self.code.store(self.accumulator, i * width + v, self.function.constant(IDENTITIES[self.reduction.op]))

    def _has_nan(self) -> Expr:
        code, (count, width) = self.code, self._vectors()
        totals = code.registers("totals", width, self.product.sum_dtype)
        with self.function.each_lane(code, width) as v:
            code.store(totals, v, sum((self.accumulator[i * width + v] for i in range(1, count)), self.accumulator[v]))
        return tirx.isnan(fold_lanes(self.function, code, totals))


def prefetch_gathered(function: Function, code: Code, body: Node, at: At) -> None:
    """Asks a CPU for `PREFETCHED` bytes of each operand's row that the entry's column chooses."""
    product = function.product
    for access in dict.fromkeys(accesses(body)):
        axes = product.axes(access)
        if product.along_lanes(axes) and set(axes) & set(product.coordinates) and set(axes) <= at.keys():
            code.do(tirx.call_extern("void", "prefetch_row", T.address_of(function.element(access, at))))


def fold_lanes(function: Function, code: Code, vector: Buffer) -> Expr:
    """The sum of a vector's elements, by halving it in place."""
    width = int(vector.shape[0])
    while width > 1:
        half, width = width // 2, (width + 1) // 2
        with function.each_lane(code, half) as v:
            code.store(vector, v, vector[v] + vector[width + v])
    return vector[0]
