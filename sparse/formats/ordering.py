"""The orders that a format can put its rows in."""

from collections.abc import Sequence

import numpy as np

NATURAL, BY_LENGTH, BY_COLUMNS, BY_COMMUNITIES, BY_LOCAL_LENGTH = range(5)
_WINDOW = 1024  # rows
_MIXERS = (0x85EBCA6B, 0x9E3779B1)  # odd, so that each permutes the 32-bit numbers


def row_order(starts: np.ndarray, cols: np.ndarray, sort: int, groups: Sequence[np.ndarray] = ()) -> np.ndarray:
    """BY_COLUMNS makes neighbours of rows that share their busiest column, and then their least hashed ones.

    BY_COMMUNITIES does so within each of the `groups`, which have a label for each row.
    """
    lengths = np.diff(starts)
    if sort == BY_LENGTH:
        return np.argsort(-lengths, kind="stable")
    if sort == NATURAL or not len(cols):
        return np.arange(len(lengths))
    if cols.max() // 4 > len(cols):  # so that counting takes no more memory than the entries
        cols = np.unique(cols, return_inverse=True)[1]
    ranks = 1 + np.argsort(np.argsort(-np.bincount(cols), kind="stable")).astype(np.uint32)[cols]
    filled = np.flatnonzero(lengths)
    keys = [np.minimum.reduceat(ranks * np.uint32(mixer), starts[filled]) for mixer in (*_MIXERS, 1)]
    keys += [each[filled] for each in groups]
    return np.concatenate((filled[np.lexsort(keys)], np.flatnonzero(lengths == 0)))


def by_local_length(order: np.ndarray, lengths: np.ndarray, windows: np.ndarray | None = None) -> np.ndarray:
    """The longest first within each window of this order, so that the rows of a warp end together."""
    return order[np.lexsort((-lengths[order], np.arange(len(order)) // _WINDOW if windows is None else windows))]


def entries_of(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers in these ranges, end to end."""
    entries = np.repeat((starts - (np.cumsum(lengths) - lengths)).astype(np.int32), lengths)
    entries += np.arange(len(entries), dtype=np.int32)
    return entries
