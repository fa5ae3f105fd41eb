"""What a candidate is run on, and what it must give."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import tvm

from ..dataflow.expressions import is_float, numpy_dtype
from ..errors import TuningError
from ..kernel import build
from ..runtime.signature import Param

# The largest error, as a share of the reference's norm: about twice a type's rounding.
_TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5, "float64": 1e-12}
_POOL = 1_000_003  # a prime, so that no two rows of a tiled array are alike


@dataclass(frozen=True)
class Case:
    arrays: Sequence[np.ndarray]
    """One for each parameter."""
    expected: Mapping[int, np.ndarray]
    """The right value of each output, by position."""
    cold: Collection[int] = ()
    """The parameters that a real caller would not have in the cache."""


class Problem(Protocol):
    """It is pickled to the worker that runs the candidates, which calls `case` once."""

    def case(self) -> Case: ...


@dataclass(frozen=True)
class AnyFunction:
    """The reference is the unscheduled function on this CPU, which suits only small ones."""

    mod: tvm.IRModule

    def case(self) -> Case:
        kernel = build(self.mod, "llvm")
        arrays = [random_array(param, seed) for seed, param in enumerate(kernel.params)]
        results = [array.copy() for array in arrays]
        kernel(*results)
        return Case(arrays, {i: results[i] for i, param in enumerate(kernel.params) if param.role != "input"})


def random_array(param: Param, seed: int, scale: float = 1.0) -> np.ndarray:
    """Normal values. Integers are zero, since they may be indices."""
    shape = tuple(extent for extent in param.shape or () if isinstance(extent, int))
    if shape != param.shape:
        raise TuningError(f"{param.name} has no fixed shape, so candidates cannot be timed.")
    if not is_float(param.dtype):
        return np.zeros(shape, param.dtype)
    pool = np.random.default_rng(seed).standard_normal(min(int(np.prod(shape)), _POOL), np.float32) * scale
    return np.resize(pool.astype(numpy_dtype(param.dtype)), shape)


def poison(param: Param, like: np.ndarray) -> np.ndarray:
    """What an output holds before a check, so that an element that is never written shows."""
    return like if param.role == "inout" else np.full_like(like, np.nan if is_float(param.dtype) else 113)


def verify(param: Param, got: np.ndarray, expected: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        finite = np.isfinite(expected.astype(got.dtype).astype(np.float64))
    want = expected[finite].astype(np.float64)
    error, norm = float(np.linalg.norm(got[finite].astype(np.float64) - want)), float(np.linalg.norm(want))
    if not error <= _TOLERANCES.get(param.dtype, 0) * norm:
        raise TuningError(f"Wrong result: {param.name} is off by {error / (norm or 1):.2g}.")
