"""Recognises a GEMM or a convolution, or a chain of two, in any function, scheduled or not."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from ..errors import PatternError
from ..ir.arithmetic import round_up
from ..ir.expressions import HALVES, cast, dtype_of, evaluate, flat_index, function_name, substitute, unflatten
from ..ir.graph import MAX_ELEMENTS, Graph, axes_at, linear_form, shape_of
from ..ir.loops import Buffer, Expr, Nest, contains, find, uses
from ..ir.operands import TMA_ALIGNMENT, Matrix, Stack, Weights, seam
from ..ir.patches import Patches, only_moves, read_patches
from ..ir.stages import Stage
from .sizes import ChainSize, GemmSize

SEAM_UNIT = 16  # the narrowest tile that weights of either layout allow


@dataclass(frozen=True, eq=False)
class Chain:
    graph: Graph
    stages: tuple[Stage, ...]
    output: int

    @property
    def size(self) -> ChainSize:
        return tuple(size_of(stage) for stage in self.stages)

    @property
    def can_fuse(self) -> bool:
        """Whether a row of the second product needs only the same row of the first."""
        return len(self.stages) == 2 and self.stages[1].x is None

    def result_block(self, index: int) -> Nest | None:
        """The elementwise block that holds a stage's result, unless there is none to hold it."""
        if index == len(self.stages) - 1:
            holders = [self.graph.writers[self.graph.params[self.output]]]
        elif isinstance(patches := self.stages[index + 1].x, Patches):
            holders = [self.graph.writers[patches.source]]
        else:
            reader, products = self.stages[index + 1].products[0], self.stages[index].products
            holders = [n for n in self.graph.nests if reader.reads_from(n) and self._follows(n, products)]
        return holders[0] if len(holders) == 1 and not holders[0].reduced else None

    def _follows(self, nest: Nest, sources: tuple[Nest, ...]) -> bool:
        return nest in sources or any(self._follows(n, sources) for n in self.graph.nests if nest.reads_from(n))


def size_of(stage: Stage) -> GemmSize:
    repacked: list[Weights | Patches] = list(stage.weights) if stage.weights_need_repacking else []
    gathered = isinstance(stage.x, Patches) and stage.x.run > 1
    if stage.x and not (gathered if isinstance(stage.x, Patches) else stage.x.row_major):
        repacked.append(stage.x)
    return GemmSize(
        stage.rows,
        stage.cols,
        depth=stage.weights[0].cols,
        branches=len(stage.weights),
        transposed=not stage.weights_need_repacking and not all(w.row_major for w in stage.weights),
        repacked_bytes=sum(2 * matrix.rows * matrix.cols for matrix in repacked),
        out_bytes=tvm.DataType(stage.dtype).bits // 8,
        seam=seam(stage.weights[0]),
        image_bytes=2 * math.prod(shape_of(stage.x.source)) if isinstance(stage.x, Patches) else 0,
        gathered=gathered,
    )


def read_chain(func: tirx.PrimFunc) -> Chain:
    """Raises PatternError, with the reason, for a function that is no chain."""
    graph = Graph(func)
    if len(graph.outputs) != 1:
        raise PatternError(f"it has {len(graph.outputs)} outputs, not one")
    out = graph.outputs[0]
    shape = shape_of(out)
    if not shape:
        raise PatternError("its output is a scalar")
    stages = _stages_of(graph, out)
    if len(stages) > 2:
        raise PatternError(f"it chains {len(stages)} products, and at most two are fused")
    if len(stages) == 2 and len(stages[1].weights) > 1:
        raise PatternError("its second product is gated")
    if stages[-1].dtype not in (*HALVES, "float32"):
        raise PatternError(f"its output is {stages[-1].dtype}")
    if any(isinstance(weights, Stack) for stage in stages for weights in stage.weights):
        if len(stages) + len(stages[0].weights) > 2:
            raise PatternError("it concatenates the weights of a chain or a gated product")
        if stages[0].weights_need_repacking or size_of(stages[0]).seam % SEAM_UNIT:
            raise PatternError(f"its concatenated weights are not alike, or not multiples of {SEAM_UNIT} wide")
    return Chain(graph, stages, _position(graph.params, out))


def _stages_of(graph: Graph, result: Buffer) -> tuple[Stage, ...]:
    *batch, cols = shape_of(result)
    reader = _Reader(graph, math.prod(batch))
    return reader.stages(graph.expand(tirx.BufferLoad(result, [*unflatten(reader.row, batch), reader.col])), cols)


class _Reader:
    def __init__(self, graph: Graph, rows: int) -> None:
        self.graph, self.rows = graph, rows
        dtype = next((dtype_of(axis.var) for nest in graph.nests for axis in nest.spatial), "int32")
        self.row, self.col, self.term = (tvm.ir.Var(name, dtype) for name in ("row", "col", "term"))

    def stages(self, result: Expr, cols: int) -> tuple[Stage, ...]:
        """The stage whose result is this expression of `row` and `col`, after those that feed it."""
        found: dict[tuple[Nest, int, int], Expr] = {}
        taken = []
        for load in find(result, tvm.ir.TensorLoad):
            if product := self.graph.writers.get(load.source):
                key = (product, *self._slice(product, load, cols))
                taken.append((load, found.setdefault(key, tvm.ir.Var(f"sum{len(found)}", "float32"))))

        def take_sum(load: Expr) -> Expr:
            return next((cast(dtype_of(load), var) for old, var in taken if tvm_ffi.structural_equal(old, load)), load)

        epilogue = tvm_ffi.structural_map(result, (tvm.ir.TensorLoad, take_sum))
        if len(found) not in (1, 2):
            raise PatternError(f"it combines {len(found)} matrix products elementwise, not one or two")
        for product, _, _ in found:
            used = [first + step * np.arange(cols) for other, first, step in found if other is product]
            if len(np.unique(used)) < math.prod(shape_of(product.block.body.buffer)[-1:]):
                raise PatternError(f"only some columns of {product.name} are used")
        sums = tuple(found.values())
        self._check_elementwise(epilogue, sums)
        factors, inputs, weights = zip(*(self._product(*key, cols) for key in found), strict=True)
        if not tvm_ffi.structural_equal(inputs[0], inputs[-1]) or weights[0].cols != weights[-1].cols:
            raise PatternError("its two products have different inputs")
        before, x = self._input(factors[0], inputs[0], weights[0].cols)
        products = tuple(dict.fromkeys(product for product, _, _ in found))
        return (
            *before,
            Stage(x, weights, self.rows, dtype_of(inputs[0]), epilogue, sums, self.row, self.col, products),
        )

    def _check_elementwise(self, epilogue: Expr, sums: tuple[Expr, ...]) -> None:
        values = {var: np.ones(1) for var in (*sums, *self.graph.params)}
        evaluate(epilogue, values | {self.row: np.array(0), self.col: np.array(0)})

    def _slice(self, product: Nest, load: Expr, cols: int) -> tuple[int, int]:
        """The first column of the product that this load takes, and the step to the next."""
        _factors(product)
        width = shape_of(load.source)[-1] if len(load.source.shape) else 1
        form = linear_form(flat_index(load.source, load.indices), [(self.row, self.rows), (self.col, cols)])
        if form and (self.rows == 1 or form[0] == width) and math.prod(shape_of(load.source)) == self.rows * width:
            step, first = form[1] if cols > 1 else 1, form[2]
            if step > 0 and first >= 0 and first + step * (cols - 1) < width:
                return first, step
        raise PatternError(f"the result of {product.name} is not used row by row")

    def _product(self, nest: Nest, first: int, step: int, cols: int) -> tuple[Expr, Expr, Weights]:
        """The input of a product as an expression of `row` and `term`, as written and expanded, and its weights."""
        store = nest.block.body
        if not len(store.buffer.shape):
            raise PatternError(f"block {nest.name} is not a matrix product")
        at = [*unflatten(self.row, shape_of(store.buffer)[:-1]), self.col * step + first]
        terms = [int(axis.dom.extent) for axis in nest.reduced]
        axes = [*axes_at(nest, at), *zip((axis.var for axis in nest.reduced), _digits(self.term, terms), strict=True)]
        factors = [substitute(factor, axes) for factor in _factors(nest)]
        a, b = (_unwidened(self.graph.expand(factor)) for factor in factors)
        if uses(a, self.col) or (uses(b, self.row) and not uses(a, self.row)):
            a, b, factors = b, a, factors[::-1]
        if dtype_of(a) != dtype_of(b) or dtype_of(a) not in HALVES:
            raise PatternError(
                f"block {nest.name} multiplies {dtype_of(a)} by {dtype_of(b)}, and the tensor-core plans need "
                "both to be float16, or both bfloat16"
            )
        depth = math.prod(terms)
        found = self._concatenated(b, range(cols), depth)
        parts = tuple(part for part in found if part)
        if len(parts) < len(found) or (cols > 1 and uses(a, self.col)):
            raise PatternError(f"block {nest.name} does not multiply every row by one stored matrix")
        factor, x = (substitute(each, [(self.col, 0)]) for each in (factors[0], a))
        return factor, x, Stack(parts) if parts[1:] else parts[0]

    def _concatenated(self, weights: Expr, cols: range, depth: int) -> list[Matrix | None]:
        """The matrices that give these columns of the result, in order."""
        if not (isinstance(weights, tvm.ir.Call) and function_name(weights) == "if_then_else"):
            shifted = substitute(weights, [(self.col, self.col + cols.start)])
            return [self._matrix(shifted, self.col, len(cols), depth)]
        condition, *branches = weights.args
        if not all(var.same_as(self.col) for var in find(condition, tvm.ir.Var)):
            return [None]
        holds = np.broadcast_to(evaluate(condition, {self.col: np.arange(cols.start, cols.stop)}), len(cols))
        cuts = [0, *(np.flatnonzero(holds[1:] != holds[:-1]) + 1).tolist(), len(cols)]
        if len(cuts) > 3:
            return [None]
        runs = itertools.pairwise(cuts)
        return [part for a, b in runs for part in self._concatenated(branches[not holds[a]], cols[a:b], depth)]

    def _input(self, factor: Expr, x: Expr, depth: int) -> tuple[tuple[Stage, ...], Matrix | Patches | None]:
        is_chained = any(load.source in self.graph.writers for load in find(x, tvm.ir.TensorLoad))
        try:
            if is_chained:
                return self.stages(substitute(x, [(self.term, self.col)]), depth), None
            if matrix := self._matrix(x, self.row, self.rows, depth):
                return (), matrix
            raise PatternError("the input of its first product is computed, not a stored matrix")
        except PatternError:
            patches = self._patches(factor, dtype_of(x), depth)
            if not patches or (patches.source in self.graph.writers) != is_chained:
                raise
        if patches.run == 1 and self.rows * round_up(depth, 64) > MAX_ELEMENTS:
            raise PatternError("the patches of its convolution have 2**31 elements or more")
        return _stages_of(self.graph, patches.source) if is_chained else (), patches

    def _patches(self, factor: Expr, dtype: str, depth: int) -> Patches | None:
        def computes(nest: Nest) -> bool:
            return not only_moves(nest) and dtype_of(nest.block.body.buffer) == dtype

        element = _unwidened(self.graph.expand(factor, keep=computes))
        patches = read_patches(element, self.row, self.term, self.rows, depth)
        return patches if patches and len(patches.source.shape) else None

    def _matrix(self, load: Expr, index: Expr, extent: int, depth: int) -> Matrix | None:
        if not isinstance(load, tvm.ir.TensorLoad) or load.source in self.graph.writers:
            return None
        flat = flat_index(load.source, load.indices)
        if self.rows == 1:
            flat = substitute(flat, [(self.row, 0)])
        form = linear_form(flat, [(index, extent), (self.term, depth)])
        if form is None or min(form) < 0:
            return None
        matrix = Matrix(_position(self.graph.params, load.source), extent, depth, form[0], form[1], form[2])
        if form[0] * (extent - 1) + form[1] * (depth - 1) + form[2] >= math.prod(shape_of(load.source)):
            return None
        if extent == 1:
            matrix = replace(matrix, row_stride=round_up(depth, TMA_ALIGNMENT))
        return replace(matrix, col_stride=1) if depth == 1 else matrix


def _factors(nest: Nest) -> tuple[Expr, Expr]:
    store, init = nest.block.body, nest.block.init
    starts_at_zero = (
        isinstance(init, tirx.BufferStore)
        and isinstance(init.value, tirx.FloatImm)
        and init.value.value == 0
        and init.buffer.same_as(store.buffer)
        and tvm_ffi.structural_equal(init.indices, store.indices)
    )
    if starts_at_zero and nest.reduced and isinstance(store.value, tirx.Add):
        own = tirx.BufferLoad(store.buffer, store.indices)
        for total, term in ((store.value.a, store.value.b), (store.value.b, store.value.a)):
            term = _unwidened(term)
            reads_itself = contains([load.source for load in find(term, tvm.ir.TensorLoad)], store.buffer)
            exact_enough = dtype_of(store.buffer) in (*HALVES, "float32")
            if tvm_ffi.structural_equal(total, own) and isinstance(term, tirx.Mul) and not reads_itself:
                if not exact_enough:
                    raise PatternError(f"block {nest.name} accumulates in {dtype_of(store.buffer)}")
                return term.a, term.b
    raise PatternError(f"block {nest.name} is not a matrix product")


def _digits(term: Expr, extents: list[int]) -> list[Expr]:
    """A term's place along each summed axis."""
    if len(extents) == 1:
        return [term]
    return [digit if extent > 1 else 0 for digit, extent in zip(unflatten(term, extents), extents, strict=True)]


def _unwidened(expr: Expr) -> Expr:
    while isinstance(expr, tirx.Cast) and dtype_of(expr) == "float32" and dtype_of(expr.value) in HALVES:
        expr = expr.value
    return expr


def _position(params: list[Buffer], buffer: Buffer) -> int:
    return next(i for i, param in enumerate(params) if param.same_as(buffer))
