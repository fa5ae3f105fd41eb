"""What our passes share: replacing some bindings of each dataflow block, and moving between tensors and matrices."""

import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from ..errors import OptionError
from ..layers.nodes import Node
from .reading import is_constant

Replacements = dict[relax.Var, Callable[[], relax.Expr | None]]
"""For a variable, what emits its new value, or gives None to leave it."""


def rewritten(
    mod: tvm.IRModule, plan: Callable[[relax.BlockBuilder, relax.DataflowBlock], Replacements]
) -> tvm.IRModule:
    """Each variable keeps its type, so its users stay as they are."""
    if not isinstance(mod, tvm.IRModule):
        raise OptionError(f"A pass takes an IRModule, not {type(mod).__name__}.")
    mod = relax.transform.ConvertToDataflow(1)(mod)
    builder = relax.BlockBuilder(mod)
    for var, func in mod.functions.items():
        if isinstance(func, relax.Function) and not {"Primitive", "Codegen", "Composite"} & set(func.attrs.keys()):
            body = _Rewriter(builder, plan).sequence(func.body)
            changed = relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
            builder.update_func(var, relax.analysis.remove_all_unused(builder.normalize(changed)))
    return builder.get()


class _Rewriter:
    def __init__(self, builder: relax.BlockBuilder, plan: Any) -> None:
        self._builder, self._plan = builder, plan

    def sequence(self, body: relax.SeqExpr) -> relax.SeqExpr:
        return relax.SeqExpr([self._block(block) for block in body.blocks], body.body)

    def _block(self, block: relax.BindingBlock) -> relax.BindingBlock:
        if not isinstance(block, relax.DataflowBlock):
            return relax.BindingBlock([self._with_branches(binding) for binding in block.bindings])
        builder, replacements = self._builder, self._plan(self._builder, block)
        builder._begin_dataflow_block()
        for binding in block.bindings:
            if binding.var in replacements and (value := replacements[binding.var]()) is not None:
                binding = relax.VarBinding(binding.var, builder.normalize(value))
            builder.emit_normalized(binding)
        return builder._end_block()

    def _with_branches(self, binding: relax.Binding) -> relax.Binding:
        if not (isinstance(binding, relax.VarBinding) and isinstance(choice := binding.value, relax.If)):
            return binding
        branches = self.sequence(choice.true_branch), self.sequence(choice.false_branch)
        return relax.VarBinding(binding.var, relax.If(choice.cond, *branches))


def as_matrix(builder: relax.BlockBuilder, node: Node, rows: Any = None) -> relax.Expr:
    """The node's value with its leading axes flattened. `rows` is how to spell their product."""
    if node.image and 1 in (node.image[1], math.prod(node.image[2:])):
        return builder.emit(relax.op.reshape(node.origin, (node.rows, node.cols)))
    if node.image and is_constant(node.origin):
        turned = node.origin.value.numpy().reshape(node.image).transpose(0, 2, 3, 1)
        return relax.const(tvm.runtime.tensor(turned.reshape(node.rows, node.cols)))
    if node.image:
        turned = relax.op.permute_dims(relax.op.reshape(node.origin, node.image), [0, 2, 3, 1])
        return builder.emit(relax.op.reshape(turned, (node.rows, node.cols)))
    extents = list(node.origin.ty.shape.values)
    rows = node.rows or (math.prod(extents[1:-1], start=extents[0]) if rows is None else rows)
    return node.origin if len(extents) == 2 else builder.emit(relax.op.reshape(node.origin, (rows, node.cols)))


def shaped_like(matrix: relax.Expr, node: Node) -> relax.Expr:
    if node.image:
        return relax.op.permute_dims(relax.op.reshape(matrix, node.shape), [0, 3, 1, 2])
    return relax.op.reshape(matrix, node.origin.ty.shape)
