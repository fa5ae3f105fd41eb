"""What a candidate is run on, and what it must give."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes
import numpy as np
import tvm

from ..dataflow.expressions import is_float, numpy_dtype
from ..errors import TuningError
from ..kernel import Kernel
from ..lower.binary import generate
from ..lower.stock import lower_stock
from ..runtime.signature import Param, Signature
from ..schedule.nest import entry
from ..target import parse_target

# The largest error, as a share of the reference's norm: about twice a type's rounding.
_TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5, "float64": 1e-12}
_CHUNK = 1 << 16
_POOL = 1_000_003  # a prime, so that no two rows of a tiled array are alike


@dataclass(frozen=True)
class Case:
    arrays: Sequence[np.ndarray]
    """One for each parameter."""
    expected: Mapping[int, np.ndarray]
    """The right value of each output, by position."""
    cold: Collection[int] = ()
    """The parameters that a real caller would not have in the cache."""
    constants: Callable[[Signature], Sequence[Any]] = lambda signature: ()
    """What a candidate with this signature takes before the arrays."""
    tolerance: float | None = None
    """In place of the output type's own."""
    prepare: Callable[[Sequence[Signature], Executor], None] = lambda signatures, threads: None
    """May make the constants of the next candidates side by side."""


class Problem(Protocol):
    """It is pickled to the worker that runs the candidates, which calls `case` once."""

    def case(self) -> Case: ...


@dataclass(frozen=True)
class AnyFunction:
    """The reference is the unscheduled function on this CPU, which suits only small ones."""

    mod: tvm.IRModule

    def case(self) -> Case:
        target = parse_target("llvm")
        kernel = Kernel(generate(lower_stock(entry(self.mod), target), target))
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


class Expected:
    """The right value of one output. Where that is not finite, any value passes."""

    def __init__(self, value: np.ndarray, like: np.ndarray, tolerance: float | None) -> None:
        self._tolerance = tolerance or _TOLERANCES.get(like.dtype.name, 0)
        largest = float(ml_dtypes.finfo(like.dtype).max) if is_float(like.dtype.name) else np.inf
        with np.errstate(all="ignore"):
            self.flat = value.astype(np.float32 if like.itemsize <= 4 else np.float64, order="C").reshape(-1)
            """NaN where any value passes."""
            finite = np.abs(self.flat) <= largest
        self._where = slice(None) if finite.all() else finite
        self.flat[~finite] = np.nan
        self._value: Any = self.flat[self._where]
        self._norm = float(np.square(self._value, dtype=np.float64).sum()) ** 0.5
        self.poison = np.full_like(like, np.nan if is_float(like.dtype.name) else 113)
        """What the output holds before a check, so that an element that is never written shows."""

    def squares(self, got: np.ndarray) -> float:
        """The sum of the squared errors."""
        flat, squares = got.reshape(-1)[self._where], 0.0
        for i in range(0, len(flat), _CHUNK):  # pieces that stay in the cache
            difference = flat[i : i + _CHUNK].astype(self._value.dtype, copy=False) - self._value[i : i + _CHUNK]
            squares += float(np.einsum("i,i", difference, difference))
        return squares

    def verify(self, param: Param, squares: float) -> None:
        if not squares**0.5 <= self._tolerance * self._norm:
            raise TuningError(f"Wrong result: {param.name} is off by {squares**0.5 / (self._norm or 1):.2g}.")
