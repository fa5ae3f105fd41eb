"""The levels under a tile of rows. Each packs its arrays, emits its loops, and counts its work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from tvm import tirx

from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Expr

from ..notation.product import SparseProduct
from .arrays import Listing, Packer, pointers, run_starts
from .statistics import Load, Statistics

if TYPE_CHECKING:
    from ..codegen.row_tiles import RowTile, Share
    from .plan import Part, SparsePlan

QUAD = 4
"""Entries whose places in shared memory are one load."""
_SHORT_BITS, _MOST_OFFSET = 16, 0xFFFF


class Level:
    """As it stands, that of rows with no entries."""

    loops: tuple[tuple[str, str], ...] = ()
    """How a schedule states it: each loop's axis, and how that is stored."""
    pads = False
    lists_rows = False
    """Whether an entry says which row of its tile it is in, so that the accumulator is indexed at run time."""
    interleaves_rows = False
    """Whether a step takes an entry of each row, with a column of its own."""
    shares_columns = False
    """Whether a column is loaded once for all the rows of a tile."""
    has_blocks = False
    """Whether a step takes a dense block."""

    def fits(self, col_indices: int) -> bool:
        return True

    def pack(self, out: Packer, product: SparseProduct, plan: SparsePlan, entries: Listing) -> np.ndarray:
        """Returns the slots of each tile."""
        return np.diff(entries.starts[:: entries.height])

    def bounds(self, tile: RowTile) -> list[Expr]:
        """Where the tile's steps start and end."""
        return [tile.code.let("bound", tile.at("starts", tile.number + i)) for i in (0, 1)] if self.loops else [0, 0]

    def first_slots(self, tile: RowTile, step: Expr) -> list[Expr]:
        """What this step loads first of the packed matrix, where that is simple to say."""
        return []

    def iterate(self, tile: RowTile, share: Share, exact: bool) -> None:
        """Emits the loops that add each slot to the tile. Unless `exact`, they add the padding too."""

    def count(self, statistics: Statistics, part: Part, rows: Load, cols: int) -> Load:
        """`rows` is the part's work as CSR, and `cols` the matrix's width."""
        if (height := part.plan.rows) == 1:
            return rows
        heaviest = min(statistics.heaviest(height, part.plan.sort), height * rows.longest)
        return Load(rows.tiles / height, rows.slots, rows.gathers, heaviest)


class Entries(Level):
    """A list of entries, each with whatever coordinates the levels above leave open."""

    def __init__(self, *loops: tuple[str, str]) -> None:
        self.loops, self.lists_rows = loops, loops[0][0] == "row"

    def pack(self, out: Packer, product: SparseProduct, plan: SparsePlan, entries: Listing) -> np.ndarray:
        out.add("starts", entries.starts[:: entries.height])
        out.note("last", len(entries.positions) - 1)
        self.pack_list(out, entries, slice(None))
        return super().pack(out, product, plan, entries)

    def pack_list(self, out: Packer, entries: Listing, order: np.ndarray | slice) -> None:
        if entries.height > 1:
            out.add("row", entries.owners[order] % entries.height)
        out.add_entries(tuple(axis[order] for axis in entries.cols), entries.positions[order])

    def first_slots(self, tile: RowTile, step: Expr) -> list[Expr]:
        return [*tile.cols_at(step), *tile.value_if_read(step)]

    def iterate(self, tile: RowTile, share: Share, exact: bool) -> None:
        is_along = tile.fills_lanes and tile.plan.rows == 1 and tile.reduction.op == "sum"
        for p, valid in tile.steps(tile.add_along() if is_along else tile.start, tile.end, share, tile.plan.unroll):
            if tile.plan.prefetch:
                tile.prefetch_operands(tirx.min(p + tile.plan.prefetch, tile.noted("last")))
            self.add(tile, p, valid)

    def add(self, tile: RowTile, p: Expr, valid: Expr | bool, *outer: Expr) -> None:
        row = tile.code.let("r", tile.at("row", p)) if tile.plan.rows > 1 else 0
        tile.add(row, [*outer, *tile.cols_at(p, len(outer))], tile.stored("values", p), valid)


class Staged(Entries):
    """A row's entries whose columns its band holds come first, in quads. An entry's second column is its place."""

    def __init__(self) -> None:
        super().__init__(("col", "staged"))

    def pack(self, out: Packer, product: SparseProduct, plan: SparsePlan, entries: Listing) -> np.ndarray:
        (cols, places), positions = entries.cols, entries.positions
        near, far = np.flatnonzero(places >= 0), np.flatnonzero(places < 0)
        before = np.searchsorted(near, entries.starts)
        starts = 1 + pointers(-(-np.diff(before) // QUAD))  # the first quad is all padding
        slots = np.repeat(QUAD * starts[:-1] - before[:-1], np.diff(before)) + np.arange(len(near))
        size = QUAD * int(starts[-1])
        out.add("near_starts", starts)
        out.add("near", out.scattered(size, slots, places[near] + 1, 0).astype("<u2").view("<i4"))
        out.add("near_values", out.scattered(size, slots, positions[near], -1), is_values=True)
        super().pack(out, product, plan, Listing(1, np.diff(entries.starts - before), (cols[far],), positions[far]))
        return entries.lengths


class Fibers(Level):
    """A tile's entries, grouped by their first column index."""

    def __init__(self, below: Entries) -> None:
        self._below, self.loops, self.lists_rows = below, (("col", "compressed"), *below.loops), below.lists_rows

    def fits(self, col_indices: int) -> bool:
        return col_indices == 1 if self.lists_rows else col_indices > 1

    def pack(self, out: Packer, product: SparseProduct, plan: SparsePlan, entries: Listing) -> np.ndarray:
        keys = entries.owners // entries.height << 31 | entries.cols[0]
        order = np.argsort(keys, kind="stable")
        firsts = np.flatnonzero(run_starts(keys := keys[order]))
        out.add("starts", entries.tile_pointers(keys[firsts] >> 31))
        out.add("fiber", entries.cols[0][order][firsts])
        out.add("fiber_starts", np.append(firsts, len(keys)))
        self._below.pack_list(out, replace(entries, cols=entries.cols[1:]), order)
        return super().pack(out, product, plan, entries)

    def iterate(self, tile: RowTile, share: Share, exact: bool) -> None:
        for f, _ in tile.steps(tile.start, tile.end, share):
            outer = tile.code.let("col", tile.at("fiber", f))
            for p, valid in tile.steps(tile.at("fiber_starts", f), tile.at("fiber_starts", f + 1)):
                self._below.add(tile, p, valid, outer)


class Slices(Level):
    """A step has the next entry of each of a tile's rows. Padding points at column 0."""

    pads = interleaves_rows = True

    def __init__(self, *, is_fixed: bool) -> None:
        """If `is_fixed`, all tiles have as many steps."""
        self._is_fixed, self.loops = is_fixed, (("col", "fixed" if is_fixed else "padded"), ("row", "dense"))

    def pack(self, out: Packer, product: SparseProduct, plan: SparsePlan, entries: Listing) -> np.ndarray:
        widths, (tile, row) = entries.lengths.reshape(-1, plan.rows).max(1), np.divmod(entries.owners, plan.rows)
        if self._is_fixed:
            out.note("width", width := int(widths.max(initial=0)))
            widths[:] = width
        starts, rank = pointers(widths), np.arange(len(row)) - entries.starts[entries.owners]
        size, slots = int(starts[-1]) * plan.rows, (starts[tile] + rank) * plan.rows + row
        cols = tuple(out.scattered(size, slots, axis, 0) for axis in entries.cols)
        if plan.has_offsets:
            cols = (_shortened(out, cols[0], entries, slots), *cols[1:])
        out.add_entries(cols, out.scattered(size, slots, entries.positions, -1))
        if not self._is_fixed:
            out.add("starts", starts)
        out.add("lengths", entries.lengths)
        return widths * plan.rows

    def bounds(self, tile: RowTile) -> list[Expr]:
        return [tile.noted("width") * (tile.number + i) for i in (0, 1)] if self._is_fixed else super().bounds(tile)

    def first_slots(self, tile: RowTile, step: Expr) -> list[Expr]:
        first = step * tile.plan.rows
        return [*([] if tile.plan.has_offsets else tile.cols_at(first)), *tile.value_if_read(first)]

    def iterate(self, tile: RowTile, share: Share, exact: bool) -> None:
        if not tile.plan.has_offsets:
            return self._iterate(tile, share, exact, lambda first, r: tile.cols_at(first + r))

        def from_offsets(first: Expr, r: Expr) -> list[Expr]:
            offset = (tile.at("col0", first // 2 + r // 2) >> r % 2 * _SHORT_BITS) & _MOST_OFFSET
            return [base + cast("int64", offset), *tile.cols_at(first + r)[1:]]

        with tile.code.when(tile.noted("is_short") > 0):
            base = tile.code.let("base", cast("int64", tile.at("bases", tile.number)))
            self._iterate(tile, share, exact, from_offsets)
        with tile.code.otherwise():
            self._iterate(tile, share, exact, lambda first, r: tile.cols_at(first + r))

    def _iterate(self, tile: RowTile, share: Share, exact: bool, cols: Callable[[Expr, Expr], list[Expr]]) -> None:
        height, loads = tile.plan.rows, tile.plan.scalar_loads and tile.fills_lanes
        for p, _ in tile.steps(tile.start, tile.end, share):
            first = p * height
            gathered = tile.load_each(height, partial(cols, first)) if loads else tile.gather(first, exact)
            with tile.each_row(exact and not loads) as r:
                valid = not exact or p - tile.start < tile.at("lengths", tile.number * height + r)
                tile.add(r, cols(first, r), tile.stored("values", first + r), valid, gathered)

    def count(self, statistics: Statistics, part: Part, rows: Load, cols: int) -> Load:
        return statistics.slices(part.plan.rows, part.longest, part.plan.sort, self._is_fixed)


def _shortened(out: Packer, cols: np.ndarray, entries: Listing, slots: np.ndarray) -> np.ndarray:
    """Two offsets from the tile's least column in each word, if all fit. Then padding points at that column."""
    starts, bases = entries.starts[:: entries.height], np.zeros(len(entries.lengths) // entries.height, np.int32)
    filled = np.diff(starts) > 0
    bases[filled] = np.minimum.reduceat(entries.cols[0], starts[:-1][filled])
    offsets = np.zeros_like(cols)
    offsets[slots] = entries.cols[0] - np.repeat(bases, np.diff(starts))
    out.note("is_short", is_short := int(offsets.max(initial=0) <= _MOST_OFFSET))
    out.add("bases", bases)
    return offsets[::2] | offsets[1::2] << _SHORT_BITS if is_short else cols


@dataclass(frozen=True)
class Tiles:
    """The outermost level, which counts tiles of rows."""

    below: Level
    is_compressed: bool = False
    """Whether it lists the rows that have entries."""

    @property
    def loops(self) -> tuple[tuple[str, str], ...]:
        return (("row", "compressed" if self.is_compressed else "dense"), *self.below.loops)
