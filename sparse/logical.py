"""A workload as a module: its dense-indexed functions, with the sparse operand's arrays as attributes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tvm_dsm.errors import OptionError
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.ir.loops import entry

from .formats.pattern import Pattern
from .functions import dense_function, logical_function
from .notation.product import SparseProduct
from .notation.program import Program
from .notation.steps import cut
from .workload import Workload

_PRODUCT, _PATTERN = "sparse.product", "sparse.pattern"  # of the function, and so in the database
_COORDS, _VALUES, _ORDER = "sparse.coords", "sparse.values", "sparse.entry_order"  # of the module
_PROGRAM = "sparse.program"


def module_of(workload: Workload, on_chip: Callable[[SparseProduct], bool] | None = None) -> tvm.IRModule:
    """That of a program has a function for each step, as `cut` gives them."""
    product, pattern = workload.product, workload.pattern
    arrays = {_COORDS: np.array(pattern.coords), _VALUES: workload.values.view(np.uint8)}
    attrs = {name: tvm.runtime.tensor(array) for name, array in arrays.items()} | {_ORDER: product.entry_order}
    if isinstance(product, SparseProduct):
        return tvm.IRModule({"main": _identified(product, pattern)}, attrs=attrs)
    whole, steps = cut(product, on_chip)
    functions = [_identified(x.product, pattern) if x.product else dense_function(whole, x) for x in steps]
    named = {f"step{i}": each.with_attr("global_symbol", f"step{i}") for i, each in enumerate(functions)}
    return tvm.IRModule(named, attrs=attrs | {_PROGRAM: product.to_json()})


def step_modules(mod: tvm.IRModule) -> list[tvm.IRModule]:
    """Of a program's module, in order."""
    functions = (mod[f"step{i}"].with_attr("global_symbol", "main") for i in range(len(mod.functions)))
    attrs = {name: mod.attrs[name] for name in (_COORDS, _VALUES, _ORDER)}
    return [tvm.IRModule({"main": each}, attrs=attrs if is_sparse_function(each) else None) for each in functions]


def is_program(mod: Any) -> bool:
    return isinstance(mod, tvm.IRModule) and _PROGRAM in mod.attrs


def code_of(mod: tvm.IRModule) -> list[Any]:
    """What two modules share if one binary serves both."""
    return [mod.attrs[_PROGRAM], *(each["main"] for each in step_modules(mod))] if is_program(mod) else [mod["main"]]


def _identified(product: SparseProduct, pattern: Pattern) -> tirx.PrimFunc:
    return logical_function(product).with_attr({_PRODUCT: product.as_compiled.to_json(), _PATTERN: pattern.fingerprint})


def is_sparse_function(func: tirx.PrimFunc) -> bool:
    return _PRODUCT in func.attrs


def identity_of(func: tirx.PrimFunc) -> tuple[str, ...]:
    """The product, and the pattern's fingerprint."""
    return tuple(str(func.attrs.get(name)) for name in (_PRODUCT, _PATTERN))


def product_of(func: tirx.PrimFunc) -> SparseProduct:
    return SparseProduct.from_json(str(func.attrs[_PRODUCT]))


def workload_of(mod: tvm.IRModule) -> Workload:
    if _COORDS not in mod.attrs:
        raise OptionError("The sparse operand's arrays are missing. Pass the whole module that sparse.compute gave.")
    product: Any = Program.from_json(str(mod.attrs[_PROGRAM])) if is_program(mod) else product_of(entry(mod))
    product = replace(product, entry_order=str(mod.attrs[_ORDER]))
    pattern = Pattern(product.sparse_shape, tuple(mod.attrs[_COORDS].numpy()))
    return Workload(product, pattern, mod.attrs[_VALUES].numpy().view(numpy_dtype(product.dtype)))
