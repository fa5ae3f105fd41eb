"""What a function computes, whatever its loops: one definition for each buffer."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..errors import PatternError
from .expressions import evaluate, flat_index, substitute
from .loops import Buffer, Expr, Nest, contains, find, leaves, nests

MAX_ELEMENTS = 2**31 - 1  # kernels index with 32 bits


class Graph:
    """The blocks of a function in which each block defines every element of one buffer, once."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        self.params: list[Buffer] = list(func.params)
        self.nests = nests(func)
        if not self.nests or len(self.nests) != len(list(leaves(func.body.block.body))):
            raise PatternError("it has statements outside of blocks")
        if not all(map(tirx.is_buffer_var, self.params)):
            raise PatternError("it has a parameter that is not an array")
        self.writers: dict[Buffer, Nest] = {}
        for buffer in (*self.params, *func.body.block.alloc_buffers):
            _check_buffer(buffer)
        for nest in self.nests:
            self._add(nest)
        self.outputs = [param for param in self.params if param in self.writers]

    def _add(self, nest: Nest) -> None:
        store = nest.block.body
        if not isinstance(store, tirx.BufferStore) or nest.block.match_buffers:
            raise PatternError(f"block {nest.name} is not a single assignment")
        if store.buffer in self.writers:
            raise PatternError(f"two blocks write {store.buffer.name}")
        written = [other.block.body.buffer for other in self.nests if isinstance(other.block.body, tirx.BufferStore)]
        for load in find(store.value, tvm.ir.TensorLoad):
            own_sum = nest.reduced and load.source.same_as(store.buffer)
            is_input = contains(self.params, load.source) and not contains(written, load.source)
            if not (own_sum or is_input or load.source in self.writers):
                raise PatternError(f"block {nest.name} reads {load.source.name} before it is written")
        _check_coverage(nest)
        store_strides(nest)
        self.writers[store.buffer] = nest

    def expand(self, expr: Expr, keep: Callable[[Nest], bool] = lambda nest: False) -> Expr:
        """Inlines elementwise blocks, until only inputs, reductions and the blocks to `keep` are loaded."""

        def inline(load: Expr) -> Expr:
            nest = self.writers.get(load.source)
            if nest is None or nest.reduced or keep(nest):
                return load
            return self.expand(substitute(nest.block.body.value, axes_at(nest, load.indices)), keep)

        return tvm_ffi.structural_map(expr, (tvm.ir.TensorLoad, inline))


def shape_of(buffer: Buffer) -> tuple[int, ...]:
    return tuple(map(int, buffer.shape))


def axes_at(nest: Nest, indices: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    """The values of the block's spatial axes when it writes the element at `indices`."""
    store = nest.block.body
    flat = flat_index(store.buffer, indices)
    values = []
    for axis, stride in zip(nest.spatial, store_strides(nest), strict=True):
        direct = [index for index, own in zip(indices, store.indices, strict=True) if own.same_as(axis.var)]
        values.append((axis.var, direct[0] if direct else flat // max(stride, 1) % int(axis.dom.extent)))
    return values


def linear_form(expr: Expr, ranges: Sequence[tuple[Expr, int]]) -> list[int] | None:
    """The constant coefficients of the variables in `expr`, and then its constant term."""
    analyzer = tvm.sym.Analyzer()
    for var, extent in ranges:
        analyzer.bind(var, tvm.ir.Range(tirx.const(0, var.ty.dtype), tirx.const(extent, var.ty.dtype)))
    simple = analyzer.simplify(expr, 3)
    if not ranges:
        return [int(simple)] if isinstance(simple, tirx.IntImm) else None
    terms = [analyzer.simplify(term) for term in tvm.sym.detect_linear_equation(simple, [v for v, _ in ranges])]
    return [int(term) for term in terms] if terms and all(isinstance(t, tirx.IntImm) for t in terms) else None


def store_strides(nest: Nest) -> list[int]:
    """How far each spatial axis moves through the block's buffer, which it must fill exactly."""
    store = nest.block.body
    extents = [int(axis.dom.extent) for axis in nest.spatial]
    ranges = [(axis.var, extent) for axis, extent in zip(nest.spatial, extents, strict=True)]
    form = linear_form(flat_index(store.buffer, store.indices), ranges)
    filled = 1
    for stride, extent in sorted(zip(form or [], extents, strict=False)):
        if extent > 1 and stride == filled:
            filled *= extent
    if form is None or form[-1] or not filled == math.prod(extents) == math.prod(shape_of(store.buffer)):
        raise PatternError(f"block {nest.name} does not write each element of {store.buffer.name} once")
    return form[:-1]


def _check_buffer(buffer: Buffer) -> None:
    if not all(isinstance(extent, tirx.IntImm) for extent in buffer.shape):
        raise PatternError(f"the shape of {buffer.name} is not constant")
    if len(buffer.strides) or not isinstance(buffer.elem_offset, tirx.IntImm) or int(buffer.elem_offset):
        raise PatternError(f"{buffer.name} declares its own strides or offset")
    if not 0 < math.prod(shape_of(buffer)) <= MAX_ELEMENTS:
        raise PatternError(f"{buffer.name} is empty, or has 2**31 elements or more")


def _check_coverage(nest: Nest) -> None:
    """The loops and the predicate must visit the block's whole domain, and each term of a sum once."""
    partial = PatternError(f"the loops of block {nest.name} do not visit exactly its axes' ranges")
    axes = list(nest.block.iter_vars)
    bounds = [bound for loop in nest.loops for bound in (loop.min, loop.extent)]
    bounds += [bound for axis in axes for bound in (axis.dom.min, axis.dom.extent)]
    if not all(isinstance(bound, tirx.IntImm) for bound in bounds) or any(int(a.dom.min) for a in axes):
        raise PatternError(f"block {nest.name} has a loop whose range is not constant")
    if len(nest.spatial) + len(nest.reduced) != len(axes) or isinstance(nest.block.body, s_tir.SBlockRealize):
        raise partial
    moving = [loop for loop in nest.loops if int(loop.extent) > 1]
    fixed = {loop.loop_var: np.array(int(loop.min)) for loop in nest.loops}
    conditions = _conjuncts(nest.realize.predicate)
    groups = _groups(nest, moving)
    unused = [loop for loop in moving if not any(contains(loops, loop) for _, loops in groups)]
    if nest.reduced and unused:
        # Repeating a whole sum restarts it; repeating a step inside it counts a term twice.
        summing = [loop for loop in nest.loops_over(nest.reduced) if contains(moving, loop)]
        first = next((i for i, loop in enumerate(moving) if contains(summing, loop)), len(moving))
        if any(contains(unused, loop) for loop in moving[first:]):
            raise partial
    for group, loops in groups:
        grids = np.ix_(*(np.arange(int(loop.extent)) + int(loop.min) for loop in loops))
        values = fixed | {loop.loop_var: grid for loop, grid in zip(loops, grids, strict=True)}
        others = [loop.loop_var for loop in moving if not contains(loops, loop)]
        visited = np.ones([int(loop.extent) for loop in loops], bool)
        for condition in list(conditions):
            if not any(contains(others, var) for var in find(condition, tvm.ir.Var)):
                visited = visited & evaluate(condition, values).astype(bool)
                conditions = [other for other in conditions if other is not condition]
        extents = [int(axes[i].dom.extent) for i in group]
        points = [np.broadcast_to(evaluate(nest.realize.iter_values[i], values), visited.shape) for i in group]
        try:
            flat = np.ravel_multi_index([np.atleast_1d(point[visited]) for point in points], extents)
        except ValueError:
            raise partial from None
        counts = np.bincount(flat, minlength=math.prod(extents))
        if counts.min() < 1 or (counts.max() > 1 and any(contains(nest.reduced, axes[i]) for i in group)):
            raise partial
    if conditions:
        raise partial


def _groups(nest: Nest, moving: list[tirx.For]) -> list[tuple[list[int], list[tirx.For]]]:
    """The block's axes, grouped so that no two groups share a loop."""
    groups: list[tuple[list[int], list[tirx.For]]] = []
    for i, axis in enumerate(nest.block.iter_vars):
        members, loops = [i], [loop for loop in nest.loops_over([axis]) if contains(moving, loop)]
        apart = []
        for others, theirs in groups:
            if any(contains(theirs, loop) for loop in loops):
                members, loops = others + members, theirs + [x for x in loops if not contains(theirs, x)]
            else:
                apart.append((others, theirs))
        groups = [*apart, (members, loops)]
    return groups


def _conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, tirx.And):
        return _conjuncts(condition.a) + _conjuncts(condition.b)
    return [] if isinstance(condition, tirx.IntImm) and condition.value else [condition]
