"""Finds the matrix products among a function's reductions, and gives each of their operands an array."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from ...errors import PatternError
from ...ir.arithmetic import ceil_div, round_up
from ...ir.definitions import Definition, shape_of, size_of
from ...ir.expressions import (
    HALVES,
    NARROW,
    as_choice,
    cast,
    dtype_of,
    evaluate,
    flat_index,
    flatten,
    function_name,
    replaced,
    substitute,
    unflatten,
    unwidened,
)
from ...ir.graph import MAX_ELEMENTS, Graph
from ...ir.layouts import Ranges, analyzer_for, count_of, in_digits, merged, with_simple_indices
from ...ir.loops import Buffer, Expr, contains, find, thread_tag, uses
from ...ir.operands import TMA_ALIGNMENT, Matrix, Pages, Routes, Stack, Weights
from ...ir.patches import Patches, read_patches
from ...ir.stages import Coordinates
from .codes import as_float8, float8_step, read_coded
from .routes import MOST_EXPERTS, read_chosen


@dataclass(frozen=True, eq=False)
class Factored:
    block: Definition
    axes: tuple[Ranges, Ranges, Ranges]
    """Those of the block that make up the batch, the rows and the columns."""
    x: Matrix | Patches
    weights: Weights

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(count_of, self.axes))

    def coordinates(self, indices: list[Expr]) -> list[Expr]:
        """The batch, the row and the column of an element of its result."""
        return [substitute(_flat(axes), self.block.axes_at(indices)) for axes in self.axes]


class Factoring:
    def __init__(self, graph: Graph, stored: set[Buffer], at: Coordinates) -> None:
        """It adds to `stored` the arrays that products read, and to the graph a block for one that has none."""
        self._graph, self._stored, self._at = graph, stored, at
        self._made: list[Definition] = []

    def of(self, block: Definition) -> Factored | None:
        """None for another kind of reduction. Raises PatternError for a product that the tensor cores cannot take."""
        if not (written := _factors(block)):
            return None
        a, b = (_narrowed(self._graph.expand(factor, self._is_operand)) for factor in written)
        analyzer = analyzer_for([*block.axes, *block.summed])
        a, b = (float8 := as_float8(a, b, [var for var, _ in (*block.axes, *block.summed)])) or (a, b)
        by_a, by_b = ({var for var, _ in block.axes if uses(each, var)} for each in map(analyzer.simplify, (a, b)))
        if by_a == by_b and (by_a or len(block.indices) < 2 or tvm_ffi.structural_equal(a, b)):
            return None  # a sum along rows, such as that of a norm's squares
        if not float8 and (dtype_of(a) != dtype_of(b) or dtype_of(a) not in HALVES):
            raise PatternError(
                f"block {block.name} multiplies {dtype_of(a)} by {dtype_of(b)}, and the tensor-core plans need "
                "both to be float16, both bfloat16, or both 8-bit floats"
            )
        if dtype_of(block.buffer) not in (*HALVES, "float32"):
            raise PatternError(f"block {block.name} accumulates in {dtype_of(block.buffer)}")
        in_order = [axis for _, axis in sorted(zip(block.strides, block.axes, strict=True), key=lambda e: -e[0])]
        in_order = [axis for axis in in_order if axis[1] > 1]
        if routed := self._routed(block, in_order, a, b) or self._routed(block, in_order, b, a):
            return routed
        last = {var for var, _ in in_order[-1:] if shape_of(block.buffer)[-1] > 1}
        if last & (by_a - by_b) or (by_a < by_b and not last & (by_b - by_a)):
            a, b, by_a, by_b = b, a, by_b, by_a
        batch = [axis for axis in in_order if axis[0] in by_a & by_b]
        if batch and not any(var not in by_b for var, _ in in_order) and (split := _by_sharers(block, batch[-1], b)):
            self._graph.replace(block, split)
            return self.of(split)
        cols = [axis for axis in in_order if axis[0] in by_b - by_a]
        return self._with_operands(block, (batch, [axis for axis in in_order if axis[0] not in by_b], cols), a, b)

    def _with_operands(self, block: Definition, axes: tuple[Ranges, Ranges, Ranges], a: Expr, b: Expr) -> Factored:
        before = len(self._made)
        batch, rows, cols, depth = map(count_of, (*axes, block.summed))
        operands = ((a, batch * rows), (b, batch * cols))
        if any(n * round_up(depth, 64) > MAX_ELEMENTS and not isinstance(e, tvm.ir.TensorLoad) for e, n in operands):
            raise PatternError(f"an operand of block {block.name} has 2**31 elements or more")

        seen = functools.partial(self._seen, block, axes[0])
        if dtype_of(a) == "float32":
            return self._of_float8(block, axes, a, b)
        if (
            batch == 1
            and self._is_image(seen(b, axes[2]), cols, depth)
            and self._matrix(seen(a, axes[1]), (1, rows, depth))
        ):
            return self._with_operands(block, (axes[0], axes[2], axes[1]), b, a)  # as in an NCHW convolution
        x = self._input(seen(a, axes[1]), (batch, rows, depth), block.name)
        whole = self._graph.expand(b, lambda each: each.buffer in self._stored)
        if coded := self._stacked(seen(whole, axes[2]), (batch, cols, depth), self._coded):
            b = whole
        weights = coded or self._weights(seen(b, axes[2]), (batch, cols, depth), block.name)
        return self._factored(block, axes, (x, a), (weights, b), before)

    def _of_float8(self, block: Definition, axes: tuple[Ranges, Ranges, Ranges], a: Expr, b: Expr) -> Factored:
        """Scales that the function works out get an array, which the stage that rounds the input then writes too."""
        at, before, (batch, rows, cols, depth) = self._at, len(self._made), map(count_of, (*axes, block.summed))
        x, weights = (
            _float8(self._coded(self._seen(block, axes[0], factor, own), (batch, count, depth)), block)
            for factor, own, count in ((a, axes[1], rows), (b, axes[2], cols))
        )
        assert x.decoding
        if any(each in self._graph.writers for each in x.arrays[1:]):
            step = float8_step(x) if uses(x.decoding.scale, at.term) else depth
            scale = substitute(x.decoding.scale, [(at.term, at.term * step)])
            made = self._array_for(scale, (batch, rows, ceil_div(depth, step)), f"{block.name}_scales")
            indices = _flat(axes[0]) if made.distinct > 1 else 0, _flat(axes[1]), _flat(block.summed) // step
            a = tirx.Mul(a.a, made.buffer[tuple(cast(dtype_of(at.row), each) for each in indices)])
            x = _float8(self._coded(self._seen(block, axes[0], a, axes[1]), (batch, rows, depth)), block)
        return self._factored(block, axes, (x, a), (weights, b), before)

    def _routed(self, block: Definition, in_order: Ranges, a: Expr, b: Expr) -> Factored | None:
        """If each row of `a` has a choice of its own among the weights `b`."""
        at, before, b = self._at, len(self._made), self._graph.expand(b, lambda each: each.buffer in self._stored)
        analyzer = analyzer_for([*block.axes, *block.summed])
        if not (chosen := read_chosen(with_simple_indices(b, analyzer), at.batch, [var for var, _ in block.summed])):
            return None
        used = [with_simple_indices(each, analyzer) for each in (a, chosen.choice, chosen.weights)]
        rows, cols = ([axis for axis in in_order if uses(each, axis[0])] for each in used[1:])
        if len(rows) + len(cols) != len(in_order) or not cols or any(uses(e, v) for v, _ in cols for e in used[:2]):
            return None
        shape, depth = (chosen.count, count_of(cols), count_of(block.summed)), count_of(block.summed)
        seen = functools.partial(self._seen, block, ())
        element, own = seen(chosen.weights, cols), (1, count_of(rows), depth)
        weights = self._coded(element, shape) or self._matrix(element, shape)
        if not (weights and (weights.row_major or weights.col_major)) or depth % TMA_ALIGNMENT:
            raise PatternError(f"the rows of the experts of block {block.name} do not start on 16 bytes")
        if chosen.count > MOST_EXPERTS:
            raise PatternError(f"block {block.name} has more than {MOST_EXPERTS} experts")
        if dtype_of(a) == "float32":
            raise PatternError(f"block {block.name} multiplies 8-bit floats by experts, which need a 16-bit input")
        x = self._matrix(seen(a, rows), own)
        patches = None if x and x.row_major else read_patches(seen(a, rows), at.row, at.term, *own[1:])
        taken = x if x and x.row_major else patches if patches and patches.run > 1 else None
        weights = replace(weights, routes=Routes(seen(chosen.choice, rows), at.row, chosen.count))
        taken = taken or self._array_for(seen(a, rows), own, f"{block.name}_input")
        return self._factored(block, ((), rows, cols), (taken, a), (weights, b), before)

    def _seen(self, block: Definition, batch: Ranges, factor: Expr, own: Ranges) -> Expr:
        """With `at.row` along its own axes."""
        groups = ((self._at.batch, batch), (self._at.row, own), (self._at.term, block.summed))
        values = [pair for var, group in groups for pair in _digits(var, group)]
        return substitute(factor, [*values, *((var, 0) for var, _ in block.axes)])

    def _factored(
        self,
        block: Definition,
        axes: tuple[Ranges, Ranges, Ranges],
        x: tuple[Matrix | Patches, Expr],
        weights: tuple[Weights, Expr],
        before: int,
    ) -> Factored:
        """Each operand comes with its factor. The block then reads any array that has been made since `before`."""

        def element(operand: Matrix | Patches | Stack, factor: Expr, own: Ranges) -> Expr:
            if isinstance(operand, Matrix) and any(operand.buffer.same_as(each.buffer) for each in self._made):
                indices = [_flat(axes[0]) if operand.distinct > 1 else 0, _flat(own), _flat(block.summed)]
                factor = tirx.BufferLoad(operand.buffer, [cast(dtype_of(self._at.row), i) for i in indices])
            return cast("float32", factor)

        term = cast(dtype_of(block.buffer), element(*x, axes[1]) * element(*weights, axes[2]))
        self._graph.replace(block, *self._made[before:], block := replace(block, value=block.element + term))
        self._stored.update(block.reads)
        return Factored(block, axes, x[0], weights[0])

    def _input(self, element: Expr, shape: tuple[int, int, int], name: str) -> Matrix | Patches:
        if matrix := self._matrix(element, shape):
            return matrix
        batch, rows, depth = shape
        patches = read_patches(element, self._at.row, self._at.term, rows, depth) if batch == 1 else None
        if patches and len(patches.buffer.shape):
            # What is only permuted is better written in the right order in the first place.
            is_permuted = isinstance(element, tvm.ir.TensorLoad) and size_of(patches.buffer) == rows * depth
            if patches.run == 1 and rows * round_up(depth, 64) > MAX_ELEMENTS:
                raise PatternError("the patches of its convolution have 2**31 elements or more")
            if not is_permuted or patches.buffer in self._stored:
                return patches
        return self._array_for(element, shape, f"{name}_input")

    def _weights(self, element: Expr, shape: tuple[int, int, int], name: str) -> Weights:
        found = self._paged(element, shape) or self._stacked(element, shape, self._matrix)
        return found or self._array_for(element, shape, f"{name}_weights")

    def _coded(self, element: Expr, shape: tuple[int, int, int]) -> Matrix | None:
        return read_coded(element, (self._at.batch, self._at.row, self._at.term), shape)

    def _stacked(
        self, element: Expr, shape: tuple[int, int, int], read: Callable[..., Matrix | None]
    ) -> Weights | None:
        found = self._concatenated(element, range(shape[1]), shape, read)
        parts = tuple(part for part in found if part)
        if len(parts) == len(found) and (len(parts) == 1 or Stack(parts).is_readable):
            return Stack(parts) if parts[1:] else parts[0]
        return None

    def _concatenated(
        self, element: Expr, rows: range, shape: tuple[int, int, int], read: Callable[..., Matrix | None]
    ) -> list[Matrix | None]:
        """The matrices that give these rows of the weights, in order."""
        row = self._at.row
        if not (isinstance(element, tvm.ir.Call) and function_name(element) == "if_then_else"):
            return [read(substitute(element, [(row, row + rows.start)]), (shape[0], len(rows), shape[2]))]
        condition, *branches = element.args
        if not all(var.same_as(row) for var in find(condition, tvm.ir.Var)):
            return [None]
        holds = np.broadcast_to(evaluate(condition, {row: np.arange(rows.start, rows.stop)}), len(rows))
        cuts = [0, *(np.flatnonzero(holds[1:] != holds[:-1]) + 1).tolist(), len(rows)]
        if len(cuts) > 3:
            return [None]
        runs = itertools.pairwise(cuts)
        return [part for a, b in runs for part in self._concatenated(branches[not holds[a]], rows[a:b], shape, read)]

    def _paged(self, load: Expr, shape: tuple[int, int, int]) -> Matrix | None:
        """Weights whose pieces an index chooses: the pages of a cache, or a whole matrix for each of a batch."""
        entries = find(list(load.indices), tvm.ir.TensorLoad) if isinstance(load, tvm.ir.TensorLoad) else []
        if len(entries) != 1:
            return None
        at, (entry,), flat = self._at, entries, flat_index(load.source, load.indices)
        page, piece, within = (tvm.ir.Var(name, dtype_of(flat)) for name in ("page", "piece", "within"))
        flat = replaced(replaced(flat, tirx.Cast(dtype_of(flat), entry), page), entry, cast(dtype_of(entry), page))
        ranges = list(zip((at.batch, at.row, at.term), shape, strict=True))
        found = in_digits([flat], [(page, size_of(load.source)), *ranges])
        if not found or sum(each.axis.same_as(page) for each in found[0]) != 1 or (stride := found[1][0][0]) <= 0:
            return None
        for axis in (1, 2):
            var, extent = ranges[axis]
            lines = math.prod(
                d.extent for d, n in zip(found[0], found[1][0], strict=False) if n and d.axis.same_as(var)
            )
            analyzer = analyzer_for([*ranges, (piece, extent // lines), (within, lines)])
            own = with_simple_indices(substitute(entry, [(var, piece * lines + within)]), analyzer)
            one = (*shape[:axis], lines, *shape[axis + 1 :])
            if any(uses(own, each) for each in (at.row, at.term, within)) or (lines < extent and lines % TMA_ALIGNMENT):
                continue
            if matrix := self._strided(load.source, substitute(flat, [(page, 0)]), one):
                last = matrix.index(shape[0] - 1, one[1] - 1, one[2] - 1)
                pages = Pages(own, at.batch, piece, lines, stride, (size_of(load.source) - 1 - last) // stride + 1)
                matrix = replace(matrix, rows=shape[1], cols=shape[2], pages=pages)
                if matrix.row_major if axis == 1 else matrix.col_major and not matrix.row_major:
                    return matrix
        return None

    def _matrix(self, load: Expr, shape: tuple[int, int, int]) -> Matrix | None:
        is_load = isinstance(load, tvm.ir.TensorLoad)
        return self._strided(load.source, flat_index(load.source, load.indices), shape) if is_load else None

    def _strided(self, array: Buffer, index: Expr, shape: tuple[int, ...]) -> Matrix | None:
        at, (batch, rows, depth) = self._at, shape
        if not (found := in_digits([index], [(at.batch, batch), (at.row, rows), (at.term, depth)])):
            return None
        digits, ((*strides, offset),) = found
        pairs = list(zip(digits, strides, strict=True))
        layout, along_rows, along_terms = (
            merged((digit.extent, stride) for digit, stride in pairs if digit.axis.same_as(var))
            for var in (at.batch, at.row, at.term)
        )
        last = offset + sum((digit.extent - 1) * stride for digit, stride in pairs)
        if along_rows[1:] or along_terms[1:] or min([offset, *strides]) < 0 or last >= size_of(array):
            return None
        row_stride = along_rows[0][1] if along_rows else round_up(depth, TMA_ALIGNMENT)
        return Matrix(array, rows, depth, row_stride, along_terms[0][1] if along_terms else 1, offset, batch=layout)

    def _array_for(self, element: Expr, shape: tuple[int, int, int], name: str) -> Matrix:
        """Equal operands, as of gate and up, share one."""
        at, (batch, rows, depth) = self._at, shape
        extents = (batch if uses(element, at.batch) else 1, rows, depth)
        alike = (e for e in self._made if shape_of(e.buffer) == extents and tvm_ffi.structural_equal(e.value, element))
        if not (made := next(alike, None)):
            axes = list(zip((at.batch, at.row, at.term), extents, strict=True))
            buffer = tirx.decl_buffer(
                [tirx.const(n, dtype_of(at.row)) for n in extents], dtype_of(element), name, layout=None
            )
            self._made.append(made := Definition(name, buffer, axes, [var for var, _ in axes], element))
        matrix = self._matrix(made.element if extents[0] == batch else substitute(made.element, [(at.batch, 0)]), shape)
        assert matrix is not None
        return matrix

    def _is_operand(self, block: Definition) -> bool:
        if block.only_moves:
            return False
        is_gather = isinstance(unwidened(block.value), tvm.ir.TensorLoad)
        return block.buffer in self._stored or (dtype_of(block.buffer) in NARROW and not is_gather)

    def _is_image(self, element: Expr, rows: int, depth: int) -> bool:
        patches = read_patches(element, self._at.row, self._at.term, rows, depth)
        return patches is not None and self._matrix(element, (1, rows, depth)) is None


def _factors(block: Definition) -> tuple[Expr, Expr] | None:
    if isinstance(block.init, tirx.FloatImm) and block.init.value == 0 and isinstance(block.value, tirx.Add):
        for total, term in ((block.value.a, block.value.b), (block.value.b, block.value.a)):
            term = unwidened(term)
            reads_itself = contains([load.source for load in find(term, tvm.ir.TensorLoad)], block.buffer)
            if tvm_ffi.structural_equal(total, block.element) and isinstance(term, tirx.Mul) and not reads_itself:
                return term.a, term.b
    return None


def _narrowed(factor: Expr) -> Expr:
    """In 16 bits, if it was only widened, perhaps where a guard makes it 0."""
    factor = unwidened(factor)
    if dtype_of(factor) == "float32" and (choice := as_choice(factor)) and isinstance(choice[2], tirx.FloatImm):
        if choice[2].value == 0 and dtype_of(inner := unwidened(choice[1])) in HALVES:
            return tirx.if_then_else(choice[0], inner, tirx.const(0, dtype_of(inner)))
    return factor


def _float8(matrix: Matrix | None, block: Definition) -> Matrix:
    if not (matrix and float8_step(matrix)):
        raise PatternError(
            f"the 8-bit floats of block {block.name} need their terms side by side from a multiple of 16 bytes, and "
            "scales that 32 of them share"
        )
    return matrix


def _by_sharers(block: Definition, axis: tuple[Expr, int], weights: Expr) -> Definition | None:
    """Splits a batch of single rows, so that those with the same weights, as heads that share keys, become a matrix."""
    var, extent = axis
    if block.nest and any(map(thread_tag, block.nest.loops)):
        return None
    for sharers in (n for n in range(extent // 2, 1, -1) if extent % n == 0):
        group, member = (tvm.ir.Var(name, dtype_of(var)) for name in ("group", "member"))
        own, whole = [(group, extent // sharers), (member, sharers)], [(var, group * sharers + member)]
        axes = [new for each in block.axes for new in (own if each[0].same_as(var) else [each])]
        analyzer = analyzer_for([*axes, *block.summed])
        if not uses(analyzer.simplify(substitute(weights, whole)), member):
            indices = [substitute(each, whole) for each in block.indices]
            return replace(block, axes=axes, indices=indices, value=substitute(block.value, whole))
    return None


def _flat(axes: Ranges) -> Expr:
    return flatten([var for var, _ in axes], [extent for _, extent in axes]) if axes else tirx.const(0)


def _digits(index: Expr, axes: Ranges) -> list[tuple[Expr, Expr]]:
    """The value of each axis at a flat index."""
    moving = [(var, extent) for var, extent in axes if extent > 1]
    values = zip((var for var, _ in moving), unflatten(index, [extent for _, extent in moving]), strict=True)
    return [*values, *((var, 0) for var, extent in axes if extent == 1)]
