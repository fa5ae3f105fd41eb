"""A block with no loops: what each element of one array is."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..errors import PatternError
from .coverage import check_coverage
from .expressions import (
    cast,
    dtype_of,
    flat_index,
    flatten,
    function_name,
    in_int64,
    substitute,
    unflatten,
    unwidened,
    with_wide_indices,
)
from .layouts import Ranges, count_of, linear_form
from .loops import Buffer, Expr, Nest, contains, find, uses


@dataclass(frozen=True, eq=False)
class Definition:
    """`buffer[indices] = value` at each point of `axes`. A reduction repeats that over `summed`, from `init`."""

    name: str
    buffer: Buffer
    axes: Ranges
    indices: Sequence[Expr]
    value: Expr
    summed: Ranges = ()
    init: Expr = None
    nest: Nest | None = None
    """The block that it was read from."""

    @staticmethod
    def of(nest: Nest, in_64_bits: bool = False) -> "Definition":
        """Raises PatternError unless the block defines every element of one array, once."""
        store, init = nest.block.body, nest.block.init
        if not isinstance(store, tirx.BufferStore) or nest.block.match_buffers:
            raise PatternError(f"block {nest.name} is not a single assignment")
        check_coverage(nest)
        axes, summed = ([(axis.var, int(axis.dom.extent)) for axis in each] for each in (nest.spatial, nest.reduced))
        own = tirx.BufferLoad(store.buffer, store.indices)
        reads = [load for load in find(store.value, tvm.ir.TensorLoad) if load.source.same_as(store.buffer)]
        if summed:
            starts = isinstance(init, tirx.BufferStore) and not find(init.value, tvm.ir.Var)
            if not (starts and tvm_ffi.structural_equal(tirx.BufferLoad(init.buffer, init.indices), own)):
                raise PatternError(f"block {nest.name} does not start its reduction from a constant")
        if any(not summed or not tvm_ffi.structural_equal(load, own) for load in reads) or (init and not summed):
            raise PatternError(f"block {nest.name} reads {store.buffer.name} while it writes it")
        known = [var for var, _ in (*axes, *summed)]
        if not all(tirx.is_buffer_var(var) or contains(known, var) for var in find(store, tvm.ir.Var)):
            raise PatternError(f"block {nest.name} uses a variable that is not one of its axes")
        start = init.value if summed else None
        made = Definition(nest.name, store.buffer, axes, list(store.indices), store.value, summed, start, nest)
        made = made._in_64_bits() if in_64_bits else made
        _ = made.strides
        return made

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.buffer,)

    @functools.cached_property
    def reads(self) -> tuple[Buffer, ...]:
        sources = (load.source for load in find(self.value, tvm.ir.TensorLoad))
        return tuple(dict.fromkeys(each for each in sources if not each.same_as(self.buffer)))

    @property
    def element(self) -> Expr:
        return tirx.BufferLoad(self.buffer, list(self.indices))

    @functools.cached_property
    def strides(self) -> list[int]:
        """How far each axis moves through the buffer, which it must fill exactly."""
        form, filled = linear_form(flat_index(self.buffer, self.indices), self.axes), 1
        for stride, extent in sorted(zip(form or [], (extent for _, extent in self.axes), strict=False)):
            if extent > 1 and stride == filled:
                filled *= extent
        if form is None or form[-1] or not filled == count_of(self.axes) == size_of(self.buffer):
            raise PatternError(f"block {self.name} does not write each element of {self.buffer.name} once")
        return form[:-1]

    @functools.cached_property
    def only_moves(self) -> bool:
        """Whether it pads, slices, reshapes, concatenates or widens arrays, and computes nothing."""
        return not self.summed and _only_picks(unwidened(self.value))

    def axes_at(self, indices: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
        """The values of the axes when it writes the element at `indices`."""
        flat, values = flat_index(self.buffer, indices), []
        for (var, extent), stride in zip(self.axes, self.strides, strict=True):
            direct = [index for index, own in zip(indices, self.indices, strict=True) if var.same_as(own)]
            values.append((var, direct[0] if direct else flat // max(stride, 1) % extent))
        return values

    def value_at(self, indices: Sequence[Expr]) -> Expr:
        return substitute(self.value, self.axes_at(indices))

    def _in_64_bits(self) -> "Definition":
        """With axes in which the flat index of any array can be worked out."""
        new = [(var, tvm.ir.Var(var.name, "int64")) for var, _ in (*self.axes, *self.summed)]
        axes, summed = ([(dict(new)[var], n) for var, n in each] for each in (self.axes, self.summed))
        *indices, value = (with_wide_indices(substitute(each, new)) for each in (*self.indices, self.value))
        return replace(self, axes=axes, indices=list(map(in_int64, indices)), value=value, summed=summed)

    def statement(self) -> tirx.Stmt:
        """The block in plain loops, less the regions that it reads and writes."""

        def stores(own: Callable[[Expr], Expr]) -> tuple[tirx.Stmt, tirx.Stmt | None]:
            indices = list(map(own, self.indices))
            init = tirx.BufferStore(self.buffer, self.init, indices) if self.summed else None
            return tirx.BufferStore(self.buffer, own(self.value), indices), init

        return _in_loops(self.name, self.axes, self.summed, stores)


@dataclass(frozen=True, eq=False)
class Opaque:
    """A statement that is no definition, such as a scan. It is run as it stands."""

    name: str
    stmt: tirx.Stmt
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    reason: str

    def statement(self) -> tirx.Stmt:
        return self.stmt


@dataclass(frozen=True, eq=False)
class Scatter(Opaque):
    """`buffer[indices] = value` at each point of `axes`, as into a cache. The rest of the array stays as it was.

    An index that is read from an array may be out of range, and then nothing is written.
    """

    axes: Ranges
    indices: Sequence[Expr]
    source: Buffer
    """It has the value at each point of the axes, in order."""

    @staticmethod
    def of(name: str, buffer: Buffer, axes: Ranges, indices: Sequence[Expr], source: Buffer) -> "Scatter":
        at = flatten([var for var, _ in axes], [extent for _, extent in axes])
        is_alike = shape_of(source) == tuple(extent for _, extent in axes)
        value = source[tuple([var for var, _ in axes] if is_alike else unflatten(at, shape_of(source)))]
        stmt = _in_loops(name, axes, (), lambda own: (guarded(buffer, list(map(own, indices)), own(value)), None))
        reads = tuple(dict.fromkeys([source, *(load.source for load in find(list(indices), tvm.ir.TensorLoad))]))
        return Scatter(name, stmt, reads, (buffer,), f"block {name} writes where an array says", axes, indices, source)

    @property
    def buffer(self) -> Buffer:
        return self.writes[0]

    @property
    def keeps_runs(self) -> bool:
        """Whether each 8 neighbours in the source stay so, and aligned."""
        (var, extent), width = self.axes[-1], shape_of(self.buffer)[-1]
        is_alone = var.same_as(self.indices[-1]) and not any(uses(each, var) for each in self.indices[:-1])
        return is_alone and extent % 8 == width % 8 == 0

    def indices_of(self, place: Expr) -> list[Expr]:
        """Of the source's element at a flat index."""
        at = zip((var for var, _ in self.axes), unflatten(place, [extent for _, extent in self.axes]), strict=True)
        values = list(at)
        return [substitute(each, values) for each in self.indices]


def in_range(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """Whether those that are read from an array are."""
    pairs = zip(indices, shape_of(buffer), strict=True)
    read = [(cast("int64", index), extent) for index, extent in pairs if find(index, tvm.ir.TensorLoad)]
    return functools.reduce(
        tirx.And, (tirx.And(index >= 0, index < extent) for index, extent in read), tirx.const(True)
    )


def guarded(buffer: Buffer, indices: Sequence[Expr], value: Expr) -> tirx.Stmt:
    return tirx.IfThenElse(in_range(buffer, indices), tirx.BufferStore(buffer, value, list(indices)), None)


Block = Definition | Opaque


def shape_of(buffer: Buffer) -> tuple[int, ...]:
    return tuple(map(int, buffer.shape))


def size_of(buffer: Buffer) -> int:
    return math.prod(shape_of(buffer))


def function_of(params: Sequence[Buffer], blocks: Sequence[Block]) -> tirx.PrimFunc:
    """The schedulable function that runs these blocks in order."""
    temporaries = [buffer for block in blocks for buffer in block.writes if not contains(params, buffer)]
    stmts = [block.statement() for block in blocks]
    root = s_tir.SBlock([], [], [], "root", tirx.SeqStmt(stmts) if stmts[1:] else stmts[0], None, temporaries)
    func = tirx.PrimFunc(list(params), s_tir.SBlockRealize([], True, root))
    func = func.with_attr({"global_symbol": "main", "tirx.noalias": True, "s_tir": True})
    return s_tir.renew_defs(tvm.get_global_func("script.Complete")(func, [], True))


def _in_loops(name: str, spatial: Ranges, summed: Ranges, make: Callable[[Callable[[Expr], Expr]], Any]) -> tirx.Stmt:
    """`make` gives the block's body and its init, from a function that puts an expression in the block's own axes."""
    kinds, every = [tirx.IterVar.DataPar] * len(spatial) + [tirx.IterVar.CommReduce] * len(summed), [*spatial, *summed]
    ranges = [(tirx.const(0, dtype_of(var)), cast(dtype_of(var), n)) for var, n in every]
    own, loops = ([tvm.ir.Var(var.name, dtype_of(var)) for var, _ in every] for _ in range(2))
    axes = [tirx.IterVar(tvm.ir.Range(*each), var, kind) for var, each, kind in zip(own, ranges, kinds, strict=True)]
    renamed = [(old, new) for (old, _), new in zip(every, own, strict=True)]
    detect = {"tirx.script_parsing_detect_access": tirx.const(3)}
    block = s_tir.SBlock(axes, [], [], name, *make(lambda expr: substitute(expr, renamed)), annotations=detect)
    stmt = s_tir.SBlockRealize(loops, True, block)
    for loop, (start, extent) in reversed(list(zip(loops, ranges, strict=True))):
        stmt = tirx.For(loop, start, extent, tirx.ForKind.SERIAL, stmt)
    return stmt


def _only_picks(value: Expr) -> bool:
    if isinstance(value, tvm.ir.Call) and function_name(value) == "if_then_else":
        condition, *branches = value.args
        is_zero = [isinstance(each, tirx.FloatImm) and each.value == 0 for each in branches]
        picks = all(zero or _only_picks(each) for zero, each in zip(is_zero, branches, strict=True))
        return picks and not find(condition, tvm.ir.TensorLoad)
    return isinstance(value, tvm.ir.TensorLoad) and len(find(value, tvm.ir.TensorLoad)) == 1
