"""Which tiles of a product a CTA computes, and in what order."""

from dataclasses import dataclass
from typing import Protocol

from ...ir.loops import Expr
from ...ir.operands import Window
from ..cta import Cta
from ..emit import tiles_of
from .launch import Input, tile_index
from .resources import Footprint
from .roles import Consumers


class Tiling(Protocol):
    """What the parts need of a plan."""

    @property
    def rows(self) -> int: ...
    @property
    def cols(self) -> int: ...
    @property
    def cluster_rows(self) -> int: ...
    @property
    def splits(self) -> int: ...
    @property
    def reducers(self) -> int: ...
    @property
    def atomic(self) -> bool: ...
    @property
    def turns(self) -> int: ...


@dataclass(frozen=True)
class WorkTile:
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


class TileScheduler:
    """Each CTA takes neighbouring tiles along the columns. A subclass has its own order, and may wait for signals."""

    waits = False
    """Whether `before_loads` does anything."""
    holds_registers = False
    """If so, the mainloop stays rolled, as its descriptors would spill."""

    def __init__(self, x: Input, plan: Tiling, size: Footprint, batch: int = 1) -> None:
        self.plan, self.turns = plan, plan.turns
        # Rows go fastest, so that the CTAs which read the same weights run at the same time.
        rows = tiles_of(x.live_rows, plan.rows * plan.cluster_rows)
        self.grid = ({"batch": batch} if batch > 1 else {}) | {
            "col": size.col_clusters,
            "split": plan.splits,
            "row": rows,
        }

    def start(self, cta: Cta) -> None:
        """Before anything asks where the CTA is."""

    def locate(self, cta: Cta) -> None:
        """Runs in all threads, once the CTA has started."""

    def work_tile(self, cta: Cta, turn: Expr) -> WorkTile:
        across = tile_index(cta, "col") * self.turns + turn
        return WorkTile(tile_index(cta, "row") * self.plan.rows, across * self.plan.cols)

    def before_loads(self, cta: Cta, turn: Expr) -> None:
        """Runs in the producer's one thread."""

    def has_rows(self, consumers: Consumers) -> Expr | bool:
        """Whether this warpgroup has any."""
        return True

    def after_stores(self, consumers: Consumers, turn: Expr) -> None:
        """Runs in all consumers."""


class LongestFirst(TileScheduler):
    """Under a causal mask the last rows have the most work, so they start first."""

    def __init__(self, x: Input, plan: Tiling, size: Footprint, batch: int, across_batch: bool) -> None:
        """With `across_batch` all products of the batch advance together, which suits operands that L2 can hold."""
        super().__init__(x, plan, size, batch)
        if across_batch:
            self.grid = {"row": self.grid["row"]} | self.grid

    def start(self, cta: Cta) -> None:
        cta.in_grid["row"] = self.grid["row"] - 1 - cta.in_grid["row"]
