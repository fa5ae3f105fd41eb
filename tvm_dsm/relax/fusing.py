"""The pass that makes each linear layer, or chain of two, one TensorIR function."""

import functools
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from ..layers.function import function_of
from ..layers.matching import Layer, find_layers
from ..layers.nodes import Node
from .reading import read_block
from .rewriting import Replacements, as_matrix, rewritten, shaped_like

LAYER = "tvm_dsm.layer"
"""An attribute of the functions that it makes: the layer in words."""
OPAQUE = 8  # the op_pattern with which TVM's own fusion leaves a function alone


def FuseChains() -> tvm.transform.Pass:
    """Apply it before LegalizeOps."""
    return tvm.transform.module_pass(lambda mod, _: fuse_chains(mod), opt_level=0, name="tvm_dsm.FuseChains")


def fuse_chains(mod: tvm.IRModule) -> tvm.IRModule:
    return rewritten(mod, _plan)


def _plan(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> Replacements:
    layers = find_layers(read_block(block))
    images = {layer.results[0]: layer for layer in layers if layer.results[0].image}

    def matrix(node: Node, rows: Any = None) -> relax.Expr:
        """An image goes from one layer to the next with its channels last."""
        return emitted(images[node]) if node in images else as_matrix(builder, node, rows)

    emitted = functools.cache(functools.partial(_emit, builder, matrix))

    def value(layer: Layer, result: Node, start: int) -> relax.Expr:
        part = relax.op.strided_slice(emitted(layer), [1], [start], [start + result.cols])
        return shaped_like(part if layer.is_stacked else emitted(layer), result)

    return {
        result.origin: functools.partial(value, layer, result, start)
        for layer in layers
        for result, start in zip(layer.results, layer.starts, strict=True)
    }


def _emit(builder: relax.BlockBuilder, matrix: Callable[..., relax.Expr], layer: Layer) -> relax.Var:
    func = function_of(layer).without_attr("global_symbol").with_attr({LAYER: str(layer), "op_pattern": OPAQUE})
    x = matrix(layer.inputs[0])
    rows = layer.results[0].rows or x.ty.shape.values[0]
    args = [x, *(matrix(node, rows) for node in layer.inputs[1:])]
    out = relax.TensorType((rows, sum(result.cols for result in layer.results)), layer.results[0].dtype)
    name = "chain" if len(layer.tails) > len(layer.results) else "linear"
    return builder.emit(relax.call_tir(builder.add_func(func, name), args, out))
