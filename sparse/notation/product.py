"""What an expression means: its extents, where each index is reduced, and the role of each index."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from tvm_dsm.errors import ExpressionError
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.runtime.signature import Shape

from .parser import (
    Access,
    Apply,
    IndexReduction,
    Node,
    Number,
    accesses,
    children,
    free_accesses,
    free_indices,
    mapped,
    mistake,
    parse,
    walk,
)
from .sums import ImplicitSums, is_linear, vanishes

DTYPES = ("float32", "float64", "float16", "bfloat16")
MAX_EXTENT = 2**31 - 1

ENTRIES = "nnz"
"""In a shape, the one axis over the stored entries that stands for all of the sparse operand's."""
USUAL_EXTENT = 64
"""Plans are made for this, where an extent is known only at the call."""

Operand = Shape | float
"""A shape, or the value of a scalar."""

EntryOrder = Literal["given", "csr", "obvious", "ambiguous", "apart"]
"""A caller chooses one of the first two. Otherwise it is obvious if the matrix came in sorted CSR order.

The last is the given order, where a repeat always counts as an entry of its own.
"""


@dataclass(frozen=True)
class Projection:
    """A product of the reduced rows with dense weights, as in a graph network's layer."""

    sum: IndexReduction
    left: Node
    weights: Access
    index: str
    """Of the result's columns."""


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
    wide: tuple[str, ...] = ()
    """The arrays that hold sums as they are, unrounded."""
    varying: Mapping[str, str] = field(default_factory=dict)
    """The name of each dense index's extent that is known only at the call."""

    @cached_property
    def reduction(self) -> IndexReduction | None:
        """The reduction over the stored entries. Without one, the output has a value for each entry."""
        return next((node for node in walk(self.value) if is_over_entries(node, self.sparse.name)), None)  # type: ignore[return-value]

    @property
    def sparse_name(self) -> str:
        return self.sparse.name

    @property
    def sparse_shape(self) -> tuple[int, ...]:
        return self.shape(self.sparse)

    @cached_property
    def reads_entries(self) -> bool:
        return any(None in self.axes(each) for each in self.dense_operands)

    @cached_property
    def reads_values(self) -> bool:
        """Or else only the sparse operand's pattern."""
        return _reads(self.value, self.sparse.name)

    @property
    def shows_entries(self) -> bool:
        return self.reduction is None

    @property
    def sums_repeats(self) -> bool:
        if self.reduction is None or self.entry_order != "apart":
            return self.reduction is not None
        return self.reduction.op == "sum" and not self.reads_entries and is_linear(self.reduction.body, self.sparse)

    @property
    def keeps_repeats(self) -> bool:
        """Whether a row's reduction may meet a column twice, so that a format needs a slot for each entry."""
        return self.reduction is not None and not self.sums_repeats

    @property
    def is_linear(self) -> bool:
        return is_linear(self.value, self.sparse)

    @cached_property
    def coordinates(self) -> tuple[str | None, ...]:
        """What a format stores of each entry beside its value. None is its position."""
        return (*self.col_indices, *[None] * (self.reads_entries and self.reduction is not None))

    @cached_property
    def score(self) -> Node | None:
        """Of the softmax that weights the terms."""
        return children(self.reduction.body)[0] if self.reduction and self.reduction.op == "mix" else None

    @property
    def is_plain(self) -> bool:
        """Whether its arrays are as the tensor cores' kernels take them."""
        return not (self.wide or self.varying or self.reads_entries or self.projection)

    @cached_property
    def row_indices(self) -> tuple[str, ...]:
        if self.reduction is None:
            return self.sparse.indices[:1]
        return tuple(index for index in self.output.indices if index in self.sparse.indices)

    @cached_property
    def col_indices(self) -> tuple[str, ...]:
        return tuple(index for index in self.sparse.indices if index not in self.row_indices)

    @cached_property
    def projection(self) -> Projection | None:
        sums = (each for each in walk(self.value) if isinstance(each, IndexReduction) and each is not self.reduction)
        outer = next((each for each in sums if self.reduction and self.reduction in walk(each.body)), None)
        if not (outer and outer.op == "sum" and isinstance(outer.body, Apply) and outer.body.op == "*"):
            return None
        *stored, index = self.output.indices or ("",)
        weights = [each for each in outer.body.args if index in free_indices(each)]
        left = [each for each in outer.body.args if each not in weights]
        is_plain = len(weights) == 1 and sorted(getattr(weights[0], "indices", ())) == sorted((*outer.indices, index))
        if not (is_plain and isinstance(weights[0], Access) and len(stored) == len(outer.indices) == 1):
            return None
        is_by_rows = set(self.sparse.indices) & {*stored, index, *outer.indices} == {*stored}
        is_by_rows &= bool(self.reduction) and set(free_indices(self.reduction or outer)) == {*stored, *outer.indices}
        own = Apply("*", tuple(left)) if left[1:] else left[0]
        return Projection(outer, own, weights[0], index) if is_by_rows else None

    @cached_property
    def dense_indices(self) -> tuple[str, ...]:
        """Of what a row's entries are reduced to."""
        if self.projection:
            return self.projection.sum.indices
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
        is_fixed = simple and found[0].indices[0] not in self.varying
        return found[0] if is_fixed and self.sparse not in accesses(found[0]) else None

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
        if self.projection:
            return "spmm gemm"
        if self.score:
            return "edge softmax spmm"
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
        counts = [sum(isinstance(node, IndexReduction) for node in walk(x)) for x in (self.value, self.score) if x]
        return counts[0] - sum(counts[1:]) > 1 + bool(self.projection)

    @cached_property
    def ignores_zeros(self) -> bool:
        """Whether an added zero entry leaves every finite result as it is."""
        is_sum = self.reduction is not None and self.reduction.op == "sum"
        return is_sum and vanishes(children(self.reduction)[0], self.sparse, at_zeros=True)  # type: ignore[arg-type]

    @property
    def scatters(self) -> bool:
        """Whether each entry's output goes to a position that is looked up."""
        return self.reduction is None and self.entry_order in ("given", "apart")

    @property
    def as_compiled(self) -> "SparseProduct":
        """Without an order of entries that the code does not depend on."""
        return self if self.scatters or self.keeps_repeats else replace(self, entry_order="obvious")

    @property
    def sum_dtype(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def itemsize(self) -> int:
        return numpy_dtype(self.dtype).itemsize

    def dtype_of(self, name: str) -> str:
        return self.sum_dtype if name in self.wide else self.dtype

    def along_lanes(self, indices: tuple[str | None, ...], lane: str | None = None) -> bool:
        """Whether a vector of the lane index, or of another, is contiguous in an array with these indices."""
        lane = lane or self.lane_index
        return lane is not None and indices[-1:] == (lane,) and indices.count(lane) == 1

    def shape(self, access: Access) -> tuple[int, ...]:
        return tuple(self.extents[index] for index in access.indices)

    def axes(self, operand: Access) -> tuple[str | None, ...]:
        """None stands for the axis over the stored entries."""
        shape = self.operands[operand.name]
        if not isinstance(shape, tuple) or ENTRIES not in shape:
            return operand.indices
        at = shape.index(ENTRIES)
        return (*operand.indices[:at], None, *operand.indices[at + len(self.sparse.indices) :])

    def array_shape(self, operand: Access, entries: int) -> tuple[int, ...]:
        return tuple(entries if index is None else self.extents[index] for index in self.axes(operand))

    def output_axes(self) -> tuple[str | None, ...]:
        if self.reduction is not None:
            return self.output.indices
        return tuple(None if i in self.row_indices else i for i in self.output.indices if i not in self.col_indices)

    def with_sparse_shape(self, shape: tuple[int, ...]) -> "SparseProduct":
        extents: dict[Any, int | str] = {**self.extents, **self.varying, None: ENTRIES}
        extents |= zip(self.sparse.indices, shape, strict=True)
        shapes = {each.name: tuple(extents[i] for i in self.axes(each)) for each in accesses(self.value)}
        if self.output.name in self.operands:
            shapes[self.output.name] = tuple(extents[i] for i in self.output_axes())
        operands = {**self.operands, **shapes}
        return analyze(self.text, operands, self.sparse.name, self.dtype, self.entry_order, self.wide)

    def to_json(self) -> str:
        rest = [self.entry_order, self.wide] if self.wide else [self.entry_order] * (self.entry_order != "obvious")
        return json.dumps([self.text, self.operands, self.sparse.name, self.dtype, *rest], sort_keys=True)

    @staticmethod
    def from_json(text: str) -> "SparseProduct":
        expression, operands, *rest = json.loads(text)
        return analyze(expression, {k: tuple(v) if isinstance(v, list) else v for k, v in operands.items()}, *rest)


def is_over_entries(node: Node, sparse_name: str) -> bool:
    """Whether it is a reduction over indices of the sparse operand, which it holds."""
    if not isinstance(node, IndexReduction):
        return False
    uses = (x.indices for x, bound in free_accesses(node.body) if x.name == sparse_name and bound.isdisjoint(x.indices))
    return any(set(indices) & set(node.indices) for indices in uses)


def _reads(node: Node, name: str) -> bool:
    if isinstance(node, Access):
        return node.name == name
    return any(_reads(each, name) for each in children(node)[isinstance(node, Apply) and node.op == "on" :])


def analyze(
    text: str,
    operands: Mapping[str, Operand],
    sparse_name: str,
    dtype: str,
    entry_order: EntryOrder = "obvious",
    wide: Sequence[str] = (),
) -> SparseProduct:
    """For a statement that one kernel can do. `operands` may also have the output's shape."""
    output, value = parse(text, is_ours=True)
    sparse, value = next(each for each in accesses(value) if each.name == sparse_name), with_scalars(value, operands)
    shapes = {name: whole_shape(each, operands[sparse_name]) for name, each in operands.items()}
    named = extents_of(text, [*accesses(value), *[output] * (output.name in operands)], shapes)
    extents = {index: USUAL_EXTENT if isinstance(extent, str) else extent for index, extent in named.items()}
    varying = {index: extent for index, extent in named.items() if isinstance(extent, str)}
    value = ImplicitSums(text, output, sparse, value).placed()
    product = SparseProduct(text, dict(operands), dtype, output, value, sparse, extents, entry_order, (*wide,), varying)
    _check_sizes(product)
    return product


def whole_shape(operand: Operand, sparse: Operand) -> Shape:
    """With the sparse operand's axes in the place of one over its entries."""
    assert isinstance(sparse, tuple)
    shape = operand if isinstance(operand, tuple) else ()
    return tuple(each for extent in shape for each in (sparse if extent == ENTRIES else [extent]))


def extents_of(text: str, used: Sequence[Access], shapes: Mapping[str, Shape]) -> dict[str, int | str]:
    extents: dict[str, tuple[int | str, str]] = {}
    for access in used:
        name = access.name
        if name not in shapes:
            raise mistake(text, access.at, f"{name} is not given. Pass {name}= a shape, a number or a sparse matrix.")
        if len(shape := shapes[name]) != len(access.indices):
            raise mistake(text, access.at, f"{name} has {len(shape)} axes, but {len(access.indices)} indices here.")
        for index, extent in zip(access.indices, shape, strict=True):
            known, source = extents.setdefault(index, (extent, name))
            if known != extent:
                raise mistake(text, access.at, f"Index {index} runs over {extent} in {name}, but {known} in {source}.")
    return {index: extent for index, (extent, _) in extents.items()}


def with_scalars(node: Node, operands: Mapping[str, Operand]) -> Node:
    def known(part: Node) -> Node:
        value = operands.get(part.name) if isinstance(part, Access) and not part.indices else None
        if not (isinstance(part, Access) and isinstance(value, float | complex)):
            return part
        return Number(value.conjugate() if part.is_conjugate else value)

    return mapped(node, known)


def _check_sizes(product: SparseProduct) -> None:
    sparse, output = product.sparse, product.output
    for index, extent in product.extents.items():
        if not (0 if index in sparse.indices else 1) <= extent <= MAX_EXTENT:
            raise ExpressionError(f"Index {index} runs over {extent}, and must run over 1 to 2**31 - 1.")
    if product.row_count > MAX_EXTENT - 64 or product.width * product.batches > MAX_EXTENT // 2:
        raise ExpressionError(f"{output.name} is too large: it may have 2**31 - 65 rows, of 2**30 - 1 elements.")
