"""SpMM on a matrix that is stored whole, with the parts of a chain's kernel: a TMA ring, wgmma and a reduce-scatter."""

import functools
import math
from dataclasses import replace

from tvm import tirx

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import tiles_of
from tvm_dsm.codegen.host import DEPENDENT_LAUNCH, Program, tensor_map
from tvm_dsm.codegen.sm90 import tile as shared
from tvm_dsm.codegen.sm90.exchanges import ReduceScatter
from tvm_dsm.codegen.sm90.launch import tile_index
from tvm_dsm.codegen.sm90.mainloop import Accumulator, accumulate, left_in_shared
from tvm_dsm.codegen.sm90.pipeline import Operand, Pipeline, Source
from tvm_dsm.codegen.sm90.roles import Consumers, feed, specialise
from tvm_dsm.ir.loops import Expr
from tvm_dsm.ir.operands import Matrix

from ..codegen.function import Function
from ..codegen.row_tiles import ALONE, RowTile, Share
from ..formats.plan import WARP, Part, dense_footprint, gemm_plan, mma_operand, mma_strip
from .warpgroups import pair_up, paired_strip


def lower_dense_format(function: Function) -> Program:
    product, plan, gemm = function.product, function.plan, gemm_plan(function.plan)
    size, rows = dense_footprint(product, plan), math.prod(map(function.extent, product.row_indices))
    grid = {"row": tiles_of(rows, gemm.rows * gemm.cluster_rows), "col": size.col_clusters}
    cta = Cta(grid, {"sum": gemm.reducers, "col": gemm.cluster_cols, "row": gemm.cluster_rows}, WARP * size.warps)
    # TMA reads zeros beyond the matrix, so a short one can still fill the ring.
    steps = tirx.max(plan.unroll, tiles_of(function.extent(product.col_indices[0]), gemm.depth * gemm.reducers))
    consumers, steps = Consumers(cta, gemm.rows), cta.let("steps", steps)
    ring = Pipeline(cta, _operands(function, cta, rows, steps), replace(size.rings[0], steps=steps), consumers.warps, 0)
    scatter = None
    if gemm.reducers > 1:
        inbox = ring.memory if size.inbox_in_ring else None
        scatter = ReduceScatter(consumers, cta.group("sum"), gemm.cols // 8, 1, 1, inbox)
    release = gemm.pipeline.release
    with specialise(consumers, release, lambda: feed(consumers, [ring], release)):
        function.after_wait = cta.zero_after_wait()
        work = _DenseTile(function, consumers, ring, scatter)
        work.reduce(ALONE)
        work.finish(functools.partial(function.store_vector, cta))
    function.host.add(cta.finish(min(size.per_sm, 2)))
    return function.program(DEPENDENT_LAUNCH)


def _operands(function: Function, cta: Cta, rows: Expr, steps: Expr) -> list[Operand]:
    """The matrix, which no other launch writes, and the dense operand."""
    product, plan, dense = function.product, function.plan, mma_operand(function.product)
    assert dense is not None
    depth, pitch = function.extent(product.col_indices[0]), function.number("0.pitch")

    def operand(axis: str, across: str, array: Expr, matrix: Matrix, tile: shared.Tile) -> Operand:
        source = Source(tensor_map(function.host, array, matrix, tile.box, tile.transposed))
        row, first = tile_index(cta, axis) * tile.rows, cta.in_cluster["sum"] * steps
        return Operand(tile, [source], lambda step: (row, (first + step) * plan.cols), cta.group(across))

    left = operand("row", "col", function.values, Matrix(0, rows, depth, pitch), shared.Tile(plan.rows, plan.cols))
    tile = shared.Tile(mma_strip(plan), plan.cols, transposed=True)
    right = operand("col", "row", function.arrays[dense.name], Matrix(0, product.width, depth, 1, product.width), tile)
    return [replace(left, settled=True), right]


class _DenseTile(RowTile):
    """The columns that this CTA ends with, after the reduce-scatter."""

    def __init__(self, function: Function, consumers: Consumers, ring: Pipeline, scatter: ReduceScatter | None) -> None:
        self._consumers, self._ring, self._scatter = consumers, ring, scatter
        cta, plan = consumers.cta, function.plan
        cols = mma_strip(plan) // plan.cluster
        strip = paired_strip(cta, (tile_index(cta, "col") * plan.cluster + cta.in_cluster["sum"]) * cols, cols, 0)
        super().__init__(function, cta, Part(plan, None, listed=False), 0, tile_index(cta, "row"), strip)

    @property
    def held_rows(self) -> int:
        return 2

    def row_in_tile(self, r: Expr) -> Expr:
        return self._consumers.row + 8 * r

    def walk_with_padding(self, share: Share) -> None:
        cta, ring = self._consumers.cta, self._ring
        sums = Accumulator.new(cta, "products", mma_strip(self.plan) // 8)
        sums.clear(cta)
        left = left_in_shared(self._consumers, ring.operands[0].tile, functools.partial(ring.tile_address, 0))
        accumulate(cta, sums, left, ring, 0, ring.size.steps, self.product.dtype)
        pair_up(cta, self._scatter(sums, 0) if self._scatter else sums, self.accumulator)
