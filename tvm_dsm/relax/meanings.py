"""Respells the operators whose own TensorIR would round too early, lose a NaN, or trust an index."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx, topi

from ..codegen.stock.numerics import wide_type
from ..ir.expressions import HALVES, cast, is_float
from ..ir.loops import Expr
from .rewriting import OPAQUE, Replacements, is_constant, op_name, rewritten

# A product needs no wider copy of its operands, as a stock schedule sums in float32.
_NEED_FLOAT32 = """
    sum mean prod variance std cumsum cumprod collapse_sum_like collapse_sum_to log_add_exp median sort argsort topk
    nn.softmax nn.log_softmax nn.layer_norm nn.rms_norm nn.group_norm nn.instance_norm nn.batch_norm nn.attention
    nn.attention_bias nn.nll_loss nn.cross_entropy_with_logits nn.gelu nn.gelu_tanh nn.silu nn.selu nn.softplus
    nn.avg_pool1d nn.avg_pool2d nn.avg_pool3d nn.adaptive_avg_pool1d nn.adaptive_avg_pool2d nn.adaptive_avg_pool3d
    image.resize2d image.resize3d image.grid_sample
"""
_SCATTERS = ("scatter_elements", "scatter_nd")

Rule = Callable[[relax.BlockBuilder, relax.Call], relax.Expr | None]


def with_exact_arithmetic(mod: tvm.IRModule) -> tvm.IRModule:
    return _applied(_applied(mod, _respelled), _in_float32)


def with_safe_indices(mod: tvm.IRModule, on_gpu: bool) -> tvm.IRModule:
    return _applied(mod, functools.partial(_with_safe_indices, on_gpu=on_gpu))


def _applied(mod: tvm.IRModule, rule: Rule) -> tvm.IRModule:
    def plan(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> Replacements:
        calls = (each for each in block.bindings if isinstance(each, relax.VarBinding) and op_name(each.value))
        return {each.var: functools.partial(rule, builder, each.value) for each in calls}

    return rewritten(mod, plan)


def _dtype(value: relax.Expr) -> str:
    return str(getattr(value.ty.dtype, "dtype", "")) if isinstance(value.ty, relax.TensorType) else ""


def _shape(value: relax.Expr) -> list[Expr]:
    return list(value.ty.shape.values)


def _is_shaped(call: relax.Call) -> bool:
    return all(isinstance(each.ty.shape, relax.ShapeExpr) for each in call.args if _dtype(each))


def _fields(builder: relax.BlockBuilder, value: relax.Expr) -> list[relax.Expr]:
    if not isinstance(value.ty, relax.TupleType):
        return [value]
    return (
        list(value.fields)
        if isinstance(value, relax.Tuple)
        else [builder.emit(value[i]) for i in range(len(value.ty.fields))]
    )


def _in_float32(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    name = op_name(call)
    if name not in _NEED_FLOAT32.split() and (name not in _SCATTERS or call.attrs.reduction not in ("add", "mul")):
        return None
    if not any(_dtype(each) in HALVES for each in (call, *call.args)):
        return None
    args = [relax.op.astype(each, "float32") if _dtype(each) in HALVES else each for each in call.args]
    if name in ("cumsum", "cumprod") and _dtype(call) in HALVES:
        wide = getattr(relax.op, name)(args[0], call.attrs.axis, "float32", call.attrs.exclusive)
    else:
        wide = relax.Call(call.op, args, call.attrs)
    parts = _fields(builder, builder.emit(wide))
    if not isinstance(call.ty, relax.TupleType):
        return relax.op.astype(parts[0], _dtype(call))
    return relax.Tuple([relax.op.astype(part, ty.dtype.dtype) for part, ty in zip(parts, call.ty.fields, strict=True)])


def _respelled(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    name = op_name(call)
    if name in ("argmax", "argmin") and _is_shaped(call):
        x, axis = call.args[0], call.attrs.axis
        x = builder.emit(relax.op.flatten(x)) if axis is None else x
        found = builder.emit_te(
            _first_extreme, x, int(axis or 0) % x.ty.ndim, name[3:], _dtype(call), primfunc_name_hint=name
        )
        return relax.op.reshape(found, call.ty.shape)
    if (
        name == "nn.batch_norm"
        and _is_shaped(call)
        and not call.attrs.training
        and all(map(is_constant, call.args[1:]))
    ):
        return _folded_norm(call)
    if name == "power" and _dtype(call) == "float32" and is_constant(exponent := call.args[1]):
        x, is_cube = call.args[0], exponent.ty.ndim == 0 and exponent.value.numpy() == 3  # TVM prints a warning for one
        return relax.op.multiply(relax.op.square(x), x) if is_cube else None
    if name == "index_put" and _is_shaped(call):  # TVM's adds from several threads at once, and does not broadcast
        (x, _, values), indices = call.args, _fields(builder, call.args[1])
        indices = [builder.emit(relax.op.astype(each, "int64")) for each in indices]
        shape = _shape(builder.normalize(functools.reduce(relax.op.add, indices)))
        places = relax.op.stack([relax.op.broadcast_to(each, shape) for each in indices], len(shape))
        values = relax.op.broadcast_to(values, [*shape, *_shape(x)[len(indices) :]])
        return relax.op.scatter_nd(x, places, values, "add" if call.attrs.accumulate else "update")
    return None


def _folded_norm(call: relax.Call) -> relax.Expr:
    """Or a layer would take a square root for each element."""
    (x, *vectors), attrs = call.args, call.attrs
    gamma, beta, mean, variance = (each.value.numpy().astype(np.float64) for each in vectors)
    scale = (gamma if attrs.scale else 1) / np.sqrt(variance + attrs.epsilon)
    shape, wide = [-1] + [1] * (x.ty.ndim - 1 - int(attrs.axis) % x.ty.ndim), wide_type(_dtype(x))
    scale, shift = (
        relax.const(each.astype(wide).reshape(shape)) for each in (scale, beta * bool(attrs.center) - mean * scale)
    )
    y = relax.op.add(relax.op.multiply(relax.op.astype(x, wide), scale), shift)
    return relax.Tuple([relax.op.astype(y, _dtype(x)), *vectors[2:]])


def _first_extreme(x: te.Tensor, axis: int, kind: str, dtype: str) -> te.Tensor:
    """Two plain reductions, whose terms threads can share. A NaN counts as the extreme."""
    extreme, k = getattr(topi, kind)(x, axis, keepdims=True), te.reduce_axis((0, x.shape[axis]), "k")

    def first(*at: Expr) -> Expr:
        own = x(*at[:axis], k, *at[axis + 1 :])
        found = tirx.any(tirx.EQ(own, extreme(*at)), *([tirx.isnan(cast("float32", own))] * is_float(str(x.dtype))))
        return te.min(tirx.Select(found, cast(dtype, k.var), tirx.max_value(dtype)), k)

    return te.compute(extreme.shape, first, "first")


def _with_safe_indices(builder: relax.BlockBuilder, call: relax.Call, on_gpu: bool) -> relax.Expr | None:
    name = op_name(call)
    if name not in ("take", "gather_elements", "gather_nd", "index_tensor", "nn.nll_loss", *_SCATTERS):
        return None
    if not _is_shaped(call) or (name == "take" and call.attrs.mode != "fast"):
        return None
    (x, indices, *rest), shape, attrs = call.args, _shape(call.args[0]), call.attrs

    def safe(indices: relax.Expr, *extents: Expr, ignored: int | None = None) -> relax.Expr:
        if not _dtype(indices):
            indices = builder.emit_te(lambda index: te.compute((), lambda: index), indices)
        what, attrs = (None, {}) if on_gpu else (name.removeprefix("nn."), {"op_pattern": OPAQUE})
        options = {"primfunc_name_hint": "indices", "primfunc_attrs": attrs}
        return builder.emit_te(_wrapped, indices, list(extents), ignored, what, **options)

    if name == "index_tensor":
        indices = relax.Tuple([safe(each, shape[i]) for i, each in enumerate(_fields(builder, indices))])
    elif name in ("gather_nd", "scatter_nd"):
        first = int(attrs.batch_dims) if name == "gather_nd" else 0
        indices = safe(indices, *shape[first : first + int(_shape(indices)[-1])])
    elif name == "nn.nll_loss":
        indices = safe(indices, shape[min(1, len(shape) - 1)], ignored=int(attrs.ignore_index))
    else:
        indices = safe(indices, shape[int(attrs.axis or 0)])
    if name == "take":  # in its default mode TVM prints a warning
        return relax.op.take(x, indices, attrs.axis, "clip")
    return relax.Call(call.op, [x, indices, *rest], attrs)


def _wrapped(indices: te.Tensor, extents: Sequence[Expr], ignored: int | None, checked_for: str | None) -> te.Tensor:
    """A negative index counts from the end. Several extents are those of the last axis's entries."""

    def parts(index: Expr, at: Sequence[Expr]) -> tuple[Expr, Expr]:
        index, extent = cast("int64", index), cast("int64", extents[-1])
        for i, each in enumerate(extents[:-1]):
            extent = tirx.Select(tirx.EQ(cast("int64", at[-1]), cast("int64", i)), cast("int64", each), extent)
        inside = tirx.max(tirx.min(tirx.Select(index < 0, index + extent, index), extent - 1), 0)
        is_valid = tirx.all(index >= -extent, index < extent)
        if ignored is None:
            return inside, is_valid
        return tirx.Select(index == ignored, index, inside), tirx.any(index == ignored, is_valid)

    def checked(inputs: Any, outputs: Any) -> tirx.Stmt:
        at = [tvm.ir.Var("i", "int64") for _ in indices.shape]
        index, is_valid = parts(tirx.BufferLoad(inputs[0], at), at)
        message = f"An index of {checked_for} is out of range for an axis of {' or '.join(map(_spelled, extents))}."
        check = tirx.AssertStmt(is_valid, tvm.ir.StringImm("IndexError"), [tvm.ir.StringImm(message)])
        body = tirx.SeqStmt([check, tirx.BufferStore(outputs[0], index, at)])
        for var, extent in reversed(list(zip(at, indices.shape, strict=True))):
            body = tirx.For(var, cast("int64", 0), cast("int64", extent), tirx.ForKind.SERIAL, body)
        return body

    if checked_for is None:
        return te.compute(indices.shape, lambda *at: parts(indices(*at), at)[0], "indices")
    return te.extern([indices.shape], [indices], checked, "indices", "int64")


def _spelled(extent: Expr) -> str:
    return f"{int(extent)} entries" if isinstance(extent, tirx.IntImm | int) else "a length that varies"
