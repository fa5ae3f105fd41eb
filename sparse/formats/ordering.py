"""The orders that a format can put its rows in."""

import numpy as np

from .communities import communities

NATURAL, BY_LENGTH, BY_COLUMNS, BY_COMMUNITIES = range(4)
_MIXERS = (0x85EBCA6B, 0x9E3779B1)  # odd, so that each permutes the 32-bit numbers


def row_order(starts: np.ndarray, cols: np.ndarray, sort: int) -> np.ndarray:
    """BY_COLUMNS makes neighbours of rows that share their busiest column, and then their least hashed ones.

    BY_COMMUNITIES does so within each community of the graph whose nodes are both the rows and the columns.
    """
    lengths = np.diff(starts)
    if sort == BY_LENGTH:
        return np.argsort(-lengths, kind="stable")
    if sort == NATURAL or not len(cols):
        return np.arange(len(lengths))
    # `with_matrix` may bring a matrix that is not square.
    groups = communities(starts, cols % len(lengths)) if sort == BY_COMMUNITIES else []
    if cols.max() // 4 > len(cols):  # so that counting takes no more memory than the entries
        cols = np.unique(cols, return_inverse=True)[1]
    ranks = 1 + np.argsort(np.argsort(-np.bincount(cols), kind="stable")).astype(np.uint32)[cols]
    filled = np.flatnonzero(lengths)
    keys = [np.minimum.reduceat(ranks * np.uint32(mixer), starts[filled]) for mixer in (*_MIXERS, 1)]
    keys += [each[filled] for each in groups]
    return np.concatenate((filled[np.lexsort(keys)], np.flatnonzero(lengths == 0)))


def entries_of(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers in these ranges, end to end."""
    entries = np.repeat((starts - (np.cumsum(lengths) - lengths)).astype(np.int32), lengths)
    entries += np.arange(len(entries), dtype=np.int32)
    return entries
