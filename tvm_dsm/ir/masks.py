"""Which columns a row sees, where a mask hides all the others from a softmax."""

from dataclasses import dataclass

import numpy as np
import tvm
from tvm import tirx

from .expressions import cast, dtype_of, evaluate, function_name, is_float
from .layouts import analyzer_for
from .loops import Expr, find, uses
from .stages import Contraction

_HIDDEN = -1e30  # beside any real score, the exp of one this low is 0
_DIFFERENCES = {
    tirx.LT: lambda a, b: b - a - 1,
    tirx.LE: lambda a, b: b - a,
    tirx.GT: lambda a, b: a - b - 1,
    tirx.GE: lambda a, b: a - b,
}


@dataclass(frozen=True, eq=False)
class Band:
    """From the largest of `firsts` to the least of `ends`. Each is an int64 that rises linearly with the row."""

    firsts: tuple[Expr, ...]
    ends: tuple[Expr, ...]

    @property
    def is_read(self) -> bool:
        """Whether an array says where it is, as a cache's filled length does."""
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
    """None unless all that it lets through are plain scores, which no other mask can hide."""
    at, value = scores.at, scores.stores[0].value
    if isinstance(value, tirx.Select):
        condition, yes, no = value.condition, value.true_value, value.false_value
    elif isinstance(value, tvm.ir.Call) and function_name(value) == "if_then_else":
        condition, yes, no = value.args
    else:
        return None
    condition = _unwrapped(condition)
    if _is_hidden(yes):
        condition, yes, no = tirx.Not(condition), no, yes
    is_plain = not any(uses(yes, var) for var in at) and not find(yes, tvm.ir.TensorLoad)
    if not (_is_hidden(no) and is_plain):
        return None
    analyzer = analyzer_for([(at.batch, scores.batch), (at.row, scores.rows), (at.col, scores.cols)])
    firsts, ends, row = [cast("int64", 0)], [cast("int64", scores.cols)], cast("int64", at.row)
    for bound in _conjuncts(analyzer.simplify(condition, 3)):
        if type(bound) not in _DIFFERENCES or is_float(dtype_of(bound.a)):
            return None
        sides = [_linear(side, at.row, at.col, analyzer) for side in (bound.a, bound.b)]
        if not (sides[0] and sides[1]):
            return None
        # The bound holds where slope * row + step * col + rest >= 0.
        difference = _DIFFERENCES[type(bound)]
        slope, step = (difference(a, b) - difference(0, 0) for a, b in zip(sides[0][:2], sides[1][:2], strict=True))
        rest = difference(sides[0][2], sides[1][2])
        if step == -1 and slope >= 0:
            ends.append(slope * row + rest + 1)
        elif step == 1 and slope <= 0:
            firsts.append(-slope * row - rest)
        else:
            return None
    return Band(tuple(firsts), tuple(ends))


def _is_hidden(value: Expr) -> bool:
    return isinstance(value, tirx.FloatImm) and value.value <= _HIDDEN


def _unwrapped(condition: Expr) -> Expr:
    """TVM's `where` tests a boolean as `0 < int(condition)`."""
    is_test = isinstance(condition, tirx.LT) and isinstance(condition.a, tirx.IntImm) and condition.a.value == 0
    is_wrapped = is_test and isinstance(condition.b, tirx.Cast) and dtype_of(condition.b.value) == "bool"
    return condition.b.value if is_wrapped else condition


def _conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, tirx.And | tirx.BitwiseAnd):
        return [*_conjuncts(condition.a), *_conjuncts(condition.b)]
    return [condition]


def _linear(value: Expr, row: Expr, col: Expr, analyzer: tvm.sym.Analyzer) -> tuple[int, int, Expr] | None:
    """Its steps along the row and the column, and the rest."""
    if isinstance(value, tirx.Cast) and dtype_of(value) == "int64" and dtype_of(value.value) == "int32":
        value = value.value
    if not (uses(value, row) or uses(value, col)):
        return 0, 0, cast("int64", value)
    *steps, rest = [analyzer.simplify(each) for each in tvm.sym.detect_linear_equation(value, [row, col])] or [None]
    if rest is None or not all(isinstance(each, tirx.IntImm) for each in steps):
        return None
    return int(steps[0]), int(steps[1]), cast("int64", rest)
