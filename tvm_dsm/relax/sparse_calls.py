"""A sparse product or program inside a Relax function. The call carries its text and its matrix as constants."""

import numpy as np
import tvm
from tvm import relax

from ..errors import ArgumentError, OptionError
from ..ir.expressions import numpy_dtype
from ..ir.loops import entry
from ..runtime.arguments import sized
from ..sparse.composite import is_composite
from ..sparse.formats.pattern import Pattern
from ..sparse.kernel import numbers_of
from ..sparse.logical import is_program, is_sparse_function, workload_of
from ..sparse.notation.product import SparseProduct
from ..sparse.notation.program import Program
from ..sparse.workload import Workload
from .rewriting import op_name

_SYMBOLS = {"tvm_dsm.sparse_product": SparseProduct, "tvm_dsm.sparse_program": Program}
_CONSTANTS = 3


def call_sparse(mod: tvm.IRModule, *operands: relax.Expr) -> relax.Call:
    """Calls a module from `tvm_dsm.sparse.compute` on its dense operands, in order of appearance."""
    if is_composite(mod):
        raise OptionError("call_sparse takes real numbers, and one sparse operand.")
    if not (isinstance(mod, tvm.IRModule) and mod.functions and (is_program(mod) or is_sparse_function(entry(mod)))):
        raise OptionError("call_sparse takes a module from tvm_dsm.sparse.compute, and then its dense operands.")
    workload = workload_of(mod)
    product, pattern = workload.product, workload.pattern
    program, numbers = product if is_program(mod) else Program.of(product), numbers_of(pattern)
    extents = {each for shape in program.shapes.values() for each in shape if isinstance(each, str)}
    if program.named("inout") or extents - numbers.keys():
        raise OptionError("call_sparse takes no update in place, and no extent that varies.")
    types = {name: relax.TensorType(sized(program.param(name), numbers), program.dtype) for name, _ in program.params}
    if len(operands) != len(program.named("input")) or not all(isinstance(each, relax.Expr) for each in operands):
        raise ArgumentError(f"{product.text} takes {len(program.named('input'))} Relax expressions.")
    for name, operand in zip(program.named("input"), operands, strict=True):
        if isinstance(operand.ty, relax.TensorType) and not types[name].is_base_of(operand.ty):
            raise ArgumentError(f"{name} must be {types[name]}, not {operand.ty}.")
    text = np.frombuffer(product.to_json().encode(), np.uint8)
    constants = map(relax.const, map(tvm.runtime.tensor, (text, np.array(pattern.coords), workload.values)))
    symbol = next(name for name, kind in _SYMBOLS.items() if isinstance(product, kind))
    results = [types[name] for name in program.named("output")]
    return relax.call_dps_packed(symbol, [*constants, *operands], results if results[1:] else results[0])


def read_sparse_call(call: relax.Expr) -> tuple[Workload, list[relax.Expr]] | None:
    if op_name(call) != "call_dps_packed" or getattr(call.args[0], "global_symbol", None) not in _SYMBOLS:
        return None
    fields = list(call.args[1].fields)
    text, coords, values = (each.value.numpy() for each in fields[:_CONSTANTS])
    product = _SYMBOLS[call.args[0].global_symbol].from_json(text.tobytes().decode())  # type: ignore[attr-defined]
    pattern = Pattern(product.sparse_shape, tuple(coords))
    return Workload(product, pattern, values.view(numpy_dtype(product.dtype))), fields[_CONSTANTS:]
