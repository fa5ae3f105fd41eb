"""Finds weights that an array chooses for each row of a product, as a router chooses a token's experts."""

from dataclasses import dataclass

import numpy as np
import tvm
from tvm import tirx

from ...errors import PatternError
from ...ir.definitions import size_of
from ...ir.expressions import (
    BINARY,
    as_choice,
    cast,
    check_arithmetic,
    dtype_of,
    evaluate,
    flat_index,
    replaced,
    unwidened,
    with_loads,
)
from ...ir.loops import Expr, find, uses

MOST_EXPERTS = 1023  # the sort has a thread for each, and one for the rows that choose none


@dataclass(frozen=True, eq=False)
class Chosen:
    choice: Expr
    weights: Expr
    """With a variable in the place of the choice."""
    count: int


def read_chosen(weights: Expr, expert: Expr, summed: list[Expr]) -> Chosen | None:
    """The weights may be 0 under a condition, which then counts as a choice of none."""
    guard = as_choice(weights)
    if guard and isinstance(guard[2], tirx.FloatImm) and guard[2].value == 0:
        weights = unwidened(guard[1])
    else:
        guard = None
    indices = (index for load in find(weights, tvm.ir.TensorLoad) for index in load.indices)
    index = next((each for each in indices if _is_read(each) and not any(uses(each, var) for var in summed)), None)
    if index is None or (choice := _choice_in(index)) is None:
        return None

    def retyped(load: Expr) -> Expr:
        indices = [_in_type(each, dtype_of(expert)) for each in load.indices]
        return tirx.BufferLoad(load.source, indices) if uses(load, expert) else load

    weights = with_loads(replaced(weights, choice, cast(dtype_of(choice), expert)), retyped)
    choice = cast("int64", choice)
    choice = tirx.Select(guard[0], choice, cast("int64", -1)) if guard else choice
    try:
        check_arithmetic(choice)
        counts = [_count(load, expert) for load in find(weights, tvm.ir.TensorLoad) if uses(load, expert)]
    except PatternError:
        return None
    return Chosen(choice, weights, min(counts)) if min(counts) and not any(uses(choice, v) for v in summed) else None


def _is_read(index: Expr) -> bool:
    return bool(find(index, tvm.ir.TensorLoad))


def _choice_in(index: Expr) -> Expr | None:
    """The part that an array gives, less its stride and the other axes."""
    has_axes = find(with_loads(index, lambda load: tirx.const(0, dtype_of(load))), tvm.ir.Var)
    if isinstance(index, tirx.Cast) and (dtype_of(index.value), dtype_of(index)) == ("int32", "int64"):
        return _choice_in(index.value)
    if not (has_axes or isinstance(index, tirx.Mul)):
        return index
    read = [each for each in (index.a, index.b) if _is_read(each)] if type(index) in BINARY else []
    return _choice_in(read[0]) if len(read) == 1 else None


def _in_type(index: Expr, dtype: str) -> Expr:
    """TVM's analysis does not see through the casts that an index of another width brings."""
    if isinstance(index, tirx.Cast) and dtype_of(index.value) in ("int32", "int64"):
        return _in_type(index.value, dtype)
    if type(index) in BINARY:
        return type(index)(_in_type(index.a, dtype), _in_type(index.b, dtype))
    return cast(dtype, int(index) if isinstance(index, tirx.IntImm) else index)


def _count(load: Expr, expert: Expr) -> int:
    """How many the array has room for."""
    zeros = {var: np.zeros(1, "int64") for var in find(load, tvm.ir.Var)}
    first, second = evaluate(flat_index(load.source, load.indices), zeros | {expert: np.arange(2)})
    return int(size_of(load.source) // (second - first)) if 0 <= first < second - first else 0
