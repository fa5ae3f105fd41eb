"""Sorts a small list of edges by each of its ends in one call, where PyTorch's many launches would outlast a layer.

It is a counting sort. A row's entries then take the order of the list, so that every run gives the same bits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tvm
from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.compiler import generate
from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import Code, all_of, equal, new_buffer, tiles_of, u32
from tvm_dsm.codegen.host import VECTOR_PIPELINE, Program
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr
from tvm_dsm.runtime.signature import Signature
from tvm_dsm.runtime.target import parse_target

_FAN, _THREADS = 32, 256
_RUN = _FAN**2  # edges of the list; a row with more is long
MOST_SORTED = _RUN**2 // 2
"""Edges, and nodes. A long row then has a place for each run. From twice as many, PyTorch's sort is the faster."""
_SPARE = 8
_ASSERT = '__device__ void require_inside(bool inside) { assert(inside && "An edge has an end outside the graph."); }\n'


class Arrays(NamedTuple):
    """Where each starts in the index, for the edges by one of their ends."""

    starts: Any
    own: Any
    other: Any
    positions: Any
    unordered: Any
    """A row's edges in any order, or for a long row how many it has in each run."""
    lengths: Any
    of_32_rows: Any
    of_1024_rows: Any


def layout(shape: Sequence[Any], count: Any) -> tuple[list[Arrays], Any]:
    """With the index's length. It takes numbers or expressions."""
    found, end = [], 0
    for rows in shape:
        starts = []
        for size in (rows + 1, count, count, count, count, rows, rows // _FAN + 1, rows // _FAN**2 + 1):
            starts.append(end)
            end = end + size
        found.append(Arrays(*starts))
    return found, end + _SPARE


def edge_sorter(dtype: str, architecture: str) -> Any:
    """It takes the shape's two extents, the two arrays of ends, and an index of zeros."""
    shape, count = [tvm.ir.Var(name, "int32") for name in ("rows", "cols")], tvm.ir.Var("count", "int32")
    ends = [new_buffer(f"ends{axis}", [count], dtype, data_alignment=4) for axis in range(2)]
    index = new_buffer("index", [tvm.ir.Var("size", "int32")], "int32", data_alignment=4)
    sort = _Sort(shape, count, ends, index)
    for step in (sort.count, sort.add_up, sort.scatter, sort.put_in_order, sort.settle):
        step()
    func = tirx.PrimFunc([*shape, *ends, index], sort.host.body()).with_attr("global_symbol", "main")
    program = Program(func, VECTOR_PIPELINE, Signature((), (), architecture, 4), "sort edges")
    return generate(program, parse_target(f"cuda -arch={architecture}")).module["main"]


class _Sort:
    """Each step is a launch."""

    def __init__(self, shape: Sequence[Expr], count: Expr, ends: Sequence[Buffer], index: Buffer) -> None:
        self._shape, self._count, self._ends, self._index, self.host = shape, count, ends, index, Code()
        arrays, self._size = layout(shape, count)
        self._axes = [Arrays(*(self.host.let("first", start) for start in each)) for each in arrays]

    def count(self) -> None:
        """`positions` gets the number of the row's edges that came first."""
        with self._each(self._count) as (code, edge):
            for ends, extent, at in zip(self._ends, self._shape, self._axes, strict=True):
                is_inside = tirx.And(ends[edge] >= 0, ends[edge] < cast(str(ends.dtype), extent))
                code.do(T.cuda.func_call("require_inside", is_inside, source_code=_ASSERT))
                row, before = code.let("row", cast("int32", ends[edge])), code.registers("before", 1, "uint32")
                for cell in (at.of_1024_rows + row // _FAN**2, at.of_32_rows + row // _FAN):
                    code.ptx("red.global.add.u32", T.address_of(self._index[cell]), u32(1))
                code.ptx("atom.global.add.u32", before[0], T.address_of(self._index[at.lengths + row]), u32(1))
                code.store(self._index, at.positions + edge, before[0])

    def add_up(self) -> None:
        with self._each(tirx.max(*self._shape) + 1) as (code, row):
            for extent, at in zip(self._shape, self._axes, strict=True):
                with code.when(row <= extent):
                    start = self._sum(code, at.of_1024_rows, row // _FAN**2)
                    start += self._sum(code, at.of_32_rows + row // _FAN**2 * _FAN, row // _FAN % _FAN)
                    start += self._sum(code, at.lengths + row // _FAN * _FAN, row % _FAN)
                    code.store(self._index, at.starts + row, start)

    def scatter(self) -> None:
        index = self._index
        with self._each(self._count) as (code, edge):
            for ends, at in zip(self._ends, self._axes, strict=True):
                _, start, length = self._row(code, ends, at, edge)
                with code.when(length <= _RUN):
                    code.store(index, at.unordered + start + index[at.positions + edge], edge)
                with code.otherwise():
                    code.ptx("red.global.add.u32", T.address_of(index[at.unordered + start + edge // _RUN]), u32(1))

    def put_in_order(self) -> None:
        with self._each(self._count) as (code, item):
            for ends, others, at in zip(self._ends, self._ends[::-1], self._axes, strict=True):
                self._place(code, ends, others, at, item)

    def _place(self, code: Code, ends: Buffer, others: Buffer, at: Arrays, item: Expr) -> None:
        """Of the short row's edge in this slot, and of this edge if its row is long. Neighbours then read alike."""
        index = self._index

        def put(place: Expr, row: Expr, edge: Expr) -> None:
            for array, value in ((at.own, row), (at.other, others[edge]), (at.positions, edge)):
                code.store(index, array + place, value)

        edge = code.let("edge", index[at.unordered + item])
        row, start, length = self._row(code, ends, at, edge)
        with code.when(all_of(length <= _RUN, start <= item, item < start + length)):
            put(start + code.sum_of(length, lambda i: index[at.unordered + start + i] < edge), row, edge)
        row, start, length = self._row(code, ends, at, item)
        with code.when(length > _RUN):
            in_own_run = code.sum_of(item % _RUN, lambda i: equal(ends[item // _RUN * _RUN + i], row))
            put(start + self._sum(code, at.unordered + start, item // _RUN) + in_own_run, row, item)

    def settle(self) -> None:
        """A kernel reads its index before it waits for the launch ahead, which must not be the writer."""
        with self._each(1) as (code, _):
            code.store(self._index, self._size - 1, 0)

    def _row(self, code: Code, ends: Buffer, at: Arrays, edge: Expr) -> tuple[Expr, Expr, Expr]:
        """With its start and its length."""
        row = code.let("row", cast("int32", ends[edge]))
        return row, code.let("start", self._index[at.starts + row]), code.let("length", self._index[at.lengths + row])

    def _sum(self, code: Code, first: Expr, count: Expr) -> Expr:
        return code.sum_of(count, lambda i: self._index[first + i])

    @contextmanager
    def _each(self, count: Expr) -> Iterator[tuple[Code, Expr]]:
        cta = Cta({"all": tiles_of(count, _THREADS)}, {}, _THREADS)
        with cta.when((item := cta.let("item", cta.in_grid["all"] * _THREADS + cta.thread)) < count):
            yield cta, item
        self.host.add(cta.finish(1))
