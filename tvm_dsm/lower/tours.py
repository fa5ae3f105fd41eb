"""Which tiles of a product a CTA computes, and in what order."""

from dataclasses import dataclass

from ..dataflow.footprint import Footprint
from ..dataflow.plan import FusedPlan, GemmPlan
from ..dataflow.sizes import Window
from ..schedule.nest import Expr
from .cta import Cta
from .emit import tiles_of
from .gathers import Input
from .launch import tile_index
from .roles import Consumers


@dataclass(frozen=True)
class Stop:
    """Where a tile starts."""

    row: Expr
    col: Expr
    window: Window | None = None
    """The rows that `row` counts from, and that may be stored, if not all."""
    weights_offset: Expr = 0

    @property
    def input_row(self) -> Expr:
        return self.window.first + self.row if self.window else self.row

    @property
    def weights_row(self) -> Expr:
        return self.col + self.weights_offset


class Tour:
    """Each CTA takes neighbouring tiles along the columns. A subclass has its own order, and may wait for signals."""

    waits = False
    """Whether `before_loads` does anything."""

    def __init__(self, x: Input, plan: GemmPlan | FusedPlan, size: Footprint) -> None:
        self.plan, self.turns = plan, plan.turns
        # Rows go fastest, so that the CTAs which read the same weights run at the same time.
        rows = tiles_of(x.live_rows, plan.rows * plan.cluster_rows)
        self.grid = {"col": size.col_clusters, "split": plan.splits, "row": rows}

    def stop(self, cta: Cta, turn: Expr) -> Stop:
        across = tile_index(cta, "col") * self.turns + turn
        return Stop(tile_index(cta, "row") * self.plan.rows, across * self.plan.cols)

    def before_loads(self, cta: Cta, turn: Expr) -> None:
        """Runs in the producer's one thread."""

    def after_stores(self, consumers: Consumers, turn: Expr) -> None:
        """Runs in all consumers."""
