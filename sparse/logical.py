"""`compute`: the workload of a sparse product, which is its dense-indexed function plus the operand's arrays."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import tvm
from tvm import te, tirx

from tvm_dsm.errors import ExpressionError, OptionError
from tvm_dsm.ir.expressions import cast, dtype_of, numpy_dtype
from tvm_dsm.ir.loops import Expr, entry

from .formats.layouts import entries_in, is_sparse
from .formats.pattern import Pattern
from .notation.operations import IN_TIR, literal
from .notation.parser import Access, Apply, IndexReduction, Node, Number, accesses, children, parse, walk
from .notation.product import DTYPES, Operand, SparseProduct, analyze, check_meaning
from .workload import Workload

BLOCK = "sparse"
_MOST_COPIES = 32
_PRODUCT, _PATTERN = "sparse.product", "sparse.pattern"  # of the function, and so in the database
_COORDS, _VALUES, _ORDER = "sparse.coords", "sparse.values", "sparse.entry_order"  # of the module


def compute(
    expression: str, /, *, dtype: Any = None, entry_order: Literal["given", "csr"] | None = None, **operands: Any
) -> tvm.IRModule:
    """A module for `tune`, from index notation with one sparse operand. docs/sparse.md has the notation.

    An operand is a SciPy or PyTorch sparse matrix, the shape of a dense array, or a number. `entry_order` is that of
    bare values and of an output at each entry: "given" for the matrix's own, or "csr".
    """
    parse(expression)
    if entry_order not in (None, "given", "csr"):
        raise OptionError(f'entry_order must be "given" or "csr", not {entry_order!r}.')
    sparse = [name for name, value in operands.items() if is_sparse(value)]
    if len(sparse) != 1:
        raise ExpressionError(
            f"Exactly one operand must be a SciPy or PyTorch sparse matrix, and here {len(sparse)} are."
        )
    pattern, values = entries_in(matrix := operands[sparse[0]])
    described = {name: pattern.shape if name in sparse else _operand(name, value) for name, value in operands.items()}
    product = analyze(expression, described, sparse[0], _dtype(dtype, matrix.dtype), entry_order or "obvious")
    check_meaning(product)
    return module_of(Workload.of(product, pattern, values, may_round=dtype is not None))


def module_of(workload: Workload) -> tvm.IRModule:
    product, pattern = workload.product, workload.pattern
    func = _function(product).with_attr({_PRODUCT: product.as_compiled.to_json(), _PATTERN: pattern.fingerprint})
    arrays = {_COORDS: np.array(pattern.coords), _VALUES: workload.values.view(np.uint8)}
    tensors = {name: tvm.runtime.tensor(array) for name, array in arrays.items()}
    return tvm.IRModule({"main": func}, attrs={**tensors, _ORDER: product.entry_order})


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
    product = replace(product_of(entry(mod)), entry_order=mod.attrs[_ORDER])
    pattern = Pattern(product.shape(product.sparse), tuple(mod.attrs[_COORDS].numpy()))
    return Workload(product, pattern, mod.attrs[_VALUES].numpy().view(numpy_dtype(product.dtype)))


def _operand(name: str, value: Any) -> Operand:
    with contextlib.suppress(OverflowError):
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
    shape = getattr(value, "shape", value)
    if isinstance(shape, tuple | list) and all(isinstance(extent, Integral) for extent in shape):
        return tuple(map(int, shape))
    raise ExpressionError(f"{name} must be a shape, a finite number or a sparse matrix, not {value!r}.")


def _dtype(given: Any, own: Any) -> str:
    if given is None:
        name = getattr(own, "name", str(own)).removeprefix("torch.")
        return name if name in DTYPES else "float32"
    name = getattr(given, "__name__", str(given)).removeprefix("torch.")
    if name not in DTYPES:
        raise ExpressionError(f"dtype must be one of {', '.join(DTYPES)}, not {given!r}.")
    return name


def _applied(product: SparseProduct, node: Apply, args: list[Expr]) -> Expr:
    """Records are found by this function, so it is spelt plainly wherever TVM can take that."""
    # TVM refuses to divide by zero, and would drop the sum over the entries if that were multiplied by it.
    has_sum = [any(each is product.reduction for each in walk(arg)) for arg in node.args]
    if node.op == "*" and any(has_sum):
        args = [arg if holds else _unfolded(arg) for arg, holds in zip(args, has_sum, strict=True)]
    elif node.op == "/":
        args = [_unfolded(args[0]), args[1]] if has_sum[1] else [args[0], _unfolded(args[1])]
    if len(args) == 1 and _copies(node) > _MOST_COPIES:
        return tirx.Let(name := tvm.ir.Var("operand", args[0].ty), args[0], IN_TIR[node.op](name))
    return IN_TIR[node.op](*args)


def _unfolded(value: Expr) -> Expr:
    simple = tvm.sym.Analyzer().simplify(value)
    return literal(0, dtype_of(value)) if isinstance(simple, tirx.FloatImm) and simple.value == 0 else value


def _copies(node: Node) -> int:
    """Of its innermost operand, if it is written out."""
    uses_twice = isinstance(node, Apply) and node.op in ("relu", "silu", "gelu")
    return (1 + uses_twice) * max(map(_copies, children(node)), default=1)


def _function(product: SparseProduct) -> tirx.PrimFunc:
    """The block named BLOCK has the loops: row indices, dense indices, column indices."""

    def shape(indices: tuple[str, ...]) -> list[Expr]:
        return [tirx.IntImm("int64", max(1, product.extents[index])) for index in indices]

    inputs = (product.sparse, *product.dense_operands)
    tensors = {each.name: te.placeholder(shape(each.indices), product.dtype, each.name) for each in inputs}

    def value(node: Node, at: Mapping[str, Expr]) -> Expr:
        if isinstance(node, Number):
            return tirx.const(node.value, product.sum_dtype)
        if isinstance(node, Access):
            return cast(product.sum_dtype, tensors[node.name](*(at[index] for index in node.indices)))
        if isinstance(node, Apply):
            return _applied(product, node, [value(arg, at) for arg in node.args])
        inner = {index for each in walk(node) if isinstance(each, IndexReduction) for index in each.indices}
        free = tuple(dict.fromkeys(i for access in accesses(node) for i in access.indices if i not in inner))
        if node is product.reduction:
            free = product.row_indices + tuple(index for index in free if index not in product.row_indices)
        axes = {index: te.reduce_axis((tirx.IntImm("int64", 0), *shape((index,))), index) for index in node.indices}

        def element(*indices: Expr) -> Expr:
            term = value(node.body, dict(zip(free, indices, strict=True)) | {k: axis.var for k, axis in axes.items()})
            return getattr(te, node.op)(term, axis=list(axes.values()))

        name = BLOCK if node is product.reduction else f"{node.op}_{'_'.join(node.indices)}"
        return te.compute(shape(free), element, name, varargs_names=list(free))(*(at[index] for index in free))

    def stage(name: str, indices: tuple[str, ...], body: Any) -> te.Tensor:
        element = lambda *at: body(dict(zip(indices, at, strict=True)))  # noqa: E731
        return te.compute(shape(indices), element, name, varargs_names=list(indices))

    result = lambda at: value(product.value, at)  # noqa: E731
    if product.reduction is None:
        order = product.row_indices + product.dense_indices + product.col_indices
        entries = stage(BLOCK, order, result)
        result = lambda at: entries(*(at[index] for index in order))  # noqa: E731
    out = stage("output", product.output.indices, lambda at: cast(product.dtype, result(at)))
    return te.create_prim_func([*tensors.values(), out])
