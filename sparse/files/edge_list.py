"""Edge lists: a source, a target and perhaps a weight on each line, below any titles, comments and header."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from .edge_columns import Columns, identify, names_both_ends
from .entries import Entries, first
from .faults import FETCH_AGAIN, Fault, quote
from .limits import check_entries
from .listing import Declared, Listing, check_first_row, place
from .table import read_table, split
from .text import Text, sizes, uncomment

_MAX_TITLES = 100
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_SEPARATORS = re.compile(r'[\s,;"]+')
_SNAP_COUNT = re.compile(r"#\s*Nodes:\s*\d+\s+Edges:\s*(\d{1,30})")
_NUMBER_THE_NODES = "Each line needs two node numbers, separated by spaces, tabs, commas or semicolons."


@dataclass
class Preamble:
    titles: dict[int, str] = field(default_factory=dict)
    """The lines of text above the first row of numbers, by line."""
    last_comment: str = ""
    promised: int = 0
    """The edges that a SNAP comment counts."""


def read(text: Text, header: bool | None, base: int | None) -> Entries:
    preamble = _read_preamble(text)
    declared = _read_size_row(text, header)
    line = text.content()
    if not line:
        raise Fault("the file is truncated before its first edge", FETCH_AGAIN, text.number)
    number = text.number
    text.unread(line)
    delimiter, columns = _layout(preamble, uncomment(line), number, header)

    table = read_table(text, columns.kinds, delimiter, declared.count if declared else None)
    for column in columns.padding:
        if (at := first(np.char.strip(table.columns[column]) != "")) is not None:
            raise Fault(
                f"field {column + 1} is filled here and empty on line {number}", "Fill in both.", table.line(at)
            )
    # Undirected SNAP files may list each edge twice, so only a shortfall tells.
    if len(table) < preamble.promised:
        raise Fault(
            f"the file is truncated: it ends after {len(table):,} of the {preamble.promised:,} edges in its comment",
            "Download it again, or delete the comment if edges were removed on purpose.",
            text.number,
        )
    weights = np.ones(len(table)) if columns.weight is None else table.columns[columns.weight]
    listing = Listing([table.columns[columns.source], table.columns[columns.target]], weights, table.line)

    if declared:
        return place(listing, _evident_base(listing, declared) if base is None else base, declared)
    if header is None and not any(names_both_ends(_words(title)) for title in preamble.titles.values()):
        check_first_row(listing, sizes(line) if columns.count <= 3 else None, number)
    entries = place(listing, base or 0, None)
    return replace(entries, shape=(max(entries.shape),) * 2)


def _words(line: str) -> list[str]:
    return _SEPARATORS.sub(" ", uncomment(line)).split()


def _read_preamble(text: Text) -> Preamble:
    preamble, named = Preamble(), False
    while (line := text.line()) and len(preamble.titles) < _MAX_TITLES:
        words = _words(line)
        numeric = [bool(_NUMBER.fullmatch(word)) for word in words]
        if not words:
            preamble.last_comment = line.strip().lstrip("#%/") or preamble.last_comment
            if match := _SNAP_COUNT.match(line):
                preamble.promised = int(match[1])
                check_entries(preamble.promised, text.number)
        elif all(numeric[:2]) or (named and sum(numeric) >= 2):
            text.unread(line)
            return preamble
        else:
            preamble.titles[text.number] = uncomment(line)
            named = named or names_both_ends(words)
    if not preamble.titles:
        raise Fault("the file has no entries", "Check that it was written whole.")
    number, title = next(iter(preamble.titles.items()))
    raise Fault(f"{quote(title)} starts no known format, and no edge follows it", _NUMBER_THE_NODES, number)


def _read_size_row(text: Text, header: bool | None) -> Declared | None:
    """'rows columns edges', 'nodes edges' or 'nodes nodes'."""
    line = text.line()
    row, number = sizes(line), text.number
    if header and row in ([0, 1], [0, 1, 2]):
        return None  # the names that pandas gives to unnamed columns
    if not header or row is None:
        text.unread(line)
        if header is None and row and len(row) in (2, 3) and not line.rstrip(" \n").endswith((",", ";", "\t")):
            _check_width(text, row)
        return None
    if len(row) not in (2, 3):
        raise Fault(f"{quote(line)} is not a size header", "Write 'rows columns edges' or 'nodes edges'.", number)
    if len(row) == 3:
        return Declared((row[0], row[1]), row[2], number)
    return Declared((row[0], row[0]), None if row[0] == row[1] else row[1], number)


def _check_width(text: Text, row: list[int]) -> None:
    following = _words(text.peek(2)[1])
    if len(following) in (2, 3) and len(following) != len(row) and sizes(" ".join(following[:2])):
        raise Fault(
            f"the line has {len(row)} fields and the next has {len(following)}",
            "Pass header=True if it gives the sizes. If it is an edge, give every edge a weight, with a decimal point.",
            text.number + 1,
        )


def _layout(preamble: Preamble, line: str, number: int, header: bool | None) -> tuple[str | None, Columns]:
    titles = list(preamble.titles.values())
    delimiter = ";" if ";" in line else "," if re.match(r'\s*("[^"]*"|[^\s,]*)\s*,', line) else None
    if delimiter is None and titles and "\t" in titles[-1].strip() and titles[-1].count("\t") == line.count("\t"):
        delimiter = "\t"
    row = split(line, delimiter)
    if sum(map(bool, row)) < 2:
        raise Fault(f"{quote(line)} is not an edge", f"{_NUMBER_THE_NODES} Comment other lines out with #.", number)

    for title in [*reversed(titles), preamble.last_comment]:
        names = split(title, delimiter)
        if names_both_ends(names) and len(names) == len(row):
            return delimiter, identify(names, row, number)
    if titles and names_both_ends(names := split(titles[-1], delimiter)) and len(names) <= 3:
        raise Fault(
            f"{quote(line)} has {len(row)} fields and the header names {len(names)}",
            "Give every row the same fields, with no comma inside a number.",
            number,
        )

    # Text as wide as an edge is a header, unless it may be an edge whose nodes have names or a typing error.
    alike = {at: split(title, delimiter) for at, title in preamble.titles.items()}
    alike = {at: names for at, names in alike.items() if len(names) == len(row) and sum(map(bool, names)) >= 2}
    for at, title in preamble.titles.items():
        words = _words(title)
        short_and_numbered = len(words) <= 3 and _NUMBER.fullmatch(words[0])
        doubtful = header is False or len(alike) > 1 or any(map(_NUMBER.fullmatch, alike.get(at, [])))
        if short_and_numbered or (at in alike and doubtful):
            raise Fault(
                f"{quote(title)} could be a title or a damaged edge",
                "Comment it out with #, or give its nodes as numbers.",
                at,
            )
    return delimiter, identify(next(iter(alike.values()), None), row, number)


def _evident_base(listing: Listing, declared: Declared) -> int:
    if any((indices == 0).any() for indices in listing.indices):
        return 0
    if any((indices >= size).any() for indices, size in zip(listing.indices, declared.shape, strict=True)):
        return 1
    raise Fault("the nodes fit these sizes whether they count from 0 or 1", "Pass base=0 or base=1.", declared.line)
