"""The pass that makes each linear layer, or chain of two, one TensorIR function."""

import functools

import tvm
from tvm import relax

from ..layers.function import function_of
from ..layers.matching import Layer, find_layers
from ..layers.nodes import Node
from .reading import read_block
from .rewriting import Replacements, as_matrix, rewritten, shaped_like

LAYER = "tvm_dsm.layer"
"""An attribute of the functions that it makes: the layer in words."""
_OPAQUE = 8  # the op_pattern with which TVM's own fusion leaves a function alone


def FuseChains() -> tvm.transform.Pass:
    """Apply it before LegalizeOps."""
    return tvm.transform.module_pass(lambda mod, _: fuse_chains(mod), opt_level=0, name="tvm_dsm.FuseChains")


def fuse_chains(mod: tvm.IRModule) -> tvm.IRModule:
    return rewritten(mod, _plan)


def _plan(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> Replacements:
    emitted = functools.cache(functools.partial(_emit, builder))

    def value(layer: Layer, result: Node, start: int) -> relax.Expr:
        part = relax.op.strided_slice(emitted(layer), [1], [start], [start + result.cols])
        return shaped_like(part if layer.is_stacked else emitted(layer), result)

    return {
        result.origin: functools.partial(value, layer, result, start)
        for layer in find_layers(read_block(block))
        for result, start in zip(layer.results, layer.starts, strict=True)
    }


def _emit(builder: relax.BlockBuilder, layer: Layer) -> relax.Var:
    func = function_of(layer).without_attr("global_symbol").with_attr({LAYER: str(layer), "op_pattern": _OPAQUE})
    x = as_matrix(builder, layer.inputs[0])
    rows = x.ty.shape.values[0]
    args = [x, *(as_matrix(builder, node, rows) for node in layer.inputs[1:])]
    out = relax.TensorType((rows, sum(result.cols for result in layer.results)), layer.results[0].dtype)
    name = "chain" if len(layer.tails) > len(layer.results) else "linear"
    return builder.emit(relax.call_tir(builder.add_func(func, name), args, out))
