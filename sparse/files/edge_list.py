"""Edge lists: a source, a target and perhaps a weight on each line. DIMACS, KONECT and NetworkX write such lists."""

import re

import numpy as np

from .edge_columns import are_one_kind, check_weights, choose, names_both_ends
from .edge_header import Header, counts_from_zero
from .entries import Entries, both_ways, first
from .faults import Fault, quote
from .keywords import Keywords
from .listing import check_first_row, place
from .table import IGNORED, INTEGER, LABEL, REAL, Table, read_table, split
from .text import Text, sizes, words_of

_PLACEHOLDER = re.compile(r"(V|X|_c|[Cc]olumn_?)?\d*")  # what pandas, R and Spark call a column that has no name
_OR_ELSE = {INTEGER: " Pass renumber=True if nodes have names.", REAL: " Pass weight=False if it is no weight."}


def read(text: Text, keywords: Keywords) -> Entries:
    keywords = (header := Header(text, keywords)).keywords
    if header.start:
        table = _read_edges(text, header, header.start)
    elif (
        (header.sizes and "header" not in keywords)
        or header.least_nodes
        or not isinstance(keywords.get("shape", ""), str)
    ):
        table = read_table(text, [INTEGER, INTEGER, REAL], count=header.count)
    else:
        cause = f"the file has {f'the header {quote(*header.names)} and ' * bool(header.names)}no edges"
        raise Fault(cause, "Check that it was written whole, or pass shape=(ROWS, COLUMNS) for an empty matrix.")
    if (found := len(table.lines)) < header.least_edges:
        cause = f"the file is truncated: it ends after {found:,} of the {header.least_edges:,} edges that it declares"
        raise Fault(cause, "Download it again, or correct the count if edges were removed on purpose.", text.number)
    base, nodes = 0, table.columns[:2]
    if header.sizes and found and not keywords.keys() & {"base", "renumber"} and all(map(np.all, nodes)):
        if not (base := any(indices.max() >= size for indices, size in zip(nodes, header.sizes, strict=True))):
            raise Fault("the nodes fit the header's sizes whether they count from 0 or 1", "Pass base=0 or base=1.")
    keywords = {"base": int(base), "shape": "rectangular" if len(set(header.sizes)) > 1 else "square"} | keywords
    entries = place(table, keywords, header.sizes, header.least_nodes)
    return both_ways(entries, header.multigraph) if keywords.get("symmetric") else entries


def _read_edges(text: Text, header: Header, start: int) -> Table:
    """A column each of sources, targets and weights."""
    line, keywords, renumber = header.lines[start], header.keywords, header.keywords.get("renumber")
    row, row_names = split(line, header.delimiter), header.names[:1] == [""]
    names = [""] * len(row) if all(map(_PLACEHOLDER.fullmatch, header.names)) else header.names
    filled = [at for at in range(row_names, len(row)) if row[at] or names[at]]
    keywords = {"weight": 2} | keywords if header.weighted and len(filled) > 2 else keywords
    source, target, weight = choose(names, filled, keywords, start)
    used = {weight: REAL} | dict.fromkeys([source, target], LABEL if renumber else INTEGER)
    below_names = start > min(header.lines) and (names_both_ends(names) or counts_from_zero(header.names[row_names:]))
    could_be_header = not (below_names or "header" in keywords or header.least_edges)
    text.rewind(start)
    if could_be_header and {len(sizes(line)), width := len(words_of(text.content()))} == {2, 3} and row[-1]:
        way_out = "Pass header=True if it gives the sizes. If it is an edge, give every edge a weight, or none."
        raise Fault(f"the line has {len(row)} fields and the next has {width}", way_out, start)
    text.rewind(start - 1)
    try:
        kinds = [used.get(at, IGNORED) for at in range(len(row))]
        columns, lines = read_table(text, kinds, header.delimiter, header.count)
    except Fault as fault:
        fault.way_out += _OR_ELSE.get(fault.kind, " Leave out header= if no row gives sizes." * bool(header.count))
        raise
    for column in range(row_names, 0 if "weight" in keywords else len(row)):  # A spreadsheet pads its rows.
        if column not in (*filled, *used) and (at := first(np.char.strip(columns[column]) != "")) is not None:
            cause = f"column {column} is empty here, and filled on line {lines[at]}"
            raise Fault(cause, "Fill it in, or pass weight=False if it is no weight.", start)
    table = Table([columns[source], columns[target], np.ones(len(lines)) if weight is None else columns[weight]], lines)

    if could_be_header and not header.names and counts_from_zero(row) and re.search("[,;\t]", line) and len(lines) > 1:
        table = _without_pandas_names(table, line)
    check_first_row(table, sizes(line) if could_be_header and table.lines[0] == start else [])
    if weight is not None and "weight" not in keywords:
        check_weights(names[weight], weight, table)
    settled = "shape" in keywords or keywords.get("symmetric") or header.sizes or header.least_nodes
    if not (settled or are_one_kind(names[source], names[target])):
        if renumber or columns[source].max() != columns[target].max():
            cause = f"{quote(names[source])} and {quote(names[target])} could be one set of nodes or two"
            raise Fault(cause, "Pass shape='square' for one, or shape='rectangular' for two.", start)
    return table


def _without_pandas_names(table: Table, line: str) -> Table:
    """A first row 0,1 or 0,1,2 may be an edge, or the names that pandas gave to the columns."""
    *nodes, values = rest = [column[1:] for column in table.columns]
    apart = not any((column == node).any() for column in nodes for node in (0, 1, 2, "0", "1", "2"))
    if apart and (values != np.floor(values)).all():
        return Table(rest, table.lines[1:])
    if apart or len(words_of(line)) > 2:
        way_out = "Pass header=True if it names the columns, or header=False if it is an edge."
        raise Fault(f"{quote(line)} could be an edge, or the header that pandas writes", way_out, table.lines[0])
    return table
