"""`sparse.linear_operator`: a matrix as the operator that SciPy's and CuPy's solvers take."""

import functools
import importlib
from typing import Any

import numpy as np
from tvm.target import Target

from .errors import ArgumentError, DeviceError
from .runtime.target import gpu_architecture, parse_target
from .sparse.computing import compute
from .sparse.formats.layouts import entries_in
from .sparse.workload import as_scipy, converted
from .tuner.settings import Settings
from .tuning import tune

_TYPES = ("float32", "float64", "complex64", "complex128")


def linear_operator(a: Any, target: str | dict[str, Any] | Target, **options: Any) -> Any:
    """A LinearOperator of a copy of the matrix: SciPy's, or CuPy's for a GPU. The options are those of `tune`."""
    Settings.of(options)
    pattern, values = entries_in(a.get() if type(a).__module__.startswith("cupyx.") else a)
    if len(pattern.shape) != 2:
        raise ArgumentError(f"A linear operator needs a matrix, not the shape {pattern.shape}.")
    own = values.dtype.name if values.dtype.name in _TYPES else "complex128" if values.dtype.kind == "c" else "float64"
    matrix = as_scipy(pattern.canonical, converted(pattern.summed(values), own))

    @functools.cache
    def kernel(is_adjoint: bool, is_vector: bool, dtype: str) -> Any:
        entry, columns = "conj(A[k,i])" if is_adjoint else "A[i,k]", "" if is_vector else ",j"
        shape = (matrix.shape[not is_adjoint],) + ("columns",) * (not is_vector)
        mod = compute(f"y[i{columns}] = {entry} * x[k{columns}]", A=matrix, x=shape, dtype=dtype)
        return tune(mod, target, **options).build()

    def product(is_adjoint: bool, x: Any) -> Any:
        if (dtype := np.result_type(own, x.dtype).name) not in _TYPES:
            raise ArgumentError(f"The operator takes arrays of up to float64 or complex128, not {x.dtype}.")
        is_vector, x = x.shape[1:] in ((), (1,)), arrays.ascontiguousarray(x, dtype)
        y = arrays.empty((matrix.shape[is_adjoint], *x.shape[1:]), dtype)
        kernel(is_adjoint, is_vector, dtype)(*((x.reshape(-1), y.reshape(-1)) if is_vector else (x, y)))
        return y

    arrays, solvers = _libraries(bool(gpu_architecture(parse_target(target))))
    plain, adjoint = (functools.partial(product, each) for each in (False, True))
    return solvers.LinearOperator(matrix.shape, plain, rmatvec=adjoint, matmat=plain, rmatmat=adjoint, dtype=own)


def _libraries(on_gpu: bool) -> list[Any]:
    names = ("cupy", "cupyx.scipy.sparse.linalg") if on_gpu else ("numpy", "scipy.sparse.linalg")
    try:
        return list(map(importlib.import_module, names))
    except ImportError as error:
        raise DeviceError(f"A linear operator on a GPU needs CuPy: {error}.") from None
