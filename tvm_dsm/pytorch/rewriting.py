"""Puts custom operators in the place of an ATen graph's layers."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._prims_common import suggest_memory_format
from tvm import tirx

from ..layers.parts import Layer
from ..layers.translation import CHANNELS_LAST, Value
from .reading import layers_of, op_name

Serve = Callable[[Sequence[Layer]], Any]
"""Gives the operator for the function that these layers share, or None to leave them as they are."""

aten = torch.ops.aten


def replace_layers(module: fx.GraphModule, serve: Serve) -> None:
    graph, groups = module.graph, dict[tirx.PrimFunc, list[Layer]]()
    for layer in layers_of(graph):
        groups.setdefault(layer.func, []).append(layer)
    for layers, custom in [(layers, serve(layers)) for layers in groups.values()]:
        for layer in layers if custom is not None else ():
            _replace(graph, layer, custom)
    stable_topological_sort(graph)  # a call stands before its first result, and may need what came after that
    graph.eliminate_dead_code()
    graph.lint()
    module.recompile()


def _replace(graph: fx.Graph, layer: Layer, custom: Any) -> None:
    """Each result's node stays, so other layers can still refer to it.

    It becomes a view of the operator's output, or a copy where the graph's caller would see other strides than eager's.
    """
    with graph.inserting_before(min(each.origin for each in layer.outputs)):
        pairs = zip(layer.inputs, layer.func.params, strict=False)
        whole = _call(graph, custom, *(_as_parameter(graph, value, param.shape) for value, param in pairs))
    for i, result in enumerate(layer.outputs):
        node = result.origin
        with graph.inserting_before(node):
            part = _call(graph, operator.getitem, whole, i) if layer.outputs[1:] else whole
            node.target, node.args, node.kwargs = aten.reshape.default, (part, _shape(graph, result)), {}
            if result.order:
                node.target, node.args = aten.permute.default, (_call(graph, node.target, *node.args), result.restoring)
            order = suggest_memory_format(node.meta["val"])
            if result.order == CHANNELS_LAST and order != torch.channels_last and _escapes(node):
                view = _call(graph, node.target, *node.args)
                node.target, node.args, node.kwargs = aten.clone.default, (view,), {"memory_format": order}
        node.meta["val"] = _value(node)
        node.meta.pop("eager_input_vals", None)


def _escapes(node: fx.Node) -> bool:
    """Whether the graph returns it, or a view of it."""

    def is_view(user: fx.Node) -> bool:
        return getattr(user.target, "is_view", False) or op_name(user) in ("getitem", "_unsafe_view")

    return any(user.op == "output" or (is_view(user) and _escapes(user)) for user in node.users)


def _as_parameter(graph: fx.Graph, value: Value, shape: Sequence[Any]) -> fx.Node:
    node = _call(graph, aten.permute.default, value.origin, list(value.order)) if value.order else value.origin
    if value.varies and len(value.shape) != 2:
        return _call(graph, aten.reshape.default, node, [-1, int(shape[1])])
    return node


def _shape(graph: fx.Graph, result: Value) -> list[Any]:
    """With several extents that vary, each is the node that holds it, which Dynamo or an earlier view has made."""
    if result.shape.count(None) < 2:
        return [result.shape[axis] or -1 for axis in result.order or range(len(result.shape))]
    sizes = {}
    for node in itertools.takewhile(lambda node: node is not result.origin, graph.nodes):
        if isinstance(value := node.meta.get("val"), torch.SymInt):
            sizes[value.node.expr] = node
    pairs = zip(result.shape, result.origin.meta["val"].shape, strict=True)
    return [fixed or sizes.get(extent.node.expr, -1) for fixed, extent in pairs]


def _call(graph: fx.Graph, target: Any, *args: Any) -> fx.Node:
    node = graph.call_function(target, args)
    node.meta["val"] = _value(node)
    return node


def _value(node: fx.Node) -> Any:
    args = fx.map_arg(node.args, lambda arg: arg.meta["val"])
    with (args[0][0] if isinstance(args[0], tuple | list) else args[0]).fake_mode:
        return node.target(*args, **node.kwargs)
