"""What `main` returns: no checks on a GPU, and memory of its own for each array."""

from typing import Any

import tvm
from tvm import relax, topi

from .interface import ATTRIBUTE, Interface
from .rewriting import op_name

_MAKERS = ("call_tir", "call_dps_packed")


def without_checks(mod: tvm.IRModule) -> tvm.IRModule:
    """Reading them would wait for the GPU."""
    main = mod["main"]
    if ATTRIBUTE not in main.attrs or not (checks := Interface.from_json(str(main.attrs[ATTRIBUTE])).checks):
        return mod
    whole = main.body.body
    kept = relax.Tuple([relax.TupleGetItem(whole, i) for i in range(len(whole.ty.fields) - len(checks))])
    mod = _with_body(mod, relax.BlockBuilder(mod), list(main.body.blocks), kept)
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(mod))


def with_own_outputs(mod: tvm.IRModule) -> tvm.IRModule:
    """An input, a constant, or what another output also is, gets copied. Apply it once reshapes have become views."""
    main, builder, taken = mod["main"], relax.BlockBuilder(mod), set[tuple[relax.Var, int]]()
    values = _values(main)

    def source(expr: relax.Expr) -> relax.Expr:
        """Through other names, views and tuples."""
        value: Any = values.get(expr) if isinstance(expr, relax.Var) else expr
        if isinstance(value, relax.TupleGetItem) and isinstance(whole := source(value.tuple_value), relax.Tuple):
            return source(whole.fields[value.index])
        if isinstance(value, relax.Var) or op_name(value) == "reshape":
            return source(value if isinstance(value, relax.Var) else value.args[0])
        return value if isinstance(value, relax.Tuple) else expr

    def is_new(expr: relax.Expr) -> bool:
        value = values.get(expr) if isinstance(expr, relax.Var) else expr
        key = (source(value.tuple_value), value.index) if isinstance(value, relax.TupleGetItem) else (expr, 0)
        if not isinstance(key[0], relax.Var) or op_name(values.get(key[0])) not in _MAKERS or key in taken:
            return False
        taken.add(key)
        return True

    def own(expr: relax.Expr) -> relax.Expr:
        if isinstance(expr.ty, relax.TupleType):
            parts = [builder.normalize(relax.TupleGetItem(expr, i)) for i in range(len(expr.ty.fields))]
            return builder.normalize(relax.Tuple([own(part) for part in parts]))
        is_array = isinstance(expr.ty, relax.TensorType) and isinstance(expr.ty.shape, relax.ShapeExpr)
        if not is_array or is_new(source(expr)):
            return expr
        return builder.emit_te(topi.identity, builder.emit(expr), primfunc_name_hint="copy")

    builder._begin_binding_block()
    result = own(main.body.body)
    return _with_body(mod, builder, [*main.body.blocks, builder._end_block()], result)


def _values(func: relax.Function) -> dict[relax.Var, relax.Expr]:
    return {binding.var: binding.value for block in func.body.blocks for binding in block.bindings}


def _with_body(mod: tvm.IRModule, builder: relax.BlockBuilder, blocks: list, result: relax.Expr) -> tvm.IRModule:
    main = mod["main"]
    changed = relax.Function(
        main.params, builder.normalize(relax.SeqExpr(blocks, result)), None, main.is_pure, main.attrs
    )
    builder.update_func(mod.get_global_var("main"), relax.analysis.remove_all_unused(builder.normalize(changed)))
    return builder.get()
