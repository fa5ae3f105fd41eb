"""A graph of ATen operators as the nodes that layers are found in."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from ..layers.nodes import Node, Nodes

_SAME_NAME = "abs erf exp gelu log neg pow relu rsqrt sigmoid silu sqrt tanh where"
_OPS = {
    **{name: name for name in _SAME_NAME.split()},
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "gt": ">", "lt": "<"},
    **{"maximum": "max", "clamp_min": "max", "minimum": "min", "clamp_max": "min"},
}
_VIEWS = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "clone", "alias")


def read_graph(graph: fx.Graph) -> Nodes:
    reader = _Reader()
    for node in graph.nodes:
        reader.add(node)
    return reader.nodes


def op_name(node: Any) -> str:
    target: Any = getattr(node, "target", None)
    if isinstance(target, torch._ops.OpOverload) and target.namespace in ("aten", "prims"):
        return target._opname
    return "getitem" if target is operator.getitem else ""


class _Reader:
    def __init__(self) -> None:
        self.nodes = Nodes()
        self._known: dict[fx.Node, Node] = {}

    def add(self, node: fx.Node) -> None:
        if _parts(node) and all(op_name(user) == "getitem" for user in node.users):
            return
        shape, dtype = _described(node)
        if dtype and op_name(node) == "convolution" and not node.kwargs and tuple(node.args[6::2]) == (False, 1):
            self._known[node] = self._convolution(node, shape, dtype)
            return
        op, args, detail = (dtype and self._understood(node, dtype)) or ("other", node.all_input_nodes, None)
        known = [self._known[arg] if isinstance(arg, fx.Node) else arg for arg in args]
        self._known[node] = self.nodes.add(op, known, shape, dtype, node, detail)
        if node.op == "placeholder":
            self._known[node].position = -1

    def _understood(self, node: fx.Node, dtype: str) -> tuple[str, list[Any], Any] | None:
        name, args = op_name(node), node.args
        if name in _VIEWS and node.target is not torch.ops.aten.view.dtype:
            return "view", [args[0]], None
        if name == "getitem" and args[0] not in self._known:
            return "slice", [args[0].args[0]], _parts(args[0])[args[1]]
        if node.kwargs and name != "gelu":
            return None
        if name == "convert_element_type":
            return "cast", [args[0]], None
        if name == "mm":
            return "linear", *self._factors(*args)
        if name == "addmm":
            factors, transposed = self._factors(*args[1:])
            product = self.nodes.add("linear", factors, _described(node)[0], dtype, None, transposed)
            return "+", [product, args[0]], None
        if name == "slice" and len(args) == 4 and _is_last_axis(args[0], args[1]) and isinstance(args[2], int):
            cols = self._known[args[0]].cols
            return ("slice", [args[0]], slice(args[2], None).indices(cols)[0]) if isinstance(cols, int) else None
        if name == "reciprocal":
            return "/", [self.nodes.number(1, dtype), args[0]], None
        if name not in _OPS or not all(isinstance(arg, fx.Node | int | float) for arg in args):
            return None
        operands = [arg if isinstance(arg, fx.Node) else self.nodes.number(arg, "float32") for arg in args]
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else _OPS[name], operands, None

    def _convolution(self, node: fx.Node, shape: tuple[Hashable, ...], dtype: str) -> Node:
        x, weights, bias = list[Any](map(self._known.get, node.args[:3]))
        stride, padding, dilation = (list(each) * 2 for each in node.args[3:6])  # one number may stand for both
        product = self.nodes.convolution(x, weights, shape, dtype, None if bias else node, stride, dilation, padding)
        if bias and product.image:
            bias = self.nodes.per_channel([bias], bias.cols, bias.dtype, bias.origin)
        return (
            self.nodes.add("+" if product.image else "other", [product, bias], shape, dtype, node) if bias else product
        )

    def _factors(self, x: fx.Node, weights: fx.Node) -> tuple[list[Node], bool]:
        """The matrix is taken as it is stored, and never copied."""
        is_turned = op_name(weights) == "t" or (op_name(weights) == "permute" and weights.args[1][0] in (1, -1))
        stored = weights.args[0] if is_turned and not is_dense(weights) else weights
        return [self._known[x], self._known[stored]], stored is weights


def is_dense(node: fx.Node) -> bool:
    """For a convolution's weights, with the channels last."""
    value = node.meta["val"]
    return bool((value.permute(0, 2, 3, 1) if value.ndim == 4 else value).is_contiguous())


def _described(node: fx.Node) -> tuple[tuple[Hashable, ...], str]:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return (None,), ""
    extents = (extent if isinstance(extent, int) else extent.node.expr for extent in value.shape)
    shape = tuple(int(extent) if getattr(extent, "is_Integer", False) else extent for extent in extents)
    return shape, str(value.dtype).removeprefix("torch.")


def _is_last_axis(node: fx.Node, axis: int) -> bool:
    return axis in (-1, len(_described(node)[0]) - 1)


def _parts(node: fx.Node) -> list[int]:
    """Where each part starts, for a split of the last axis."""
    if op_name(node) not in ("split", "split_with_sizes") or len(node.args) < 3:
        return []
    widths = [part.shape[-1] for part in node.meta["val"]]
    is_known = _is_last_axis(node.args[0], node.args[2]) and all(isinstance(width, int) for width in widths)
    return [sum(widths[:i]) for i in range(len(widths))] if is_known else []
