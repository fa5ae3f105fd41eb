"""`compute`: the workload of a sparse product, which is its dense-indexed function plus the operand's arrays."""

import contextlib
import math
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import tvm
from tvm import tirx

from tvm_dsm.errors import ExpressionError, OptionError
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.ir.loops import entry

from .formats.layouts import entries_in, is_sparse
from .formats.pattern import Pattern
from .functions import dense_function, logical_function
from .notation.parser import parse, statements_in
from .notation.product import DTYPES, Operand, SparseProduct, analyze
from .notation.program import Program
from .notation.reading import read_program
from .notation.steps import cut, needs_steps
from .workload import Workload

_PRODUCT, _PATTERN = "sparse.product", "sparse.pattern"  # of the function, and so in the database
_COORDS, _VALUES, _ORDER = "sparse.coords", "sparse.values", "sparse.entry_order"  # of the module
_PROGRAM = "sparse.program"


def compute(
    expression: str, /, *, dtype: Any = None, entry_order: Literal["given", "csr"] | None = None, **operands: Any
) -> tvm.IRModule:
    """A module for `tune`, from index notation with a sparse operand. docs/sparse.md has the notation.

    An operand is a SciPy or PyTorch sparse matrix, the shape of a dense array, or a number. `entry_order` is that of
    bare values and of arrays over the entries: "given" for the matrix's own, or "csr".
    """
    first, *_ = [(text, parse(text)) for text, _ in statements_in(expression)]
    if entry_order not in (None, "given", "csr"):
        raise OptionError(f'entry_order must be "given" or "csr", not {entry_order!r}.')
    sparse = [name for name, value in operands.items() if is_sparse(value)]
    if len(sparse) != 1:
        raise ExpressionError(
            f"Exactly one operand must be a SciPy or PyTorch sparse matrix, and here {len(sparse)} are."
        )
    pattern, values = entries_in(matrix := operands[sparse[0]])
    described = {name: pattern.shape if name in sparse else _operand(name, value) for name, value in operands.items()}
    entries, how = (pattern if entry_order == "given" else pattern.canonical).nnz, entry_order or "obvious"
    program = read_program(expression, described, sparse[0], entries, _dtype(dtype, matrix.dtype), how)
    if not needs_steps(program):
        product = analyze(first[0], described, sparse[0], program.dtype, program.entry_order)
        return module_of(Workload.of(product, pattern, values, may_round=dtype is not None))
    if entry_order == "given" and program.entry_axes:
        program.entry_order = "apart"
    return module_of(Workload.of(program, pattern, values, may_round=dtype is not None))


def module_of(workload: Workload) -> tvm.IRModule:
    """That of a program has a function for each step."""
    product, pattern = workload.product, workload.pattern
    arrays = {_COORDS: np.array(pattern.coords), _VALUES: workload.values.view(np.uint8)}
    attrs = {name: tvm.runtime.tensor(array) for name, array in arrays.items()} | {_ORDER: product.entry_order}
    if isinstance(product, SparseProduct):
        return tvm.IRModule({"main": _identified(product, pattern)}, attrs=attrs)
    whole, steps = cut(product)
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


def _operand(name: str, value: Any) -> Operand:
    with contextlib.suppress(OverflowError):
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
    shape = getattr(value, "shape", value)
    if isinstance(shape, tuple | list) and all(isinstance(extent, Integral | str) for extent in shape):
        return tuple(extent if isinstance(extent, str) else int(extent) for extent in shape)
    raise ExpressionError(f"{name} must be a shape, a finite number or a sparse matrix, not {value!r}.")


def _dtype(given: Any, own: Any) -> str:
    if given is None:
        name = getattr(own, "name", str(own)).removeprefix("torch.")
        return name if name in DTYPES else "float32"
    name = getattr(given, "__name__", str(given)).removeprefix("torch.")
    if name not in DTYPES:
        raise ExpressionError(f"dtype must be one of {', '.join(DTYPES)}, not {given!r}.")
    return name
