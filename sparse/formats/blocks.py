"""The levels whose blocks have all of a tile's rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from tvm import tirx

from tvm_dsm.errors import ResourceError
from tvm_dsm.ir.arithmetic import ceil_div, round_up
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Expr

from ..notation.product import SparseProduct
from .arrays import Listing, Packer, pointers
from .levels import Level
from .statistics import Load, Statistics

if TYPE_CHECKING:
    from ..codegen.row_tiles import RowTile, Share
    from .plan import Part, SparsePlan

_LINE = 64  # 16-bit elements in a cache line
AMX_ROWS, AMX_TERMS = 16, 32
_NO_COLUMN = 2**31 - 1


class Blocks(Level):
    """The blocks that have entries, each column-major. Those that are too empty go to a CSR remainder."""

    loops = (("col", "compressed"), ("row", "dense"), ("col", "dense"))
    pads = shares_columns = has_blocks = True

    def fits(self, col_indices: int) -> bool:
        return col_indices == 1

    def pack(self, out: Packer, product: SparseProduct, plan: SparsePlan, entries: Listing) -> np.ndarray:
        """Tensor cores take a group of blocks at once, in the order of their fragments."""
        height, (col,), (tile, row) = plan.rows, entries.cols, np.divmod(entries.owners, plan.rows)
        group = AMX_TERMS if plan.uses_amx else 2 * mma_vector(product) if plan.tensor_cores else 1
        extent = product.extents[product.col_indices[0]]
        first = col - row if plan.skew else col // plan.cols
        if plan.skew:  # a diagonal that would cross an edge gets the one key that no column has
            first = np.where((first < 0) | (first + height > extent), _NO_COLUMN, first)
        blocks, block, sizes = np.unique(tile << 31 | first, return_inverse=True, return_counts=True)
        kept_blocks = (100 * sizes >= plan.fill * height * plan.cols) & (blocks & _NO_COLUMN != _NO_COLUMN)
        kept, blocks = kept_blocks[block], blocks[kept_blocks]
        tight = entries.tile_pointers(blocks >> 31)
        starts = pointers(-(-np.diff(tight) // group) * group)
        place = np.arange(len(blocks)) + (starts - tight)[blocks >> 31]
        column = place[(np.cumsum(kept_blocks) - 1)[block[kept]]] * plan.cols + col[kept] % plan.cols
        columns, row = int(starts[-1]) * plan.cols, row[kept]
        slots = _slot(plan, column, row, group)
        if plan.bitmaps:
            _pack_bitmaps(out, columns * height, slots, entries.positions[kept])
        else:
            out.add("values", out.scattered(columns * height, slots, entries.positions[kept], -1), is_values=True)
        out.add("starts", starts)
        out.add("col0", out.scattered(int(starts[-1]), place, blocks & _NO_COLUMN, 0))
        words = ceil_div(height, 32)
        valid = np.bincount(column * words + row // 32, 1 << row % 32, columns * words)
        out.add("valid", valid.astype(np.uint32).view(np.int32))
        work = np.diff(starts) * plan.cols * height
        if plan.fill:
            rest = np.bincount(entries.owners[~kept], minlength=len(entries.lengths))
            out.add("rest_starts", pointers(rest))
            out.add("rest_tiles", pointers(rest)[::height])
            out.add_entries((col[~kept],), entries.positions[~kept], "rest_")
            work += 2 * rest.reshape(-1, height).sum(1)
        return work

    def first_slots(self, tile: RowTile, step: Expr) -> list[Expr]:
        return [tile.at("col0", step)]

    def iterate(self, tile: RowTile, share: Share, exact: bool) -> None:
        cols = tile.plan.cols
        for p, _ in tile.steps(tile.start, tile.end, share):
            with tile.code.loop("c", cols, unroll=not exact) as c:
                add_block_column(tile, p * cols + c, tile.at("col0", p) * cols + c, exact)

    def count(self, statistics: Statistics, part: Part, rows: Load, cols: int) -> Load:
        plan, (tiles, _, _, heaviest) = part.plan, super().count(statistics, part, rows, cols)
        columns, rest = statistics.blocks(plan.rows, plan.cols, plan.fill, plan.skew, plan.sort)
        blocks = columns * rows.slots + tiles * (plan.vector if plan.tensor_cores else 0)
        longest = max(rows.longest, min(heaviest * (columns + rest), cols + heaviest * rest))
        return Load(tiles, blocks * plan.rows + rest * rows.slots, blocks + rest * rows.slots, longest)


class DenseBlocks(Blocks):
    """The whole matrix, row by row from the first value. Its pattern is kept as CSR, for a tile that meets a NaN."""

    loops = (("col", "dense"), ("row", "dense"), ("col", "dense"))
    shares_columns = False  # it loads them whatever the pattern

    def pack(self, out: Packer, product: SparseProduct, plan: SparsePlan, entries: Listing) -> np.ndarray:
        pitch = round_up(product.extents[product.col_indices[0]], _LINE)
        if not (size := product.row_count * pitch):
            raise ResourceError("The dense format needs a row and a column.")
        slots = entries.owners * pitch + entries.cols[0]
        out.add("values", out.scattered(size, slots, entries.positions, -1), is_values=True)
        out.note("pitch", pitch)
        out.add("starts", entries.starts)
        out.add("col0", entries.cols[0])
        return np.full(len(entries.lengths) // plan.rows, plan.rows * pitch)

    def bounds(self, tile: RowTile) -> list[Expr]:
        return [0, 0]

    def iterate(self, tile: RowTile, share: Share, exact: bool) -> None:
        """Only the stored entries: with the padding, it is a GEMM's mainloop."""
        with tile.code.loop("r", tile.held_rows, unroll=True) as r, tile.code.when((row := tile.rows[r]) >= 0):
            for p, _ in tile.steps(tile.at("starts", row), tile.at("starts", row + 1), share):
                col = tile.code.let("col", tile.at("col0", p))
                tile.add(r, [col], tile.stored("values", row * tile.noted("pitch") + col), True)

    def count(self, statistics: Statistics, part: Part, rows: Load, cols: int) -> Load:
        tiles = statistics.rows / part.plan.rows
        return Load(tiles, statistics.rows * round_up(cols, _LINE), tiles * cols, cols)


def add_block_column(tile: RowTile, column: Expr, col: Expr, exact: bool) -> None:
    plan, last = tile.plan, tile.function.extent(tile.product.col_indices[0]) - 1
    col = tile.code.let("col", tirx.min(col, last) if plan.cols > 1 else col)
    with tile.each_row(exact) as r:
        row, words = tile.row_in_tile(r), ceil_div(plan.rows, 32)
        valid = not exact or ((tile.at("valid", column * words + row // 32) >> row % 32) & 1) > 0
        slot = _slot(plan, column, row, 2 * plan.vector)
        slot = in_bitmap(*bitmap_of(tile, slot // 8), slot % 8) if plan.bitmaps else slot
        tile.add(r, [col + r if plan.skew else col], tile.stored("values", slot), valid)


def bitmap_of(tile: RowTile, lane: Expr) -> tuple[Expr, Expr]:
    """For a lane's 8 places in a fragment, counted through all fragments: its first value, and which have one."""
    half = tile.code.let("bitmap", tile.at("bitmaps", lane // 2) >> lane % 2 * 16)
    return tile.code.let("first", tile.at("fragments", lane // 32) + (half >> 8 & 0xFF)), half & 0xFF


def in_bitmap(first: Expr, bits: Expr, place: Expr) -> Expr:
    """The index of the value at this place, or of the next if there is none."""
    return first + cast("int32", tirx.popcount(cast("uint32", bits & (cast("int32", 1) << place) - 1)))


def _pack_bitmaps(out: Packer, size: int, slots: np.ndarray, positions: np.ndarray) -> None:
    """A lane has a byte with its bits, and one that counts the fragment's values before its own."""
    out.check(size)
    bits = np.bincount(slots // 8, 1 << slots % 8, size // 8).astype(np.uint8)
    before = pointers(np.bincount(slots // 8, minlength=size // 8))[:-1].reshape(-1, 32)
    out.add("values", positions[np.argsort(slots)], is_values=True)
    out.add("fragments", before[:, 0])
    out.add("bitmaps", np.c_[bits, (before - before[:, :1]).astype(np.uint8).ravel()].ravel().view("<i4"))


def add_remainder(tile: RowTile, share: Share) -> None:
    has_rest = tile.at("rest_tiles", tile.number) < tile.at("rest_tiles", tile.number + 1)
    with tile.code.when(has_rest), tile.code.loop("r", tile.held_rows, unroll=True) as r:
        row = tile.number * tile.plan.rows + tile.row_in_tile(r)
        for p, valid in tile.steps(tile.at("rest_starts", row), tile.at("rest_starts", row + 1), share):
            tile.add(r, [tile.at("rest_col0", p)], tile.stored("rest_values", p), valid)


def mma_vector(product: SparseProduct) -> int:
    """The elements in 16 bytes. An mma sums twice as many columns."""
    return 4 if product.dtype == "float32" else 8


def _slot(plan: SparsePlan, column: Any, row: Any, group: int) -> Any:
    """Where a value is. It takes NumPy arrays or TensorIR expressions.

    AMX has a group of columns row by row. For a GPU's tensor cores, each lane's 16 bytes are its registers of an mma's
    left operand, with `group / 4` neighbouring columns.
    """
    if not plan.tensor_cores:
        return column * plan.rows + row
    if plan.uses_amx:
        return (column // group * plan.rows + row) * group + column % group
    per_lane, per_register = group // 4, group // 8
    lane, mine = row % 8 * 4 + column % group // per_lane, column % per_lane
    register = mine // per_register * 2 + row % 16 // 8
    fragment = column // group * (plan.rows // 16) + row // 16
    return ((fragment * 32 + lane) * 4 + register) * per_register + mine % per_register
