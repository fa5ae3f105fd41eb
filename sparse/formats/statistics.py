"""What a pattern would look like in each format, estimated without converting it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tvm_dsm.errors import ScheduleError

from .bands import band_starts, bands_of
from .ordering import entries_of
from .pattern import Rows

BAND_ROWS = 192  # a multiple of every tile's height
_SAMPLE = 40_000  # entries
_BANDS = 8  # of a staged plan, in a sample
_PIXELS = 8
_PIXEL_SIZES = (1, 16)

Answers = dict[str, list[float]]


class Load(NamedTuple):
    """The work of one part of a format."""

    tiles: float
    slots: float
    """Stored values, with the padding."""
    gathers: float
    """Rows of the dense operand that are loaded."""
    longest: float
    """The gathers of the longest tile."""


class Statistics:
    """It keeps each answer that it gives. Those can stand in for the pattern, for the plans that were asked about."""

    def __init__(self, source: Rows | Answers) -> None:
        self.answers: Answers = source if isinstance(source, dict) else {}
        self._survey = None if isinstance(source, dict) else _Survey(source)
        self._ask: Callable[..., list[float]] = functools.cache(self._answer)
        self.rows, self.entries, self.longest, self.used_cols = map(int, self._ask("counts"))

    @property
    def variation(self) -> float:
        """The standard deviation of the rows' lengths, over their mean."""
        return self._ask("spread")[0]

    def between(self, shortest: int, longest: int | None) -> Load:
        """The rows with these lengths, as CSR."""
        return Load(*self._ask("between", min(shortest, self.longest + 1), self._bounded(longest)))

    def slices(self, height: int, longest: int | None, sort: int, is_fixed: bool) -> Load:
        tiles, slots, widest = self._ask("slices", height, self._bounded(longest), sort)
        slots = height * widest * tiles if is_fixed else slots
        return Load(tiles, slots, slots, height * widest)

    def blocks(self, height: int, width: int = 1, fill: int = 0, skew: int = 0, sort: int = 0) -> list[float]:
        """Block columns for each entry, and the share of the entries that are left over."""
        return self._ask("blocks", height, width, fill, skew, sort)

    def bands(self, sort: int, count: int, room: int) -> list[float]:
        """How many there are, the share of the entries whose columns are held, and the columns held for each entry."""
        return self._ask("bands", sort, count, room)

    def heaviest(self, height: int, sort: int) -> float:
        """The most entries in a tile."""
        return self._ask("heaviest", height, sort)[0]

    def summary(self) -> dict[str, float]:
        mean = self.entries / max(1, self.rows)
        sizes = {"rows": self.rows, "entries": self.entries, "used_cols": self.used_cols, "longest": self.longest}
        spread = dict(zip(("variation", "empty", "tenth", "median", "ninetieth"), self._ask("spread"), strict=True))
        reuse = {f"reuse{height}": self.blocks(height)[0] for height in (4, 16, BAND_ROWS)}
        return sizes | spread | reuse | {"mean": mean, "runs": self.blocks(1, 8)[0]}

    def images(self) -> np.ndarray:
        """Density images, from 0 to 1: the mean window round an entry at two scales, and the whole matrix."""
        return np.array(self._ask("images"))

    def _bounded(self, longest: int | None) -> int:
        return self.longest if longest is None else min(longest, self.longest)

    def _answer(self, question: str, *about: int) -> list[float]:
        key = " ".join(map(str, (question, *about)))
        if key not in self.answers:
            if self._survey is None:
                raise ScheduleError(f"The stored statistics do not have {key!r}.")
            values = getattr(self._survey, question)(*about)
            self.answers[key] = [int(v) if v == int(v) else float(f"{v:.3g}") for v in values]
        return self.answers[key]


class _Survey:
    """Lengths are exact. Whatever depends on the columns comes from a sample of bands."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._sorted = rows, np.sort(rows.lengths)
        self._cols = rows.cols[0] if rows.cols else np.zeros_like(rows.positions)
        self._totals = np.concatenate(([0], np.cumsum(self._sorted)))
        self._sample, self._block_sizes = functools.cache(self._take_sample), functools.cache(self._count_blocks)

    def counts(self) -> tuple[int, ...]:
        cols = self._cols
        used = np.count_nonzero(np.bincount(cols)) if cols.max(initial=0) // 4 < len(cols) else len(np.unique(cols))
        return self._rows.count, len(cols), self._sorted.max(initial=0), int(used)

    def spread(self) -> tuple[float, ...]:
        lengths = self._sorted if len(self._cols) else np.ones(1)
        return lengths.std() / lengths.mean(), (lengths == 0).mean(), *np.quantile(lengths, (0.1, 0.5, 0.9))

    def between(self, shortest: int, longest: int) -> tuple[int, ...]:
        first, last = np.searchsorted(self._sorted, (shortest, longest + 1))
        entries = self._totals[last] - self._totals[first]
        return last - first, entries, entries, self._sorted[last - 1] if last > first else 0

    def slices(self, height: int, longest: int, sort: int) -> tuple[int, ...]:
        lengths = self._rows.lengths[self._rows.order(sort)]
        widths = _per_tile(np.maximum, lengths[lengths <= longest], height)
        return len(widths), height * widths.sum(), widths.max(initial=0)

    def bands(self, sort: int, count: int, room: int) -> tuple[float, ...]:
        starts = band_starts(self._rows, sort, count, room)
        ranges = np.c_[starts[:-1], starts[1:]][(len(starts) - 1) * np.arange(1, 2 * _BANDS, 2) // (2 * _BANDS)]
        counts = [(len(x.entries), (x.slots >= 0).sum(), len(x.held)) for x in bands_of(self._rows, sort, ranges, room)]
        entries, near, held = np.sum(counts, 0)
        return len(starts) - 1, near / max(1, entries), held / max(1, entries)

    def heaviest(self, height: int, sort: int) -> tuple[int]:
        return (_per_tile(np.add, self._rows.lengths[self._rows.order(sort)], height).max(initial=0),)

    def blocks(self, height: int, width: int, fill: int, skew: int, sort: int) -> tuple[float, float]:
        sizes, weights = self._block_sizes(height, width, skew, sort)
        kept = 100 * sizes >= fill * height * width
        return width * weights[kept].sum(), (weights * sizes)[~kept].sum()

    def images(self) -> np.ndarray:
        row, col, _ = self._sample(0)
        images = [_mean_window(row // size, col // size) for size in _PIXEL_SIZES]
        step = 1 + len(self._cols) // _SAMPLE
        owners = np.searchsorted(self._rows.starts, np.arange(0, len(self._cols), step), "right")
        whole = np.histogram2d(owners, self._cols[::step], _PIXELS)[0].reshape(-1)
        return np.concatenate([*images, np.sqrt(whole / max(1, whole.max()))]).round(2)

    def _take_sample(self, sort: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows, columns and weights. Bands are taken at even steps through the entries, and the weights add up to 1."""
        rows, entries, order = self._rows, len(self._cols), self._rows.order(sort)
        sizes = _per_tile(np.add, rows.lengths[order], BAND_ROWS)
        picks = min(entries, max(6, _SAMPLE * len(sizes) // max(1, entries)))
        at = (np.arange(picks) + 0.5) * entries / max(1, picks)
        hits = np.bincount(np.searchsorted(np.cumsum(sizes), at), minlength=len(sizes))
        shares = hits / max(1, picks) if entries > _SAMPLE else sizes / max(1, entries)
        places = np.flatnonzero(np.repeat(shares > 0, BAND_ROWS)[: rows.count])
        lengths = rows.lengths[order[places]]
        row, col = np.repeat(places, lengths), self._cols[entries_of(rows.starts[order[places]], lengths)]
        return row, col.astype(np.int64), shares / np.maximum(1, sizes)

    def _count_blocks(self, height: int, width: int, skew: int, sort: int) -> tuple[np.ndarray, np.ndarray]:
        row, col, weights = self._sample(sort)
        keys, sizes = np.unique(row // height << 32 | col // width + skew * (height - row % height), return_counts=True)
        per_size = np.bincount(sizes, weights[(keys >> 32) * height // BAND_ROWS])
        return np.arange(len(per_size)), per_size


def _per_tile(operation: Any, lengths: np.ndarray, height: int) -> np.ndarray:
    return operation.reduceat(lengths, np.arange(0, len(lengths), height)) if len(lengths) else lengths


def _mean_window(row: np.ndarray, col: np.ndarray) -> np.ndarray:
    """For each offset, the share of the filled pixels that have another one there."""
    filled = np.unique(row << 32 | col)
    if not len(filled):
        return np.zeros(_PIXELS**2)
    down, right = np.divmod(np.arange(_PIXELS**2), _PIXELS)
    wanted = filled[:: math.ceil(len(filled) / 400), None] + (down << 32) + right - _PIXELS // 2
    return (filled[np.searchsorted(filled, wanted).clip(max=len(filled) - 1)] == wanted).mean(0)
