"""Translates a graph of ATen operators."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
import tvm
from torch import fx
from tvm import te

from ..ir.expressions import FLOAT8S, HALVES, cast
from ..layers.operators import INTEGERS, Operator, read_operator
from ..layers.parts import Layer, find_layers
from ..layers.translation import CHANNELS_LAST, Order, Translation, Value
from . import definitions

_VIEWS = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "alias")
_FLOATS = (*HALVES, "float32")
_ATTENTIONS = tuple(
    f"_scaled_dot_product_{kind}"
    for kind in ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
)


def layers_of(graph: fx.Graph, left: Collection[fx.Node] = ()) -> list[Layer]:
    """The nodes that are `left` count as opaque."""
    reader = _Reader(left)
    for node in graph.nodes:
        reader.add(node)
    return find_layers(reader.translation, [], lambda weights: True)


def is_attention(node: fx.Node) -> bool:
    return op_name(node) in _ATTENTIONS


def named_arguments(node: fx.Node) -> dict[str, Any]:
    target: Any = node.target
    declared = target._schema.arguments
    given = dict(zip((each.name for each in declared), node.args, strict=False)) | node.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def op_name(node: Any) -> str:
    target: Any = getattr(node, "target", None)
    if isinstance(target, torch._ops.OpOverload) and target.namespace in ("aten", "prims"):
        return target._opname
    return "getitem" if target is operator.getitem else ""


class _Reader:
    def __init__(self, left: Collection[fx.Node]) -> None:
        self.translation, self._left = Translation(), left
        self._known: dict[fx.Node, Value] = {}
        self._tuples: dict[fx.Node, list[Value]] = {}
        self._viewed: dict[fx.Node, fx.Node] = {}
        self._operators: dict[str, Operator | None] = {}
        self._extent = functools.cache(lambda expr: tvm.ir.Var("extent", "int64"))

    def add(self, node: fx.Node) -> None:
        made = None if node in self._left else self._understood(node)
        if isinstance(made, list):
            self._tuples[node] = made
        elif made:
            self._known[node] = made
        else:
            reads = [self._known[self._base(each)] for each in node.all_input_nodes]
            self._known[node] = self.translation.opaque(reads, node, *_described(node.meta.get("val")), _order(node))

    def _base(self, node: fx.Node) -> fx.Node:
        """PyTorch's views cost nothing, so only what they show is stored."""
        return self._base(self._viewed[node]) if node in self._viewed else node

    def _understood(self, node: fx.Node) -> Value | list[Value] | None:
        name, args, (shape, dtype) = op_name(node), list[Any](node.args), _described(node.meta.get("val"))
        if name == "getitem" and args[0] in self._tuples:
            if args[0] in self._viewed:
                self._viewed[node] = self._viewed[args[0]]
            return self.translation.named(self._tuples[args[0]][args[1]], node)
        is_unpacked = all(op_name(user) == "getitem" for user in node.users)
        used = node.all_input_nodes[:1] if name in _VIEWS else node.all_input_nodes
        if not (name and (dtype or is_unpacked) and all(map(_dtype, used))):
            return None
        if name in ("mm", "bmm", "addmm") and not node.kwargs:
            return self._applied(node, definitions.product, args) if name != "bmm" or dtype in HALVES else None
        if name == "convolution" and not node.kwargs and args[6::2] == [False, 1] and dtype in HALVES:
            is_plain = len(shape) == 4 and None not in shape
            return self._applied(node, definitions.convolution, args) if is_plain else None
        if name in _ATTENTIONS:
            return self._attention(node)
        if name == "index_put":
            return self._scatter(node)
        if made := self._view(node, name, args):
            self._viewed[node] = args[0]
            return made
        if name in ("iota", "full", "scalar_tensor", "clone", "cat", "constant_pad_nd"):
            return self._made(node, name, args, shape, dtype)
        if name == "index":
            (index, *others), count = args[1], _described(args[0].meta["val"])[0][0]
            is_plain = bool(index and not others and None not in shape and count and _is_below(index, count))
            return self._applied(node, definitions.picked, [args[0], index]) if is_plain else None
        if name == "_scaled_mm":
            return self._scaled_product(node, dtype)
        if (types := {_dtype(each) for each in node.all_input_nodes}) <= {"bool", *INTEGERS} and dtype not in _FLOATS:
            return self._exact(node, name, args, types, dtype)
        if name == "convert_element_type" and dtype in FLOAT8S and types <= set(_FLOATS):
            return self._applied(node, functools.partial(definitions.as_float8, dtype, _saturation(dtype)), args[:1])
        if name in definitions.ELEMENTWISE or name in ("mean", "sum", "amax", "var_mean"):
            return self._arithmetic(node, name, args, dtype)
        return None

    def _exact(
        self, node: fx.Node, name: str, args: list[Any], types: set[str], dtype: str
    ) -> Value | list[Value] | None:
        if name == "convert_element_type" and {dtype, *types} <= set(INTEGERS):
            return self._applied(node, functools.partial(definitions.exact, lambda x: x, dtype), args[:1])
        (own, *others), table = types or {""}, definitions.LOGICAL if types == {"bool"} else definitions.EXACT
        numbers = [each for each in args if not isinstance(each, fx.Node)]
        fits = all(type(n) is int and own in INTEGERS and np.iinfo(own).min <= n <= np.iinfo(own).max for n in numbers)
        if name not in table or others or not fits or node.kwargs or args[2:]:
            return None
        return self._applied(node, functools.partial(definitions.exact, table[name], own), args)

    def _scaled_product(self, node: fx.Node, dtype: str) -> Value | list[Value] | None:
        x, weights, x_scale, scale, bias, result_scale, *_ = named_arguments(node).values()
        (rows, cols), shapes = node.meta["val"].shape, [each.meta["val"].shape for each in (x_scale, scale)]
        is_plain = shapes[0] in ((), (1,), (1, 1), (rows, 1)) and shapes[1] in ((), (1,), (1, 1), (1, cols))
        if not (is_plain and dtype in _FLOATS and _dtype(x_scale) == _dtype(scale) == "float32") or result_scale:
            return None
        tensors = [x, weights, x_scale, scale, *filter(None, [bias])]
        return self._applied(node, functools.partial(definitions.scaled_product, dtype), tensors)

    def _attention(self, node: fx.Node) -> list[Value] | None:
        given, results = named_arguments(node), node.meta["val"]
        tensors = [given["query"], given["key"], given["value"], given.get("attn_bias") or given.get("attn_mask")]
        shapes = [_described(each.meta["val"])[0] for each in filter(None, tensors)]
        is_fixed = all(None not in each for each in shapes) and len(shapes[0]) == 4 and shapes[1][:3] == shapes[2][:3]
        if not (is_fixed and shapes[0][0] == shapes[1][0] and _dtype(tensors[0]) in HALVES) or given["dropout_p"]:
            return None
        # That operator's causal mask ends with the last key, where the others' starts with the first.
        is_shifted = op_name(node) == _ATTENTIONS[0] and given["is_causal"] and shapes[0][2] != shapes[1][2]
        is_boolean = tensors[3] and _dtype(tensors[3]) not in _FLOATS
        if is_shifted or is_boolean or any(user.args[1] != 0 and user.users for user in node.users):
            return None
        made = self._applied(node, definitions.attention, [*tensors, given["is_causal"], given["scale"]], results[0])
        if not isinstance(made, Value):
            return None
        moved = self._operator("moved", definitions.expanded, [results[0]], results[:1])
        assert moved
        unused = [self.translation.opaque([], None, (), "") for _ in results[1:]]
        return [*self.translation.apply(moved, [made], [(None, made.shape)], _order_of(results[0])), *unused]

    def _scatter(self, node: fx.Node) -> Value | None:
        """Into an input of the graph, such as a cache, whose old values nothing else needs."""
        old, indices, rows, accumulates = named_arguments(node).values()
        axes, shape = [axis for axis, each in enumerate(indices) if each is not None], _described(node.meta["val"])[0]
        is_stored = [user.args for user in old.users if user is not node and op_name(user) == "copy_"] == [(old, node)]
        if accumulates or not (is_stored and len(old.users) == 2 and len(axes) == 1 and old.op == "placeholder"):
            return None
        (axis,), index, own = axes, indices[axes[0]], _described(rows.meta["val"])[0]
        fits = _described(index.meta["val"]) == (own[axis : axis + 1], "int64") and None not in (*shape, *own)
        is_alike = own == [*shape[:axis], *own[axis : axis + 1], *shape[axis + 1 :]] and _dtype(rows) == _dtype(old)
        if not (fits and is_alike and old.meta["val"].is_contiguous()):
            return None
        along = [extent if i == axis else 1 for i, extent in enumerate(own)]
        places = self._applied(node, definitions.wrapped, [index, axis, shape[axis]], index.meta["val"].view(along))
        if not isinstance(places, Value):
            return None
        return self.translation.scatter(self._known[old], axis, places, self._known[rows], node)

    def _made(
        self, node: fx.Node, name: str, args: list[Any], shape: list[Any], dtype: str
    ) -> Value | list[Value] | None:
        if name in ("full", "scalar_tensor"):
            is_number = not shape and dtype in _FLOATS and isinstance(args[-1], int | float)
            return self.translation.number(args[-1], dtype, node) if is_number else None
        if name == "iota":
            steps = [dtype, node.kwargs["start"], node.kwargs["step"]]
            is_plain = dtype in INTEGERS and None not in shape and not node.all_input_nodes
            return self._applied(node, definitions.counting, steps) if is_plain else None
        if name == "clone":
            return self._applied(node, definitions.expanded, args)
        if name == "constant_pad_nd":
            x, widths, value = named_arguments(node).values()
            is_plain = None not in shape and dtype in _FLOATS and list(widths) == [0, abs(widths[-1])]
            return self._applied(node, definitions.padded, [x, value]) if is_plain else None
        parts = [each.meta["val"] for each in args[0]]
        is_plain = None not in shape and all(x.dtype == node.meta["val"].dtype and x.numel() for x in parts)
        axis = named_arguments(node)["dim"] % len(shape)
        return self._applied(node, definitions.concatenated, [axis, *args[0]]) if is_plain and len(parts) < 4 else None

    def _view(self, node: fx.Node, name: str, args: list[Any]) -> Value | list[Value] | None:
        if not args or not isinstance(args[0], fx.Node) or not _dtype(args[0]) or node.kwargs:
            return None
        x, shape = self._known[args[0]], _described(node.meta["val"])[0]
        if name in _VIEWS and node.target is not torch.ops.aten.view.dtype:
            return self.translation.view(x, node, shape)
        if name in ("t", "permute") and len(x.shape) > 1:
            return self._applied(node, definitions.permuted, [args[0], args[1] if args[1:] else (1, 0)])
        if name == "expand" and None not in shape:
            return self._applied(node, definitions.expanded, args[:1])
        if name not in ("slice", "select", "split", "split_with_sizes") or node.all_input_nodes[1:] or not x.shape:
            return None
        given = named_arguments(node)
        axis = given["dim"] % len(x.shape)
        if not isinstance(extent := x.shape[axis], int):
            return None
        if name == "select":
            return self._applied(node, definitions.sliced, [args[0], axis, given["index"] % extent])
        if name == "slice":
            start, _, step = slice(given["start"], None, given["step"]).indices(extent)
            whole = args[0].args[0] if op_name(args[0]) == "constant_pad_nd" else None
            if whole and not any(args[0].args[1][::2]) and (start, step) == (0, 1):  # PyTorch aligns a mask so
                args[0] = whole if _described(whole.meta["val"])[0] == shape and None not in shape else args[0]
            return self._applied(node, definitions.sliced, [args[0], axis, start, step])
        widths = [int(part.shape[axis]) for part in node.meta["val"]]

        def parts(_: Any, whole: te.Tensor, axis: int, widths: list[int]) -> list[te.Tensor]:
            shapes = ([*whole.shape[:axis], cast("int64", width), *whole.shape[axis + 1 :]] for width in widths)
            return [definitions.sliced(shape, whole, axis, sum(widths[:i])) for i, shape in enumerate(shapes)]

        return self._applied(node, parts, [args[0], axis, widths])

    def _arithmetic(self, node: fx.Node, name: str, args: list[Any], dtype: str) -> Value | list[Value] | None:
        types = [_dtype(each) for each in args if isinstance(each, fx.Node)]
        codes = (*INTEGERS, *FLOAT8S) if name in ("convert_element_type", "mul") else ()
        if not all(each in (*_FLOATS, *codes) for each in types[name == "where" :]):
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
        if (
            not is_plain
            or args[2 + (name == "where") :]
            or dtype not in (("bool",) if name in definitions.COMPARISONS else _FLOATS)
        ):
            return None
        return self._applied(node, functools.partial(definitions.elementwise, name, dtype, **node.kwargs), args)

    def _applied(
        self, node: fx.Node, define: Callable[..., Any], args: list[Any], inner: Any = None
    ) -> Value | list[Value] | None:
        """With `inner`, it gives a tensor like that one, which the graph has no node for."""
        value = node.meta["val"] if inner is None else inner
        results, examples = list(value) if isinstance(value, tuple | list) else [value], fx.map_arg(args, _example)
        if not (op := self._operator(f"{node.target}{node.kwargs}", define, examples, results)):
            return None
        values = [self._known[each] for each in args if isinstance(each, fx.Node)]
        if op_name(node) == "convolution":
            return self.translation.convolution(op, values, node, _described(value)[0])
        if inner is not None:
            return self.translation.apply(op, values, [(None, _described(value)[0])], of=node)[0]
        if results[0] is value:
            return self.translation.apply(op, values, [(node, _described(value)[0])], _order(node))[0]
        return self.translation.apply(op, values, [(None, _described(each)[0]) for each in results])

    def _operator(
        self, name: str, define: Callable[..., Any], args: Sequence[Any], results: Sequence[Any]
    ) -> Operator | None:
        described = [(each.shape, each.dtype) if torch.is_tensor(each) else each for each in (*args, *results)]
        if (key := repr((name, described))) not in self._operators:
            given = [te.placeholder(self._shape(x), _described(x)[1], "x") if torch.is_tensor(x) else x for x in args]
            made = define(self._shape(results[0]), *given)
            tensors = [each for each in given if isinstance(each, te.Tensor)]
            func = te.create_prim_func([*tensors, *(made if isinstance(made, list) else [made])], "int64")
            self._operators[key] = read_operator(func, len(results))
        return self._operators[key]

    def _shape(self, value: torch.Tensor) -> list[Any]:
        pairs = zip(_described(value)[0], list[Any](value.shape), strict=True)
        return [self._extent(extent.node.expr) if fixed is None else cast("int64", fixed) for fixed, extent in pairs]


def _is_below(index: fx.Node, count: int) -> bool:
    """Whether it is from 0 to `count` - 1 by the way it is made. PyTorch checks any other, and our kernels cannot."""
    low, high = _bounds(index)
    return low >= 0 and high < count


def _bounds(index: fx.Node) -> tuple[float, float]:
    name, args = op_name(index), list[Any](index.args)
    if name in (*_VIEWS, "clone") and index.target is not torch.ops.aten.view.dtype:
        return _bounds(args[0])
    if name in ("clamp_min", "clamp_max") and type(args[1]) is int and _dtype(index) in ("int32", "int64"):
        low, high = ((max if name == "clamp_min" else min)(each, args[1]) for each in _bounds(args[0]))
        return low, high
    if name == "getitem" and op_name(args[0]) == "topk" and args[1] == 1:
        given = named_arguments(args[0])
        return 0, (_described(given["self"].meta["val"])[0][given["dim"]] or math.inf) - 1
    return -math.inf, math.inf


@functools.cache
def _saturation(dtype: str) -> float | None:
    """What this version of PyTorch makes of a number that is too large for the type, if that is finite."""
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        largest = torch.tensor(1e9, device="cpu").to(getattr(torch, dtype)).item()
    return largest if math.isfinite(largest) else None


def _described(value: Any) -> tuple[list[int | None], str]:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return [], ""
    extents = (extent if isinstance(extent, int) else extent.node.expr for extent in list[Any](value.shape))
    shape = [int(each) if isinstance(each, int) or each.is_Integer else None for each in extents]
    return shape, str(value.dtype).removeprefix("torch.")


def _dtype(node: fx.Node) -> str:
    return _described(node.meta.get("val"))[1]


def _example(node: fx.Node) -> Any:
    return node.meta["val"]


def _order(node: fx.Node) -> Order:
    return _order_of(node.meta.get("val"))


def _order_of(value: Any) -> Order:
    shape, dtype = _described(value)
    if not dtype or None in shape or not all(isinstance(each, int) for each in value.stride()) or value.is_contiguous():
        return ()
    if value.ndim == 4 and value.is_contiguous(memory_format=torch.channels_last):
        return CHANNELS_LAST
    return tuple(sorted(range(value.ndim), key=lambda axis: -value.stride(axis)))
