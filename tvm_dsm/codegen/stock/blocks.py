"""A function as a list of plain blocks, which say what each element of one array is, and other statements."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ...ir.expressions import cast, dtype_of, is_float, numpy_dtype, substitute
from ...ir.loops import Buffer, Expr, contains, find, leaves, uses
from .numerics import in_float32, wide_type

_GUESS = 128  # for an extent that is known only at the call
_COMBINERS = (tirx.Add, tirx.Mul, tirx.Max, tirx.Min, tirx.And, tirx.Or)

Bindings = list[tuple[Expr, Expr]]


class Axis(NamedTuple):
    var: Expr
    extent: Expr


def size(axes: Iterable[Axis]) -> int:
    """For choosing a schedule, and never for indexing."""
    return math.prod(guess(axis.extent) for axis in axes)


def guess(extent: Expr) -> int:
    if not isinstance(extent, tirx.IntImm):
        extent = tvm.sym.Analyzer().simplify(substitute(extent, [(var, _GUESS) for var in find(extent, tvm.ir.Var)]))
    return max(0, int(extent)) if isinstance(extent, tirx.IntImm) else _GUESS


@dataclass(frozen=True, eq=False)
class Reduction:
    """Its arithmetic is in float32 at the least."""

    axes: tuple[Axis, ...]
    combine: Any
    init: Expr
    term: Expr
    guard: Expr | None
    """Which terms count."""
    result: Expr
    """The variable that stands for it in its block's value."""

    @property
    def identity(self) -> Expr:
        dtype = dtype_of(self.result)
        if self.combine not in (tirx.Max, tirx.Min):
            return tirx.const(int(self.combine in (tirx.Mul, tirx.And)), dtype)
        if is_float(dtype):
            return tirx.const(math.inf if self.combine is tirx.Min else -math.inf, dtype)
        return tirx.max_value(dtype) if self.combine is tirx.Min else tirx.min_value(dtype)

    @property
    def reads_along_rows(self) -> bool:
        """Whether successive terms are neighbours in the largest array that they read."""
        loads = (each for each in find(self.term, tvm.ir.TensorLoad) if each.indices)
        largest = max(loads, key=lambda each: math.prod(map(guess, each.source.shape)), default=None)
        moving = [index for index in largest.indices if find(index, tvm.ir.Var)] if largest is not None else []
        return not moving or uses(moving[-1], self.axes[-1].var)


class Product(NamedTuple):
    """A sum of `left * right`. The rows are the axes of `left` alone, and the columns hold the output's last axis."""

    left: Expr
    right: Expr
    batch: list[Axis]
    rows: list[Axis]
    cols: list[Axis]


@dataclass(frozen=True, eq=False)
class Block:
    """`output[indices] = value` at each point of the axes where the guard holds."""

    output: Buffer
    indices: tuple[Expr, ...]
    axes: tuple[Axis, ...]
    value: Expr
    guard: Expr | None = None
    reduction: Reduction | None = None

    @property
    def expressions(self) -> list[Expr]:
        sums = (self.reduction.init, self.reduction.term, self.reduction.guard) if self.reduction else ()
        return [each for each in (self.value, self.guard, *sums) if each is not None]

    @property
    def loads(self) -> list[Expr]:
        return find(self.expressions, tvm.ir.TensorLoad)

    @property
    def steps(self) -> int:
        return size(self.axes) * (size(self.reduction.axes) if self.reduction else 1)

    @property
    def product(self) -> Product | None:
        sums = self.reduction
        if not sums or sums.combine is not tirx.Add or sums.guard is not None or not isinstance(sums.term, tirx.Mul):
            return None
        left, right = sums.term.a, sums.term.b
        rows, cols = (
            [axis for axis in self.axes if uses(one, axis.var) and not uses(other, axis.var)]
            for one, other in ((left, right), (right, left))
        )
        own = [axis.var for axis in (*rows, *cols)]
        if not own:
            return None
        if rows and rows[-1].var.same_as(self.axes[-1].var):
            left, right, rows, cols = right, left, cols, rows
        return Product(left, right, [axis for axis in self.axes if not contains(own, axis.var)], rows, cols)

    def mapped(self, rule: Any) -> "Block":
        """With a rule of `structural_map` applied to its expressions."""

        def each(expr: Expr | None) -> Expr | None:
            return None if expr is None else tvm_ffi.structural_map(expr, rule)

        sums = self.reduction
        sums = sums and replace(sums, init=each(sums.init), term=each(sums.term), guard=each(sums.guard))
        return replace(self, value=each(self.value), guard=each(self.guard), reduction=sums)


Step: TypeAlias = Block | tirx.Stmt


def read_steps(body: tirx.Stmt) -> list[Step]:
    return [step for stmt in _statements(body) for step in _blocks(stmt) or [stmt]]


def _statements(stmt: tirx.Stmt) -> Iterator[tirx.Stmt]:
    if isinstance(stmt, tirx.SeqStmt):
        for part in stmt.seq:
            yield from _statements(part)
    elif (
        isinstance(stmt, s_tir.SBlockRealize)
        and _only_groups(stmt)
        and not isinstance(stmt.block.body, tirx.BufferStore)
    ):
        yield from _statements(stmt.block.body)
    else:
        yield stmt


def _only_groups(realize: s_tir.SBlockRealize) -> bool:
    block = realize.block
    return not (block.iter_vars or block.alloc_buffers or block.match_buffers or _conjuncts(realize.predicate))


def _blocks(stmt: tirx.Stmt) -> list[Block]:
    """One for each array that a plain nest of loops writes. None of them, if it is anything else."""
    (realize, loops), *others = leaves(stmt)
    if others or not isinstance(realize, s_tir.SBlockRealize) or not _is_rectangle(realize, loops):
        return []
    block, axes, shifts = realize.block, list[Axis](), Bindings()
    for loop in loops:
        is_unit = isinstance(loop.extent, tirx.IntImm) and int(loop.extent) == 1
        shifts.append((loop.loop_var, loop.min if is_unit else loop.loop_var + loop.min))
        axes += [] if is_unit else [Axis(loop.loop_var, cast(dtype_of(loop.loop_var), loop.extent))]
    values = [substitute(value, shifts) for value in realize.iter_values]
    known = [*shifts, *zip((axis.var for axis in block.iter_vars), values, strict=True)]
    stores, inits = _stores(block.body, known), [] if block.init is None else _stores(block.init, known)
    conditions = _conjuncts(substitute(realize.predicate, known))
    if len(inits) != (0 if block.init is None else len(stores)):
        return []
    found = [_block(store, axes, conditions, inits[i] if inits else None) for i, store in enumerate(stores)]
    written = [store.buffer for store in stores]
    if all(each and not any(contains(written, var) for var in find(each.expressions, tvm.ir.Var)) for each in found):
        return [each for each in found if each]
    return []


def _is_rectangle(realize: s_tir.SBlockRealize, loops: Sequence[tirx.For]) -> bool:
    """Each loop is serial and has fixed bounds. A reduction starts in the first step of the loops that it has."""
    block, variables = realize.block, [loop.loop_var for loop in loops]
    if block.alloc_buffers or block.match_buffers or any(loop.kind != tirx.ForKind.SERIAL for loop in loops):
        return False
    bounds = [[loop.min, loop.extent] for loop in loops]
    if any(contains(variables, var) for var in find(bounds, tvm.ir.Var)) or any(
        loop.step is not None for loop in loops
    ):
        return False
    starts, prove = [(loop.loop_var, loop.min) for loop in loops], tvm.sym.Analyzer().can_prove_equal
    return all(
        prove(substitute(value, starts), axis.dom.min) and (isinstance(value, tvm.ir.Var) or prove(axis.dom.extent, 1))
        for axis, value in zip(block.iter_vars, realize.iter_values, strict=True)
        if axis.iter_type == tirx.IterVar.CommReduce
    )


def _stores(body: tirx.Stmt, known: Bindings) -> list[tirx.BufferStore]:
    """With their variables spelled out. Empty if the body does more than name values and store them."""
    known, stores = list(known), list[tirx.BufferStore]()
    for stmt in body.seq if isinstance(body, tirx.SeqStmt) else [body]:
        if isinstance(stmt, tirx.Bind) and not stores and isinstance(stmt.value.ty, tvm.ir.PrimType):
            known.append((stmt.var, substitute(stmt.value, known)))
        elif isinstance(stmt, tirx.BufferStore) and not contains([each.buffer for each in stores], stmt.buffer):
            stores.append(substitute(stmt, known))
        else:
            return []
    return stores


def _block(store: Any, axes: list[Axis], conditions: list[Expr], init: Any) -> Block | None:
    placed = [index for index in store.indices if not isinstance(index, tirx.IntImm)]
    spatial = tuple(axis for index in placed for axis in axes if axis.var.same_as(index))
    reduced = tuple(axis for axis in axes if not contains(placed, axis.var))
    if len(spatial) != len(placed) or len(spatial) + len(reduced) != len(axes):
        return None
    of_terms = [each for each in conditions if any(uses(each, axis.var) for axis in reduced)]
    guard = _all([each for each in conditions if not contains(of_terms, each)])
    block = Block(store.buffer, tuple(store.indices), spatial, store.value, guard)
    if init is None:
        return None if reduced else block
    own, update = tirx.BufferLoad(store.buffer, store.indices), store.value
    if type(update) not in _COMBINERS or not tvm_ffi.structural_equal(tirx.BufferLoad(init.buffer, init.indices), own):
        return None
    terms = [b for a, b in ((update.a, update.b), (update.b, update.a)) if tvm_ffi.structural_equal(a, own)]
    if not terms or any(uses(init.value, axis.var) for axis in reduced):
        return None
    result = tvm.ir.Var("result", wide_type(dtype_of(own)))
    sums = Reduction(reduced, type(update), in_float32(init.value), in_float32(terms[0]), _all(of_terms), result)
    if sums.combine in (tirx.Max, tirx.Min) and _is_furthest(init.value, sums.identity):
        sums = replace(sums, init=sums.identity)
    if any(isinstance(axis.extent, tirx.IntImm) and int(axis.extent) <= 0 for axis in reduced):
        return replace(block, value=sums.init)
    if not reduced:
        return replace(block, value=sums.combine(sums.init, sums.term))
    return replace(block, value=result, reduction=sums)


def _is_furthest(init: Expr, infinity: Expr) -> bool:
    """TE starts a maximum from the least finite number, which would hide a row of -inf."""
    if not isinstance(init, tirx.FloatImm) or init.value * infinity.value < 0:
        return False
    return abs(init.value) >= float(ml_dtypes.finfo(numpy_dtype(dtype_of(init))).max)


def _conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, tirx.And):
        return _conjuncts(condition.a) + _conjuncts(condition.b)
    return [] if isinstance(condition, tirx.IntImm) and condition.value else [condition]


def _all(conditions: list[Expr]) -> Expr | None:
    return tirx.all(*conditions) if conditions else None
