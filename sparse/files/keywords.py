"""The keywords of `load`, which settle what a file leaves open."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from .faults import Fault, check_shape

Keywords = dict[str, Any]
"""Those that were given, so that `defaults | keywords` lets the caller overrule a file."""


def _are(kind: Any, values: Any) -> bool:
    return isinstance(values, tuple | list) and all(isinstance(x, kind) and not isinstance(x, bool) for x in values)


_VALUES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(["format", "member", "variable"], (lambda x: isinstance(x, str), "a name")),
    **dict.fromkeys(["header", "symmetric", "renumber"], (lambda x: x in (True, False), "True or False")),
    "base": (lambda x: x in (0, 1), "base=0 or base=1"),
    "columns": (lambda x: _are(str | Integral, x) and len(x) == 2, "columns=(SOURCE, TARGET), by name or position"),
    "weight": (lambda x: x is False or _are(str | Integral, [x]), "weight=COLUMN or weight=False"),
    "shape": (
        lambda x: _are(Integral, x) or str(x) in ("square", "rectangular"),
        "shape=(ROWS, COLUMNS), shape='square' or shape='rectangular'",
    ),
}


def checked(keywords: Keywords) -> Keywords:
    given = {name: x for name, x in keywords.items() if x is not None and not (name == "renumber" and x is False)}
    for name, value in given.items():
        if not _VALUES[name][0](value):
            raise Fault(f"{value!r} has no meaning for {name}", f"Pass {_VALUES[name][1]}.")
    if has_sizes := not isinstance(given.get("shape", ""), str):
        check_shape(given["shape"])
    if given.get("renumber") and (has_sizes or "base" in given):
        raise Fault("renumbering sets the first index and the sizes", "Leave out base=, and any sizes in shape=.")
    return given
