"""Unroll-and-jam for sparse rows: one load of the dense operand serves each row of a tile that has its column."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tvm_dsm.ir.loops import Expr

from ..notation.product import SparseProduct
from .arrays import Listing, Packer, pointers
from .levels import Level
from .pattern import MAX_ENTRIES
from .statistics import Load, Statistics

if TYPE_CHECKING:
    from ..codegen.row_tiles import RowTile, Share
    from .plan import Part, SparsePlan

MOST_JAMMED = 4  # rows; each one more doubles the loops


class Jammed(Level):
    """A tile's columns, grouped by the mask of the rows that have them. Each mask has a loop, so nothing is padded."""

    loops = (("col", "grouped"), ("row", "masked"))
    shares_columns = True

    def fits(self, col_indices: int) -> bool:
        return col_indices == 1

    def pack(self, out: Packer, product: SparseProduct, plan: SparsePlan, entries: Listing) -> np.ndarray:
        (tile, row), masks = np.divmod(entries.owners, plan.rows), 2**plan.rows - 1
        keys, column = np.unique(tile << 31 | entries.cols[0], return_inverse=True)
        group = (keys >> 31) * masks + np.bincount(column, 1 << row).astype(np.int64) - 1
        order, count = np.argsort(group, kind="stable"), len(entries.lengths) // plan.rows * masks
        out.add("starts", starts := pointers(np.bincount(group, minlength=count)))
        out.add("value_starts", pointers(np.bincount(group[column], minlength=count)))
        by_column = np.argsort(np.argsort(order)[column], kind="stable")
        out.add_entries((keys[order] & MAX_ENTRIES,), entries.positions[by_column])
        return (super().pack(out, product, plan, entries) + 2 * np.diff(starts[::masks])) // 3

    def bounds(self, tile: RowTile) -> list[Expr]:
        return [0, 0]

    def iterate(self, tile: RowTile, share: Share, exact: bool) -> None:
        masks, let = 2**tile.plan.rows - 1, tile.code.let
        for mask in range(1, masks + 1):
            rows, group = [r for r in range(tile.plan.rows) if mask >> r & 1], tile.number * masks + mask - 1
            first, values = let("first", tile.at("starts", group)), let("values", tile.at("value_starts", group))
            for p, _ in tile.steps(first, tile.at("starts", group + 1)):
                col, value = let("col", tile.at("col0", p)), values + (p - first) * len(rows)
                # Vector by vector, so that only one of the operand's takes a register from the sums.
                with tile.code.loop("u", tile.strip.repeat, unroll=True) as u:
                    for i, r in enumerate(rows):
                        tile.add_vector(r, u, [col], tile.stored("values", value + i))

    def count(self, statistics: Statistics, part: Part, rows: Load, cols: int) -> Load:
        columns = statistics.blocks(part.plan.rows, sort=part.plan.sort)[0]
        return super().count(statistics, part, rows, cols)._replace(gathers=columns * rows.slots)
