"""The symbolic phase of a product of sparse operands: which of their entries meet, and where."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_dsm.errors import ResourceError

from .pattern import Pattern

MAX_MEETINGS = 2**27

Factor = tuple[Pattern, tuple[str, ...]]
"""With the index of each axis."""


@dataclass(frozen=True)
class Meetings:
    """One for each product of entries, in the order of the first factor's, and then the second's."""

    entries: list[np.ndarray]
    """Its entry of each factor."""
    coords: dict[str, np.ndarray]


def join(factors: Sequence[Factor], extents: Mapping[str, int]) -> Meetings:
    """Each factor is counted before anything is allocated for it."""
    (first, indices), *others = factors
    entries, coords = [np.arange(first.nnz, dtype=np.int32)], dict(zip(indices, first.coords, strict=True))
    for pattern, indices in others:
        own, shared = dict(zip(indices, pattern.coords, strict=True)), [each for each in indices if each in coords]
        left, right = keys(coords, shared, extents), keys(own, shared, extents)
        order = np.argsort(right, kind="stable").astype(np.int32)
        starts, ends = (np.searchsorted(right[order], left, side) for side in ("left", "right"))
        counts = ends - starts
        if (total := int(counts.sum())) > MAX_MEETINGS:
            raise ResourceError(f"The sparse operands have {total:,} products of entries, and the limit is 2**27.")
        theirs = order[np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(total)]
        entries = [*(np.repeat(each, counts) for each in entries), theirs]
        coords = {i: np.repeat(coords[i], counts) if i in coords else own[i][theirs] for i in coords | own}
    return Meetings(entries, coords)


def union(
    terms: Sequence[Meetings], indices: Sequence[str], extents: Mapping[str, int]
) -> tuple[Pattern, list[np.ndarray]]:
    """The canonical pattern of their sum, and for each term the entry that each of its meetings adds to."""
    own, shape = [keys(each.coords, indices, extents) for each in terms], tuple(extents[index] for index in indices)
    distinct, places = np.unique(np.concatenate(own), return_inverse=True)
    coords = tuple(axis.astype(np.int32) for axis in np.unravel_index(distinct, [max(1, each) for each in shape]))
    return Pattern(shape, coords), np.split(places.astype(np.int32), np.cumsum([len(each) for each in own[:-1]]))


def keys(coords: Mapping[str, np.ndarray], indices: Sequence[str], extents: Mapping[str, int]) -> np.ndarray:
    if math.prod(extents[index] for index in indices) >= 2**63:
        raise ResourceError(f"The indices {', '.join(indices)} may together have fewer than 2**63 values.")
    key = np.zeros(len(next(iter(coords.values()))), np.int64)
    for index in indices:
        key = key * extents[index] + coords[index]
    return key
