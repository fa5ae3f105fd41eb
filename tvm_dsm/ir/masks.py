"""Which columns a row sees, where a mask hides all the others from a softmax."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import tirx

from .expressions import as_choice, cast, dtype_of, evaluate, is_float
from .layouts import analyzer_for
from .loops import Expr, find, uses
from .stages import Contraction

HIDDEN = -1e30  # beside any real score, the exp of one this low is 0
_DIFFERENCES = {
    tirx.LT: lambda a, b: b - a - 1,
    tirx.LE: lambda a, b: b - a,
    tirx.GT: lambda a, b: a - b - 1,
    tirx.GE: lambda a, b: a - b,
}


@dataclass(frozen=True, eq=False)
class Mask:
    """A score that is `shown` where all its conditions hold, and elsewhere the constant `hidden`."""

    conditions: tuple[Expr, ...]
    shown: Expr
    hidden: float

    @staticmethod
    def of(score: Expr) -> "Mask | None":
        """Of a choice between a score and a constant, or of a sum with a choice between 0 and a constant."""
        if isinstance(score, tirx.Add):
            for shown, bias in ((score.a, score.b), (score.b, score.a)):
                if (mask := Mask._of_choice(bias)) and _constant(mask.shown) == 0:
                    return Mask._over(mask.conditions, shown, mask.hidden)
        return Mask._of_choice(score)

    @staticmethod
    def _of_choice(value: Expr) -> "Mask | None":
        if isinstance(value, tirx.Cast) and is_float(dtype_of(value)) and (inner := Mask._of_choice(value.value)):
            hidden = _constant(tirx.Cast(dtype_of(value), tirx.const(inner.hidden, dtype_of(value.value))))
            return Mask(inner.conditions, tirx.Cast(dtype_of(value), inner.shown), hidden)
        if choice := as_choice(value):
            condition, yes, no = _unwrapped(choice[0]), *choice[1:]
            for sees, shown, other in ((condition, yes, no), (tirx.Not(condition), no, yes)):
                if (hidden := _constant(other)) <= HIDDEN:
                    return Mask._over(_conjuncts(sees), shown, hidden)
        return None

    @staticmethod
    def _over(conditions: tuple[Expr, ...], shown: Expr, hidden: float) -> "Mask":
        if (inner := Mask.of(shown)) and inner.hidden == hidden:
            return Mask((*conditions, *inner.conditions), inner.shown, hidden)
        return Mask(conditions, shown, hidden)

    @property
    def score(self) -> Expr:
        if not self.conditions:
            return self.shown
        hidden = tirx.const(self.hidden, dtype_of(self.shown))
        return tirx.Select(functools.reduce(tirx.And, self.conditions), self.shown, hidden)


@dataclass(frozen=True, eq=False)
class Band:
    """From the largest of `firsts` to the least of `ends`. Each is an int64 for a row of a batch."""

    firsts: tuple[Expr, ...]
    ends: tuple[Expr, ...]
    mask: Mask
    """Of those bounds alone."""

    @property
    def is_read(self) -> bool:
        """Whether an array says where it is, as a cache's filled length does. If not, it rises with the row."""
        return any(find(each, tvm.ir.TensorLoad) for each in (*self.firsts, *self.ends))

    def share(self, stage: Contraction) -> float:
        """Of all scores, as far as that is known before the call."""
        if self.is_read:
            return 1.0
        at = {stage.at.batch: np.array(0), stage.at.row: np.arange(stage.rows)}
        firsts, ends = (np.broadcast_arrays(*(evaluate(x, at) for x in xs)) for xs in (self.firsts, self.ends))
        seen = np.min(ends, 0) - np.max(firsts, 0)
        return float(np.where(seen > 0, seen, stage.cols).mean() / stage.cols)


def band_of(scores: Contraction) -> Band | None:
    at = scores.at
    if not (mask := Mask.of(scores.stores[0].value)):
        return None
    analyzer = analyzer_for([(at.batch, scores.batch), (at.row, scores.rows), (at.col, scores.cols)])
    firsts, ends, bounds, others = [cast("int64", 0)], [cast("int64", scores.cols)], list[Expr](), list[Expr]()
    for condition in (each for whole in mask.conditions for each in _conjuncts(analyzer.simplify(whole, 3))):
        step, limit = _bound(condition, at.row, at.col, analyzer) or (0, None)
        (firsts if step > 0 else ends if step else []).append(limit)
        (bounds if step else others).append(condition)
    inside = Mask(tuple(others), mask.shown, mask.hidden).score
    # Under a finite mask, a row whose band something else hides has its softmax over all the columns.
    may_hide = any(uses(inside, var) for var in at) or find(inside, tvm.ir.TensorLoad)
    if not bounds or (may_hide and mask.hidden > -math.inf):
        return None
    return Band(tuple(firsts), tuple(ends), Mask(tuple(bounds), inside, mask.hidden))


def _bound(condition: Expr, row: Expr, col: Expr, analyzer: tvm.sym.Analyzer) -> tuple[int, Expr] | None:
    """1 and the first column that meets the condition, or -1 and the first that no longer does."""
    if type(condition) not in _DIFFERENCES or is_float(dtype_of(condition.a)):
        return None
    a, b = (_linear(side, row, col, analyzer) for side in (condition.a, condition.b))
    if not (a and b):
        return None
    # It holds where slope * row + step * col + rest >= 0.
    difference = _DIFFERENCES[type(condition)]
    slope, step = (difference(x, y) - difference(0, 0) for x, y in zip(a[:2], b[:2], strict=True))
    rest = slope * cast("int64", row) + difference(a[2], b[2])
    if abs(step) != 1 or slope * step > 0:
        return None
    return step, -rest if step > 0 else rest + 1


def _constant(value: Expr) -> float:
    """NaN for anything else."""
    is_constant = not find(value, tvm.ir.Var) and not find(value, tvm.ir.Call)
    return float(evaluate(value, {})) if is_constant else math.nan


def _unwrapped(condition: Expr) -> Expr:
    """TVM's `where` tests a boolean as `0 < int(condition)`."""
    is_test = isinstance(condition, tirx.LT) and isinstance(condition.a, tirx.IntImm) and condition.a.value == 0
    is_wrapped = is_test and isinstance(condition.b, tirx.Cast) and dtype_of(condition.b.value) == "bool"
    return condition.b.value if is_wrapped else condition


def _conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if isinstance(condition, tirx.And | tirx.BitwiseAnd):
        return *_conjuncts(condition.a), *_conjuncts(condition.b)
    return (condition,)


def _linear(value: Expr, row: Expr, col: Expr, analyzer: tvm.sym.Analyzer) -> tuple[int, int, Expr] | None:
    """Its steps along the row and the column, and the rest, which may be read for each row."""
    if isinstance(value, tirx.Cast) and dtype_of(value) == "int64" and dtype_of(value.value) == "int32":
        value = value.value
    if not uses(value, col) and (find(value, tvm.ir.TensorLoad) or not uses(value, row)):
        return 0, 0, cast("int64", value)
    *steps, rest = [analyzer.simplify(each) for each in tvm.sym.detect_linear_equation(value, [row, col])] or [None]
    if rest is None or not all(isinstance(each, tirx.IntImm) for each in steps):
        return None
    return int(steps[0]), int(steps[1]), cast("int64", rest)
