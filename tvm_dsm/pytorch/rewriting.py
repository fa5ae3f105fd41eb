"""Puts a custom operator in the place of each run of an ATen graph's layers."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._prims_common import make_contiguous_strides_for, suggest_memory_format
from tvm import tirx

from ..ir.definitions import shape_of
from ..ir.loops import Buffer, entry
from ..layers.linking import Linker
from ..layers.parts import Layer, runnable
from ..layers.translation import CHANNELS_LAST, Value
from ..tuner.result import Result
from .operators import inference_op, raise_counts
from .reading import layers_of, op_name
from .runs import Run, runs_of

Serve = Callable[[Sequence[Layer]], Mapping[tirx.PrimFunc, Result | None]]
"""Takes the layers in order. It tunes each function that they share, or gives None to leave its layers as they are."""

aten = torch.ops.aten
_OUT_OF_RANGE = "index out of bounds: a write lies beyond its tensor, as when a static cache is full"


def replace_layers(module: fx.GraphModule, serve: Serve) -> list[Layer]:
    """It gives those that it has replaced."""
    graph, linkers, made = module.graph, functools.cache(Linker), dict[Buffer, fx.Node]()
    served = _served(graph, serve)
    runs = runs_of(graph, list(served))
    _check_places(graph, [value.origin for run in runs for value in run.updated])
    for run in runs:
        first = served[run.layers[0]]
        if run.varies:
            custom = inference_op(first.build())
        else:
            calls = [(layer, entry(served[layer].schedule.mod)) for layer in run.layers]
            custom = inference_op(*linkers(first.target).link(calls, run.inputs, run.outputs))
        _replace(graph, run, custom, made)
    _join_counters(graph)
    stable_topological_sort(graph)  # a call stands before its first result, and may need what came after that
    graph.eliminate_dead_code()
    graph.lint()
    module.recompile()
    return [layer for run in runs for layer in run.layers]


def _served(graph: fx.Graph, serve: Serve) -> dict[Layer, Result]:
    left: set[fx.Node] = set()
    while True:
        results = serve(_worth_it(layers := layers_of(graph, left)))
        wanted = _worth_it([layer for layer in layers if results.get(layer.func)])
        refused = {node for layer in layers if layer not in wanted for node in layer.products} - left
        # A layer may take an array that only another of ours makes. If that one is left, the graph is cut anew.
        if len(kept := runnable(wanted)) == len(wanted) or not refused:
            return {layer: result for layer in kept if (result := results[layer.func])}
        left |= refused


def _worth_it(layers: Sequence[Layer]) -> list[Layer]:
    """Inductor fuses a lone norm with more of its neighbours, unless it stands between two of ours."""
    made = {value.buffer for layer in layers for value in layer.outputs}
    read = {value.buffer for layer in layers for value in layer.inputs}

    def joins(layer: Layer) -> bool:
        follows = any(each.buffer in made and not each.varies for each in layer.inputs)
        return any(each.buffer in read and (follows or each.origin is None) for each in layer.outputs)

    return [layer for layer in layers if layer.products or (joins(layer) and not layer.part.reason)]


def _replace(graph: fx.Graph, run: Run, custom: Any, made: dict[Buffer, fx.Node]) -> None:
    """Each result's node stays, so other runs can still refer to it.

    It becomes a view of the operator's output, or a copy where the graph's caller would see other strides than eager's.
    """
    olds = [each.origin for each in run.updated.values()]
    named = [each.origin for each in run.outputs if each.origin is not None]
    with graph.inserting_before(min(named or (each for each in graph.nodes if each.op != "placeholder"))):
        inputs = [made[each.buffer] if each.origin is None else _as_parameter(graph, each) for each in run.inputs]
        whole = _updating(graph, custom, olds, inputs=inputs) if olds else _call(graph, custom, inputs)
        count = len(run.outputs) - len(olds)
        numbers = [*range(max(1, count), max(1, count) + len(olds)), *range(count)]
        parts = [_call(graph, operator.getitem, whole, i) if olds or count > 1 else whole for i in numbers]
    for result, part in zip(run.outputs, parts, strict=True):
        made[result.buffer], node = part, result.origin
        if result in run.updated:
            node.replace_all_uses_with(part)
        if node is None:
            continue
        with graph.inserting_before(node):
            node.target, node.args, node.kwargs = aten.reshape.default, (part, _shape(graph, result)), {}
            if result.order:
                node.target, node.args = aten.permute.default, (_call(graph, node.target, *node.args), result.restoring)
            order = suggest_memory_format(node.meta["val"])
            if result.order == CHANNELS_LAST and order != torch.channels_last and _escapes(node):
                view = _call(graph, node.target, *node.args)
                node.target, node.args, node.kwargs = aten.clone.default, (view,), {"memory_format": order}
        node.meta["val"] = _value(node)
        node.meta.pop("eager_input_vals", None)


def _check_places(graph: fx.Graph, writes: Sequence[fx.Node]) -> None:
    """PyTorch stops at an index that is out of range, where our kernels would leave the write out."""
    by_length: dict[int, dict[tuple[fx.Node, int], None]] = {}
    for old, indices, *_ in (list[Any](node.args) for node in writes):
        ((axis, index),) = (each for each in enumerate(indices) if each[1] is not None)
        by_length.setdefault(len(index.meta["val"]), {})[index, old.meta["val"].shape[axis]] = None
    for places in by_length.values():
        with graph.inserting_before(max(writes)):  # and so before any count that an index comes from is raised
            tests = [_call(graph, aten.lt.Scalar, index, extent) for index, extent in places]
            tests += [_call(graph, aten.ge.Scalar, index, -extent) for index, extent in places]
            inside = functools.reduce(functools.partial(_call, graph, aten.bitwise_and.Tensor), tests)
            outside = _call(graph, aten.any.default, _call(graph, aten.logical_not.default, inside))
            _call(graph, aten._assert_async.msg, _call(graph, aten.logical_not.default, outside), _OUT_OF_RANGE)


def _join_counters(graph: fx.Graph) -> None:
    """Each layer of a static cache counts its tokens, and Inductor would launch a kernel for each count.

    Not by its `_foreach_add`: it fuses a reader of several counts into the branch of one, which races with the others.
    """
    by_step: dict[int, list[fx.Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        count, step = list[Any](node.args)
        is_stored = [(op_name(user), user.args) for user in node.users] == [("copy_", (count, node))]
        if is_stored and type(step) is int and not node.kwargs and node.meta["val"].dtype == torch.int64:
            by_step.setdefault(step, []).extend([node] * (node.meta["val"].shape == ()))
    for step, nodes in (each for each in by_step.items() if each[1][1:]):
        with graph.inserting_before(min(user for node in nodes for user in node.users)):
            whole = _updating(graph, raise_counts, [node.args[0] for node in nodes], step=step)
            for i, node in enumerate(nodes, 1):
                node.replace_all_uses_with(_call(graph, operator.getitem, whole, i))


def _updating(graph: fx.Graph, custom: Any, olds: list[Any], **others: Any) -> fx.Node:
    """The operator's results, or one None, and then the new values. Inductor writes in place where that is safe."""
    places = {f"_updated_{i}_base_index": i for i in range(len(olds))} | {"_updated_length": len(olds)}
    return _call(graph, auto_functionalized_v2, custom, **others, **places, _all_bases=olds)


def _escapes(node: fx.Node) -> bool:
    """Whether the graph returns it, or a view of it."""

    def is_view(user: fx.Node) -> bool:
        return getattr(user.target, "is_view", False) or op_name(user) in ("getitem", "_unsafe_view")

    return any(user.op == "output" or (is_view(user) and _escapes(user)) for user in node.users)


def _as_parameter(graph: fx.Graph, value: Value) -> fx.Node:
    node = _call(graph, aten.permute.default, value.origin, list(value.order)) if value.order else value.origin
    if value.varies and len(value.shape) != 2:
        return _call(graph, aten.reshape.default, node, [-1, shape_of(value.buffer)[1]])
    if value.varies or node.op == "placeholder":
        return node
    # Inductor may choose any strides, and each call would then copy the array on its slow path.
    return _call(graph, force_stride_order, node, make_contiguous_strides_for(node.meta["val"].shape))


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


def _call(graph: fx.Graph, target: Any, *args: Any, **named: Any) -> fx.Node:
    node = graph.call_function(target, args, named)
    node.meta["val"] = _value(node)
    return node


def _value(node: fx.Node) -> Any:
    args, named = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
    with detect_fake_mode((args, named)):
        return node.target(*args, **named)
