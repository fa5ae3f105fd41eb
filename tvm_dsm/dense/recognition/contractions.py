"""Reads a product, or the two of a gate, with the elementwise work that gives its results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tvm
import tvm_ffi

from ...errors import PatternError
from ...ir.definitions import Block, Definition
from ...ir.expressions import HALVES, cast, check_arithmetic, dtype_of, substitute, unflatten, with_loads
from ...ir.heads import Heads
from ...ir.layouts import Digit, from_digits, in_digits, merged
from ...ir.loops import Buffer, Expr, find
from ...ir.operands import Matrix, Permuted, Weights, are_coded_alike, are_routed_alike, is_same_input, seam
from ...ir.patches import Patches
from ...ir.stages import Contraction, Coordinates, Store, heads_fit
from .codes import read_coded
from .factors import Factored
from .heads import HeadReader, Terms


@dataclass(frozen=True)
class _Slice:
    """The columns of a product that a result takes."""

    product: Factored
    first: int
    step: int


def read_contraction(
    results: Mapping[Definition, Expr],
    products: Mapping[Buffer, Factored],
    terms: Terms,
    blocks: Sequence[Block],
    at: Coordinates,
) -> Contraction:
    """`results` has the value of each block to store, in its own axes and loads of the sums and of stored arrays."""
    sums = tuple(tvm.ir.Var(f"sum{i}", "float32") for i in range(2))
    found = [_read_store(block, value, products, terms, sums, at) for block, value in results.items()]
    (store, slices), first = found[0], found[0][1][0].product
    if not all(have_one_input(first, each.product) for _, own in found for each in own):
        raise PatternError("it combines products that have different inputs")
    if len(found) == 1:
        stores, weights = [store], [_sliced(each, store.to.cols, len(slices)) for each in slices]
    elif all(own == [_Slice(first, own[0].first, 1)] for _, own in found):
        stores, weights = [replace(each, first_col=own[0].first) for each, own in found], [first.weights]
    else:
        raise PatternError("its results are not runs of one product's columns")
    batch, rows, _ = first.shape
    if not heads_fit(stores, seam(weights[0])):
        raise PatternError("no tile holds whole heads of all its results")
    used = tuple(dict.fromkeys(each.product.block for each in slices))
    stage = Contraction(
        tuple(blocks), at, rows, tuple(stores), rows, batch, first.x, tuple(weights), sums[: len(weights)], used
    )
    if stage.weights_need_repacking and any(part.pages or part.routes for each in weights for part in each.parts):
        raise PatternError("it gates paged weights or experts with weights of another layout")
    if not are_routed_alike(stage.routes, weights[-1].parts[0].routes):
        raise PatternError("it gates experts with weights that are chosen in another way")
    if stage.is_float8 and len({dtype_of(each.parts[0].buffer) for each in weights}) > 1:
        raise PatternError("it gates 8-bit floats of one type with those of another")
    if not are_coded_alike([part for each in weights for part in each.parts]):
        raise PatternError("it gates weights with weights that are quantised in another way")
    return stage


def have_one_input(a: Factored, b: Factored) -> bool:
    if isinstance(a.x, Patches) and isinstance(b.x, Patches):
        is_alike = a.x.buffer.same_as(b.x.buffer) and (a.x.rows, a.x.cols) == (b.x.rows, b.x.cols)
        return is_alike and tvm_ffi.structural_equal([a.x.index, a.x.inside], [b.x.index, b.x.inside])
    is_same = isinstance(a.x, Matrix) and isinstance(b.x, Matrix) and is_same_input(a.x, b.x)
    return is_same and a.shape[:2] == b.shape[:2]


def _read_store(
    block: Definition,
    value: Expr,
    products: Mapping[Buffer, Factored],
    terms: Terms,
    sums: Sequence[Expr],
    at: Coordinates,
) -> tuple[Store, list[_Slice]]:
    if dtype_of(block.buffer) not in (*HALVES, "float32"):
        raise PatternError(f"its result {block.buffer.name} is {dtype_of(block.buffer)}")
    loads: list[Expr] = []
    for load in find(value, tvm.ir.TensorLoad):
        if load.source in products and not any(tvm_ffi.structural_equal(load, other) for other in loads):
            loads.append(load)
    own_terms = terms if any(load.source in terms for load in find(value, tvm.ir.TensorLoad)) else {}
    try:
        if own_terms:
            raise PatternError(f"block {block.name} needs a sum over several products")
        return _store(block, value, Heads(), loads, _placement(block, loads, products), sums, at)
    except PatternError:
        if len(products) > 1 or not (own_terms or loads[1:]):
            raise
    reader = HeadReader(block, value, next(iter(products)), own_terms)
    order, taken = _placement(block, [reader.own], products)
    least = order[2][-1] if order[2] else None
    is_along = least and least.axis.same_as(reader.axis) and least.place == 1 and taken[0].step == 1
    if not (least and is_along and least.extent % reader.heads.width == 0):
        raise PatternError(f"block {block.name} mixes elements of a product that lie in different rows")
    return _store(block, reader.value, reader.heads, [reader.own], (order, taken), sums, at)


def _store(
    block: Definition,
    value: Expr,
    heads: Heads,
    loads: list[Expr],
    placement: tuple[list[list[Digit]], list[_Slice]],
    sums: Sequence[Expr],
    at: Coordinates,
) -> tuple[Store, list[_Slice]]:
    order, taken = placement
    slices = list(dict.fromkeys(taken))
    if len(slices) > len(sums):
        raise PatternError(f"it combines {len(slices)} matrix products elementwise, not one or two")

    def take_sum(load: Expr) -> Expr:
        own = [each for old, each in zip(loads, taken, strict=True) if tvm_ffi.structural_equal(old, load)]
        return cast(dtype_of(load), sums[slices.index(own[0])]) if own else load

    digits = [
        pair
        for var, own in zip(at[:3], order, strict=True)
        for pair in zip(own, unflatten(var, [digit.extent for digit in own]), strict=True)
    ]

    def in_coordinates(expr: Expr) -> Expr:
        expr = substitute(with_loads(expr, take_sum), [(var, from_digits(var, digits)) for var, _ in block.axes])
        check_arithmetic(expr)
        return expr

    strides = {var: stride for (var, _), stride in zip(block.axes, block.strides, strict=True)}
    batch, rows, cols = (merged((digit.extent, digit.place * strides[digit.axis]) for digit in own) for own in order)
    to: Matrix | Permuted = Permuted(block.buffer, (batch, rows, cols))
    if not (rows[1:] or cols[1:]):
        width, col_stride = cols[0] if cols else (1, 1)
        height, row_stride = rows[0] if rows else (1, width)
        to = Matrix(block.buffer, height, width, row_stride, col_stride, batch=batch)
    return Store(to, value, heads=heads).mapped(in_coordinates), slices


def _placement(
    block: Definition, loads: list[Expr], products: Mapping[Buffer, Factored]
) -> tuple[list[list[Digit]], list[_Slice]]:
    """The digits of the block's axes that count the batch, the rows and the columns, and what each load takes."""
    unlike = PatternError(f"block {block.name} does not use each element of its product once")
    coordinates = [each for load in loads for each in products[load.source].coordinates(list(load.indices))]
    if not loads or not (found := in_digits(coordinates, block.axes)):
        raise unlike
    digits, forms = found
    order = [
        sorted((d for d, n in zip(digits, f, strict=False) if n), key=lambda d: -f[digits.index(d)]) for f in forms[:3]
    ]
    if sorted(digits.index(digit) for own in order for digit in own) != list(range(len(digits))):
        raise unlike
    slices = []
    for i, load in enumerate(loads):
        product = products[load.source]
        for axis, (own, form) in enumerate(zip(order, forms[3 * i : 3 * i + 3], strict=True)):
            first, step = form[-1], form[digits.index(own[-1])] if own else 1
            places = {digit: step * math.prod(each.extent for each in own[n + 1 :]) for n, digit in enumerate(own)}
            last = first + step * (math.prod(digit.extent for digit in own) - 1)
            is_whole = (first, step, last) == (0, 1, product.shape[axis] - 1)
            is_slice = axis == 2 and step > 0 and first >= 0 and last < product.shape[2]
            if form[:-1] != [places.get(digit, 0) for digit in digits] or not (is_whole or is_slice):
                raise unlike
        slices.append(_Slice(product, first, step))
    return order, slices


def _sliced(taken: _Slice, cols: int, branches: int) -> Weights:
    weights = taken.product.weights
    if isinstance(weights, Matrix) and (old := weights.decoding) and cols < weights.rows:
        value = old.value_at(old.at[0], old.at[1] * taken.step + taken.first, old.at[2])
        count = weights.routes.count if weights.routes else taken.product.shape[0]
        if not (part := read_coded(value, old.at, (count, cols, weights.cols))):
            raise PatternError("it takes columns of quantised weights whose codes do not start on 16 bytes")
        return replace(part, routes=weights.routes)
    if isinstance(weights, Matrix) and not weights.pages:
        return weights.some_rows(taken.first, taken.step, cols)
    if branches > 1 or cols < weights.rows:
        raise PatternError("it takes only some columns of concatenated or paged weights, or gates them")
    return weights
