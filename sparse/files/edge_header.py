"""The top of an edge list: what its comments declare, its titles and its header, down to the first edge."""

import re
from functools import partial

from .edge_columns import names_a_weight, names_both_ends
from .faults import Fault, check_entries, check_shape, quote
from .keywords import Keywords
from .table import split
from .text import NUMBER, Text, sizes, uncomment, words_of

_MAX_TITLES, _COUNT = 1000, r"\s+(\d{1,30})"
_UNDIRECTED = re.compile(r"[#%]\s*undirected($|[\s\w,]*?\b(graph|network))", re.IGNORECASE)
_SNAP = re.compile(r"#\s*Nodes:\s*(\d{1,30})[\s,]+Edges:\s*(\d{1,30})", re.IGNORECASE)
_KONECT = re.compile(r"%\s*(sym|asym|bip)(?:\s+(\w*(?:weighted|signed)|positive|dynamic))?$")
_KONECT_SIZES = re.compile(f"%{_COUNT * 3}$")
_SENTENCE = re.compile(r"[A-Z][a-z]*( [a-z]+)+[.:]?")  # A title may have as many words as an edge has fields.
_UNITS = re.compile(r"[-(\[,;\t]\D*")
_DIMACS = re.compile(rf"p\s+(sp|max|min|asn|edges?|col|tw){_COUNT * 2}\s*$")
_DIMACS_TAG = re.compile(r"^\s*(?:[ae]\s|[cnv](?:\s.*)?$)")  # Arcs and edges lose their letter, and other lines go.


class Header:
    def __init__(self, text: Text, keywords: Keywords) -> None:
        self.keywords = keywords  # the caller's, over those that the file declares
        self.sizes: tuple[int, ...] = ()
        self.count: int | None = None
        # SNAP's numbers have gaps, and an undirected graph may list each edge twice, so these counts are only bounds.
        self.least_nodes = self.least_edges = 0
        self.weighted = self.multigraph = False  # A third column is the weight; 1 2 and 2 1 are two edges.
        self.lines: dict[int, str] = {}  # all but comments, down to the first that starts with two numbers
        comment = ""
        while len(self.lines) < _MAX_TITLES and (line := text.line()):
            if re.search(r"\{('.*)?\}\s*$", line) and uncomment(line) == line and not text.rewrite:
                key = weight if isinstance(weight := keywords.get("weight"), str) else "weight"
                text.rewrite, self.weighted = partial(_networkx_edge, key), True
                line, self.keywords = text.rewrite(line), self.keywords | {"weight": weight is not False and 2}
            if not words_of(line):
                self._note(line := line.strip().strip('",;'), comment)
                comment = line if line.lstrip("#%/") else comment
            elif _DIMACS.match(line) and all(above.startswith("c") for above in self.lines.values()):
                self.lines, text.rewrite, comment = {}, partial(_DIMACS_TAG.sub, ""), ""
                self._note(line)
            elif self._add(uncomment(line), text.number):
                break
            check_shape([*self.sizes, self.least_nodes], text.number)
            check_entries(self.count or self.least_edges, text.number)
        self.delimiter, self.names, self.start = self._find_names(comment) if self.lines else (None, [], None)

    def _note(self, line: str, above: str = "") -> None:
        declared: Keywords = {"symmetric": True} if _UNDIRECTED.match(line) else {}
        if match := _SNAP.match(line):
            self.least_nodes, self.least_edges = int(match[1]), int(match[2])
        elif match := _KONECT.match(line):
            declared = {"base": 1, "columns": (0, 1), "shape": "rectangular" if match[1] == "bip" else "square"}
            declared |= {"symmetric": match[1] == "sym"} | ({"weight": False} if match[2] == "unweighted" else {})
            self.weighted, self.multigraph = bool(match[2]), bool(re.match("multi|positive|dynamic", match[2] or ""))
        elif (match := _KONECT_SIZES.match(line)) and _KONECT.match(above):
            self.least_edges, self.sizes = int(match[1]), (int(match[2]), int(match[3]))
        elif match := _DIMACS.match(line):
            declared = {"base": 1, "columns": (0, 1), "symmetric": match[1] in ("edge", "edges", "col", "tw")}
            self.sizes, self.least_edges, self.weighted = (int(match[2]),) * 2, int(match[3]), match[1] != "min"
        self.keywords = declared | self.keywords

    def _add(self, line: str, number: int) -> bool:
        """Whether the line is surely an edge."""
        header, above = self.keywords.get("header"), [words_of(each) for each in list(self.lines.values())[-1:]]
        pandas = not self.sizes and counts_from_zero(words_of(line)) and (header or line[0] in ',;\t"')
        names_above = above and (self.keywords.get("renumber") or counts_from_zero(above[0]))
        if header and not (self.sizes or pandas or names_above) and (row := sizes(line)):
            if len(row) not in (2, 3) or not row[0]:
                raise Fault(f"{quote(line)} is not 'rows columns edges' or 'nodes edges'", "Leave out header=.", number)
            self.sizes, self.count = (row[0], row[-2]), None if row == [row[0]] * 2 else row[-1]
            return False
        self.lines[number] = line
        return _starts_with_numbers(words_of(line)) and not pandas

    def _find_names(self, comment: str) -> tuple[str | None, list[str], int | None]:
        """The delimiter, the columns' names if they have any, and the line of the first edge if there is one."""
        lines, header, renumber = list(self.lines.values()), self.keywords.get("header"), self.keywords.get("renumber")
        edge = lines[-1] if (numbered := _starts_with_numbers(words_of(lines[-1]))) else lines[len(lines) // 2]
        tabs = sum(line.count("\t") == edge.count("\t") > 0 for line in lines) > numbered
        commas = re.match(r'\s*("[^"]*"|[^\s,]*)\s*,', edge) if numbered else "," in edge
        delimiter = "\t" if tabs else ";" if ";" in edge else "," if commas else None
        width, rows = len(split(edge, delimiter)), {at: split(line, delimiter) for at, line in self.lines.items()}
        if lines[0][0] == edge[0] == '"' and len(rows[min(rows)]) == width - 1 >= 2:
            rows[min(rows)].insert(0, "")  # R writes no name above its row names.
        alike = [at for at, row in rows.items() if len(row) == width and sum(map(bool, row)) >= 2]
        asked = {x for x in (*self.keywords.get("columns", ()), self.keywords.get("weight")) if isinstance(x, str)}
        heads = alike if numbered and not renumber else alike[:1]  # Further down, "u v" may be an edge.
        named = [at for at in heads if names_both_ends(rows[at]) or (asked and asked <= set(rows[at]))]
        alike = [at for at in alike if at in named or renumber or not _SENTENCE.fullmatch(self.lines[at].strip())]
        for at in (at for at in rows if at not in alike):
            if names_both_ends(rows[at]) and not named:
                cause = f"{quote(edge)} has {width} fields and the header names {len(rows[at])}"
                raise Fault(cause, "Give every row the same fields, with no comma inside a number.", max(rows))
            numbers = list(map(NUMBER.fullmatch, words_of(self.lines[at])))
            among_edges = at > min(named, default=0) and (renumber or (named and any(numbers)))
            if among_edges or (len(numbers) <= 3 and numbers[0]) or not alike:
                cause = f"{quote(self.lines[at])} starts no known format, and could be a title or a damaged edge"
                raise Fault(cause, "Give it the fields of an edge, or comment it out with #.", at)
        at, *below = [at for at in alike if at >= min(named, default=0)]
        if named and below and not renumber and _UNITS.fullmatch(self.lines[below[0]]):
            del below[0]  # a row of units
        first, second = rows[at], rows[below[0]] if below else ["0", "0"]
        if counts_from_zero(first[not first[0] :]):
            is_header: object = (header and not self.sizes) or (not first[0] and second[0])
        elif is_header := not (renumber and header is False) and (named or not any(map(NUMBER.fullmatch, first))):
            settled = named or header or names_a_weight(first) or _starts_with_numbers(second)
            if not settled and (renumber or not any(map(NUMBER.fullmatch, second))):
                way_out = "If nodes have names, pass renumber=True, " + "columns=(SOURCE, TARGET), " * (width > 2)
                cause = f"{quote(self.lines[at])} is not two node numbers, and could be a header or an edge"
                raise Fault(cause, f"{way_out}and header=True for a header or header=False for an edge.", at)
        if is_header:
            return delimiter, first, below[0] if below else None
        names = split(comment := comment.lstrip("#%/ "), delimiter)
        fits = names_both_ends(names) or (asked and asked <= set(names)) or (commas and " " not in comment)
        return delimiter, names if fits and len(names) == width else [], at


def counts_from_zero(names: list[str]) -> bool:
    """As pandas names columns that have no names."""
    return len(names) >= 2 and names == list(map(str, range(len(names))))


def _starts_with_numbers(words: list[str]) -> bool:
    return all(map(NUMBER.fullmatch, words[:2]))


def _networkx_edge(key: str, line: str) -> str:
    """Puts the weight in the place of an edge's attributes. NetworkX takes 1 where there is none."""
    nodes, _, attributes = line.partition("{")
    match = re.search(rf"(?:^|, )'{re.escape(key)}': (?:np\.\w+\()?([^,)}}]*)", attributes)
    weight = match[1] if match else "1" if key == "weight" else "missing"
    return nodes + weight if attributes.rstrip().endswith("}") else line
