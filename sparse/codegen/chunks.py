"""One thread's work on a chunk of entries that each have an output of their own, as in SDDMM."""

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.emit import Code, all_of, equal
from tvm_dsm.ir.arithmetic import ceil_div
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr

from ..notation.parser import Node, accesses
from .function import At, Function
from .row_tiles import PREFETCHED, fold_lanes, prefetch_gathered

_MAX_HELD_VECTORS = 16
_MAX_HELD_ON_GPU = 32  # elements


class Chunk:
    """`lanes` threads split the inner sum."""

    def __init__(self, function: Function, code: Code, chunk: Expr, batch: Expr, lane: Expr = 0) -> None:
        """Loads only the packed matrix, which no other launch writes."""
        self._function, self._code, self._product, self._plan = function, code, function.product, function.plan
        self._lane, self._batch = lane, batch
        self.start, self.end = (code.let("bound", self._at("ranges", 2 * chunk + i)) for i in (0, 1))
        self._row = None if self._plan.level.lists_rows else code.let("row", self._at("rows", chunk))
        self._vector = min(self._plan.vector, self._product.width)
        self._stride = self._vector * self._plan.lanes
        self._steps = (
            ceil_div(self._product.width, self._stride)
            if function.architecture
            else self._product.width // self._stride
        )
        self._held: dict[Node, Buffer] = {}

    def hold_row(self) -> None:
        """Loads what the chunk's entries have in common into registers."""
        inner, function, code = self._product.inner_sum, self._function, self._code
        fits = (
            self._steps * self._vector <= _MAX_HELD_ON_GPU
            if function.architecture
            else self._steps <= _MAX_HELD_VECTORS
        )
        for access in accesses(inner) if inner and self._row is not None and fits else ():
            if self._product.lane_index in access.indices and not set(access.indices) & set(self._product.col_indices):
                held = self._held[access] = code.registers("held", self._steps * self._vector, self._product.sum_dtype)
                with code.loop("step", self._steps, unroll=True) as step:
                    at = self._along(self._place(None), step)
                    staged = function.load_vectors(code, access, at, self._vector)
                    with function.each_lane(code, self._vector) as v:
                        known = {each: vector[v] for each, vector in staged.items()}
                        code.store(
                            held, step * self._vector + v, function.value(code, access, function.shifted(at, v), known)
                        )

    def inner_sums(self, positions: list[Expr]) -> list[Expr]:
        """This lane's part of each entry's. Several at once, so that their loads overlap.

        A CPU's go in step, and so load each vector of the row that they share only once.
        """
        places, let = [self._place(p) for p in positions], self._code.let
        if self._product.inner_sum is None:
            return [let("total", self._function.constant(0)) for _ in places]
        groups = [[at] for at in places] if self._function.architecture else [places]
        ahead = [self._ahead_of(p) for p in positions if self._plan.prefetch]
        return [let("total", total) for group in groups for total in self._in_step(group, ahead)]

    def stored(self, position: Expr) -> Expr:
        return self._code.let("stored", cast(self._product.sum_dtype, self._value_at(self._item(position)[0])))

    def prefetch(self) -> None:
        """As `RowTile.prefetch`. A chunk has an entry."""
        self._code.ptx("prefetch.global.L1", T.address_of(self._at("col0", self.start)))
        if self._product.reads_values:
            self._code.ptx("prefetch.global.L1", T.address_of(self._value_at(self.start)))

    def finish(self, position: Expr, stored: Expr, total: Expr) -> None:
        product = self._product
        known: dict[Node, Expr] = {product.sparse: stored} | ({product.inner_sum: total} if product.inner_sum else {})
        at = self._place(position)
        if product.scatters and not product.reads_entries:
            at = {**at, None: self._code.let("position", self._at("positions", at[None]))}
        self._function.store_entry(self._code, at, known)

    def _ahead_of(self, p: Expr) -> At:
        return self._place(tirx.min(p + self._plan.prefetch, self._function.number("last")))

    def _in_step(self, places: list[At], ahead: list[At]) -> list[Expr]:
        """The rows of the entries `ahead` are prefetched at the pace at which these are read."""
        function, code, product, vector = self._function, self._code, self._product, self._vector
        assert product.inner_sum is not None
        body, chains = product.inner_sum.body, min(self._plan.repeat, self._steps)
        sums = [code.registers("parts", chains * vector, product.sum_dtype) for _ in places]
        for parts in sums:
            with code.loop("i", chains, unroll=True) as i, function.each_lane(code, vector) as v:
                code.store(parts, i * vector + v, function.constant(0))

        def add(step: Expr, chain: Expr, width: int, held: dict[Node, Buffer]) -> None:
            for at in ahead:
                with code.when(equal(step % max(1, PREFETCHED // (vector * product.itemsize)), 0)):
                    prefetch_gathered(function, code, body, self._along(at, step))
            for at, parts in zip(places, sums, strict=True):
                here = self._along(at, step)
                staged: dict[Node, Buffer] = {}
                for access in (each for each in accesses(body) if each not in held):
                    staged |= function.load_vectors(code, access, here, width)
                inside = not function.architecture or product.width % self._stride == 0
                with code.when(all_of(inside or step * self._stride + self._lane * vector < product.width)):
                    with function.each_lane(code, width) as v:
                        known = {access: each[v] for access, each in staged.items()}
                        known |= {access: each[step * vector + v] for access, each in held.items()}
                        term = function.value(code, body, function.shifted(here, v), known)
                        code.store(parts, chain * vector + v, parts[chain * vector + v] + term)

        def folded(parts: Buffer) -> Expr:
            total = code.registers("total", vector, product.sum_dtype)
            with function.each_lane(code, vector) as v:
                code.store(total, v, sum((parts[i * vector + v] for i in range(1, chains)), parts[v]))
            return fold_lanes(function, code, total)

        rounds = self._steps // chains
        with code.loop("round", rounds, unroll=bool(self._held) or self._steps <= _MAX_HELD_VECTORS) as turn:
            with code.loop("chain", chains, unroll=True) as chain:
                add(turn * chains + chain, chain, vector, self._held)
        for step in range(rounds * chains, self._steps):
            add(step, step % chains, vector, self._held)
        if not function.architecture and product.width % vector:
            add(self._steps, 0, product.width % vector, {})
        return list(map(folded, sums))

    def _value_at(self, position: Expr) -> Expr:
        return self._function.values[self._function.number("values") + position]

    def _at(self, array: str, i: Expr) -> Expr:
        return self._function.index[self._function.number(array) + i]

    def _item(self, p: Expr | None) -> tuple[Expr | None, Expr]:
        """Its entry, and its head. Where no row is held, a GPU's neighbouring lanes take the heads of one entry."""
        product, heads = self._product, self._function.batches
        are_heads_inside = product.batch_indices and product.output_axes()[0] is None
        if not (self._function.architecture and are_heads_inside and self._row is None):
            return p, self._batch
        item = self._code.let("item", p - self.start + self._batch * (self.end - self.start))
        return self.start + tirx.truncdiv(item, heads), tirx.truncmod(item, heads)

    def _place(self, p: Expr | None) -> At:
        product, let, (p, batch) = self._product, self._code.let, self._item(p)
        at = {
            **self._function.unflatten(batch, product.batch_indices),
            product.row_indices[0]: let("row", self._at("rows", p)) if self._row is None else self._row,
        }
        if p is not None:
            at |= {index: let("col", self._at(f"col{axis}", p)) for axis, index in enumerate(product.col_indices)}
        is_elsewhere = product.scatters and product.reads_entries and p is not None
        return {**at, None: let("position", self._at("positions", p)) if is_elsewhere else p}

    def _along(self, at: At, step: Expr) -> At:
        first = cast("int32", step * self._stride + self._lane * self._vector)
        clamped = tirx.min(first, self._product.width - self._vector) if self._function.architecture else first
        return {**at, self._product.lane_index: clamped}
