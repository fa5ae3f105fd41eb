"""What our passes share: replacing some bindings of each dataflow block."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from ..dense.recognition.cutting import in_order
from ..errors import OptionError

OPAQUE = 8
"""The op_pattern with which TVM's own fusion leaves a function alone."""

Replacements = dict[relax.Var, Callable[[], relax.Expr | None]]
"""For a variable, what emits its new value, or gives None to leave it."""


def op_name(expr: relax.Expr) -> str:
    is_op = isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op)
    return str(expr.op.name).removeprefix("relax.") if is_op else ""


def is_constant(expr: relax.Expr) -> bool:
    return isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType)


def bindings_of(mod: tvm.IRModule) -> Iterator[relax.Binding]:
    def inside(body: relax.SeqExpr) -> Iterator[relax.Binding]:
        for binding in (binding for block in body.blocks for binding in block.bindings):
            yield binding
            if isinstance(choice := binding.value, relax.If):
                yield from (*inside(choice.true_branch), *inside(choice.false_branch))

    for func in mod.functions.values():
        yield from inside(func.body) if isinstance(func, relax.Function) else ()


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


def with_scratch_outputs(
    builder: relax.BlockBuilder, call: Callable[[Any], relax.Call], ty: tvm.ir.Type, scratch: list[relax.TensorType]
) -> relax.Expr:
    """`call` takes the types of its outputs. Scratch arrays are further ones, which Relax plans like any memory."""
    outputs = list(ty.fields) if isinstance(ty, relax.TupleType) else [ty]
    if not scratch:
        return call(outputs if isinstance(ty, relax.TupleType) else ty)
    whole = builder.emit(call([*outputs, *scratch]))
    return relax.Tuple([whole[i] for i in range(len(outputs))]) if isinstance(ty, relax.TupleType) else whole[0]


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
        return _in_order(builder._end_block())

    def _with_branches(self, binding: relax.Binding) -> relax.Binding:
        if not (isinstance(binding, relax.VarBinding) and isinstance(choice := binding.value, relax.If)):
            return binding
        branches = self.sequence(choice.true_branch), self.sequence(choice.false_branch)
        return relax.VarBinding(binding.var, relax.If(choice.cond, *branches))


@dataclass(eq=False)
class _Step:
    binding: relax.Binding
    reads: list[relax.Var]
    writes: list[relax.Var]


def _in_order(block: relax.DataflowBlock) -> relax.DataflowBlock:
    """A call with several results stands in the place of its first, and may need what came after that."""
    steps: Any = [_Step(each, list(relax.analysis.free_vars(each.value)), [each.var]) for each in block.bindings]
    return relax.DataflowBlock([step.binding for step in list[Any](in_order(steps))])
