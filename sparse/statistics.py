"""What a pattern would look like in each format, estimated without converting it."""

import functools
from dataclasses import dataclass

import numpy as np

from .matrix import Rows
from .plan import MAX_TILE_ROWS

_SAMPLE = 150_000  # entries


@dataclass(frozen=True)
class Load:
    """The work of one part of a format."""

    tiles: float
    slots: float
    """Stored values, with the padding."""
    gathers: float
    """Rows of the dense operand that are loaded."""
    longest: float
    """The gathers of the longest tile."""


class Statistics:
    def __init__(self, rows: Rows) -> None:
        self.rows, self.entries, self._lengths = rows.count, len(rows.positions), rows.lengths
        self._sorted = np.sort(rows.lengths)
        self._totals = np.concatenate(([0], np.cumsum(self._sorted)))
        self.longest = int(self._sorted[-1]) if rows.count else 0
        # Whole tiles, so that their blocks are counted right.
        owner = np.repeat(np.arange(rows.count, dtype=np.int32), rows.lengths)
        chosen = np.random.default_rng(0).random(rows.count // MAX_TILE_ROWS + 1) * self.entries < _SAMPLE
        chosen[owner[:1] // MAX_TILE_ROWS] = True
        sampled = chosen[owner // MAX_TILE_ROWS]
        self._row = owner[sampled].astype(np.int64)
        self._col = rows.cols[0][sampled] if rows.cols else np.zeros_like(self._row)
        self.between = functools.cache(self._between)
        self.slices = functools.cache(self._slices)
        self.blocks = functools.cache(self._blocks)

    def _between(self, shortest: int, longest: int | None) -> Load:
        """The rows with these lengths, as CSR."""
        first, last = np.searchsorted(self._sorted, (shortest, self.longest + 1 if longest is None else longest + 1))
        entries = float(self._totals[last] - self._totals[first])
        return Load(float(last - first), entries, entries, float(self._sorted[last - 1]) if last > first else 0.0)

    def _slices(self, height: int, longest: int | None, is_sorted: bool, is_fixed: bool) -> Load:
        lengths = self._sorted[::-1] if is_sorted else self._lengths
        lengths = lengths if longest is None else lengths[lengths <= longest]
        widths = np.maximum.reduceat(lengths, np.arange(0, len(lengths), height)) if len(lengths) else np.zeros(1)
        slots = float(height * (widths.max() * len(widths) if is_fixed else widths.sum()))
        return Load(len(widths), slots, slots, float(height * widths.max()))

    def _blocks(self, height: int, width: int, fill: int, skew: int = 0) -> tuple[float, float]:
        """Block columns for each entry, and the share of the entries that are left over."""
        _, counts = np.unique(
            self._row // height << 32 | self._col // width + skew * (height - self._row % height), return_counts=True
        )
        kept, entries = 100 * counts >= fill * height * width, max(1, len(self._row))
        return width * int(kept.sum()) / entries, int(counts[~kept].sum()) / entries
