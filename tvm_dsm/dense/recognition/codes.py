"""Reads quantised weights: an expression of an array of narrow codes, which TMA can bring as they are stored."""

import functools
import math

import tvm
import tvm_ffi
from tvm import tirx

from ...errors import PatternError
from ...ir.arithmetic import round_up
from ...ir.definitions import size_of
from ...ir.expressions import FLOAT8S, HALVES, bytes_of, cast, check_arithmetic, dtype_of, flat_index, is_float
from ...ir.layouts import Layout, analyzer_for, in_digits, merged, with_simple_indices
from ...ir.loops import Expr, find, uses
from ...ir.operands import TMA_ALIGNMENT, Decoding, Matrix

_CODES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", *FLOAT8S)
_MOST_PACKED = 8
FLOAT8_STEPS = (128, 64, 32)
"""The tensor cores sum 8-bit floats with about 14 bits, so each step's sums are added up in float32."""


def read_coded(value: Expr, at: tuple[Expr, Expr, Expr], shape: tuple[int, int, int]) -> Matrix | None:
    """`value` is in terms of the batch, the row and the term. None unless a code has 4 or 8 bits."""
    ranges, (_, rows, depth) = list(zip(at, shape, strict=True)), shape
    if not any(dtype_of(each) in _CODES for each in find(value, tvm.ir.TensorLoad)):
        return None
    try:
        check_arithmetic(value := _simplified(value, analyzer_for(ranges)))
    except PatternError:
        return None
    loads = find(value, tvm.ir.TensorLoad)
    for code in (each for each in loads if dtype_of(each) in _CODES):
        narrow = [each for each in loads if is_float(dtype_of(each)) and bytes_of(dtype_of(each)) == 1]
        widened = [each for each in find(value, tirx.Cast) if tvm_ffi.structural_equal(each.value, code)]
        if len(narrow) == len(widened) * is_float(dtype_of(code)) and (decoding := _decoding(value, code, ranges)):
            stride = round_up(depth, TMA_ALIGNMENT)
            batch = tuple((extent, rows * stride * bool(own)) for extent, own in decoding.lines.batch)
            return Matrix(code.source, rows, depth, stride, batch=batch, decoding=decoding)
    return None


def as_float8(a: Expr, b: Expr, axes: list[Expr]) -> tuple[Expr, Expr] | None:
    """The same product as of two 8-bit floats, each times the other factors that have only its axes."""
    factors = [*(first := _factors(a)), *_factors(b)]
    codes = [each for each in factors if dtype_of(each) in FLOAT8S]
    if len(codes) != 2 or not all(isinstance(each, tvm.ir.TensorLoad) for each in codes):
        return None
    scales: list[list[Expr]] = [[], []]
    for place, factor in (each for each in enumerate(factors) if dtype_of(each[1]) not in FLOAT8S):
        sides = [i for i, code in enumerate(codes) if all(uses(code, var) for var in axes if uses(factor, var))]
        if not sides:
            return None
        scales[sides[0 if place < len(first) else -1]].append(cast("float32", factor))
    a, b = (
        tirx.Mul(cast("float32", code), functools.reduce(tirx.Mul, own)) if own else cast("float32", code)
        for code, own in zip(codes, scales, strict=True)
    )
    return a, b


def float8_step(matrix: Matrix) -> int:
    """The most terms that share a scale, and so a step of the FP8 tensor cores. 0 if there is no such step."""
    assert matrix.decoding
    decoding = matrix.decoding
    is_plain = decoding.along_terms and decoding.packed == (1, 1) and dtype_of(decoding.code) in FLOAT8S
    return decoding.sharers(decoding.scale, 2, matrix.cols, FLOAT8_STEPS) if is_plain else 0


def _simplified(value: Expr, analyzer: tvm.sym.Analyzer) -> Expr:
    """A framework's reshapes leave their divisions in the shifts too, and its checks of those never fail."""

    def counted(node: Expr) -> Expr:
        return node if is_float(dtype_of(node)) or find(node, tvm.ir.TensorLoad) else analyzer.simplify(node, 3)

    def shifted(node: Expr) -> Expr:
        return tirx.RShift(node.a, counted(node.b))

    def chosen(node: Expr) -> Expr:
        holds = counted(node.condition)
        return node.true_value if isinstance(holds, tirx.IntImm) and holds.value else node

    return tvm_ffi.structural_map(with_simple_indices(value, analyzer), [(tirx.RShift, shifted), (tirx.Select, chosen)])


def _factors(value: Expr) -> list[Expr]:
    """Of a product in float32, less their exact conversions."""
    if isinstance(value, tirx.Mul) and dtype_of(value) == "float32":
        return [*_factors(value.a), *_factors(value.b)]
    if isinstance(value, tirx.Cast) and dtype_of(value) in (*HALVES, "float32"):
        if dtype_of((inner := _factors(value.value))[0]) in FLOAT8S and not inner[1:]:
            return inner
    return [value]


def _decoding(value: Expr, code: Expr, ranges: list[tuple[Expr, int]]) -> Decoding | None:
    if not (found := in_digits([flat_index(code.source, code.indices)], ranges)):
        return None
    digits, ((*strides, offset),) = found
    pairs, size = list(zip(digits, strides, strict=True)), bytes_of(dtype_of(code))
    batch, *axes = (merged((d.extent, n) for d, n in pairs if d.axis.same_as(var)) for var, _ in ranges)
    by_rows, by_terms = map(_packing, (axes[0] or ((1, round_up(ranges[2][1], 16)),), axes[1]))
    last = offset + sum((digit.extent - 1) * stride for digit, stride in pairs)
    if not (by_rows and by_terms) or min([offset, *strides]) < 0 or last >= size_of(code.source):
        return None
    along_terms, packed = by_terms[1] == 1, (by_rows[2], by_terms[2])
    (count, stride, _), (length, step, _) = (by_rows, by_terms) if along_terms else (by_terms, by_rows)
    in_bytes = [size * each for each in (length, stride, offset, *(own for _, own in batch))]
    is_narrow = 8 * size // math.prod(packed) in (4, 8) and math.prod(packed) in (1, 2, 4, _MOST_PACKED)
    if step != 1 or not is_narrow or any(each % 2 for each in in_bytes) or (along_terms and packed[0] > 1):
        return None
    units = tuple((extent, size * own // 2) for extent, own in batch)
    lines = Matrix(code.source, count, in_bytes[0] // 2, in_bytes[1] // 2, 1, in_bytes[2] // 2, batch=units)
    at = ranges[0][0], ranges[1][0], ranges[2][0]
    return Decoding(value, at, code, lines, along_terms, packed) if lines.row_major else None


def _packing(layout: Layout) -> tuple[int, int, int] | None:
    """The elements along an axis, their stride, and the neighbours that share each."""
    (count, stride), *rest = layout or [(1, 0)]
    if not stride or rest[1:] or (rest and rest[0][1]):
        return None
    return count, stride, rest[0][0] if rest else 1
