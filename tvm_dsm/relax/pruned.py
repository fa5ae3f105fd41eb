"""The pass that turns a product with pruned constant weights into a sparse one, where that is faster."""

import functools
import logging
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import tvm
from tvm import relax
from tvm.target import Target

from ..ir.expressions import numpy_dtype
from ..layers.function import function_of
from ..layers.matching import Layer, Tail
from ..layers.nodes import Node
from ..runtime.device import current_gpu
from ..runtime.target import gpu_architecture, parse_target
from ..sparse.logical import compute
from ..tuner.jobs import Job
from ..tuner.measure.bench import unchecked_time_us
from ..tuner.settings import Settings
from .reading import is_constant, read_block
from .rewriting import Replacements, as_matrix, rewritten, shaped_like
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
    def plan(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> Replacements:
        found = ((node, _as_sparse(node)) for node in read_block(block) if node.op == "linear" and not node.filter)
        return {
            node.origin: functools.partial(_emit, builder, node, product)
            for node, product in found
            if product is not None and _is_faster(node, product, target, replace(settings, space=None, rules=None))
        }

    return rewritten(mod, plan)


def _as_sparse(linear: Node) -> tvm.IRModule | None:
    x, weights = linear.args
    if not is_constant(weights.origin) or x.rows is None:
        return None
    dense = weights.origin.value.numpy().view(numpy_dtype(x.dtype))
    if np.count_nonzero(dense.view(f"u{dense.itemsize}") << 1) > _DENSEST * dense.size:  # as bits, with no sign
        return None
    matrix = scipy.sparse.csr_array((dense.T if linear.detail else dense).astype(np.float64))
    if x.rows == 1:
        return compute("y[i] = W[i,k] * x[k]", W=matrix, x=(x.cols,), dtype=x.dtype)
    return compute("Y[i,j] = W[i,k] * X[k,j]", W=matrix, X=(x.cols, x.rows), dtype=x.dtype)


def _is_faster(linear: Node, mod: tvm.IRModule, target: Target, settings: Settings) -> bool:
    """A dense kernel with no plan of ours has no predicted time. With no device here to time it on, it stays."""
    x, weights = linear.args
    layer = Layer((Tail((linear,), (linear,), False),))
    settings = replace(settings, cache="use") if settings.cache == "only" else settings
    job = Job.of(tvm.IRModule({"main": function_of(layer)}), target, settings)
    dense = job.tune(settings)
    if dense.time_us is None and (settings.rpc is not None or not job.has_device):
        return False
    dense_us = dense.time_us or unchecked_time_us(dense.build()._binary)
    sparse_us, itemsize = Job.of(mod, target, settings).tune(settings).time_us or 0, numpy_dtype(x.dtype).itemsize
    if gpu_architecture(target):  # dense weights are timed cold, and sparse ones warm
        entries = np.count_nonzero(weights.origin.value.numpy())
        sparse_us += entries * (4 + itemsize) / current_gpu().dram_bytes_per_us + _GPU_TRANSPOSES_US * (x.rows != 1)
    elif x.rows != 1:
        sparse_us += (x.rows or 0) * (x.cols + linear.cols) * itemsize / _CPU_BYTES_PER_US
    _log.info("A pruned %s takes %.1f us as it is, and %.1f us as a sparse product.", layer, dense_us, sparse_us)
    return sparse_us < dense_us


def _emit(builder: relax.BlockBuilder, linear: Node, mod: tvm.IRModule) -> relax.Expr:
    x = as_matrix(builder, linear.args[0])
    turned = relax.op.flatten if linear.rows == 1 else relax.op.permute_dims
    y = builder.emit(turned(builder.emit(call_sparse(mod, builder.emit(turned(x))))))
    return shaped_like(y if linear.dtype == linear.args[0].dtype else relax.op.astype(y, linear.dtype), linear)
