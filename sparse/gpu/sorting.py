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
from tvm_dsm.codegen.emit import Code, new_buffer, tiles_of, u32
from tvm_dsm.codegen.host import VECTOR_PIPELINE, Program
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr
from tvm_dsm.runtime.signature import Signature
from tvm_dsm.runtime.target import parse_target

MOST_SORTED = 1 << 20
"""Edges, and nodes. Putting a row in order takes the square of its length."""
_FAN, _THREADS = 32, 256
_SPARE = 8
_ASSERT = '__device__ void require_inside(bool inside) { assert(inside && "An edge has an end outside the graph."); }\n'


class Arrays(NamedTuple):
    """Where each starts in the index, for the edges by one of their ends."""

    starts: Any
    own: Any
    other: Any
    positions: Any
    unordered: Any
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
                    total = code.registers("total", 1, "int32")
                    code.store(total, 0, 0)
                    for first, count in (
                        (at.of_1024_rows, row // _FAN**2),
                        (at.of_32_rows + row // _FAN**2 * _FAN, row // _FAN % _FAN),
                        (at.lengths + row // _FAN * _FAN, row % _FAN),
                    ):
                        with code.loop_of(tirx.ForKind.SERIAL, "i", count) as i:
                            code.store(total, 0, total[0] + self._index[first + i])
                    code.store(self._index, at.starts + row, total[0])

    def scatter(self) -> None:
        index = self._index
        with self._each(self._count) as (code, edge):
            for ends, at in zip(self._ends, self._axes, strict=True):
                slot = index[at.starts + cast("int32", ends[edge])] + index[at.positions + edge]
                code.store(index, at.unordered + slot, edge)

    def put_in_order(self) -> None:
        index = self._index
        with self._each(self._count) as (code, slot):
            for ends, others, at in zip(self._ends, self._ends[::-1], self._axes, strict=True):
                edge = code.let("edge", index[at.unordered + slot])
                row, place = code.let("row", cast("int32", ends[edge])), code.registers("place", 1, "int32")
                code.store(place, 0, start := code.let("start", index[at.starts + row]))
                with code.loop_of(tirx.ForKind.SERIAL, "i", code.let("length", index[at.lengths + row])) as i:
                    code.store(place, 0, place[0] + cast("int32", index[at.unordered + start + i] < edge))
                for array, value in ((at.own, row), (at.other, others[edge]), (at.positions, edge)):
                    code.store(index, array + place[0], value)

    def settle(self) -> None:
        """A kernel reads its index before it waits for the launch ahead, which must not be the writer."""
        with self._each(1) as (code, _):
            code.store(self._index, self._size - 1, 0)

    @contextmanager
    def _each(self, count: Expr) -> Iterator[tuple[Code, Expr]]:
        cta = Cta({"all": tiles_of(count, _THREADS)}, {}, _THREADS)
        with cta.when((item := cta.let("item", cta.in_grid["all"] * _THREADS + cta.thread)) < count):
            yield cta, item
        self.host.add(cta.finish(1))
