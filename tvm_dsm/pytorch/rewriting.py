"""Puts custom operators in the place of an ATen graph's layers."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm_ffi
from torch import fx
from torch._prims_common import suggest_memory_format
from tvm import tirx

from ..layers.function import function_of
from ..layers.matching import Layer, find_layers
from ..layers.nodes import Node
from .reading import op_name, read_graph

Serve = Callable[[tirx.PrimFunc, Sequence[Layer]], Any]
"""Gives the operator for a function that these layers share, or None to leave them as they are."""

aten = torch.ops.aten


def replace_layers(module: fx.GraphModule, serve: Serve) -> None:
    graph = module.graph
    groups: list[tuple[tirx.PrimFunc, list[Layer]]] = []
    # Inductor adds a residual inside the norm that follows, at no cost and with one rounding less.
    for layer in find_layers(read_graph(graph), residuals=False):
        func = function_of(layer)
        if (alike := next((each for known, each in groups if tvm_ffi.structural_equal(known, func)), None)) is None:
            groups.append((func, alike := []))
        alike.append(layer)
    for func, layers in groups:
        if (operator := serve(func, layers)) is not None:
            for layer in layers:
                _replace(graph, layer, operator)
    graph.eliminate_dead_code()
    graph.lint()
    module.recompile()


def _replace(graph: fx.Graph, layer: Layer, operator: Any) -> None:
    """Each result's node stays, so other layers can still refer to it.

    It becomes a view of the operator's output, or a copy where the graph's caller would see other strides than eager's.
    """
    with graph.inserting_before(layer.results[0].origin):
        whole = _call(graph, operator, *(_as_matrix(graph, node) for node in layer.inputs))
    for result, start in zip(layer.results, layer.starts, strict=True):
        node = result.origin
        with graph.inserting_before(node):
            part = _call(graph, aten.slice.Tensor, whole, 1, start, start + result.cols) if layer.is_stacked else whole
            node.target, node.args, node.kwargs = aten.reshape.default, (part, _shape(graph, result)), {}
            if result.image:
                node.target, node.args = aten.permute.default, (_call(graph, node.target, *node.args), [0, 3, 1, 2])
            if (layer.is_stacked or result.image) and _escapes(node):
                order = suggest_memory_format(node.meta["val"])
                if layer.is_stacked or order != torch.channels_last:
                    view = _call(graph, node.target, *node.args)
                    node.target, node.args, node.kwargs = aten.clone.default, (view,), {"memory_format": order}
        node.meta["val"] = _value(node)
        node.meta.pop("eager_input_vals", None)


def _escapes(node: fx.Node) -> bool:
    """Whether the graph returns it, or a view of it."""

    def is_view(user: fx.Node) -> bool:
        return getattr(user.target, "is_view", False) or op_name(user) in ("getitem", "_unsafe_view")

    return any(user.op == "output" or (is_view(user) and _escapes(user)) for user in node.users)


def _as_matrix(graph: fx.Graph, node: Node) -> fx.Node:
    matrix = node.origin
    if node.image:
        matrix = _call(
            graph, aten.permute.default, _call(graph, aten.reshape.default, matrix, node.image), [0, 2, 3, 1]
        )
    if node.image or len(node.shape) != 2:
        matrix = _call(graph, aten.reshape.default, matrix, [-1, node.cols])
    return matrix


def _shape(graph: fx.Graph, result: Node) -> list[Any]:
    """With several extents that vary, each is the node that holds it, which Dynamo or an earlier view has made."""
    if sum(not isinstance(extent, int) for extent in result.shape) < 2:
        return [extent if isinstance(extent, int) else -1 for extent in result.shape]
    sizes = {}
    for node in itertools.takewhile(lambda node: node is not result.origin, graph.nodes):
        if isinstance(value := node.meta.get("val"), torch.SymInt):
            sizes[value.node.expr] = node
    return [extent if isinstance(extent, int) else sizes.get(extent, -1) for extent in result.shape]


def _call(graph: fx.Graph, operator: Any, *args: Any) -> fx.Node:
    node = graph.call_function(operator, args)
    node.meta["val"] = _value(node)
    return node


def _value(node: fx.Node) -> Any:
    args = fx.map_arg(node.args, lambda arg: arg.meta["val"])
    with args[0].fake_mode:
        return node.target(*args, **node.kwargs)
