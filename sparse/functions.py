"""Statements as TensorIR: the dense-indexed function of a sparse product, and a program's dense steps."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import te, tirx

from tvm_dsm.ir.expressions import HALVES, cast, dtype_of
from tvm_dsm.ir.loops import Expr
from tvm_dsm.runtime.signature import Param

from .notation.complex_parts import PARTS
from .notation.operations import IN_TIR, literal
from .notation.parser import Access, Apply, IndexReduction, Node, Number, accesses, children, free_indices, walk
from .notation.product import SparseProduct
from .notation.program import Program
from .notation.steps import Step

BLOCK, EXTENT_PREFIX = "sparse", "n_"
_MOST_COPIES = 32
_AS_WRITTEN = {"+": tirx.Add, "-": tirx.Sub, "*": tirx.Mul, "/": tirx.Div}  # Python's operators would fold constants


def logical_function(product: SparseProduct) -> tirx.PrimFunc:
    """The block named BLOCK has the loops: row indices, dense indices, column indices."""
    extents = {index: tirx.IntImm("int64", max(1, extent)) for index, extent in product.extents.items()}
    inputs = {each: product.dtype_of(each.name) for each in (product.sparse, *product.dense_operands)}
    writer = _Writer(extents, inputs, product.sum_dtype, product)
    result = functools.partial(writer.value, product.value)
    if product.reduction is None:
        order = product.row_indices + product.dense_indices + product.col_indices
        entries = writer.stage(BLOCK, order, result)
        return writer.function(
            product.output, product.dtype_of(product.output.name), lambda at: entries(*map(at.get, order))
        )
    return writer.function(product.output, product.dtype_of(product.output.name), result)


def chain_function(up: SparseProduct, down: SparseProduct, hidden: str) -> tirx.PrimFunc:
    """`down` reads the output of `up` as its operand `hidden`."""
    params, made = list[te.Tensor](), dict[str, te.Tensor]()
    for product in (up, down):
        extents = {index: tirx.IntImm("int64", max(1, extent)) for index, extent in product.extents.items()}
        inputs = {each: product.dtype for each in (product.sparse, *product.dense_operands) if each.name not in made}
        params += (writer := _Writer(extents, inputs, product.sum_dtype, product)).tensors.values()
        writer.tensors |= made
        made = {hidden: writer.output(product.output, product.dtype, functools.partial(writer.value, product.value))}
    return te.create_prim_func([*params, made[hidden]])


def dense_function(program: Program, step: Step) -> tirx.PrimFunc:
    """The sparse operand's extents are its variables, unless it is `is_fixed`."""
    output, value = step.statement.output, step.statement.value
    uses = dict(zip((each.name for each in (*accesses(value), output)), (*accesses(value), output), strict=True))
    arrays, known = dict(zip(uses, step.arrays, strict=True)), program.sizes if is_fixed(program, step) else {}
    variable = functools.cache(lambda name: tvm.ir.Var(EXTENT_PREFIX + name, "int64"))
    extents = {
        index: variable(own) if isinstance(own := known.get(str(extent), extent), str) else tirx.IntImm("int64", own)
        for each in (*accesses(value), output)
        for index, extent in zip(each.indices, program.shapes[arrays[each.name]], strict=True)
    }
    inputs = {each: program.dtype_of(arrays[name]) for name, each in uses.items() if name != output.name}
    writer = _Writer(extents, inputs, program.sum_dtype)
    return writer.function(output, program.dtype_of(output.name), functools.partial(writer.value, value))


def splitting_function(param: Param) -> tirx.PrimFunc:
    """From the pairs of a complex array to its real and its imaginary part."""
    pairs = te.placeholder([*(shape := _shape_of(param)), 2], param.dtype, "pairs")
    parts = te.compute(shape, lambda *at: pairs(*at, 0), "real"), te.compute(shape, lambda *at: pairs(*at, 1), "imag")
    return te.create_prim_func([pairs, *parts])


def joining_function(param: Param) -> tirx.PrimFunc:
    shape = _shape_of(param)
    real, imag = (te.placeholder(shape, param.dtype, name) for name in PARTS)
    pairs = te.compute([*shape, 2], lambda *at: tirx.Select(at[-1] < 1, real(*at[:-1]), imag(*at[:-1])), "pairs")
    return te.create_prim_func([real, imag, pairs])


def _shape_of(param: Param) -> list[Expr]:
    variable = functools.cache(lambda name: tvm.ir.Var(EXTENT_PREFIX + name, "int64"))
    return [variable(each) if isinstance(each, str) else tirx.IntImm("int64", each) for each in param.shape or ()]


def is_fixed(program: Program, step: Step) -> bool:
    """Whether it is a 16-bit matrix product along an axis of the sparse operand. The tensor cores need its length."""
    own = step.statement
    extents = program.extents(*(each for each in accesses(own.value) if each.name in program.shapes))
    sums = [each for each in walk(own.value) if isinstance(each, IndexReduction) and free_indices(each)[1:]]
    is_along = any(extents.get(index) in program.sizes for each in sums for index in each.indices)
    return is_along and program.dtype in HALVES and not step.product


class _Writer:
    def __init__(
        self,
        extents: Mapping[str, Expr],
        inputs: Mapping[Access, str],
        dtype: str,
        product: SparseProduct | None = None,
    ) -> None:
        self._extents, self._dtype, self._product = extents, dtype, product
        self.tensors = {x.name: te.placeholder(self._shape(x.indices), own, x.name) for x, own in inputs.items()}
        self._reduction = product.reduction if product else None
        self._reduced = functools.cache(self._reduce)

    def function(self, output: Access, dtype: str, value: Any) -> tirx.PrimFunc:
        return te.create_prim_func([*self.tensors.values(), self.output(output, dtype, value)])

    def output(self, output: Access, dtype: str, value: Any) -> te.Tensor:
        return self.stage("output", output.indices, lambda at: cast(dtype, value(at)))

    def stage(self, name: str, indices: Sequence[str], body: Any) -> te.Tensor:
        element = lambda *at: body(dict(zip(indices, at, strict=True)))  # noqa: E731
        return te.compute(self._shape(indices), element, name, varargs_names=list(indices))

    def value(self, node: Node, at: Mapping[str, Expr]) -> Expr:
        if isinstance(node, Number):
            return tirx.const(node.value, self._dtype)
        if isinstance(node, Access):
            return cast(self._dtype, self.tensors[node.name](*(at[index] for index in node.indices)))
        if isinstance(node, Apply):
            return self._applied(node, [self.value(arg, at) for arg in node.args])
        tensor, free = self._reduced(node)
        return tensor(*(at[index] for index in free))

    def _shape(self, indices: Sequence[str]) -> list[Expr]:
        return [self._extents[index] for index in indices]

    def _reduce(self, node: IndexReduction) -> tuple[te.Tensor, tuple[str, ...]]:
        free = free_indices(node)
        if self._product and node == self._reduction:
            free = tuple(dict.fromkeys(self._product.row_indices + free))
        axes = {index: te.reduce_axis((tirx.IntImm("int64", 0), self._extents[index]), index) for index in node.indices}

        def element(at: dict[str, Expr]) -> Expr:
            term = self.value(node.body, at | {index: axis.var for index, axis in axes.items()})
            return getattr(te, node.op.replace("mix", "sum"))(term, axis=list(axes.values()))

        return self.stage(
            BLOCK if node == self._reduction else f"{node.op}_{'_'.join(node.indices)}", free, element
        ), free

    def _applied(self, node: Apply, args: list[Expr]) -> Expr:
        """Records are found by this function, so it is spelt plainly wherever TVM can take that."""
        # TVM refuses to divide by zero, and would drop the sum over the entries if that were multiplied by it.
        has_sum = [any(each == self._reduction for each in walk(arg)) for arg in node.args]
        if not self._product and node.op in _AS_WRITTEN:
            return functools.reduce(_AS_WRITTEN[node.op], args)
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
