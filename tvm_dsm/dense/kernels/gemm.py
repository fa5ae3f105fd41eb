"""One product: each CTA streams its slice of the sum through a ring into a tile, or several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ...codegen.cta import Cta
from ...codegen.emit import equal
from ...codegen.host import Host
from ...codegen.sm90.codes import code_tile
from ...codegen.sm90.decoded import DecodedProducts, Teams
from ...codegen.sm90.float8 import ScaledProducts
from ...codegen.sm90.launch import Input, are_settled, batch_of, holding_row, launch, loader_of, sources
from ...codegen.sm90.mainloop import Accumulator, accumulate, left_in_shared, overread_bytes, pass_over
from ...codegen.sm90.pipeline import Loader, Operand, Pipeline, Source
from ...codegen.sm90.resources import Footprint
from ...codegen.sm90.roles import Consumers, feed, specialise
from ...codegen.sm90.swapped import Swapped
from ...codegen.sm90.tile import Tile
from ...codegen.sm90.tile_schedulers import TileScheduler, WorkTile
from ...ir.expressions import cast
from ...ir.loops import Expr
from ...ir.operands import Matrix, Weights, Window
from ...ir.stages import Contraction
from ..footprint import loaded_rows
from ..plan import GemmPlan
from ..sizes import is_transposed


@dataclass(frozen=True)
class Factor:
    """The input or the weights, and how their tiles arrive."""

    tile: Tile
    sources: Sequence[Source]
    settled: bool = False
    loader: Loader | None = None
    decoded: DecodedProducts | None = None
    scaled: ScaledProducts | None = None


def factors(
    host: Host, stage: Contraction, x: Input, weights: Sequence[Weights], plan: GemmPlan
) -> tuple[Factor, Factor]:
    left, right = Tile(plan.rows, plan.depth), Tile(plan.cols, plan.depth, len(weights), is_transposed(stage))
    settled, decoded, scaled = are_settled(host, weights), None, None
    if stage.is_float8 and isinstance(x, Matrix):
        left, right = (replace(each, depth=plan.depth // 2) for each in (left, right))
        scaled = ScaledProducts(host, x, [each.parts[0] for each in weights])
    elif codes := stage.decoding:
        right = code_tile(plan.cols, plan.depth, len(weights), codes.bits, codes.packed, codes.along_terms)
        left = replace(left, rows=loaded_rows(stage.rows, plan))
        decoded = DecodedProducts(
            host, weights, plan.cols, Teams.of(plan.rows, plan.cols, len(weights), plan.warpgroups)
        )
    first = Factor(left, sources(host, (x,), left), loader=loader_of(x))
    return first, Factor(right, sources(host, weights, right), settled, decoded=decoded, scaled=scaled)


class Ending(Protocol):
    """What becomes of a tile's sums. `Output` has the methods' meanings."""

    def attach(self, consumers: Consumers, footprint: Footprint, first_ring: Pipeline, uses: int, /) -> None: ...
    def warm(self, sums: Accumulator, row: Expr, col: Expr, /) -> None: ...
    def write(self, sums: Accumulator, row: Expr, col: Expr, use: Expr, window: Window | None, /) -> None: ...
    def drain(self) -> None: ...


class Gemm:
    """Its ring has the steps of all its work tiles, and so loads a tile ahead."""

    def __init__(
        self,
        operands: tuple[Factor, Factor],
        dtype: str,
        output: Ending,
        plan: GemmPlan,
        size: Footprint,
        scheduler: TileScheduler,
        name: str,
    ) -> None:
        """The ring's steps may be known only at run time."""
        self._dtype, self._output, self.plan, self.size, self.scheduler = dtype, output, plan, size, scheduler
        (self._x, self._weights), self.steps = operands, size.rings[0].steps // scheduler.turns
        self.name = name
        self.cluster = {"sum": plan.reducers, "col": plan.cluster_cols, "row": plan.cluster_rows}

    def attach(self, consumers: Consumers) -> None:
        """Takes its shared memory."""
        self.consumers, cta, plan = consumers, consumers.cta, self.plan
        self.first_term = (cta.in_grid["split"] * plan.reducers + cta.in_cluster["sum"]) * self.steps * plan.depth
        self.ring = Pipeline(cta, self._operands(), self.size.rings[0], consumers.warps, plan.pipeline.prefetch)
        self._swapped = (
            Swapped(consumers, self.ring, self._weights.decoded, self.scheduler.turns) if plan.swapped else None
        )
        self._output.attach(consumers, self.size, self.ring, self.scheduler.turns)
        if not self._weights.decoded:
            cta.allocate(overread_bytes(self._weights.tile.parts * plan.cols if plan.swapped else plan.rows), 16)

    def consume(self, after_sums: Callable[[Expr], None] = lambda turn: None) -> None:
        consumers, cta, scheduler = self.consumers, self.consumers.cta, self.scheduler
        ring, steps = self.ring, self.steps
        with cta.loop("turn", scheduler.turns) as turn:
            sums = Accumulator.new(cta, "sums", self.plan.cols // 8, self._weights.tile.parts)
            here = scheduler.work_tile(cta, turn)
            sums.clear(cta)
            self._output.warm(sums, here.row, here.col)
            if self._swapped:
                self._swapped.compute(sums, turn, steps, self._dtype, (here.col, self.first_term))
            elif scaled := self._weights.scaled:
                scaled.accumulate(consumers, ring, sums, (here.row, here.col, self.first_term), (turn * steps, steps))
            else:
                left = left_in_shared(consumers, self._x.tile, lambda k: ring.tile_address(0, turn * steps + k))
                count = cast("int32", steps) if scheduler.holds_registers else steps
                pieces, has_rows = sums.branches if self.size.lending else 1, scheduler.has_rows(consumers)
                with cta.when(has_rows):
                    accumulate(cta, sums, left, ring, turn * steps, count, self._dtype, pieces)
                if has_rows is not True:
                    with cta.otherwise():
                        pass_over(cta, ring, turn * steps, count)
            after_sums(turn)
            # The compiler would work out a later tile's addresses early, in registers that the sums need.
            late = cta.zero_after_wait() if scheduler.turns > 1 else 0
            self._output.write(sums, here.row + late, here.col + late, turn, here.window)
            scheduler.after_stores(consumers, turn)
        self._output.drain()

    def run_alone(self, cta: Cta) -> None:
        """As all that the kernel does."""
        self.scheduler.start(cta)
        self.attach(consumers := Consumers(cta, self.plan.rows, self.plan.warpgroups))
        release, lending = self.plan.pipeline.release, self.size.lending
        with specialise(consumers, release, lambda: feed(consumers, [self.ring], release), self._locate, lending):
            self.consume()

    def _locate(self) -> None:
        cta = self.consumers.cta
        self.scheduler.locate(cta)
        if decoded := self._weights.decoded:
            with cta.when(cta.warp < self.consumers.warps):
                col = self.scheduler.work_tile(cta, 0).col
                decoded.prefetch(self.consumers, col, self.first_term, self.steps * self.plan.depth)

    def _operands(self) -> list[Operand]:
        cta, plan, scheduler, steps = self.consumers.cta, self.plan, self.scheduler, self.steps
        first = scheduler.work_tile(cta, 0)

        def work_tile(step: Expr) -> WorkTile:
            return scheduler.work_tile(cta, step // steps) if scheduler.turns > 1 else first

        def term(step: Expr) -> Expr:
            return self.first_term + (step % steps if scheduler.turns > 1 else step) * plan.depth

        def gate(step: Expr) -> None:
            with cta.when(equal(step % steps, 0)):
                scheduler.before_loads(cta, step // steps)

        return [
            Operand(
                self._x.tile,
                self._x.sources,
                lambda step: (work_tile(step).input_row, term(step)),
                cta.group(*["col"] * plan.multicast_input),
                gate=gate if scheduler.waits else None,
                settled=self._x.settled,
                loader=self._x.loader,
                batch=batch_of(cta),
            ),
            Operand(
                self._weights.tile,
                holding_row(self._weights.sources, first.col),
                lambda step: (work_tile(step).weights_row, term(step)),
                cta.group(*["row"] * plan.multicast_weights),
                evicts=plan.evict,
                prefetches=bool(plan.pipeline.prefetch) and equal(first.row, 0),
                settled=self._weights.settled,
                batch=batch_of(cta),
            ),
        ]


def gemm_kernel(host: Host, gemm: Gemm) -> None:
    with launch(host, gemm.name, gemm.scheduler.grid, gemm.size, gemm.cluster) as cta:
        gemm.run_alone(cta)
