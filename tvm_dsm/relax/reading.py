"""A Relax dataflow block as the nodes that layers are found in."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from ..ir.expressions import numpy_dtype
from ..layers.nodes import FLOATS, Node, Nodes

_SAME_NAME = "abs erf exp log rsqrt sigmoid sqrt square tanh where nn.gelu nn.gelu_tanh nn.relu nn.silu"
_OPS = {
    **{name: name.removeprefix("nn.") for name in _SAME_NAME.split()},
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "negative": "neg", "power": "pow"},
    **{"maximum": "max", "minimum": "min", "greater": ">", "less": "<", "astype": "cast"},
    **dict.fromkeys(("reshape", "squeeze", "expand_dims", "flatten"), "view"),
}


def op_name(expr: relax.Expr) -> str:
    is_op = isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op)
    return str(expr.op.name).removeprefix("relax.") if is_op else ""


def is_constant(expr: relax.Expr) -> bool:
    return isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType)


def read_block(block: relax.DataflowBlock) -> Nodes:
    reader = _Reader()
    for binding in block.bindings:
        reader.bind(binding)
    kept = [reader.node(each.var) for each in block.bindings if not isinstance(each.var, relax.DataflowVar)]
    reader.nodes.add("other", kept, (), "", None)
    return reader.nodes


class _Reader:
    def __init__(self) -> None:
        self.nodes = Nodes()
        self._known: dict[relax.Expr, Node] = {}
        self._values: dict[relax.Expr, relax.Expr] = {}

    def node(self, expr: relax.Expr) -> Node:
        """What comes from outside the block is there before all else."""
        if expr not in self._known:
            shape, dtype = _described(expr.ty)
            if is_constant(expr) and not shape and dtype in FLOATS:
                self._known[expr] = self.nodes.number(float(expr.value.numpy()), dtype)
                self._known[expr].origin = expr
            else:
                self._known[expr] = self.nodes.add("other", (), shape, dtype, expr)
            self._known[expr].position = -1
        return self._known[expr]

    def bind(self, binding: relax.Binding) -> None:
        var, value = binding.var, binding.value
        shape, dtype = _described(var.ty)
        op, args, detail = "other", None, None
        if isinstance(binding, relax.VarBinding):
            self._values[var] = value
            if node := self._convolution(var, value) or self._normalised(var, value):
                self._known[var] = node
                return
            op, args, detail = self._understood(value, dtype)
        if args is None:
            args = [self.node(each) for each in relax.analysis.free_vars(value)]
            # Its parts use the tensor, unless the tuple itself is used.
            if self._last_axis_parts(value) or _is_frozen_norm(value):
                self._known[var] = Node("parts", tuple(args), shape, dtype)
                return
        args = [part for arg in args for part in (arg.args if arg.op == "parts" else [arg])]
        self._known[var] = self.nodes.add(op, args, shape, dtype, var, detail)

    def _understood(self, value: relax.Expr, dtype: str) -> tuple[str, list[Node] | None, Any]:
        name = op_name(value)
        if isinstance(value, relax.Var) and dtype:
            return "view", [self.node(value)], None
        if isinstance(value, relax.TupleGetItem):
            split = self._values.get(value.tuple_value)
            if split is not None and (starts := self._last_axis_parts(split)):
                return "slice", [self.node(split.args[0])], starts[value.index]
        if name == "matmul":
            return self._linear(*value.args, _described(value.ty)[0])
        if name == "strided_slice" and (start := _slice_start(value)) is not None:
            return "slice", [self.node(value.args[0])], start
        if name not in _OPS:
            return "other", None, None
        args = [self.node(arg) for arg in value.args[: 1 if _OPS[name] == "view" else None]]
        if name == "astype" and args[0].op == "number" and dtype in FLOATS:
            return "number", [], float(np.array(args[0].detail).astype(numpy_dtype(dtype)))
        return _OPS[name], args, None

    def _convolution(self, var: relax.Var, value: relax.Expr) -> Node | None:
        if op_name(value) != "nn.conv2d" or int((attrs := value.attrs).groups) != 1:
            return None
        layouts = (attrs.data_layout, attrs.kernel_layout, attrs.out_layout)
        if layouts not in (("NCHW", "OIHW", "NCHW"), ("NHWC", "OHWI", "NHWC")):
            return None
        (x, weights), steps = map(self.node, value.args), (attrs.strides, attrs.dilation, attrs.padding)
        return self.nodes.convolution(x, weights, *_described(var.ty), var, *steps, nchw=layouts[0] == "NCHW")

    def _normalised(self, var: relax.Var, value: relax.Expr) -> Node | None:
        """A batch norm of an image, folded into a scale and a shift."""
        norm: Any = self._values.get(value.tuple_value) if isinstance(value, relax.TupleGetItem) else None
        if not _is_frozen_norm(norm):
            return None
        (x, *vectors), (shape, dtype) = map(self.node, norm.args), _described(var.ty)
        if value.index:
            return self.nodes.add("other", vectors, shape, dtype, var)
        if not x.image:
            return None
        scale, shift = (self.nodes.per_channel(vectors, x.cols, "float32", each) for each in _scale_and_shift(norm))
        return self.nodes.add("+", [self.nodes.add("*", [x, scale], shape, dtype, None), shift], shape, dtype, var)

    def _linear(self, x: relax.Expr, weights: relax.Expr, shape: tuple) -> tuple[str, list[Node], bool]:
        if self.node(x).shape[:-1] == shape[:-1]:
            weights = self._matrix_in(weights)
        made: Any = self._values.get(weights)
        if op_name(made) == "permute_dims" and len(self.node(weights).shape) == 2:
            swaps = made.attrs.axes is None or int(made.attrs.axes[0]) % 2 == 1
            return "linear", [self.node(x), self.node(made.args[0])], not swaps
        return "linear", [self.node(x), self.node(weights)], True

    def _matrix_in(self, weights: relax.Expr) -> relax.Expr:
        """PyTorch spells some linear layers as a batch of products with copies of one matrix."""
        inner, sides = weights, self.node(weights).shape[-2:]
        while op_name(made := self._values.get(inner)) in ("broadcast_to", "reshape", "expand_dims"):
            inner = made.args[0]
            if self.node(inner).shape[-2:] != sides:
                break
            if len(self.node(inner).shape) == 2:
                return inner
        return weights

    def _last_axis_parts(self, value: relax.Expr) -> list[int] | None:
        """Where each part of a split starts."""
        if op_name(value) != "split" or (int(value.attrs.axis) + 1) % max(1, value.args[0].ty.ndim):
            return None
        widths = [_described(part)[0][-1] for part in value.ty.fields]
        if not all(isinstance(width, int) for width in widths):
            return None
        starts = np.cumsum(np.array([0, *widths])).tolist()
        return starts if starts[-1] == self.node(value.args[0]).cols else None


def _is_frozen_norm(value: relax.Expr) -> bool:
    if op_name(value) != "nn.batch_norm":
        return False
    return int(value.attrs.axis) == 1 and not value.attrs.training and value.attrs.center and value.attrs.scale


def _scale_and_shift(norm: relax.Call) -> list[relax.Expr]:
    vectors, epsilon = list(norm.args)[1:], norm.attrs.epsilon
    if all(map(is_constant, vectors)):
        gamma, beta, mean, variance = (each.value.numpy().astype(np.float64) for each in vectors)
        scale = gamma / np.sqrt(variance + epsilon)
        return [relax.const(each.astype(np.float32)) for each in (scale, beta - mean * scale)]
    gamma, beta, mean, variance = (relax.op.astype(each, "float32") for each in vectors)
    scale = relax.op.divide(gamma, relax.op.sqrt(relax.op.add(variance, relax.const(epsilon, "float32"))))
    return [scale, relax.op.subtract(beta, relax.op.multiply(mean, scale))]


def _described(ty: tvm.ir.Type) -> tuple[tuple[Hashable, ...], str]:
    """Anything but a tensor of a known shape has no type, which keeps it out of layers."""
    if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
        return (None,), ""
    extents = (int(e) if isinstance(e, tirx.IntImm) else (tvm_ffi.structural_hash(e), str(e)) for e in ty.shape.values)
    return tuple(extents), str(getattr(ty.dtype, "dtype", ""))


def _slice_start(call: relax.Call) -> int | None:
    """Of a run of the last axis."""
    (shape, _), parts = _described(call.args[0].ty), call.args[1:]
    if not all(isinstance(part, relax.Tuple) and len(part.fields) == 1 for part in parts):
        return None
    axis, start, _, *step = numbers = [part.fields[0] for part in parts]
    if not all(isinstance(each, tirx.IntImm) for each in numbers) or not isinstance(shape[-1], int):
        return None
    if (int(axis) + 1) % len(shape) or [int(each) for each in step] not in ([], [1]):
        return None
    return slice(int(start), None).indices(shape[-1])[0]
