"""SpMM on a matrix that is stored whole: the chains' GEMM, with a sparse product's epilogue."""

import functools
import math
from dataclasses import replace

from tvm import tirx

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import tiles_of
from tvm_dsm.codegen.host import DEPENDENT_LAUNCH, Program, tensor_map
from tvm_dsm.codegen.sm90.exchanges import ReduceScatter
from tvm_dsm.codegen.sm90.launch import tile_index
from tvm_dsm.codegen.sm90.mainloop import Accumulator
from tvm_dsm.codegen.sm90.pipeline import Pipeline, Source
from tvm_dsm.codegen.sm90.resources import Footprint
from tvm_dsm.codegen.sm90.roles import Consumers
from tvm_dsm.codegen.sm90.tile import Tile
from tvm_dsm.codegen.sm90.tile_schedulers import TileScheduler
from tvm_dsm.dense.kernels.gemm import Factor, Gemm
from tvm_dsm.ir.loops import Expr
from tvm_dsm.ir.operands import Matrix

from ..codegen.function import Function
from ..codegen.row_tiles import ALONE, RowTile, Share
from ..formats.plan import WARP, Part, dense_footprint, gemm_plan, mma_operand, mma_strip
from .warpgroups import pair_up, paired_strip


def lower_dense_format(function: Function) -> Program:
    product, plan, dense = function.product, gemm_plan(function.plan), mma_operand(function.product)
    assert dense is not None
    rows, depth = math.prod(map(function.extent, product.row_indices)), function.extent(product.col_indices[0])
    # TMA reads zeros beyond the matrix, so a short one can still fill the ring.
    steps = function.host.let("steps", tirx.max(function.plan.unroll, tiles_of(depth, plan.depth * plan.reducers)))
    size = dense_footprint(product, function.plan)
    size = replace(size, rings=(replace(size.rings[0], steps=steps),))

    def factor(matrix: Matrix, tile: Tile) -> Factor:
        source = Source(tensor_map(function.host, matrix.buffer, matrix, tile.box, tile.transposed))
        return Factor(tile, [source], settled=matrix is stored)

    stored = Matrix(function.values, rows, depth, function.number("0.pitch"))
    operand = Matrix(function.arrays[dense.name], product.width, depth, 1, product.width)
    left, right = Tile(plan.rows, plan.depth), Tile(plan.cols, plan.depth, transposed=True)
    operands = factor(stored, left), factor(operand, right)
    scheduler = TileScheduler(stored, plan, size)
    gemm = Gemm(operands, product.dtype, _Ending(function), plan, size, scheduler, product.kind)
    # Columns go fastest, since here it is the input that streams.
    cta = Cta(dict(reversed(scheduler.grid.items())), gemm.cluster, WARP * size.warps)
    gemm.run_alone(cta)
    function.host.add(cta.finish(min(size.per_sm, 2)))
    return function.program(DEPENDENT_LAUNCH)


class _Ending:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._scatter: ReduceScatter | None = None

    def attach(self, consumers: Consumers, footprint: Footprint, first_ring: Pipeline, uses: int) -> None:
        self._consumers, plan = consumers, self._function.plan
        if plan.cluster > 1:
            inbox = first_ring.memory if footprint.inbox_in_ring else None
            self._scatter = ReduceScatter(consumers, consumers.cta.group("sum"), mma_strip(plan) // 8, 1, uses, inbox)

    def warm(self, sums: Accumulator, row: Expr, col: Expr) -> None:
        self._function.after_wait = self._consumers.cta.zero_after_wait()

    def write(self, sums: Accumulator, row: Expr, col: Expr, use: Expr, window: object) -> None:
        work = _DenseTile(self._function, self._consumers, self._scatter(sums, use) if self._scatter else sums, col)
        work.reduce(ALONE)
        work.finish(functools.partial(self._function.store_vector, self._consumers.cta))

    def drain(self) -> None:
        """The threads have stored it all."""


class _DenseTile(RowTile):
    """The columns that this CTA ends with, after the reduce-scatter."""

    def __init__(self, function: Function, consumers: Consumers, sums: Accumulator, col: Expr) -> None:
        self._consumers, self._sums, cta, plan = consumers, sums, consumers.cta, function.plan
        cols = mma_strip(plan) // plan.cluster
        strip = paired_strip(cta, col + cta.in_cluster["sum"] * cols, cols, 0)
        super().__init__(function, cta, Part(plan, None, listed=False), 0, tile_index(cta, "row"), strip)

    @property
    def held_rows(self) -> int:
        return 2

    def row_in_tile(self, r: Expr) -> Expr:
        return self._consumers.row + 8 * r

    def walk_with_padding(self, share: Share) -> None:
        pair_up(self._consumers.cta, self._sums, self.accumulator)
