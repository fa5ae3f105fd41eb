"""What an expression means: its extents, where each index is reduced, and the role of each index."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from tvm_dsm.errors import ExpressionError
from tvm_dsm.ir.expressions import numpy_dtype

from .parser import Access, Apply, IndexReduction, Node, Number, accesses, children, mistake, parse, rebuilt, walk
from .sums import ImplicitSums, refuse_crossing, vanishes

DTYPES = ("float32", "float64", "float16", "bfloat16")
MAX_EXTENT = 2**31 - 1

Operand = tuple[int, ...] | float
"""A shape, or the value of a scalar."""

EntryOrder = Literal["given", "csr", "obvious", "ambiguous"]
"""A caller chooses one of the first two. Otherwise it is obvious if the matrix came in sorted CSR order."""


@dataclass(frozen=True, eq=False)
class SparseProduct:
    """The sparse operand is seen as a matrix: `row_indices` number its rows, and `col_indices` place an entry."""

    text: str
    operands: Mapping[str, Operand]
    dtype: str
    output: Access
    value: Node
    sparse: Access
    extents: Mapping[str, int]
    entry_order: EntryOrder = "obvious"

    @cached_property
    def reduction(self) -> IndexReduction | None:
        """The reduction over the stored entries. Without one, the output has a value for each entry."""
        holders = (
            node for node in walk(self.value) if isinstance(node, IndexReduction) and self.sparse in accesses(node)
        )
        return next(holders, None)

    @cached_property
    def row_indices(self) -> tuple[str, ...]:
        if self.reduction is None:
            return self.sparse.indices[:1]
        return tuple(index for index in self.output.indices if index in self.sparse.indices)

    @cached_property
    def col_indices(self) -> tuple[str, ...]:
        return tuple(index for index in self.sparse.indices if index not in self.row_indices)

    @cached_property
    def dense_indices(self) -> tuple[str, ...]:
        return tuple(index for index in self.output.indices if index not in self.sparse.indices)

    @cached_property
    def dense_operands(self) -> tuple[Access, ...]:
        """The first use of each, in order of appearance."""
        first: dict[str, Access] = {}
        for access in sorted(accesses(self.value), key=lambda access: access.at):
            first.setdefault(access.name, access)
        return tuple(access for access in first.values() if access.name != self.sparse.name)

    @cached_property
    def inner_sum(self) -> IndexReduction | None:
        """For a value at each entry: the one dense sum, such as SDDMM's, that is worth vector lanes."""
        found = [node for node in walk(self.value) if isinstance(node, IndexReduction)]
        simple = self.reduction is None and len(found) == 1 and found[0].op == "sum" and len(found[0].indices) == 1
        return found[0] if simple else None

    @cached_property
    def factor(self) -> Access | None:
        """The dense operand, if each term is an entry times one element of it, and they are summed along one index."""
        body = self.reduction.body if self.reduction and self.reduction.op == "sum" else None
        if not isinstance(body, Apply) or body.op != "*" or len(body.args) != 2 or len(self.col_indices) != 1:
            return None
        others = [arg for arg in body.args if arg != self.sparse]
        return others[0] if len(others) == 1 and isinstance(others[0], Access) else None

    @cached_property
    def lane_index(self) -> str | None:
        """The dense index that vector lanes run along."""
        if self.reduction is None:
            return self.inner_sum.indices[0] if self.inner_sum else None
        return self.dense_indices[-1] if self.dense_indices else None

    @property
    def kind(self) -> str:
        """Its usual name, for a profiler."""
        if self.reduction is None:
            return "sddmm" if self.inner_sum else "entrywise"
        return ("spmm" if self.lane_index else "spmv") + f" {self.reduction.op}" * (self.reduction.op != "sum")

    @property
    def row_count(self) -> int:
        return math.prod(self.extents[index] for index in self.row_indices)

    @property
    def width(self) -> int:
        return self.extents[self.lane_index] if self.lane_index else 1

    @property
    def batch_indices(self) -> tuple[str, ...]:
        return tuple(index for index in self.dense_indices if index != self.lane_index)

    @property
    def batches(self) -> int:
        return math.prod(self.extents[index] for index in self.batch_indices)

    @cached_property
    def has_inner_loops(self) -> bool:
        """Whether an element needs a dense reduction of its own, which rules out vectors."""
        return sum(isinstance(node, IndexReduction) for node in walk(self.value)) > 1

    @cached_property
    def ignores_zeros(self) -> bool:
        """Whether an added zero entry leaves every finite result as it is."""
        return self.reduction is not None and self.reduction.op == "sum" and vanishes(self.reduction.body, self.sparse)

    @property
    def scatters(self) -> bool:
        """Whether each entry's output goes to a position that is looked up."""
        return self.reduction is None and self.entry_order == "given"

    @property
    def as_compiled(self) -> "SparseProduct":
        """Without an order of entries that the code does not depend on."""
        return self if self.scatters else replace(self, entry_order="obvious")

    @property
    def sum_dtype(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def itemsize(self) -> int:
        return numpy_dtype(self.dtype).itemsize

    def along_lanes(self, indices: tuple[str | None, ...]) -> bool:
        """Whether a vector of the lane index is contiguous in an array with these indices."""
        lane = self.lane_index
        return lane is not None and indices[-1:] == (lane,) and indices.count(lane) == 1

    def shape(self, access: Access) -> tuple[int, ...]:
        return tuple(self.extents[index] for index in access.indices)

    def output_axes(self) -> tuple[str | None, ...]:
        """None stands for the axis over the stored entries."""
        if self.reduction is not None:
            return self.output.indices
        return tuple(None if i in self.row_indices else i for i in self.output.indices if i not in self.col_indices)

    def with_sparse_shape(self, shape: tuple[int, ...]) -> "SparseProduct":
        extents = {**self.extents, **dict(zip(self.sparse.indices, shape, strict=True))}
        shapes = {access.name: tuple(extents[i] for i in access.indices) for access in accesses(self.value)}
        return analyze(self.text, {**self.operands, **shapes}, self.sparse.name, self.dtype, self.entry_order)

    def to_json(self) -> str:
        order = [self.entry_order] * (self.entry_order != "obvious")
        return json.dumps([self.text, self.operands, self.sparse.name, self.dtype, *order], sort_keys=True)

    @staticmethod
    def from_json(text: str) -> "SparseProduct":
        expression, operands, *rest = json.loads(text)
        return analyze(expression, {k: tuple(v) if isinstance(v, list) else v for k, v in operands.items()}, *rest)


def analyze(
    text: str, operands: Mapping[str, Operand], sparse_name: str, dtype: str, entry_order: EntryOrder = "obvious"
) -> SparseProduct:
    output, value = parse(text)
    extents = _extents(text, output, value, operands)
    uses = [access for access in accesses(value) if access.name == sparse_name]
    for access in (output, *uses):
        if len(set(access.indices)) < len(access.indices):
            raise mistake(text, access.at, f"{access.name} repeats an index, which only a dense operand may do.")
        if access is not output and access != uses[0]:
            raise mistake(text, access.at, f"Each use of the sparse operand {sparse_name} needs the same indices.")
    sparse = uses[0]
    value = ImplicitSums(text, output, sparse, _with_scalars(value, operands)).placed()
    product = SparseProduct(text, dict(operands), dtype, output, value, sparse, extents, entry_order)
    _check_roles(product)
    return product


def check_meaning(product: SparseProduct) -> None:
    """Refuses what could be read in two ways, or not be kept. An export's product is settled, and is not asked."""
    for node in walk(product.value):
        if isinstance(node, Number) and abs(node.value) > float(np.finfo(product.sum_dtype).max):
            raise ExpressionError(f"The number {node.value} in {product.text!r} is too large for {product.sum_dtype}.")
    if product.reduction and not product.reduction.at:
        refuse_crossing(product.text, product.reduction, product.sparse)


def _extents(text: str, output: Access, value: Node, operands: Mapping[str, Operand]) -> dict[str, int]:
    extents: dict[str, tuple[int, str]] = {}
    for access in accesses(value):
        name = access.name
        if name == output.name:
            raise mistake(
                text, access.at, f"{name} is the output, and cannot also be read. Give the input another name."
            )
        if name not in operands:
            raise mistake(text, access.at, f"{name} is not given. Pass {name}= a shape, a number or a sparse matrix.")
        shape = operands[name] if isinstance(operands[name], tuple) else ()
        assert isinstance(shape, tuple)
        if len(shape) != len(access.indices):
            raise mistake(text, access.at, f"{name} has {len(shape)} axes, but {len(access.indices)} indices here.")
        for index, extent in zip(access.indices, shape, strict=True):
            known, source = extents.setdefault(index, (extent, name))
            if known != extent:
                raise mistake(text, access.at, f"Index {index} runs over {extent} in {name}, but {known} in {source}.")
    if unused := operands.keys() - {access.name for access in accesses(value)}:
        raise ExpressionError(f"{', '.join(sorted(unused))} is given, but the right side of {text!r} does not use it.")
    if missing := [index for index in output.indices if index not in extents]:
        raise mistake(text, output.at, f"Index {missing[0]} is on the left only, so nothing gives its extent.")
    return {index: extent for index, (extent, _) in extents.items()}


def _with_scalars(node: Node, operands: Mapping[str, Operand]) -> Node:
    if isinstance(node, Access) and isinstance(value := operands[node.name], float):
        return Number(value)
    return rebuilt(node, [_with_scalars(child, operands) for child in children(node)])


def _check_roles(product: SparseProduct) -> None:
    text, sparse, output = product.text, product.sparse, product.output
    holders = [node for node in walk(product.value) if isinstance(node, IndexReduction) and sparse in accesses(node)]
    if any(index not in sparse.indices for node in holders for index in node.indices):
        raise mistake(text, sparse.at, f"A dense index is reduced over a result of {sparse.name}. Use two steps.")
    if product.reduction is None:
        first = output.indices.index(sparse.indices[0])
        if output.indices[first : first + len(sparse.indices)] != sparse.indices:
            wanted = ",".join(sparse.indices)
            raise mistake(text, output.at, f"{output.name} has the pattern of {sparse.name}, so index it by {wanted}.")
        if not vanishes(product.value, sparse):
            raise mistake(
                text, sparse.at, f"{output.name} would be dense: it is not zero where {sparse.name} is. Multiply by it."
            )
    for index, extent in product.extents.items():
        if not (0 if index in sparse.indices else 1) <= extent <= MAX_EXTENT:
            raise ExpressionError(f"Index {index} runs over {extent}, and must run over 1 to 2**31 - 1.")
    if product.row_count > MAX_EXTENT - 64 or product.width * product.batches > MAX_EXTENT // 2:
        raise ExpressionError(f"{output.name} is too large: it may have 2**31 - 65 rows, of 2**30 - 1 elements.")
