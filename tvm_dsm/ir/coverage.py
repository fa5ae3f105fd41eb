"""Proves that a block's loops, however they are scheduled, visit exactly its axes' ranges."""

import math

import numpy as np
import tvm
from tvm import s_tir, tirx

from ..errors import PatternError
from .expressions import evaluate
from .loops import Expr, Nest, contains, find


def check_coverage(nest: Nest) -> None:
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
