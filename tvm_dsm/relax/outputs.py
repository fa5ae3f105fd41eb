"""What `main` returns: no checks on a GPU, and memory of its own for each array."""

import functools
from collections import Counter
from typing import Any

import tvm
from tvm import relax, topi

from .interface import ATTRIBUTE, Interface
from .rewriting import op_name

_MAKERS = ("call_tir", "call_dps_packed")
_UNCHECKED = "tvm_dsm.unchecked"
_PAIR = "vm.builtin.make_tuple"  # which no pass looks through


def without_checks(mod: tvm.IRModule) -> tvm.IRModule:
    """Reading them would wait for the GPU."""
    if ATTRIBUTE not in (main := mod["main"]).attrs:
        return mod
    mod, whole, checks = mod.clone(), main.body.body, Interface.from_json(str(main.attrs[ATTRIBUTE])).checks
    mod["main"] = main.with_attr(_UNCHECKED, True)
    kept = relax.Tuple([relax.TupleGetItem(whole, i) for i in range(len(whole.ty.fields) - len(checks))])
    mod = _with_body(mod, relax.BlockBuilder(mod), list(main.body.blocks), kept)
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(mod))


def updates_of(main: relax.Function) -> set[relax.Var]:
    """The scatters that give a parameter's new value, where nothing else reads its old one."""
    if _UNCHECKED not in main.attrs:  # a call that fails a check must leave the state as it was
        return set()
    interface, values, found = Interface.from_json(str(main.attrs[ATTRIBUTE])), _values(main), set[relax.Var]()
    uses = Counter(var for value in values.values() for var in relax.analysis.free_vars(value))
    fields = len(main.body.body.ty.fields)
    for i, number in enumerate(interface.written, fields - len(interface.written)):
        new, old = _source(values, relax.TupleGetItem(main.body.body, i)), main.params[number]
        call: Any = values.get(new) if isinstance(new, relax.Var) else None
        if op_name(call) == "scatter_elements" and call.attrs.reduction == "update" and int(call.attrs.axis) >= 0:
            is_returned = any(_source(values, main.body.body[n]).same_as(old) for n in range(fields))
            found.update([new] * (call.args[0].same_as(old) and uses[old] == 1 and not is_returned))
    return found


def after(array: relax.Expr, result: relax.Expr) -> relax.Expr:
    """The array itself, once the call that gives this result has written into it."""
    return relax.call_pure_packed(_PAIR, array, result, ty_args=relax.TupleType([array.ty, result.ty]))[0]


def with_own_outputs(mod: tvm.IRModule) -> tvm.IRModule:
    """An input, a constant, or what another output also is, gets copied. Apply it once reshapes have become views."""
    main, builder, taken = mod["main"], relax.BlockBuilder(mod), set[tuple[relax.Var, int]]()
    values = _values(main)
    source = functools.partial(_source, values)
    written = len(Interface.from_json(str(main.attrs[ATTRIBUTE])).written) if _UNCHECKED in main.attrs else 0

    def is_new(expr: relax.Expr) -> bool:
        value = values.get(expr) if isinstance(expr, relax.Var) else expr
        key = (source(value.tuple_value), value.index) if isinstance(value, relax.TupleGetItem) else (expr, 0)
        if not isinstance(key[0], relax.Var) or op_name(values.get(key[0])) not in _MAKERS or key in taken:
            return False
        taken.add(key)
        return True

    def is_in_place(expr: relax.Expr) -> bool:
        item = values.get(made, made) if isinstance(made := source(expr), relax.Var) else made
        call: Any = values.get(source(item.tuple_value)) if isinstance(item, relax.TupleGetItem) else None
        return op_name(call) == "call_pure_packed" and getattr(call.args[0], "global_symbol", "") == _PAIR

    def own(expr: relax.Expr, last: int = 0) -> relax.Expr:
        """So many last fields are new values of parameters."""
        if isinstance(expr.ty, relax.TupleType):
            parts = [builder.normalize(relax.TupleGetItem(expr, i)) for i in range(len(expr.ty.fields))]
            parts = [x if i >= len(parts) - last and is_in_place(x) else own(x) for i, x in enumerate(parts)]
            return builder.normalize(relax.Tuple(parts))
        is_array = isinstance(expr.ty, relax.TensorType) and isinstance(expr.ty.shape, relax.ShapeExpr)
        if not is_array or is_new(source(expr)):
            return expr
        return builder.emit_te(topi.identity, builder.emit(expr), primfunc_name_hint="copy")

    builder._begin_binding_block()
    result = own(main.body.body, written)
    return _with_body(mod, builder, [*main.body.blocks, builder._end_block()], result)


def _source(values: dict[relax.Var, relax.Expr], expr: relax.Expr) -> relax.Expr:
    """Through other names, views and tuples."""
    value: Any = values.get(expr) if isinstance(expr, relax.Var) else expr
    if isinstance(value, relax.TupleGetItem) and isinstance(whole := _source(values, value.tuple_value), relax.Tuple):
        return _source(values, whole.fields[value.index])
    if isinstance(value, relax.Var) or op_name(value) == "reshape":
        return _source(values, value if isinstance(value, relax.Var) else value.args[0])
    return value if isinstance(value, relax.Tuple) else expr


def _values(func: relax.Function) -> dict[relax.Var, relax.Expr]:
    return {binding.var: binding.value for block in func.body.blocks for binding in block.bindings}


def _with_body(mod: tvm.IRModule, builder: relax.BlockBuilder, blocks: list, result: relax.Expr) -> tvm.IRModule:
    main = mod["main"]
    changed = relax.Function(
        main.params, builder.normalize(relax.SeqExpr(blocks, result)), None, main.is_pure, main.attrs
    )
    builder.update_func(mod.get_global_var("main"), relax.analysis.remove_all_unused(builder.normalize(changed)))
    return builder.get()
