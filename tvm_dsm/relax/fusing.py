"""The pass that makes each layer one TensorIR function."""

import functools
import math
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from ..ir.definitions import shape_of
from ..ir.expressions import dtype_of
from ..layers.parts import Layer
from ..layers.translation import Value
from .meanings import with_exact_arithmetic
from .outputs import after, updates_of
from .reading import Operators, layers_of
from .rewriting import OPAQUE, Replacements, is_constant, op_name, rewritten

LAYER = "tvm_dsm.layer"
"""An attribute of the functions that it makes: the layer in words."""


def FuseChains() -> tvm.transform.Pass:
    """Apply it before LegalizeOps."""
    return tvm.transform.module_pass(lambda mod, _: fuse_chains(mod), opt_level=0, name="tvm_dsm.FuseChains")


def fuse_chains(mod: tvm.IRModule) -> tvm.IRModule:
    mod = rewritten(with_exact_arithmetic(mod), _shared_casts)
    operators, updates = Operators(mod), updates_of(mod["main"]) if "main" in mod else set()
    return rewritten(mod, lambda builder, block: _Emitter(builder, layers_of(block, operators, updates)).replacements())


def _shared_casts(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> Replacements:
    """ToMixedPrecision casts a tensor for each of its uses, which hides that products have one input."""
    first, same = dict[Any, relax.Var](), dict[relax.Var, relax.Var]()
    for binding in (each for each in block.bindings if op_name(each.value) in ("astype", "reshape")):
        var, x = binding.var, binding.value.args[0]
        same[var] = first.setdefault((same.get(x, x), tvm_ffi.structural_hash(var.ty)), var)
    return {var: functools.partial(same.get, var) for var, known in same.items() if not known.same_as(var)}


class _Emitter:
    def __init__(self, builder: relax.BlockBuilder, layers: list[Layer]) -> None:
        self._builder = builder
        self._writers = {value.buffer: (layer, i) for layer in layers for i, value in enumerate(layer.outputs)}
        self._results: dict[Layer, list[relax.Expr]] = {}

    def replacements(self) -> Replacements:
        values = (layer.outputs[i] for layer, i in self._writers.values())
        return {each.origin: functools.partial(self._restored, each) for each in values if each.origin is not None}

    def _restored(self, value: Value) -> relax.Expr:
        if value in self._writers[value.buffer][0].updated:
            return self._stored(value)
        if not value.order:
            return relax.op.reshape(self._stored(value), value.origin.ty.shape)
        return relax.op.permute_dims(relax.op.reshape(self._stored(value), shape_of(value.buffer)), value.restoring)

    def _stored(self, value: Value) -> relax.Expr:
        """Its elements in the order of its buffer. A layer hands its result straight to the next."""
        if value.buffer in self._writers:
            layer, i = self._writers[value.buffer]
            if layer not in self._results:
                self._results[layer] = self._call(layer)
            return self._results[layer][i]
        moved = [axis for axis in value.order if value.shape[axis] != 1]
        if moved == sorted(moved):
            return value.origin
        if is_constant(value.origin):
            return relax.const(tvm.runtime.tensor(value.origin.value.numpy().transpose(value.order)))
        return self._builder.emit(relax.op.permute_dims(value.origin, value.order))

    def _call(self, layer: Layer) -> list[relax.Expr]:
        builder, olds = self._builder, [each.origin for each in layer.updated.values()]
        args = [*(self._stored(each) for each in layer.inputs), *olds]
        leading = next(
            (list(x.ty.shape.values)[:-1] for x, each in zip(args, layer.inputs, strict=False) if each.varies), [1]
        )

        def shape(param: Any) -> list[Any]:
            return [e if isinstance(e, tirx.IntImm) else math.prod(leading[1:], start=leading[0]) for e in param.shape]

        def shaped(x: relax.Expr, param: Any) -> relax.Expr:
            is_same = tvm_ffi.structural_equal(list(x.ty.shape.values), shape(param))
            return x if is_same else builder.emit(relax.op.reshape(x, shape(param)))

        params = list(layer.func.params)
        func = layer.func.without_attr("global_symbol").with_attr({LAYER: layer.name, "op_pattern": OPAQUE})
        types = [relax.TensorType(shape(each), dtype_of(each)) for each in params[len(args) :]]
        call = builder.emit(
            relax.call_tir(
                builder.add_func(func, "layer"), list(map(shaped, args, params)), types if types[1:] else types[0]
            )
        )
        results = [builder.emit(call[i]) for i in range(len(types))] if types[1:] else [call]
        return [*(builder.emit(after(old, results[0])) for old in olds), *results]
