"""Which column of an edge list is which, by position or by the names in its header."""

import re
from dataclasses import dataclass

from .faults import Fault, quote
from .table import IGNORED, INTEGER, REAL

_NODE = "(node|vertex|id|idx|index)*"
_SOURCE = re.compile(f"{_NODE}(source|src|from|start|origin|row|u|i){_NODE}|(node|vertex|id)+[1a]")
_TARGET = re.compile(f"{_NODE}(target|tgt|dst|dest|destination|to|end|col|column|v|j){_NODE}|(node|vertex|id)+[2b]")
_WEIGHT = re.compile("(edge)?(weights?|w|wt|values?|val|data)")
_NO_WEIGHT = re.compile("|(edge)?(id|index|key|type|label|name)|unnamed0|t|ts|unixts|time|timestamp|date|datetime|year")
_NAME_THEM = "Put a header row above it that names the columns source, target and weight."


@dataclass(frozen=True)
class Columns:
    count: int
    source: int
    target: int
    weight: int | None
    padding: range = range(0)
    """Columns that have no name and are empty in the first row."""

    @property
    def kinds(self) -> list[str]:
        used = {self.source: INTEGER, self.target: INTEGER, self.weight: REAL}
        return [used.get(at, IGNORED) for at in range(self.count)]


def names_both_ends(names: list[str]) -> bool:
    return len(_find(_SOURCE, names)) == len(_find(_TARGET, names)) == 1


def identify(names: list[str] | None, row: list[str], line: int) -> Columns:
    """`row` is the first edge, and `names` has as many fields."""
    if names is None:
        # A spreadsheet pads rows with empty fields.
        filled = max(at + 1 for at, field in enumerate(row) if field)
        if filled > 3:
            raise Fault(
                f"{quote(' '.join(row))} has {filled} fields, and an edge has two nodes and perhaps a weight",
                f"{_NAME_THEM} Write decimals with a point, and give a tensor the suffix .tns.",
                line,
            )
        return Columns(len(row), 0, 1, 2 if filled == 3 else None, range(filled, len(row)))
    weights, others = _find(_WEIGHT, names), _find(_NO_WEIGHT, names)
    free = [at for at in range(len(names)) if at not in weights + others]
    if names_both_ends(names):
        ends = _find(_SOURCE, names) + _find(_TARGET, names)
    elif len(free) in (2, 3 - len(weights)) and free[0] not in _find(_TARGET, names):
        ends = free[:2]
    else:
        ends = []
    weights = weights or [at for at in free if at not in ends]
    if not ends or len(weights) > 1:
        raise Fault(
            f"the header {quote(' '.join(names))} leaves open which columns hold the nodes and the weight",
            "Name them source, target and weight.",
            line,
        )
    return Columns(len(names), ends[0], ends[1], weights[0] if weights else None)


def _find(pattern: re.Pattern[str], names: list[str]) -> list[int]:
    return [at for at, name in enumerate(names) if pattern.fullmatch(re.sub(r"[\W_]", "", name.lower())[:40])]
