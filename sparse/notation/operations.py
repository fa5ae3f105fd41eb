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

IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf, "mix": 0.0}

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "sum": operator.add,
    "-": operator.sub,
    "*": lambda *factors: functools.reduce(operator.mul, factors),
    "/": operator.truediv,
    "neg": operator.neg,
    "on": lambda _, x: x,
}


def _like(x: Expr, value: float) -> Expr:
    return tirx.const(value, dtype_of(x))


def _sigmoid(x: Expr) -> Expr:
    return _like(x, 1) / (_like(x, 1) + tirx.exp(-x))


IN_TIR: dict[str, Callable[..., Expr]] = {
    **_ARITHMETIC,
    **{name: getattr(tirx, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "erf", "max", "min")},
    # A select, as max would turn NaN into zero on one target and not on the other.
    "relu": lambda x: tirx.Select(x < _like(x, 0), _like(x, 0), x),
    "leaky_relu": lambda x, slope: tirx.Select(x > _like(x, 0), x, x * slope),
    "choose": lambda c, x, y: tirx.Select(c > _like(c, 0), x, y),
    "weighted": lambda score, x: tirx.exp(score) * x,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: _like(x, 0.5) * x * (_like(x, 1) + tirx.erf(x * _like(x, 0.5**0.5))),
}


def literal(value: float, dtype: str) -> Expr:
    """By its bits. TVM would fold `0 * x` and `x / 3`, and writes a float64 into CUDA with 15 decimals."""
    bits = np.array(value, dtype).view(f"u{np.dtype(dtype).itemsize}")
    if not bits:  # which TVM would take for a null pointer
        return -literal(-0.0, dtype)
    return tirx.reinterpret(dtype, tirx.const(int(bits), bits.dtype.name))


def _tanh_on_cpu(x: Expr) -> Expr:
    """TVM's own is a difference of exponentials, which is 0 for a small argument."""
    return tirx.call_llvm_pure_intrin(dtype_of(x), "llvm.tanh", x)


ON_GPU: dict[str, Callable[..., Expr]] = {
    **IN_TIR,
    # TVM's own keep or drop a NaN by the device, and by the order of the arguments.
    "max": lambda a, b: tirx.Select(tirx.Or(a > b, tirx.isnan(a)), a, b),
    "min": lambda a, b: tirx.Select(tirx.Or(a < b, tirx.isnan(a)), a, b),
}
ON_CPU: dict[str, Callable[..., Expr]] = {**ON_GPU, "tanh": _tanh_on_cpu}

IN_NUMPY: dict[str, Any] = {
    **_ARITHMETIC,
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "tanh")},
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "choose": lambda c, x, y: np.where(c > 0, x, y),
    "erf": scipy.special.erf,
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: 0.5 * x * (1 + scipy.special.erf(x * 0.5**0.5)),
}
