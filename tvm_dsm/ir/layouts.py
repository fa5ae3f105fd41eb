"""Index expressions as sums of digits times strides, which is how every reshape, transpose and slice moves."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import tirx

from .expressions import dtype_of, evaluate, substitute, unflatten, with_loads
from .loops import Expr, find

Ranges = Sequence[tuple[Expr, int]]
"""Variables, each with its extent."""
Layout = tuple[tuple[int, int], ...]
"""The extent and the stride of each digit of one index, the most significant first."""


@dataclass(frozen=True, eq=False)
class Digit:
    """The part `axis // place % extent` of an axis."""

    var: Expr
    extent: int
    axis: Expr
    place: int


def analyzer_for(ranges: Ranges) -> tvm.sym.Analyzer:
    analyzer = tvm.sym.Analyzer()
    for var, extent in ranges:
        analyzer.bind(var, tvm.ir.Range(tirx.const(0, dtype_of(var)), tirx.const(extent, dtype_of(var))))
    return analyzer


def with_simple_indices(expr: Expr, analyzer: tvm.sym.Analyzer) -> Expr:
    """The rest stays as it is, since TVM would simplify floats as if they were real numbers."""
    return with_loads(expr, lambda load: tirx.BufferLoad(load.source, list(map(analyzer.simplify, load.indices))))


def linear_form(expr: Expr, ranges: Ranges) -> list[int] | None:
    """The constant coefficients of the variables in `expr`, and then its constant term."""
    analyzer = analyzer_for(ranges)
    simple = analyzer.simplify(tirx.const(expr) if isinstance(expr, int) else expr, 3)
    if not ranges:
        return [int(simple)] if isinstance(simple, tirx.IntImm) else None
    terms = [analyzer.simplify(term) for term in tvm.sym.detect_linear_equation(simple, [v for v, _ in ranges])]
    return [int(term) for term in terms] if terms and all(isinstance(t, tirx.IntImm) for t in terms) else None


def in_digits(exprs: Sequence[Expr], ranges: Ranges) -> tuple[list[Digit], list[list[int]]] | None:
    """Splits the axes into digits in which each expression is linear, and gives their linear forms."""
    whole = [Digit(var, extent, var, 1) for var, extent in ranges]
    found = _forms(exprs, ranges, whole)
    if found or any(not isinstance(expr, int) and find(expr, tvm.ir.TensorLoad) for expr in exprs):
        return found
    digits = []
    for var, extent in ranges:
        along = {other: np.array(0) for other, _ in ranges} | {var: np.arange(extent)}
        walks = (np.broadcast_to(evaluate(expr, along), extent) for expr in exprs if not isinstance(expr, int))
        for high, low in itertools.pairwise(sorted({1, extent}.union(*map(_carries, walks)), reverse=True)):
            if high % low:
                return None
            digits.append(Digit(tvm.ir.Var("digit", dtype_of(var)), high // low, var, low))
    return _forms(exprs, ranges, digits)


def from_digits(axis: Expr, values: Iterable[tuple[Digit, Expr]]) -> Expr:
    return sum(value * digit.place for digit, value in values if digit.axis.same_as(axis))


def merged(digits: Iterable[tuple[int, int]]) -> Layout:
    """The same layout with as few digits as it can have."""
    kept: list[tuple[int, int]] = []
    for extent, stride in digits:
        if kept and kept[-1][1] == extent * stride:
            kept[-1] = (kept[-1][0] * extent, stride)
        elif extent > 1:
            kept.append((extent, stride))
    return tuple(kept)


def offset_at(index: Expr, layout: Layout) -> Expr:
    digits = unflatten(index, [extent for extent, _ in layout])
    return sum(digit * stride for digit, (_, stride) in zip(digits, layout, strict=True) if stride)


def count_of(ranges: Ranges) -> int:
    """How many points the variables have together."""
    return math.prod(extent for _, extent in ranges)


def _forms(exprs: Sequence[Expr], ranges: Ranges, digits: list[Digit]) -> tuple[list[Digit], list[list[int]]] | None:
    digits = [digit for digit in digits if digit.extent > 1]
    axes = [(var, from_digits(var, ((digit, digit.var) for digit in digits))) for var, _ in ranges]
    forms = []
    for expr in exprs:
        split = expr if isinstance(expr, int) else substitute(expr, axes)
        if (form := linear_form(split, [(digit.var, digit.extent) for digit in digits])) is None:
            return None
        forms.append(form)
    return digits, forms


def _carries(walk: np.ndarray) -> list[int]:
    """The places at which an index stops advancing by its stride. They are a guess, which `_forms` proves."""
    places = [1]
    while len(walk) > 2 and len(breaks := np.flatnonzero(np.diff(walk, 2))):
        places.append(places[-1] * (run := int(breaks[0]) + 2))
        walk = walk[::run]
    return places
