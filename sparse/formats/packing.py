"""Converts a pattern to a plan's format, with whole-array operations."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_dsm.errors import ResourceError
from tvm_dsm.ir.arithmetic import ceil_div, round_up

from ..notation.product import SparseProduct
from .ordering import entries_of
from .pattern import MAX_ENTRIES, Rows
from .plan import WARP, Part, SparsePlan, mma_vector, parts

MAX_PADDING = 16
"""A format may store this many slots for each entry, or `_SMALL` slots if that is more."""
_SMALL = 1 << 16
_DENSE_FACTOR, _DENSE_SLOTS = 4, 1 << 26  # the dense format has no indices to read, and so pays at more padding
_ALIGNMENT = 8  # elements, so that every array starts on 16 bytes
LINE = 64  # 16-bit elements in a cache line
_NO_COLUMN = 2**31 - 1
BAND = 16
"""A band has this many rows for each column of a panel, so that they fit in the next level of cache."""
_ROW_COST = 3  # writing a row takes about as long as this many entries


@dataclass(frozen=True, eq=False)
class Packed:
    index: np.ndarray
    """All index arrays, end to end."""
    sources: np.ndarray
    """For each slot of the values, its position in `Workload.stored`, or -1 for padding."""
    numbers: dict[str, int]
    """Where each array starts, and the counts."""

    def values(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate((values, np.zeros(1, values.dtype)))[self.sources]


def slot_limit(plan: SparsePlan, entries: int, padding: int = MAX_PADDING) -> int:
    dense = min(_DENSE_SLOTS, _DENSE_FACTOR * padding * entries) if plan.format == "dense" else 0
    return min(MAX_ENTRIES - _SMALL, max(_SMALL, padding * entries, dense))


def format_of(plan: SparsePlan, on_gpu: bool) -> SparsePlan:
    """The plan without the decisions that packing ignores, so that candidates can share one conversion."""
    if plan.format == "dense":
        return SparsePlan("dense")
    plan = replace(
        plan,
        repeat=plan.repeat if plan.tensor_cores and plan.lanes == WARP else 1,
        tensor_cores=plan.tensor_cores if plan.format == "bcsr" else 0,
        unroll=1,
        stream=0,
        strips_outside=0,
        vector=1,
    )
    return replace(plan, threads=1, lanes=1, sharers=1, cluster=1) if on_gpu and not plan.bucket else plan


def pack(product: SparseProduct, plan: SparsePlan, rows: Rows, on_gpu: bool, padding: int = MAX_PADDING) -> Packed:
    """Raises ResourceError, before it allocates them, if the slots would pass `slot_limit`."""
    out = _Arrays(slot_limit(plan, len(rows.positions), padding))
    if plan.format == "dense":
        _pack_dense(out, rows, product.extents[product.col_indices[0]])
        return out.finish()
    if product.reduction is None:
        if plan.format == "bcsr":
            _pack_sampled_blocks(out, plan, rows)
        else:
            _pack_chunks(out, plan, rows, max(1, plan.shares) if on_gpu else plan.threads)
            if product.scatters:
                out.add("positions", rows.positions)
        return out.finish()
    if product.reduction.op != "sum":
        out.add("entries", rows.lengths)
    shortest, order = 0, rows.order(plan.sort)
    for number, part in enumerate(parts(plan, on_gpu)):
        out.prefix = f"{number}."
        fits = (rows.lengths >= shortest) & (part.longest is None or rows.lengths <= part.longest)
        members = order[fits[order]]
        work = _pack_part(out, product, part, rows, members)
        if not on_gpu:
            out.add("bounds", _balanced(work + _ROW_COST * part.plan.rows, plan.threads))
        shortest = (part.longest or 0) + 1
    return out.finish()


class _Arrays:
    def __init__(self, slots: int) -> None:
        self.prefix, self._slots = "", slots
        self._lists: dict[bool, list[np.ndarray]] = {False: [], True: []}
        self._numbers: dict[str, int] = {}

    def note(self, name: str, number: int) -> None:
        self._numbers[self.prefix + name] = number

    def add(self, name: str, array: np.ndarray, *, is_values: bool = False) -> None:
        arrays = self._lists[is_values]
        self.note(name, start := sum(map(len, arrays)))
        if start + len(array) > MAX_ENTRIES - _SMALL:
            raise ResourceError("The format's arrays would pass 2**31 elements. Split the matrix.")
        gap = round_up(len(array), _ALIGNMENT) - len(array)
        arrays += [array.astype(np.int32, copy=False), np.full(gap, -1 if is_values else 0, np.int32)]

    def scattered(self, size: int, slots: np.ndarray, entries: np.ndarray, padding: int) -> np.ndarray:
        if size > self._slots:
            raise ResourceError(
                f"The format would pad to {size} slots, and the limit for this pattern is {self._slots}."
            )
        array = np.full(size, padding, np.int32)
        array[slots] = entries
        return array

    def finish(self) -> Packed:
        # A kernel may load one element past an empty array, and then ignores it.
        index, sources = (np.concatenate([*self._lists[v], np.full(_ALIGNMENT, -v, np.int32)]) for v in (False, True))
        return Packed(index, sources, self._numbers)


def _pointers(counts: np.ndarray) -> np.ndarray:
    return np.concatenate(([0], np.cumsum(counts, dtype=np.int64)))


def _balanced(work: np.ndarray, threads: int) -> np.ndarray:
    done = _pointers(work)
    return np.searchsorted(done, np.linspace(0, done[-1], threads + 1))


def _pack_dense(out: _Arrays, rows: Rows, extent: int) -> None:
    """The whole matrix, row by row from the first value. Its pattern is kept as CSR, for a tile that meets a NaN."""
    if not rows.count * extent:
        raise ResourceError("The dense format needs a row and a column.")
    out.prefix, pitch = "0.", round_up(extent, LINE)
    slots = rows.owners().astype(np.int64) * pitch + rows.cols[0]
    out.add("values", out.scattered(rows.count * pitch, slots, rows.positions, -1), is_values=True)
    out.note("pitch", pitch)
    out.add("starts", rows.starts)
    out.add("col0", rows.cols[0])


def _pack_chunks(out: _Arrays, plan: SparsePlan, rows: Rows, threads: int) -> None:
    """Entries stay in CSR order, cut into chunks that any thread can take."""
    nnz = len(rows.positions)
    if plan.format == "coo":
        starts = np.arange(0, nnz, plan.rows)
        ends = np.minimum(starts + plan.rows, nnz)
        out.add("rows", rows.owners())
    else:
        owner, starts, ends = _runs(rows, plan)
        counts = -((starts - ends) // plan.rows)
        run = np.repeat(np.arange(len(starts)), counts)
        starts = starts[run] + (np.arange(len(run)) - _pointers(counts)[run]) * plan.rows
        ends = np.minimum(starts + plan.rows, ends[run])
        out.add("rows", owner[run])
    out.note("tiles", len(starts))
    out.add("ranges", np.stack((starts, ends), 1).reshape(-1))
    out.add("bounds", _balanced(ends - starts + 1, threads))
    _add_entries(out, "", rows.cols, rows.positions)


def _pack_sampled_blocks(out: _Arrays, plan: SparsePlan, rows: Rows) -> None:
    """For each of an mma's sums, the position of its entry or -1. Padding points at row 0 and column 0."""
    order, height, width = rows.order(plan.sort), plan.rows, 8 * plan.repeat
    tile, row = np.divmod(np.argsort(order)[rows.owners()], height)
    keys, column = np.unique(tile << 31 | rows.cols[0], return_inverse=True)
    # An entry's repeats each take a copy of its column.
    firsts = np.flatnonzero(_firsts(column * height + row))
    repeat = np.arange(len(column)) - np.repeat(firsts, np.diff(firsts, append=len(column)))
    copies = np.ones(len(keys), np.int64)
    np.maximum.at(copies, column[repeat > 0], repeat[repeat > 0] + 1)
    keys, column = np.repeat(keys, copies), _pointers(copies)[column] + repeat
    counts = np.bincount(keys >> 31, minlength=ceil_div(rows.count, height))
    blocks = -(-counts // width)
    places = np.arange(len(keys)) + (width * _pointers(blocks) - _pointers(counts))[keys >> 31]
    block, col = np.divmod(places[column], width)
    fragment = (block * (height // 16) + row // 16) * plan.repeat + col // 8
    slots = (fragment * 4 + row % 16 // 8 * 2 + col % 2) * WARP + row % 8 * 4 + col % 8 // 2
    out.note("tiles", count := int(blocks.sum()))
    out.add("positions", out.scattered(count * height * width, slots, rows.positions, -1))
    out.add("col0", out.scattered(count * width, places, keys & _NO_COLUMN, 0))
    out.add("tile", np.repeat(np.arange(len(blocks)), blocks))
    out.add("rows", np.pad(order, (0, -len(order) % height)))
    out.add("values", np.arange(len(rows.positions)), is_values=True)


def _runs(rows: Rows, plan: SparsePlan) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, start and end of each run of entries: band by band, and within a band panel by panel."""
    order = rows.order(plan.sort)
    if not plan.panel:
        return order, rows.starts[order], rows.starts[order + 1]
    owners, panels = rows.owners(), rows.cols[0] // plan.panel
    starts = np.flatnonzero(_firsts(owners) | _firsts(panels))
    ends, owners, rank = np.append(starts, len(owners))[1:], owners[starts], np.argsort(order)
    turn = np.lexsort((rank[owners], panels[starts], rank[owners] // (BAND * plan.panel)))
    return owners[turn], starts[turn], ends[turn]


def _add_entries(out: _Arrays, prefix: str, cols: tuple[np.ndarray, ...], positions: np.ndarray) -> None:
    for axis, coords in enumerate(cols):
        out.add(f"{prefix}col{axis}", coords)
    out.add(f"{prefix}values", positions, is_values=True)


def _pack_part(out: _Arrays, product: SparseProduct, part: Part, rows: Rows, members: np.ndarray) -> np.ndarray:
    """Returns the slots of each tile."""
    plan, height = part.plan, part.plan.rows
    out.note("tiles", tiles := ceil_div(len(members), height))
    lengths = np.zeros(tiles * height, np.int64)
    lengths[: len(members)] = rows.lengths[members]
    starts = _pointers(lengths)
    cols, positions = rows.cols, rows.positions
    if part.listed:
        out.add("rows", np.concatenate((members, np.full(tiles * height - len(members), -1))))
        entries = entries_of(rows.starts[members], lengths[: len(members)])
        cols, positions = tuple(axis[entries] for axis in cols), positions[entries]
    if plan.format in ("csr", "dcsr"):
        out.add("starts", starts)
        _add_entries(out, "", cols, positions)
    elif plan.format != "empty":
        owner = np.repeat(np.arange(len(lengths)), lengths)
        listing = _Listing(tiles, height, owner // height, owner % height, cols, positions)
        if plan.format in ("ell", "sell"):
            return _pack_slots(out, plan, listing, lengths, np.arange(len(owner)) - starts[owner])
        if plan.format == "bcsr":
            return _pack_blocks(
                out,
                plan,
                listing,
                2 * mma_vector(product) if plan.tensor_cores else 1,
                product.extents[product.col_indices[0]],
            )
        _pack_lists(out, plan, listing)
    return np.diff(starts[::height])


@dataclass(frozen=True)
class _Listing:
    """A part's entries, row by row."""

    tiles: int
    height: int
    tile: np.ndarray
    row: np.ndarray
    """Within its tile."""
    cols: tuple[np.ndarray, ...]
    positions: np.ndarray

    def pointers(self, tile: np.ndarray) -> np.ndarray:
        return _pointers(np.bincount(tile, minlength=self.tiles))


def _firsts(keys: np.ndarray) -> np.ndarray:
    """Marks the first of each run of equal keys."""
    return np.diff(keys, prepend=-1) != 0


def _pack_lists(out: _Arrays, plan: SparsePlan, entries: _Listing) -> None:
    """COO lists a tile's entries. CSC and CSF first group them by their first column index."""
    order: np.ndarray | slice = slice(None)
    if plan.format == "coo":
        out.add("starts", entries.pointers(entries.tile))
    else:
        keys = entries.tile << 31 | entries.cols[0]
        order = np.argsort(keys, kind="stable")
        firsts = np.flatnonzero(_firsts(keys := keys[order]))
        out.add("starts", entries.pointers(keys[firsts] >> 31))
        out.add("fiber", entries.cols[0][order][firsts])
        out.add("fiber_starts", np.append(firsts, len(keys)))
    if entries.height > 1:
        out.add("row", entries.row[order])
    _add_entries(out, "", tuple(axis[order] for axis in entries.cols[plan.format != "coo" :]), entries.positions[order])


def _pack_slots(out: _Arrays, plan: SparsePlan, entries: _Listing, lengths: np.ndarray, rank: np.ndarray) -> np.ndarray:
    """A slot holds the next entry of each of a tile's rows. Padding points at column 0."""
    widths = lengths.reshape(-1, entries.height).max(1)
    if plan.format == "ell":
        out.note("width", width := int(widths.max(initial=0)))
        widths[:] = width
    starts = _pointers(widths)
    size, slots = int(starts[-1]) * entries.height, (starts[entries.tile] + rank) * entries.height + entries.row
    cols = tuple(out.scattered(size, slots, axis, 0) for axis in entries.cols)
    _add_entries(out, "", cols, out.scattered(size, slots, entries.positions, -1))
    if plan.format == "sell":
        out.add("starts", starts)
    out.add("lengths", lengths)
    return widths * entries.height


def _pack_blocks(out: _Arrays, plan: SparsePlan, entries: _Listing, group: int, extent: int) -> np.ndarray:
    """Blocks are column-major. Tensor cores take `group` of them at once, in the order of their fragments."""
    height, (col,) = entries.height, entries.cols
    first = col - entries.row if plan.skew else col // plan.cols
    if plan.skew:  # a diagonal that would cross an edge gets the one key that no column has
        first = np.where((first < 0) | (first + height > extent), _NO_COLUMN, first)
    keys = entries.tile << 31 | first
    order = np.argsort(keys, kind="stable")
    firsts = _firsts(keys[order])
    block = np.empty(len(keys), np.int64)
    block[order] = np.cumsum(firsts) - 1
    kept_blocks = 100 * np.bincount(block) >= plan.fill * height * plan.cols
    blocks = keys[order][firsts]
    kept_blocks &= blocks & _NO_COLUMN != _NO_COLUMN
    kept, blocks = kept_blocks[block], blocks[kept_blocks]
    tight = entries.pointers(blocks >> 31)
    starts = _pointers(-(-np.diff(tight) // group) * group)
    place = np.arange(len(blocks)) + (starts - tight)[blocks >> 31]
    column = place[(np.cumsum(kept_blocks) - 1)[block[kept]]] * plan.cols + col[kept] % plan.cols
    columns, row = int(starts[-1]) * plan.cols, entries.row[kept]
    slots = fragment_slot(column, row, height, group) if group > 1 else column * height + row
    out.add("values", out.scattered(columns * height, slots, entries.positions[kept], -1), is_values=True)
    out.add("starts", starts)
    out.add("col0", out.scattered(int(starts[-1]), place, blocks & _NO_COLUMN, 0))
    words = ceil_div(height, 32)
    valid = np.bincount(column * words + row // 32, 1 << row % 32, columns * words)
    out.add("valid", valid.astype(np.uint32).view(np.int32))
    work = np.diff(starts) * plan.cols * height
    if plan.fill:
        rest = np.bincount((entries.tile * height + entries.row)[~kept], minlength=entries.tiles * height)
        out.add("rest_starts", _pointers(rest))
        out.add("rest_tiles", _pointers(rest)[::height])
        _add_entries(out, "rest_", (col[~kept],), entries.positions[~kept])
        work += 2 * rest.reshape(-1, height).sum(1)
    return work


def fragment_slot(column: Any, row: Any, height: int, group: int) -> Any:
    """Where a value is, such that each lane's 16 bytes are its registers of an mma's left operand.

    It takes NumPy arrays or TensorIR expressions. A lane has `group / 4` neighbouring columns.
    """
    per_lane, per_register = group // 4, group // 8
    lane, mine = row % 8 * 4 + column % group // per_lane, column % per_lane
    register = mine // per_register * 2 + row % 16 // 8
    fragment = column // group * (height // 16) + row // 16
    return ((fragment * 32 + lane) * 4 + register) * per_register + mine % per_register
