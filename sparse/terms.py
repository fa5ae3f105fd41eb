"""The operations of the notation, in TensorIR and in NumPy."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
from tvm import tirx

from tvm_dsm.ir.expressions import dtype_of
from tvm_dsm.ir.loops import Expr

IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf}

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "sum": operator.add,
    "-": operator.sub,
    "*": lambda *factors: functools.reduce(operator.mul, factors),
    "/": operator.truediv,
    "neg": operator.neg,
}


def _like(x: Expr, value: float) -> Expr:
    return tirx.const(value, dtype_of(x))


def _sigmoid(x: Expr) -> Expr:
    return _like(x, 1) / (_like(x, 1) + tirx.exp(-x))


IN_TIR: dict[str, Callable[..., Expr]] = {
    **_ARITHMETIC,
    **{name: getattr(tirx, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "max", "min")},
    # A select, as max would turn NaN into zero on one target and not on the other.
    "relu": lambda x: tirx.Select(x < _like(x, 0), _like(x, 0), x),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: _like(x, 0.5) * x * (_like(x, 1) + tirx.erf(x * _like(x, 0.5**0.5))),
}

IN_NUMPY: dict[str, Any] = {
    **_ARITHMETIC,
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "tanh")},
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: 0.5 * x * (1 + scipy.special.erf(x * 0.5**0.5)),
}
