"""Harwell- and Rutherford-Boeing. `scipy.io.hb_read` takes only real, unsymmetric, assembled files."""

import re

import numpy as np

from .entries import Entries, from_zero, mirror, run_lengths
from .faults import FETCH_AGAIN, Fault, check_entries, check_shape, quote
from .fortran import parse_format, read_section
from .table import INTEGER
from .text import Text, sizes

TYPE = re.compile(r"\s*([rcipq][surhz][ae])(?=\s+\d+\s+\d+\s+\d)", re.IGNORECASE)
SUFFIX = re.compile("hb|rb|[rcipq][surhz][ae]")
_SYMMETRIES = {"u": "general", "r": "general", "s": "symmetric", "z": "skew-symmetric", "h": "hermitian"}


def read(text: Text) -> Entries:
    _, cards, kind, layout = (text.line() for _ in range(4))
    if not layout:
        raise Fault("the file is truncated within its header", FETCH_AGAIN, text.number)
    if len(counts := sizes(cards)) not in (3, 4, 5):
        raise Fault(f"{quote(cards)} does not count the lines of each section", "Write four or five counts.", 2)
    if not (match := TYPE.match(kind)) or not (numbers := sizes(kind[match.end() :])):
        raise Fault(f"{quote(kind)} does not give the type and sizes", "Write it like 'RUA 130 130 1282 0'.", 3)
    field, letter, storage = list(match[1].lower())
    height, runs, count, element_values, *_ = *numbers, 0  # A run is a column, or an element.
    symmetry, elemental, pattern = _SYMMETRIES[letter], storage == "e", field in "pq"
    check_shape((height, runs), 3, "general" if elemental else symmetry)
    check_entries(max(count, element_values * elemental), 3)
    if elemental and letter == "r":
        raise Fault("rectangular elements leave the number of columns open", "Save the matrix assembled.", 3)
    formats = list(map(parse_format, re.findall(r"\((?:[^()]|\([^()]*\))*\)", layout)[: 3 - pattern]))
    if len(formats) < 3 - pattern or formats[0].kind != INTEGER or formats[1].kind != INTEGER:
        raise Fault(f"{quote(layout)} does not give the formats", "Write it like (16I5) (16I5) (4E20.12).", 4)
    if has_right_hand_sides := any(counts[4:]):
        text.line()

    pointers, lines = read_section(text, formats[0], runs + 1, "pointers")
    lengths = run_lengths(pointers, count, 1, lines[0])
    indices, lines = read_section(text, formats[1], count, "indices")
    indices = from_zero(indices, height, 1, lines, "row")
    coords = _elements(lengths, letter) if elemental else (indices, np.repeat(np.arange(runs, dtype=np.int32), lengths))
    if elemental and not pattern and len(coords[0]) != element_values:
        raise Fault(f"the elements hold {len(coords[0]):,} values, not {element_values:,}", "Correct the header.", 3)
    values = np.ones(len(coords[0]))
    if not pattern:
        values = read_section(text, formats[2], len(values) * (1 + (field == "c")), "values")[0]
        values = values if field == "i" else values.astype(float).view(complex if field == "c" else float)
    if not has_right_hand_sides and text.content():
        raise Fault("there is more data than the header declares", "Correct the header, or delete it.", text.number)
    if not elemental:
        return mirror(Entries((height, runs), coords, values), symmetry, lines)
    # Elements order their variables freely, so they are mirrored before they are placed.
    _, coords, values = mirror(Entries((count, count), coords, values), symmetry, lines[coords[0]])
    return Entries((height, height), (indices[coords[0]], indices[coords[1]]), values)


def _elements(lengths: np.ndarray, letter: str) -> tuple[np.ndarray, ...]:
    """Positions in the list of variables. Each element is dense, and stored by columns: whole, or a lower triangle."""
    check_entries(int(np.square(lengths).sum()), 3)
    positions, ends = np.arange(lengths.sum()), np.repeat(np.cumsum(lengths), lengths)
    heights = np.repeat(lengths, lengths) if letter == "u" else ends - positions - (letter == "z")
    return np.arange(heights.sum()) + np.repeat(ends - np.cumsum(heights), heights), np.repeat(positions, heights)
