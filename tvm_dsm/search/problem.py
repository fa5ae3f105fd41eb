"""What a candidate is run on, and what it must give."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..errors import TuningError
from ..ir.expressions import FLOAT8S, is_float, numpy_dtype
from ..runtime.signature import Param, Signature

# The largest error, as a share of the reference's norm: about twice a type's rounding.
TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5, "float64": 1e-12}
TOLERANCES |= dict.fromkeys(FLOAT8S, 2e-2)  # their right values are rounded, and a few may round the other way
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
    """Where the arithmetic is coarser than the output's type."""
    prepare: Callable[[Sequence[Signature], Executor], None] = lambda signatures, threads: None
    """May make the constants of the next candidates side by side."""
    follows_ours: bool = False
    """Whether the launch before it will be one of our kernels, as for a model's layer or a function's part."""


class Problem(Protocol):
    """It is pickled to the worker that runs the candidates, which calls `case` once.

    A large one may have `extra_seconds`, which each candidate gets beyond the usual time.
    """

    def case(self) -> Case: ...


def random_array(param: Param, seed: int, scale: float = 1.0) -> np.ndarray:
    """Normal values. Integers are zero, since they may be indices."""
    shape = tuple(extent for extent in param.shape or () if isinstance(extent, int))
    if shape != param.shape:
        raise TuningError(f"{param.name} has no fixed shape, so candidates cannot be timed.")
    if not is_float(param.dtype):
        return np.zeros(shape, param.dtype)
    pool = np.random.default_rng(seed).standard_normal(min(int(np.prod(shape)), _POOL), np.float32) * scale
    return np.resize(pool.astype(numpy_dtype(param.dtype)), shape)
