"""Converts a pattern to a plan's format, with whole-array operations."""

from dataclasses import replace
from typing import Any

import numpy as np

from tvm_dsm.ir.arithmetic import ceil_div

from ..notation.product import SparseProduct
from .arrays import SMALL, Listing, Packed, Packer, pointers, run_starts
from .bands import band_starts, bands_of
from .ordering import BY_LENGTH, by_local_length, entries_of
from .pattern import MAX_ENTRIES, Rows
from .plan import WARP, Part, SparsePlan, held_rows, parts

MAX_PADDING = 16
"""A format may store this many slots for each entry, or `SMALL` slots if that is more."""
_DENSE_FACTOR, _DENSE_SLOTS = 4, 1 << 26  # the dense format has no indices to read, and so pays at more padding
BAND = 16
"""A band has this many rows for each column of a panel, so that they fit in the next level of cache."""
_LOCAL_PADDING = 1.25
ROW_COST = 3  # writing a row takes about as long as this many entries


def slot_limit(plan: SparsePlan, entries: int, padding: int = MAX_PADDING) -> int:
    dense = min(_DENSE_SLOTS, _DENSE_FACTOR * padding * entries) if plan.is_dense else 0
    return min(MAX_ENTRIES - SMALL, max(SMALL, padding * entries, dense))


def format_of(plan: SparsePlan, on_gpu: bool) -> SparsePlan:
    """The plan without the decisions that packing ignores, so that candidates can share one conversion."""
    if plan.is_dense:
        return SparsePlan("dense")
    if plan.is_staged:
        return replace(plan, unroll=1)
    plan = replace(
        plan,
        repeat=plan.repeat if plan.tensor_cores and plan.lanes == WARP else 1,
        tensor_cores=plan.tensor_cores if plan.level.has_blocks else 0,
        unroll=1,
        stream=0,
        prefetch=0,
        strips_outside=0,
        vector=1,
    )
    return (
        replace(plan, threads=1, lanes=WARP if plan.tensor_cores else 1, sharers=1, cluster=1)
        if on_gpu and not plan.bucket
        else plan
    )


def pack(product: SparseProduct, plan: SparsePlan, rows: Rows, on_gpu: bool, padding: int = MAX_PADDING) -> Packed:
    """Raises ResourceError, before it allocates them, if the slots would pass `slot_limit`."""
    out = Packer(slot_limit(plan, len(rows.positions), padding))
    if product.reduction is None:
        if plan.level.has_blocks:
            _pack_sampled_blocks(out, plan, rows)
        else:
            _pack_chunks(out, plan, rows, max(1, plan.shares) if on_gpu else plan.threads)
            if product.scatters:
                out.add("positions", rows.positions)
        return out.finish()
    if product.reduction.op != "sum":
        out.add("entries", rows.lengths)
    shortest, order = 0, rows.order(plan.sort)
    if plan.is_staged:
        order, band_of, with_places = _pack_bands(out, product, plan, rows)
    for number, part in enumerate(parts(plan, on_gpu)):
        out.prefix = f"{number}."
        fits = (rows.lengths >= shortest) & (part.longest is None or rows.lengths <= part.longest)
        members = order[fits[order]]
        if not on_gpu and plan.sort == BY_LENGTH and not product.lane_index:
            members = _by_threads(members, rows.lengths, part.plan)
        work = _pack_part(out, product, part, with_places if part.plan.is_staged else rows, members)
        if part.plan.is_staged:
            out.add("bands", pointers(np.bincount(band_of[members], minlength=band_of.max(initial=0) + 1)))
        if not on_gpu:
            out.add("bounds", _balanced(work + ROW_COST * part.plan.rows, plan.threads))
        shortest = (part.longest or 0) + 1
    return out.finish()


def _pack_bands(out: Packer, product: SparseProduct, plan: SparsePlan, rows: Rows) -> tuple[Any, ...]:
    """Gives the order of the rows, each row's band, and the rows with each entry's place as a further column."""
    order, room = rows.order(plan.sort), held_rows(product, plan)
    starts, places = band_starts(rows, plan.sort, plan.bands, room), np.empty(len(rows.positions), np.int32)
    held = [np.zeros(0, np.int32)]
    for band in bands_of(rows, plan.sort, np.c_[starts[:-1], starts[1:]], room):
        places[band.entries] = band.slots
        held.append(band.held)
    out.note("bands", len(starts) - 1)
    out.add("held_starts", np.cumsum(list(map(len, held))))
    out.add("held", np.concatenate(held))
    band_of = np.empty_like(order)
    band_of[order] = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    with_places = Rows(rows.starts, (*rows.cols, places), rows.positions)
    return by_local_length(order, rows.lengths, band_of[order]), band_of, with_places


def _by_threads(members: np.ndarray, lengths: np.ndarray, plan: SparsePlan) -> np.ndarray:
    """Sorts each thread's own rows, so that no two write to one cache line, unless that pads much more."""
    natural = np.sort(members)
    shares = np.split(natural, _balanced(lengths[natural] + ROW_COST, plan.threads)[1:-1])
    ordered = [own[np.argsort(-lengths[own], kind="stable")] for own in shares]
    local = np.concatenate([own[:: -1 if i % 2 else 1] for i, own in enumerate(ordered)])  # so that like meets like
    slots = [np.pad(lengths[x], (0, -len(x) % plan.rows)).reshape(-1, plan.rows).max(1).sum() for x in (local, members)]
    return local if slots[0] <= _LOCAL_PADDING * slots[1] else members


def _balanced(work: np.ndarray, threads: int) -> np.ndarray:
    done = pointers(work)
    return np.searchsorted(done, np.linspace(0, done[-1], threads + 1))


def _pack_chunks(out: Packer, plan: SparsePlan, rows: Rows, threads: int) -> None:
    """Entries stay in CSR order, cut into chunks that any thread can take."""
    nnz = len(rows.positions)
    if plan.level.lists_rows:
        starts = np.arange(0, nnz, plan.rows)
        ends = np.minimum(starts + plan.rows, nnz)
        out.add("rows", rows.owners())
    else:
        owner, starts, ends = _runs(rows, plan)
        counts = -((starts - ends) // plan.rows)
        run = np.repeat(np.arange(len(starts)), counts)
        starts = starts[run] + (np.arange(len(run)) - pointers(counts)[run]) * plan.rows
        ends = np.minimum(starts + plan.rows, ends[run])
        out.add("rows", owner[run])
    out.note("tiles", len(starts))
    out.note("last", nnz - 1)
    out.add("ranges", np.stack((starts, ends), 1).reshape(-1))
    out.add("bounds", _balanced(ends - starts + 1, threads))
    out.add_entries(rows.cols, rows.positions)


def _pack_sampled_blocks(out: Packer, plan: SparsePlan, rows: Rows) -> None:
    """For each of an mma's sums, the position of its entry or -1. Padding points at row 0 and column 0."""
    order, height, width = rows.order(plan.sort), plan.rows, 8 * plan.repeat
    tile, row = np.divmod(np.argsort(order)[rows.owners()], height)
    keys, column = np.unique(tile << 31 | rows.cols[0], return_inverse=True)
    # An entry's repeats each take a copy of its column.
    firsts = np.flatnonzero(run_starts(column * height + row))
    repeat = np.arange(len(column)) - np.repeat(firsts, np.diff(firsts, append=len(column)))
    copies = np.ones(len(keys), np.int64)
    np.maximum.at(copies, column[repeat > 0], repeat[repeat > 0] + 1)
    keys, column = np.repeat(keys, copies), pointers(copies)[column] + repeat
    counts = np.bincount(keys >> 31, minlength=ceil_div(rows.count, height))
    blocks = -(-counts // width)
    places = np.arange(len(keys)) + (width * pointers(blocks) - pointers(counts))[keys >> 31]
    block, col = np.divmod(places[column], width)
    fragment = (block * (height // 16) + row // 16) * plan.repeat + col // 8
    slots = (fragment * 4 + row % 16 // 8 * 2 + col % 2) * WARP + row % 8 * 4 + col % 8 // 2
    out.note("tiles", count := int(blocks.sum()))
    out.add("positions", out.scattered(count * height * width, slots, rows.positions, -1))
    out.add("col0", out.scattered(count * width, places, keys & MAX_ENTRIES, 0))
    out.add("tile", np.repeat(np.arange(len(blocks)), blocks))
    out.add("rows", np.pad(order, (0, -len(order) % height)))
    out.add("values", np.arange(len(rows.positions)), is_values=True)


def _runs(rows: Rows, plan: SparsePlan) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, start and end of each run of entries: band by band, and within a band panel by panel."""
    order = rows.order(plan.sort)
    if not plan.panel:
        return order, rows.starts[order], rows.starts[order + 1]
    owners, panels = rows.owners(), rows.cols[0] // plan.panel
    starts = np.flatnonzero(run_starts(owners) | run_starts(panels))
    ends, owners, rank = np.append(starts, len(owners))[1:], owners[starts], np.argsort(order)
    turn = np.lexsort((rank[owners], panels[starts], rank[owners] // (BAND * plan.panel)))
    return owners[turn], starts[turn], ends[turn]


def _pack_part(out: Packer, product: SparseProduct, part: Part, rows: Rows, members: np.ndarray) -> np.ndarray:
    """Returns the slots of each tile."""
    height, cols, positions = part.plan.rows, rows.cols, rows.positions
    out.note("tiles", ceil_div(len(members), height))
    spare, lengths = (0, -len(members) % height), rows.lengths[members]
    if part.listed:
        out.add("rows", np.pad(members, spare, constant_values=-1))
        entries = entries_of(rows.starts[members], lengths)
        cols, positions = tuple(axis[entries] for axis in cols), positions[entries]
    return part.plan.level.pack(out, product, part.plan, Listing(height, np.pad(lengths, spare), cols, positions))
