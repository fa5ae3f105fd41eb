"""Which column of an edge list is which: as the keywords say, by its name, or by its position."""

import re

import numpy as np

from .faults import Fault, quote
from .keywords import Keywords
from .table import Table

_NODE = "(node|vertex|id|idx|index)*"
_SOURCE = re.compile(f"{_NODE}(source|src|from|start|origin|row|u|i){_NODE}|(node|vertex|id)+[1a]")
_TARGET = re.compile(f"{_NODE}(target|tgt|dst|dest|destination|to|end|col|column|v|j){_NODE}|(node|vertex|id)+[2b]")
_WEIGHT = re.compile("(edge)?(weights?|w|wt|values?|val|data)")
_QUANTITY = re.compile(
    ".*(weight|cost|dist|distance|length|capacity|count|score|rating|amount|flow|strength|similarity|probability)s?"
    "(?<!account)|sign|freq|frequency"
)
_NO_WEIGHT = re.compile("(edge)?(id|index|key|type|label|name)|unnamed0|t|ts|unixts|time|timestamp|date|datetime|year")
_FIRST, _SECOND = "source|src|from|start|origin|sender|head", "target|dst|dest|destination|to|end|receiver|tail"
_WHICH_WEIGHT = "weight=COLUMN, by name or by position from 0, or weight=False for ones"


def names_both_ends(names: list[str]) -> bool:
    return len(_find(_SOURCE, names)) == len(_find(_TARGET, names)) == 1


def names_a_weight(names: list[str]) -> bool:
    return bool(_find(_WEIGHT, names) or _find(_QUANTITY, names))


def are_one_kind(source: str, target: str) -> bool:
    """As from_user and to_user are, and userId and movieId, or row and col, are not."""
    role = rf"(?<![a-z])({_FIRST}|{_SECOND}|[a-z])(?![a-z])|[\W_\d]"
    kinds = {re.sub(role, "", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()) for name in (source, target)}
    return len(kinds) == 1 or (names_both_ends([source, target]) and "row" not in source.lower())


def choose(names: list[str], filled: list[int], keywords: Keywords, line: int) -> tuple[int, int, int | None]:
    """The positions of the source, the target and the weight, among those that are `filled`. A name may be empty."""
    weight = None if keywords.get("weight", False) is False else _position(keywords["weight"], names, line)
    columns = quote(*names) if any(names) else f"{len(filled)} columns with no names"
    spare = [at for at in filled if at != weight and at not in _find(_NO_WEIGHT, names)]
    if "columns" in keywords:
        ends = [_position(column, names, line) for column in keywords["columns"]]
    elif names_both_ends(names):
        ends = _find(_SOURCE, names) + _find(_TARGET, names)
    else:
        ends = [at for at in spare if not names_a_weight([names[at]])]
        if len(ends) == 3 == len(spare) and are_one_kind(names[ends[0]], names[ends[1]]):
            ends.pop()
        if len(ends) != 2 or re.match(f"({_SECOND})(?![a-z])", names[ends[0]].lower()):
            way_out = "Pass columns=(SOURCE, TARGET)" + f" and {_WHICH_WEIGHT}" * ("weight" not in keywords)
            raise Fault(f"the file has {columns}, which leaves open where the nodes are", f"{way_out}.", line)
    if len({*ends, weight}) < 3:
        raise Fault("one column is given two roles", "Name different ones in columns= and weight=.", line)
    if "weight" in keywords:
        return ends[0], ends[1], weight
    spare = [at for at in spare if at not in ends]
    spare = [at for at in spare if at in _find(_WEIGHT, names)] or spare
    if len(spare) > 1 or (spare and not names[spare[0]] and spare[0] < max(ends)):
        raise Fault(f"the file has {columns}, which leaves open where the weight is", f"Pass {_WHICH_WEIGHT}.", line)
    return ends[0], ends[1], spare[0] if spare else None


def check_weights(name: str, position: int, table: Table) -> None:
    """Refuses a column that nothing calls the weight, if it could as well hold times or labels."""
    sources, targets, values = table.columns
    if names_a_weight([name]) or not len(finite := values[np.isfinite(values)]):
        return
    whole = bool((values == np.floor(values)).all())
    years = whole and finite.min() >= 1900 and finite.max() <= 2100
    # A log's clock may start anywhere, but it never runs back, and the same pairs meet again.
    log = whole and (steps := np.diff(finite)).min(initial=0) == 0 and np.count_nonzero(steps) >= 10
    log = log and len(set(zip(sources.tolist(), targets.tolist(), strict=True))) < len(values)
    if years or log or np.median(finite) >= 19000101 or (name and whole):  # dates as digits, and Unix times
        cause = f"column {position}{f' ({quote(name)})' if name else ''} could hold weights, or times or labels"
        raise Fault(cause, f"Pass weight={position} if they are weights, or else weight=False.", table.lines[0])


def _position(column: str | int, names: list[str], line: int) -> int:
    found = [at for at, name in enumerate(names) if column == (name if isinstance(column, str) else at)]
    if len(found) != 1:
        cause = f"{column!r} is not one of the {len(names)} columns" + f" {quote(*names)}" * any(names)
        raise Fault(cause, "Give columns= and weight= a name from the header, or a position from 0.", line)
    return found[0]


def _find(pattern: re.Pattern[str], names: list[str]) -> list[int]:
    return [at for at, name in enumerate(names) if pattern.fullmatch(re.sub(r"[\W_]", "", name.lower())[:40])]
