"""A chain's result in float64, straight from its definition."""

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from ..ir.expressions import HALVES, dtype_of, evaluate
from ..ir.graph import shape_of
from ..ir.operands import Matrix
from ..ir.patches import Patches
from .chain import Chain

_ROWS_AT_ONCE = 1024


def chain_reference(chain: Chain, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`arrays` has one for each parameter. The hidden layer is rounded as the program says; the output is not."""
    result = np.empty(0)
    for stage in chain.stages:
        values = dict(zip(chain.graph.params, arrays, strict=True))
        if isinstance(stage.x, Patches):
            x = stage.x.of(values.get(stage.x.source, result).astype(np.float64))
        else:
            x = _view(stage.x, arrays).astype(np.float64) if stage.x else result
        for var, weights in zip(stage.sums, stage.weights, strict=True):
            values[var] = np.hstack([_product(x, _view(part, arrays)) for part in weights.parts])
        values |= {stage.row: np.arange(stage.rows)[:, None], stage.col: np.arange(stage.cols)}
        expr = stage.epilogue
        if stage is chain.stages[-1] and isinstance(expr, tirx.Cast) and dtype_of(expr) in HALVES:
            expr = expr.value
        result = np.broadcast_to(evaluate(expr, values), (stage.rows, stage.cols)).astype(np.float64)
    return result.reshape(shape_of(chain.graph.params[chain.output]))


def _view(matrix: Matrix, arrays: Sequence[np.ndarray]) -> np.ndarray:
    flat = arrays[matrix.buffer].reshape(-1)[matrix.offset :]
    strides = (matrix.row_stride * flat.itemsize, matrix.col_stride * flat.itemsize)
    return np.ndarray((matrix.rows, matrix.cols), flat.dtype, flat.view(np.uint8), strides=strides)


def _product(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """In pieces, as the weights of a large layer take gigabytes in float64."""
    every_value = np.arange(1 << 16, dtype=np.uint16).view(weights.dtype)
    with np.errstate(all="ignore"):
        wide = every_value.astype(np.float64)  # a table is several times faster than NumPy's conversion
        pieces = range(0, len(weights), _ROWS_AT_ONCE)
        return np.hstack([x @ wide[weights[i : i + _ROWS_AT_ONCE].view(np.uint16)].T for i in pieces])
