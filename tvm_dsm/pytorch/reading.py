"""Translates a graph of ATen operators."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import tvm
from torch import fx
from tvm import te

from ..ir.expressions import HALVES, cast
from ..layers.operators import Operator, read_operator
from ..layers.parts import Layer, find_layers
from ..layers.translation import CHANNELS_LAST, Order, Translation, Value
from . import definitions

_VIEWS = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "alias")
_FLOATS = (*HALVES, "float32")


def layers_of(graph: fx.Graph) -> list[Layer]:
    """Those with a product. Inductor fuses a lone norm or softmax with more of its neighbours."""
    reader = _Reader()
    for node in graph.nodes:
        reader.add(node)
    return [layer for layer in find_layers(reader.translation, []) if layer.products]


def op_name(node: Any) -> str:
    target: Any = getattr(node, "target", None)
    if isinstance(target, torch._ops.OpOverload) and target.namespace in ("aten", "prims"):
        return target._opname
    return "getitem" if target is operator.getitem else ""


class _Reader:
    def __init__(self) -> None:
        self.translation = Translation()
        self._known: dict[fx.Node, Value] = {}
        self._tuples: dict[fx.Node, list[Value]] = {}
        self._viewed: dict[fx.Node, fx.Node] = {}
        self._roots: dict[fx.Node, frozenset[fx.Node]] = {}
        """The products and opaque nodes that a node is worked out from, less the graph's vectors."""
        self._left: set[fx.Node] = set()
        """Residuals and the work after them. Inductor adds one inside the next norm, with one rounding less."""
        self._operators: dict[str, Operator | None] = {}
        self._extent = functools.cache(lambda expr: tvm.ir.Var("extent", "int64"))

    def add(self, node: fx.Node) -> None:
        made = self._understood(node)
        if isinstance(made, list):
            self._tuples[node] = made
        elif made:
            self._known[node] = made
        else:
            reads = [self._known[self._base(each)] for each in node.all_input_nodes]
            self._known[node] = self.translation.opaque(reads, node, *_described(node.meta.get("val")), _order(node))
        is_vector = node.op in ("placeholder", "get_attr") and len(_described(node.meta.get("val"))[0]) < 2
        if made and op_name(node) not in ("mm", "addmm", "convolution"):
            self._roots[node] = frozenset().union(*(self._roots[each] for each in node.all_input_nodes if _dtype(each)))
        else:
            self._roots[node] = frozenset([] if is_vector else [node])

    def _base(self, node: fx.Node) -> fx.Node:
        """PyTorch's views cost nothing, so only what they show is stored."""
        return self._base(self._viewed[node]) if node in self._viewed else node

    def _understood(self, node: fx.Node) -> Value | list[Value] | None:
        name, args, (shape, dtype) = op_name(node), list[Any](node.args), _described(node.meta.get("val"))
        if name == "getitem" and args[0] in self._tuples:
            if args[0] in self._viewed:
                self._viewed[node] = args[0]
            return self.translation.named(self._tuples[args[0]][args[1]], node)
        is_unpacked = all(op_name(user) == "getitem" for user in node.users)
        used = node.all_input_nodes[:1] if name in _VIEWS else node.all_input_nodes
        if not (name and (dtype or is_unpacked) and all(map(_dtype, used))):
            return None
        if name in ("mm", "addmm") and not node.kwargs:
            return self._applied(node, definitions.product, args)
        if name == "convolution" and not node.kwargs and args[6::2] == [False, 1] and dtype in HALVES:
            is_plain = len(shape) == 4 and None not in shape
            return self._applied(node, definitions.convolution, args) if is_plain else None
        if made := self._view(node, name, args):
            self._viewed[node] = args[0]
            self._left.update([node] * (args[0] in self._left))
            return made
        if name in definitions.ELEMENTWISE or name in ("mean", "sum", "amax", "var_mean"):
            roots = {self._roots[each] for each in node.all_input_nodes} - {frozenset()}
            if (name in ("add", "sub") and len(roots) > 1) or not self._left.isdisjoint(node.all_input_nodes):
                self._left.add(node)
                return None
            return self._arithmetic(node, name, args, dtype)
        return None

    def _view(self, node: fx.Node, name: str, args: list[Any]) -> Value | list[Value] | None:
        if not args or not isinstance(args[0], fx.Node) or not _dtype(args[0]) or node.kwargs:
            return None
        x = self._known[args[0]]
        if name in _VIEWS and node.target is not torch.ops.aten.view.dtype:
            return self.translation.view(x, node, _described(node.meta["val"])[0])
        if name in ("t", "permute") and len(x.shape) > 1:
            return self._applied(node, definitions.permuted, [args[0], args[1] if args[1:] else (1, 0)])
        is_last = x.shape and isinstance(x.shape[-1], int) and all(isinstance(n, int) for n in args[2:])
        if name == "slice" and len(args) == 4 and is_last and args[1] in (-1, len(x.shape) - 1):
            return self._applied(node, definitions.columns, [args[0], slice(args[2], None).indices(x.shape[-1])[0]])
        if name in ("split", "split_with_sizes") and is_last and args[2:] in ([-1], [len(x.shape) - 1]):
            widths = [int(part.shape[-1]) for part in node.meta["val"]]

            def parts(_: Any, whole: te.Tensor, widths: list[int]) -> list[te.Tensor]:
                shapes = ([*whole.shape[:-1], cast("int64", width)] for width in widths)
                return [definitions.columns(shape, whole, sum(widths[:i])) for i, shape in enumerate(shapes)]

            return self._applied(node, parts, [args[0], widths])
        return None

    def _arithmetic(self, node: fx.Node, name: str, args: list[Any], dtype: str) -> Value | list[Value] | None:
        types = [_dtype(each) for each in args if isinstance(each, fx.Node)]
        if not all(each in _FLOATS for each in types[name == "where" :]):
            return None
        if name not in definitions.ELEMENTWISE:
            shape = self._known[args[0]].shape
            is_kept = args[2:] == [True] and not node.kwargs and name != "var_mean"
            is_kept |= name == "var_mean" and not args[2:] and dict(node.kwargs) == {"correction": 0, "keepdim": True}
            if not (is_kept and shape and isinstance(shape[-1], int) and args[1] in ([-1], [len(shape) - 1])):
                return None
            return self._applied(node, lambda _, x: definitions.along_rows(name, x), args[:1])
        args = args[:1] if name == "convert_element_type" else args
        is_plain = all(isinstance(each, fx.Node | int | float) for each in args) and (name == "gelu" or not node.kwargs)
        if not is_plain or dtype not in (("bool",) if name in ("gt", "lt") else _FLOATS):
            return None
        return self._applied(node, functools.partial(definitions.elementwise, name, dtype, **node.kwargs), args)

    def _applied(self, node: fx.Node, define: Callable[..., Any], args: list[Any]) -> Value | list[Value] | None:
        value, inputs = node.meta["val"], [each for each in args if isinstance(each, fx.Node)]
        results = list(value) if isinstance(value, tuple | list) else [value]
        described = fx.map_arg(args, lambda each: (each.meta["val"].shape, _dtype(each)))
        if (key := repr((node.target, described, node.kwargs, results[0].dtype))) not in self._operators:
            given = [
                te.placeholder(self._shape(each.meta["val"]), _dtype(each), "x") if isinstance(each, fx.Node) else each
                for each in args
            ]
            made = define(self._shape(results[0]), *given)
            tensors = [each for each in given if isinstance(each, te.Tensor)]
            func = te.create_prim_func([*tensors, *(made if isinstance(made, list) else [made])], "int64")
            self._operators[key] = read_operator(func, len(results))
        if not (op := self._operators[key]):
            return None
        values = [self._known[each] for each in inputs]
        if op_name(node) == "convolution":
            return self.translation.convolution(op, values, node, _described(value)[0])
        if results[0] is value:
            return self.translation.apply(op, values, [(node, _described(value)[0])], _order(node))[0]
        return self.translation.apply(op, values, [(None, _described(each)[0]) for each in results])

    def _shape(self, value: torch.Tensor) -> list[Any]:
        pairs = zip(_described(value)[0], list[Any](value.shape), strict=True)
        return [self._extent(extent.node.expr) if fixed is None else cast("int64", fixed) for fixed, extent in pairs]


def _described(value: Any) -> tuple[list[int | None], str]:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return [], ""
    extents = (extent if isinstance(extent, int) else extent.node.expr for extent in list[Any](value.shape))
    shape = [int(each) if isinstance(each, int) or each.is_Integer else None for each in extents]
    return shape, str(value.dtype).removeprefix("torch.")


def _dtype(node: fx.Node) -> str:
    return _described(node.meta.get("val"))[1]


def _order(node: fx.Node) -> Order:
    value = node.meta.get("val")
    shape, dtype = _described(value)
    if not dtype or None in shape or not all(isinstance(each, int) for each in value.stride()) or value.is_contiguous():
        return ()
    if value.ndim == 4 and value.is_contiguous(memory_format=torch.channels_last):
        return CHANNELS_LAST
    return tuple(sorted(range(value.ndim), key=lambda axis: -value.stride(axis)))
