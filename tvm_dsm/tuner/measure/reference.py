"""The right value of an output, and the test that a candidate must pass."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import tvm

from ...codegen.compiler import generate
from ...codegen.stock import lower_stock
from ...errors import TuningError
from ...ir.expressions import is_float
from ...ir.loops import entry
from ...runtime.kernel import Kernel
from ...runtime.signature import Param
from ...runtime.target import parse_target
from ...search.problem import TOLERANCES, Case, random_array

_CHUNK = 1 << 16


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


def poison_for(output: np.ndarray) -> np.ndarray:
    """What it holds before a check, so that an element that is never written shows."""
    return np.full_like(output, np.nan if is_float(output.dtype.name) else 113)


class Expected:
    """The right value of one output. Where that is not finite, any value passes."""

    def __init__(self, value: np.ndarray, like: np.ndarray, tolerance: float | None) -> None:
        self._tolerance = max(tolerance or 0, TOLERANCES.get(like.dtype.name, 0))
        largest = float(ml_dtypes.finfo(like.dtype).max) if is_float(like.dtype.name) else np.inf
        with np.errstate(all="ignore"):
            self.flat = value.astype(np.float32 if like.itemsize <= 4 else np.float64, order="C").reshape(-1)
            """NaN where any value passes."""
            finite = np.abs(self.flat) <= largest
        self._where = slice(None) if finite.all() else finite
        self.flat[~finite] = np.nan
        self._value: Any = self.flat[self._where]
        self._norm = float(np.square(self._value, dtype=np.float64).sum()) ** 0.5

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
