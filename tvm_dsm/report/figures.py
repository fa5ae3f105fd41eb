"""Small figures in SVG and HTML. Every text that they are given is escaped."""

import itertools
import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

_WIDTH, _HEIGHT, _MARGIN = 560, 220, 52
_CELLS, _CELL = 64, 4
_MOST_TILES = 2048


def text(tag: str, text: object) -> str:
    return f"<{tag}>{escape(str(text))}</{tag}>"


def bars(rows: Mapping[str, Sequence[float]], legend: Sequence[str], unit: str) -> str:
    """Each row has a value for each name of the legend, all to one scale."""
    most, lines = max(max(values) for values in rows.values()) or 1, []
    for name, values in rows.items():
        for i, (series, value) in enumerate(zip(legend, values, strict=True)):
            bar = f'<span class="bar series{i}" style="width:{260 * value / most:.1f}px"></span>'
            cells = f"<td>{escape(series)}</td><td>{bar} {value:.3g} {escape(unit)}</td>"
            lines.append(f"<tr><th>{'' if i else escape(name)}</th>{cells}</tr>")
    return f"<table>{''.join(lines)}</table>"


class Share(NamedTuple):
    name: str
    time_us: float | None
    how: str
    """How the time was found."""


def shares(parts: Sequence[Share]) -> str:
    total, lines = sum(time_us or 0 for _, time_us, _ in parts) or 1, []
    for name, time_us, how in parts:
        share = (time_us or 0) / total
        bar = f'<span class="bar series{int(how != "measured")}" style="width:{120 * share:.1f}px"></span>'
        figure = "not timed" if time_us is None else f"{bar} {share:.0%}: {time_us:.1f} us, {escape(how)}"
        lines.append(f'<tr><td class="part">{escape(name)}</td><td>{figure}</td></tr>')
    return f"<table>{''.join(lines)}</table>"


def tiling(rows: int, cols: int, tile: tuple[int, int], cluster: tuple[int, int]) -> str:
    """An output cut into tiles, with those of the first cluster marked. A large one shows only its corner."""
    across = min(math.ceil(cols / tile[1]), 128)
    down = min(math.ceil(rows / tile[0]), _MOST_TILES // across, 16)
    width, height = min(48, _WIDTH / across), min(32, 160 / down)
    shapes = [
        f'<rect class="{"mine" if i < cluster[0] and j < cluster[1] else "tile"}" x="{j * width:.1f}" '
        f'y="{i * height:.1f}" width="{width:.1f}" height="{height:.1f}"/>'
        for i, j in itertools.product(range(down), range(across))
    ]
    return _svg(across * width, down * height, shapes, "The output's tiles")


def pattern(shape: Sequence[int], coords: Sequence[np.ndarray]) -> str:
    """The density over the first axis and the last."""
    cells = [max(1, min(_CELLS, shape[axis])) for axis in (0, -1)]
    at = [coords[axis].astype(np.int64) * cells[axis] // max(1, shape[axis]) for axis in (0, -1)]
    counts = np.bincount(at[0] * cells[1] + at[1], minlength=cells[0] * cells[1]).reshape(cells)
    shades, side = np.log1p(counts) / (np.log1p(counts.max()) or 1), _CELLS * _CELL // max(cells)
    shapes = [f'<rect class="tile" width="{cells[1] * side}" height="{cells[0] * side}"/>'] + [
        f'<rect class="series0" x="{j * side}" y="{i * side}" width="{side}" height="{side}" '
        f'opacity="{shades[i, j]:.2f}"/>'
        for i, j in np.argwhere(counts)
    ]
    return _svg(cells[1] * side, cells[0] * side, shapes, "The density of the pattern")


def convergence(times_us: Sequence[float | None]) -> str:
    """Each trial, and the best so far. One that failed, or is over three times the best, lies on the top edge."""
    good = [each for each in times_us if each]
    low, high = 0.95 * min(good), min(3 * min(good), 1.05 * max(good))

    def at(trial: int, time_us: float | None) -> tuple[float, float]:
        share = (min(time_us or high, high) - low) / (high - low)
        return _MARGIN + (_WIDTH - _MARGIN - 10) * (trial + 0.5) / len(times_us), 10 + (_HEIGHT - 40) * (1 - share)

    bests = itertools.accumulate((each or math.inf for each in times_us), min)
    line = " ".join("{:.1f},{:.1f}".format(*at(*each)) for each in enumerate(bests))
    shapes = [f'<rect class="tile" x="{_MARGIN}" y="10" width="{_WIDTH - _MARGIN - 10}" height="{_HEIGHT - 40}"/>']
    shapes += ['<circle class="series1" cx="{:.1f}" cy="{:.1f}" r="3"/>'.format(*at(*x)) for x in enumerate(times_us)]
    shapes += [f'<polyline points="{line}"/>', f'<text x="{_MARGIN}" y="{_HEIGHT - 10}">Trial 1</text>']
    shapes += [f'<text x="{_WIDTH - 10}" y="{_HEIGHT - 10}" text-anchor="end">{len(times_us)}</text>']
    for value in (min(good), high):
        shapes.append(f'<text x="{_MARGIN - 4}" y="{at(0, value)[1] + 4:.1f}" text-anchor="end">{value:.4g}</text>')
    return _svg(_WIDTH, _HEIGHT, shapes, "The time of each trial")


def _svg(width: float, height: float, shapes: Sequence[str], label: str) -> str:
    box = f'width="{width:.0f}" viewBox="-1 -1 {width + 2:.0f} {height + 2:.0f}"'
    return f'<svg role="img" aria-label="{escape(label)}" {box}>{"".join(shapes)}</svg>'
