"""Harwell-Boeing and Rutherford-Boeing, assembled or elemental.

`scipy.io.hb_read` does not serve: it takes only real, unsymmetric, assembled files without right-hand sides.
"""

import re
from dataclasses import dataclass

import numpy as np

from .entries import Entries, check_square, complex_values, from_zero, mirror, run_lengths
from .faults import FETCH_AGAIN, Fault, quote
from .fortran import Format, Section, parse_format, read_section
from .limits import check_entries, check_shape
from .table import INTEGER
from .text import Text, sizes

TYPE = re.compile(r"\s*([rcipq][surhz][ae])(?=\s+\d+\s+\d+\s+\d)", re.IGNORECASE)
SUFFIX = re.compile(r"\.(hb|rb|[rcipq][surhz][ae])")
_SYMMETRIES = {"u": "general", "r": "general", "s": "symmetric", "z": "skew-symmetric", "h": "hermitian"}


@dataclass(frozen=True)
class Header:
    code: str
    """Field, symmetry and storage, as in "rua"."""
    rows: int
    runs: int
    """Columns, or elements."""
    indices: int
    element_values: int
    formats: list[Format]
    has_right_hand_sides: bool


def read(text: Text) -> Entries:
    header = _read_header(text)
    pointers = read_section(text, header.formats[0], header.runs + 1, "pointers")
    lengths = run_lengths(pointers.numbers, header.indices, 1, pointers.line)
    indices = read_section(text, header.formats[1], header.indices, "indices")
    entries = (_assembled if header.code[2] == "a" else _elemental)(text, header, lengths, indices)
    if not header.has_right_hand_sides and text.content():
        raise Fault("there is more data than the header declares", "Correct the header, or delete it.", text.number)
    return entries


def _read_header(text: Text) -> Header:
    _, cards, kind, layout = lines = [text.line() for _ in range(4)]
    if not all(lines):
        raise Fault("the file is truncated within its header", FETCH_AGAIN, text.number or None)
    counts = sizes(cards)
    if counts is None or len(counts) not in (3, 4, 5):
        raise Fault(f"{quote(cards)} does not count the lines of each section", "Write four or five counts.", 2)
    match = TYPE.match(kind)
    numbers = sizes(kind[match.end() :]) if match else None
    if not match or not numbers:
        raise Fault(f"{quote(kind)} does not give the type and sizes", "Write it like 'RUA 130 130 1282 0'.", 3)
    code, (rows, runs, indices, element_values, *_) = match[1].lower(), [*numbers, 0]
    check_shape((rows, runs), 3)
    check_entries(max(indices, element_values if code[2] == "e" else 0), 3)
    if code[2] == "a":
        check_square((rows, runs), _SYMMETRIES[code[1]], 3)
    elif code[1] == "r":
        raise Fault("rectangular elements leave the number of columns open", "Save the matrix assembled.", 3)
    needed = 2 if code[0] in "pq" else 3
    formats = [parse_format(source, 4) for source in re.findall(r"\((?:[^()]|\([^()]*\))*\)", layout)[:needed]]
    if len(formats) < needed or formats[0].kind != INTEGER or formats[1].kind != INTEGER:
        raise Fault(f"{quote(layout)} does not give {needed} formats", "Write it like (16I5) (16I5) (4E20.12).", 4)
    has_right_hand_sides = len(counts) == 5 and counts[4] > 0
    if has_right_hand_sides:
        text.line()
    return Header(code, rows, runs, indices, element_values, formats, has_right_hand_sides)


def _read_values(text: Text, header: Header, count: int) -> np.ndarray:
    if header.code[0] in "pq":
        return np.ones(count)
    if header.code[0] == "c":
        parts = read_section(text, header.formats[2], 2 * count, "real and imaginary parts").numbers
        return complex_values(parts[::2], parts[1::2])
    values = read_section(text, header.formats[2], count, "values").numbers
    return values if header.code[0] == "i" else values.astype(np.float64, copy=False)


def _assembled(text: Text, header: Header, lengths: np.ndarray, indices: Section) -> Entries:
    rows = from_zero(indices.numbers, header.rows, 1, indices.line, "row")
    columns = np.repeat(np.arange(header.runs, dtype=np.int32), lengths)
    entries = Entries((header.rows, header.runs), (rows, columns), _read_values(text, header, header.indices))
    return mirror(entries, _SYMMETRIES[header.code[1]], indices.line)


def _elemental(text: Text, header: Header, lengths: np.ndarray, indices: Section) -> Entries:
    """Each element is a dense matrix over its own variables, stored by columns: whole, or its lower triangle."""
    symmetry = _SYMMETRIES[header.code[1]]
    variables = from_zero(indices.numbers, header.rows, 1, indices.line, "variable")
    check_entries(int(np.square(lengths).sum()), 3)

    # One run for each column of each element, as positions in the list of variables.
    positions, ends = np.arange(header.indices), np.repeat(np.cumsum(lengths), lengths)
    starts = ends - np.repeat(lengths, lengths) if symmetry == "general" else positions + (header.code[1] == "z")
    heights = ends - starts
    across = np.repeat(positions, heights)
    down = np.arange(len(across)) + np.repeat(ends - np.cumsum(heights), heights)
    if header.code[0] not in "pq" and len(down) != header.element_values:
        raise Fault(f"the elements hold {len(down):,} values, not {header.element_values:,}", "Correct the header.", 3)

    rows, columns, values = variables[down], variables[across], _read_values(text, header, len(down))
    if symmetry != "general":
        # Elements order their variables freely, so they are mirrored before they are placed.
        local = Entries((header.indices,) * 2, (down, across), values)
        local = mirror(local, symmetry, lambda at: indices.line(down[at]))
        rows, columns, values = variables[local.coords[0]], variables[local.coords[1]], local.values
    return Entries((header.rows, header.rows), (rows, columns), values)
