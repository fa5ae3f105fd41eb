"""`compute`: from index notation and its operands to a module."""

import cmath
import contextlib
from numbers import Complex, Integral, Real
from typing import Any, Literal

import numpy as np
import tvm

from tvm_dsm.errors import ExpressionError, OptionError

from .composing import compose, has_joins
from .formats.layouts import entries_in, is_sparse
from .logical import module_of
from .notation.complex_parts import REAL_TYPES
from .notation.parser import parse, statements_in
from .notation.product import DTYPES, EntryOrder, Operand, analyze
from .notation.reading import read_program
from .notation.steps import needs_steps
from .workload import Workload

_TYPES = (*DTYPES, *REAL_TYPES)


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
    if not (sparse := {name: entries_in(value) for name, value in operands.items() if is_sparse(value)}):
        raise ExpressionError("An operand must be a SciPy or PyTorch sparse matrix, and here none is.")
    dense = {name: _operand(name, value) for name, value in operands.items() if name not in sparse}
    own = _dtype(dtype, [operands[name].dtype for name in sparse], any(isinstance(x, complex) for x in dense.values()))
    order: EntryOrder = entry_order or "obvious"
    if own in REAL_TYPES or has_joins(expression, list(sparse)):
        return compose(expression, dense, sparse, own, order, dtype is not None).to_module()
    ((name, (pattern, values)),) = sparse.items()
    described, entries = dense | {name: pattern.shape}, (pattern if order == "given" else pattern.canonical).nnz
    program = read_program(expression, described, name, entries, own, order)
    if not needs_steps(program):
        product = analyze(first[0], described, name, own, order)
        return module_of(Workload.of(product, pattern, values, may_round=dtype is not None))
    if order == "given" and program.entry_axes:
        program.entry_order = "apart"
    return module_of(Workload.of(program, pattern, values, may_round=dtype is not None))


def _operand(name: str, value: Any) -> Operand:
    with contextlib.suppress(OverflowError):
        if isinstance(value, Complex) and cmath.isfinite(value):
            return float(value) if isinstance(value, Real) else complex(value)  # type: ignore[return-value]
    shape = getattr(value, "shape", value)
    if isinstance(shape, tuple | list) and all(isinstance(extent, Integral | str) for extent in shape):
        return tuple(extent if isinstance(extent, str) else int(extent) for extent in shape)
    raise ExpressionError(f"{name} must be a shape, a finite number or a sparse matrix, not {value!r}.")


def _dtype(given: Any, matrices: list[Any], has_complex_number: bool) -> str:
    """By default, the narrowest that holds the matrices' own floats."""
    names = {getattr(each, "name", str(each)).removeprefix("torch.") for each in matrices}
    is_complex = has_complex_number or any("complex" in each for each in names)
    if given is None:
        known = {each if each in _TYPES else "float32" for each in names} | ({"complex64"} if is_complex else set())
        return np.result_type("float32", *known - {"bfloat16"}).name if len(known) > 1 else known.pop()
    name = getattr(given, "__name__", str(given)).removeprefix("torch.")
    if name not in (allowed := REAL_TYPES if is_complex else _TYPES):
        raise ExpressionError(
            f"dtype must be one of {', '.join(allowed)}{', as an operand is complex' * is_complex}, not {given!r}."
        )
    return name
