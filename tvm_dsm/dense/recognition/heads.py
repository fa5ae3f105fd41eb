"""Reads a result whose elements each need several columns of one head of a product."""

import functools
from collections.abc import Mapping

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from ...errors import PatternError
from ...ir.definitions import Definition, shape_of
from ...ir.expressions import as_choice, cast, dtype_of, evaluate, flat_index, substitute, unflatten, with_loads
from ...ir.heads import WIDEST_HEAD, Heads, HeadSum, Partner
from ...ir.layouts import analyzer_for, count_of, with_simple_indices
from ...ir.loops import Buffer, Expr, find, uses

_MOST_TRIED = 1 << 24  # elements, where TVM cannot simplify an index

Terms = Mapping[Buffer, tuple[Definition, Expr]]
"""Sums that may be over a head, each with its term in loads of the product and of stored arrays."""


class HeadReader:
    """The result's last axis must run along the product's columns. All that it gives is in the result's own axes."""

    def __init__(self, result: Definition, value: Expr, product: Buffer, terms: Terms) -> None:
        """Raises PatternError if it needs a column of another head or row."""
        self._unlike = PatternError(f"block {result.name} mixes elements of a product that lie in different heads")
        last = [axis for axis, stride in zip(result.axes, result.strides, strict=True) if stride == 1 and axis[1] > 1]
        widths = {count_of(block.summed) for block, _ in terms.values()}
        if not last or len(widths) > 1:
            raise self._unlike
        (self.axis, extent), self._axes = last[0], result.axes
        self._product, self._terms, self._analyzer = product, terms, analyzer_for(result.axes)
        self._cols, self._sums, self._uses = np.arange(extent), list[tuple[Expr, HeadSum]](), list[list]()
        value = self._without_sums(value)
        for each in (value, *(each.value for _, each in self._sums)):
            self._note(each, np.ones(extent, bool))
        if not self._uses:
            raise self._unlike

        load, used = self._uses[0]
        start = self._analyzer.simplify(substitute(_flat(load), [(self.axis, int(used.argmax()))]))
        found = (self._along_axis(_flat(load) - start, used) for load, used in self._uses)
        if len(offsets := [each for each in found if each is not None]) < len(self._uses):
            raise self._unlike
        tables = [self._table(each) for each in offsets]
        first = min(int(table[used].min()) for table, (_, used) in zip(tables, self._uses, strict=True))
        self.own = product[tuple(unflatten(start + first + self.axis, shape_of(product)))]
        """The product's element in the result's own column."""
        tables = [np.where(used, table - first, -1) for table, (_, used) in zip(tables, self._uses, strict=True)]
        fitting = (n for n in widths or range(8, WIDEST_HEAD + 1, 8) if extent % n == 0)
        if not (width := next((n for n in fitting if all(_sources(each, n) for each in tables)), 0)):
            raise self._unlike

        partners, self._stand_ins = list[Partner](), list[Expr]()
        for offset, table in zip(offsets, tables, strict=True):
            if ((table < 0) | (table == self._cols)).all():
                self._stand_ins.append(self.own)
            else:
                var = tvm.ir.Var("partner", "float32")
                partners.append(Partner(var, offset - first - self.axis, _sources(table, width)))
                self._stand_ins.append(cast(dtype_of(product), var))
        sums = (HeadSum(each.var, self._without_partners(each.value)) for _, each in self._sums)
        self.value, self.heads = self._without_partners(value), Heads(width, (*partners, *sums))

    def _without_sums(self, value: Expr) -> Expr:
        def take(load: Expr) -> Expr:
            if load.source not in self._terms:
                return load
            block, term = self._terms[load.source]
            width, place = count_of(block.summed), _flat(load)
            head, within = (tvm.ir.Var(name, dtype_of(self.axis)) for name in ("head", "within"))
            analyzer = analyzer_for([*self._axes, (head, max(1, len(self._cols) // width)), (within, width)])
            if uses(analyzer.simplify(substitute(place, [(self.axis, head * width + within)])), within):
                raise self._unlike
            load = with_simple_indices(load, self._analyzer)
            if not (known := [each for old, each in self._sums if tvm_ffi.structural_equal(old, load)]):
                along = unflatten(self.axis % width, [extent for _, extent in block.summed])
                at = [*block.axes_at(list(load.indices)), *zip((var for var, _ in block.summed), along, strict=True)]
                known.append(HeadSum(tvm.ir.Var("head_sum", "float32"), self._without_sums(substitute(term, at))))
                self._sums.append((load, known[0]))
            return cast(dtype_of(load), known[0].var)

        return with_loads(value, take)

    def _note(self, value: Expr, used: np.ndarray) -> None:
        """Finds the product's loads, and the columns in which no choice passes them over."""

        def visit(node: Expr) -> Expr:
            if (choice := as_choice(node)) and (condition := self._along_axis(choice[0], used)) is not None:
                holds = self._table(condition).astype(bool)
                self._note(choice[1], used & holds)
                self._note(choice[2], used & ~holds)
                return tirx.const(0, dtype_of(node))
            if isinstance(node, tvm.ir.TensorLoad) and node.source.same_as(self._product):
                if (i := self._number(node)) is None:
                    self._uses.append([node, used])
                else:
                    self._uses[i][1] = self._uses[i][1] | used
            return node

        if used.any():
            tvm_ffi.structural_map(value, (tvm.ir.Expr, visit), order="pre")

    def _number(self, load: Expr) -> int | None:
        return next((i for i, (old, _) in enumerate(self._uses) if tvm_ffi.structural_equal(old, load)), None)

    def _without_partners(self, value: Expr) -> Expr:
        return with_loads(
            value, lambda x: self._stand_ins[self._number(x) or 0] if x.source.same_as(self._product) else x
        )

    def _along_axis(self, value: Expr, used: np.ndarray) -> Expr | None:
        """If it depends on nothing else, in the columns where it is used."""
        if find(value, tvm.ir.TensorLoad):
            return None
        others, cols = [each for each in self._axes if not each[0].same_as(self.axis)], self._cols[used]
        analyzer = analyzer_for(others)
        analyzer.bind(self.axis, tvm.ir.Range(*(cast(dtype_of(self.axis), int(n)) for n in (cols[0], cols[-1] + 1))))
        simple = analyzer.simplify(value, 3)
        if others := [(var, extent) for var, extent in others if uses(simple, var)]:
            if count_of(others) * len(cols) > _MOST_TRIED:
                return None
            grid = np.ix_(*(np.arange(extent) for _, extent in others), cols)
            values = evaluate(simple, dict(zip([*(var for var, _ in others), self.axis], grid, strict=True)))
            if (values != values[(0,) * len(others)]).any():
                return None
        return analyzer.simplify(substitute(simple, [(var, 0) for var, _ in others]))

    def _table(self, value: Expr) -> np.ndarray:
        return np.broadcast_to(evaluate(value, {self.axis: self._cols}), self._cols.shape)


def _flat(load: Expr) -> Expr:
    return flat_index(load.source, load.indices)


def _sources(table: np.ndarray, width: int) -> tuple[int, ...]:
    """`Partner.sources`, given each column's partner or -1. It is empty unless all heads and threads are alike."""
    cols = np.flatnonzero(table >= 0)
    partners, slot = table[cols], functools.partial(_slot, width)
    sources = np.arange(width // 4)
    sources[slot(cols)] = slot(partners)
    is_at_hand = (partners // width == cols // width) & (partners % 8 // 2 == cols % 8 // 2)
    return tuple(sources.tolist()) if (is_at_hand & (sources[slot(cols)] == slot(partners))).all() else ()


def _slot(width: int, cols: np.ndarray) -> np.ndarray:
    return cols % width // 8 * 2 + cols % 2
