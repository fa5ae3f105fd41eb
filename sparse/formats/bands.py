"""Cuts the rows into bands, for each of which a CTA holds the most used rows of the dense operand in shared memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .arrays import pointers, run_starts
from .ordering import BY_COMMUNITIES, entries_of
from .pattern import Rows

_ROW_WORK = 8  # entries that take as long as starting and storing a row


class Band(NamedTuple):
    entries: np.ndarray
    held: np.ndarray
    """The columns that are worth a place."""
    slots: np.ndarray
    """For each entry, its column's place among those, or -1."""


def band_starts(rows: Rows, sort: int, count: int, room: int) -> np.ndarray:
    """Where each band starts in this order, and the last ends. None has much more than a share of 1 in `count`.

    Small communities share a band while they have no more than `room` nodes, and a large one is cut into equal bands.
    """
    order = rows.order(sort)
    work = pointers(rows.lengths[order] + _ROW_WORK)
    labels = rows.communities[0][order] if sort == BY_COMMUNITIES and rows.communities else np.zeros_like(order)
    edges, share, starts = np.append(np.flatnonzero(run_starts(labels)), rows.count), work[-1] / count, [0]
    while (start := starts[-1]) < rows.count:
        reach = min(start + room, np.searchsorted(work, work[start] + share, "right") - 1)
        end = edges[max(np.searchsorted(edges, reach, "right") - 1, np.searchsorted(edges, start, "right"))]
        cuts = np.linspace(work[start], work[end], 1 + int(np.ceil((work[end] - work[start]) / share)))[1:-1]
        starts += np.unique([*np.searchsorted(work, cuts), end]).tolist()
    return np.array(starts)


def bands_of(rows: Rows, sort: int, ranges: np.ndarray, room: int) -> Iterator[Band]:
    """For each start and end in this order. A column that a band uses once is not held."""
    order, (cols,) = rows.order(sort), rows.cols
    places = np.full(int(cols.max(initial=0)) + 1, -1, np.int32)
    for start, end in ranges:
        entries = entries_of(rows.starts[order[start:end]], rows.lengths[order[start:end]])
        used, counts = np.unique(own := cols[entries], return_counts=True)
        held = np.sort(used[np.argsort(-counts, kind="stable")[: min(room, np.count_nonzero(counts > 1))]])
        places[held] = np.arange(len(held))
        yield Band(entries, held, places[own])
        places[held] = -1
