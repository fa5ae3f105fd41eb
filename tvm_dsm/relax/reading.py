"""Translates a Relax dataflow block. Each operator means what TVM's own TensorIR for it says."""

import math
from collections.abc import Collection
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from ..ir.expressions import HALVES, is_float
from ..layers.operators import INTEGERS, Operator, read_operator
from ..layers.parts import Layer, find_layers, runnable
from ..layers.translation import Translation, Value
from .rewriting import is_constant, op_name

_VIEWS = ("reshape", "squeeze", "expand_dims", "flatten")
_OPAQUE = ("take", "gather", "scatter", "index_", "call_", "nn.conv", "nn.max_pool", "nn.avg_pool", "image.")
"""Operators that are never worth a look, or whose TensorIR would make a poor product."""


class Operators:
    """Reads equal calls once."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self._mod, self._known = mod, dict[Any, tuple[Operator, list[int]] | None]()

    def of(self, call: relax.Call, args: list[Any]) -> tuple[Operator, list[relax.Expr]] | None:
        """With the tensors that it takes. A list among `args` stands for a tuple."""
        flat = [each for arg in args for each in (arg if isinstance(arg, list) else [arg])]
        described = [each.ty if _is_array(each) else each for each in flat]
        key = op_name(call), tvm_ffi.structural_hash([call.attrs, described, call.ty])
        if key not in self._known:
            self._known[key] = self._read(call, args, flat)
        found = self._known[key]
        return found and (found[0], [flat[i] for i in found[1]])

    def _read(self, call: relax.Call, args: list[Any], flat: list[Any]) -> tuple[Operator, list[int]] | None:
        builder, mod = relax.BlockBuilder(), self._mod
        own = [relax.Var("x", each.ty) if _is_array(each) else each for each in flat]
        parts = iter(own)
        args = [relax.Tuple([next(parts) for _ in arg]) if isinstance(arg, list) else next(parts) for arg in args]
        if op_name(call) != "call_tir":
            if not (legalize := call.op.get_attr("FLegalize")):
                return None
            builder._begin_binding_block()
            try:
                call = legalize(builder, builder.normalize(relax.Call(call.op, args, call.attrs, call.ty_args)))
            except (RuntimeError, ValueError, TypeError, AttributeError, AssertionError):
                return None  # LegalizeOps leaves it alone too, or says what is wrong
            finally:
                builder._end_block()
            if op_name(call) != "call_tir":
                return None
            mod, args = builder.get(), list(call.args)
        tensors = [each for each in args[1].fields if isinstance(each.ty, relax.TensorType)]
        places = [next((i for i, each in enumerate(own) if each.same_as(tensor)), -1) for tensor in tensors]
        func = mod[args[0]]
        if not isinstance(func, tirx.PrimFunc) or -1 in places or "op_pattern" in func.attrs:
            return None
        operator = read_operator(func, sum(map(tirx.is_buffer_var, func.params)) - len(tensors))
        return (operator, places) if operator else None


def layers_of(block: relax.DataflowBlock, operators: Operators, in_place: Collection[relax.Var]) -> list[Layer]:
    """`in_place` has the scatters that may overwrite their input."""
    reader = _Reader(operators, in_place)
    for binding in block.bindings:
        reader.bind(binding)
    kept = [each.var for each in block.bindings if not isinstance(each.var, relax.DataflowVar)]
    layers = find_layers(reader.translation, reader.sources(kept), lambda each: is_constant(each.origin))
    return runnable([layer for layer in layers if len(layer.updated) < len(layer.outputs)])  # a call needs a result


class _Reader:
    def __init__(self, operators: Operators, in_place: Collection[relax.Var]) -> None:
        self.translation, self._operators, self._in_place = Translation(), operators, in_place
        self._known: dict[relax.Expr, Value] = {}
        self._bound: dict[relax.Expr, relax.Expr] = {}
        self._tuples: dict[relax.Expr, list[Value]] = {}
        self._stock_products: set[relax.Expr] = set()
        """Each keeps the cast that rounds its sums."""

    def sources(self, used: list[relax.Expr]) -> list[Value]:
        """A tuple that is used as a whole is left for Relax to compute."""
        whole = [each for var in used if var in self._tuples for each in relax.analysis.free_vars(self._bound[var])]
        return [self._value(each) for each in used if each not in self._tuples] + (self.sources(whole) if whole else [])

    def bind(self, binding: relax.Binding) -> None:
        var, value = binding.var, binding.value
        self._bound[var], made = value, None
        if isinstance(binding, relax.VarBinding):
            if isinstance(value, relax.Tuple) and all(map(_is_shaped, value.fields)):
                self._tuples[var] = [self._value(each) for each in value.fields]
                return
            if _is_shaped(var) or _is_shaped_tuple(var):
                made = self._understood(var, value)
        if isinstance(made, list):
            self._tuples[var] = made
        else:
            self._stock_products.update([var] * (not made and op_name(value).startswith(("matmul", "nn.conv"))))
            self._known[var] = made or self._opaque(var, self.sources(list(relax.analysis.free_vars(value))))

    def _value(self, expr: relax.Expr) -> Value:
        if expr not in self._known:
            if _is_array(expr) or not is_constant(expr):
                is_short = is_constant(expr) and math.prod(expr.value.shape) <= 8 and _dtype(expr.ty) in INTEGERS
                table = self.translation.table(expr.value.numpy(), expr) if is_short else None
                self._known[expr] = table or self._opaque(expr, [])
            else:
                self._known[expr] = self.translation.number(float(expr.value.numpy()), _dtype(expr.ty), expr)
        return self._known[expr]

    def _opaque(self, expr: relax.Expr, reads: list[Value]) -> Value:
        shape, dtype = (_shape(expr.ty), _dtype(expr.ty)) if _is_shaped(expr) else ((), "")
        return self.translation.opaque(reads, expr, shape, dtype)

    def _understood(self, var: relax.Var, value: relax.Expr) -> Value | list[Value] | None:
        name = op_name(value)
        if isinstance(value, relax.TupleGetItem) and value.tuple_value in self._tuples:
            return self.translation.named(self._tuples[value.tuple_value][value.index], var)
        if _is_shaped(var) and (isinstance(value, relax.Var) or is_constant(value)):
            return self._value(value) if _is_shaped(value) else None
        if not name or (name == "astype" and value.args[0] in self._stock_products):
            return None
        args = [self._bound.get(each, each) if each in self._tuples else each for each in value.args]
        args = [list(each.fields) if isinstance(each, relax.Tuple) else each for each in args]
        flat = [each for arg in args for each in (arg if isinstance(arg, list) else [arg])]
        if any(isinstance(each.ty, relax.TensorType | relax.TupleType) and not _is_shaped(each) for each in flat):
            return None
        if name in _VIEWS:
            return self.translation.view(self._value(args[0]), var, _shape(var.ty))
        if var in self._in_place:
            old, places, rows = map(self._value, args)
            is_fixed = not (old.varies or rows.varies) and places.shape == rows.shape and rows.dtype in HALVES
            return self.translation.scatter(old, int(value.attrs.axis), places, rows, var) if is_fixed else None
        layouts = self._convolution_layouts(value)
        takes_experts = name == "take" and args[0].ty.ndim == 3
        if name.startswith(_OPAQUE) and name != "call_tir" and not (layouts or takes_experts):
            return None
        if not (found := self._operators.of(value, args)):
            return None
        operator, inputs = found[0], [self._value(each) for each in found[1]]
        if layouts == ("NCHW", "OIHW"):
            return self.translation.convolution(operator, inputs, var, _shape(var.ty))
        if _is_shaped(var):
            return self.translation.apply(operator, inputs, [(var, _shape(var.ty))])[0]
        return self.translation.apply(operator, inputs, [(None, _shape(each)) for each in var.ty.fields])

    @staticmethod
    def _convolution_layouts(call: relax.Call) -> tuple[str, str] | None:
        if op_name(call) != "nn.conv2d" or int(call.attrs.groups) != 1 or _dtype(call.args[0].ty) not in HALVES:
            return None
        layouts = str(call.attrs.data_layout), str(call.attrs.kernel_layout)
        return layouts if layouts in (("NCHW", "OIHW"), ("NHWC", "OHWI")) else None


def _is_array(expr: relax.Expr) -> bool:
    """A float that is a constant counts as a number."""
    is_number = is_constant(expr) and expr.ty.ndim == 0 and is_float(_dtype(expr.ty))
    return isinstance(expr.ty, relax.TensorType) and not is_number


def _has_shape(ty: tvm.ir.Type) -> bool:
    return isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr) and bool(_dtype(ty))


def _is_shaped(expr: relax.Expr) -> bool:
    return _has_shape(expr.ty)


def _is_shaped_tuple(expr: relax.Expr) -> bool:
    return isinstance(expr.ty, relax.TupleType) and all(map(_has_shape, expr.ty.fields))


def _shape(ty: relax.TensorType) -> list[int | None]:
    return [int(extent) if isinstance(extent, tirx.IntImm) else None for extent in ty.shape.values]


def _dtype(ty: relax.TensorType) -> str:
    return str(getattr(ty.dtype, "dtype", ""))
