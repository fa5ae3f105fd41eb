"""A sparse product inside a Relax function. The call carries its expression and its matrix as constants."""

import numpy as np
import tvm
from tvm import relax

from ..errors import ArgumentError, OptionError
from ..ir.expressions import numpy_dtype
from ..ir.loops import entry
from ..sparse.formats.pattern import Pattern
from ..sparse.logical import is_sparse_function, workload_of
from ..sparse.notation.product import SparseProduct
from ..sparse.workload import Workload
from .rewriting import op_name

_SYMBOL = "tvm_dsm.sparse_product"
_CONSTANTS = 3


def call_sparse(mod: tvm.IRModule, *operands: relax.Expr) -> relax.Call:
    """Calls a module from `tvm_dsm.sparse.compute` on its dense operands, in order of appearance."""
    if not (isinstance(mod, tvm.IRModule) and mod.functions and is_sparse_function(entry(mod))):
        raise OptionError("call_sparse takes a module from tvm_dsm.sparse.compute, and then its dense operands.")
    workload = workload_of(mod)
    product, pattern = workload.product, workload.pattern
    wanted = [relax.TensorType(product.shape(each), product.dtype) for each in product.dense_operands]
    if len(operands) != len(wanted) or not all(isinstance(each, relax.Expr) for each in operands):
        raise ArgumentError(f"{product.text} takes {len(wanted)} Relax expressions.")
    for access, ty, operand in zip(product.dense_operands, wanted, operands, strict=True):
        if isinstance(operand.ty, relax.TensorType) and not ty.is_base_of(operand.ty):
            raise ArgumentError(f"{access.name} must be {ty}, not {operand.ty}.")
    text = np.frombuffer(product.to_json().encode(), np.uint8)
    constants = map(relax.const, map(tvm.runtime.tensor, (text, np.array(pattern.coords), workload.values)))
    shape = [pattern.nnz if index is None else product.extents[index] for index in product.output_axes()]
    return relax.call_dps_packed(_SYMBOL, [*constants, *operands], relax.TensorType(shape, product.dtype))


def read_sparse_call(call: relax.Expr) -> tuple[Workload, list[relax.Expr]] | None:
    if op_name(call) != "call_dps_packed" or getattr(call.args[0], "global_symbol", None) != _SYMBOL:
        return None
    fields = list(call.args[1].fields)
    text, coords, values = (each.value.numpy() for each in fields[:_CONSTANTS])
    product = SparseProduct.from_json(text.tobytes().decode())
    pattern = Pattern(product.shape(product.sparse), tuple(coords))
    return Workload(product, pattern, values.view(numpy_dtype(product.dtype))), fields[_CONSTANTS:]
