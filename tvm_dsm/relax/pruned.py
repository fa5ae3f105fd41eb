"""The pass that turns a product with pruned constant weights into a sparse one, where that is faster."""

import functools
import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import tvm
from tvm import relax, tirx
from tvm.target import Target

from ..ir.expressions import HALVES, numpy_dtype
from ..runtime.device import current_gpu
from ..runtime.target import gpu_architecture, parse_target
from ..sparse.computing import compute
from ..tuner.jobs import Job
from ..tuner.measure.bench import unchecked_time_us
from ..tuner.settings import Settings
from ..workloads import linear
from .rewriting import Replacements, is_constant, op_name, rewritten
from .sparse_calls import call_sparse

_DENSEST = 0.5
# The sparse kernels want the rows of X and Y as their columns. These are estimates of what transposing costs.
_GPU_TRANSPOSES_US, _CPU_BYTES_PER_US = 4, 2000

_log = logging.getLogger("tvm_dsm")


def UseSparseWeights(target: str | dict[str, Any] | Target, **options: Any) -> tvm.transform.Pass:
    """Apply it before FuseChains. The options are those of `tune` for each side, but with no trials by default."""
    given = parse_target(target), Settings.of({"max_trials": 0} | options)
    name = "tvm_dsm.UseSparseWeights"
    return tvm.transform.module_pass(lambda mod, _: sparse_where_faster(mod, *given), opt_level=0, name=name)


def sparse_where_faster(mod: tvm.IRModule, target: Target, settings: Settings) -> tvm.IRModule:
    settings = replace(settings, space=None, rules=None)

    def plan(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> Replacements:
        values = {each.var: each.value for each in block.bindings}

        def sparse(call: relax.Call) -> relax.Expr | None:
            x, matrix = call.args[0], _pruned(call, values)
            if matrix is None:
                return None
            depth, dtype = matrix.shape[1], str(x.ty.dtype.dtype)
            rows = math.prod(map(int, x.ty.shape.values)) // depth
            if rows == 1:
                product = compute("y[i] = W[i,k] * x[k]", W=matrix, x=(depth,), dtype=dtype)
            else:
                product = compute("Y[i,j] = W[i,k] * X[k,j]", W=matrix, X=(depth, rows), dtype=dtype)
            if not _is_faster(product, matrix, rows, dtype, target, settings):
                return None
            turned = relax.op.flatten if rows == 1 else relax.op.permute_dims
            x = builder.emit(turned(relax.op.reshape(x, (rows, depth))))
            y = turned(builder.emit(call_sparse(product, x)))
            return relax.op.reshape(relax.op.astype(y, call.ty.dtype.dtype), call.ty.shape)

        return {var: functools.partial(sparse, value) for var, value in values.items() if op_name(value) == "matmul"}

    return rewritten(mod, plan)


def _pruned(call: relax.Call, values: dict[relax.Var, relax.Expr]) -> scipy.sparse.csr_array | None:
    """The weights of a product of fixed sizes as [out, in], if they are a constant that is mostly zeros."""
    x, weights, is_turned = call.args[0], call.args[1], False
    if op_name(made := values.get(weights, weights)) == "permute_dims":
        weights, is_turned = made.args[0], made.attrs.axes is None or int(made.attrs.axes[0]) % 2 == 1
    if not is_constant(weights) or weights.ty.ndim != 2 or not isinstance(x.ty.shape, relax.ShapeExpr):
        return None
    dtype = str(weights.ty.dtype.dtype)
    if dtype not in (*HALVES, "float32", "float64") or dtype != str(x.ty.dtype.dtype):
        return None
    if not all(
        isinstance(extent, tirx.IntImm) and int(extent) for extent in (*x.ty.shape.values, *call.ty.shape.values)
    ):
        return None
    dense = weights.value.numpy().view(numpy_dtype(dtype))
    if np.count_nonzero(dense.view(f"u{dense.itemsize}") << 1) > _DENSEST * dense.size:  # as bits, with no sign
        return None
    return scipy.sparse.csr_array((dense if is_turned else dense.T).astype(np.float64))


def _is_faster(product: tvm.IRModule, matrix: Any, rows: int, dtype: str, target: Target, settings: Settings) -> bool:
    """A dense kernel with no plan of ours has no predicted time. With no device here to time it on, it stays."""
    (cols, depth), itemsize = matrix.shape, numpy_dtype(dtype).itemsize
    settings = replace(settings, cache="use") if settings.cache == "only" else settings
    job = Job.of(linear(rows, depth, cols, dtype=dtype), target, settings)
    dense = job.tune(settings)
    if dense.time_us is None and (settings.rpc is not None or not job.has_device):
        return False
    dense_us = dense.time_us or unchecked_time_us(dense.build()._binary)
    sparse_us = Job.of(product, target, settings).tune(settings).time_us or 0
    if gpu_architecture(target):  # dense weights are timed cold, and sparse ones warm
        sparse_us += matrix.nnz * (4 + itemsize) / current_gpu().dram_bytes_per_us + _GPU_TRANSPOSES_US * (rows != 1)
    elif rows != 1:
        sparse_us += rows * (depth + cols) * itemsize / _CPU_BYTES_PER_US
    _log.info(
        "Pruned %d x %d weights take %.1f us as they are, and %.1f us as sparse.", cols, depth, dense_us, sparse_us
    )
    return sparse_us < dense_us
