"""Narrows a space's knobs: to a problem's size, and to what a user pins."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import OptionError
from .choice import Knobs


def upto(options: Sequence[int], needed: float) -> tuple[int, ...]:
    """The options as far as the first that covers what is needed."""
    return tuple(option for before, option in zip((-math.inf, *options), options, strict=False) if before < needed)


def as_options(wanted: Any) -> list[Any]:
    return list(wanted) if isinstance(wanted, list | tuple | set | range) else [wanted]


def narrowed(
    sketches: Mapping[str, Knobs], pins: Mapping[str, Any], kind: str, also: Sequence[str] = ()
) -> dict[str, Knobs]:
    """The pin named `kind` chooses sketches, by their names up to a "+". Any other keeps those that have its knob."""
    kept = {name: dict(knobs) for name, knobs in sketches.items()}
    known = {name for knobs in kept.values() for name in knobs}
    known |= {name.rpartition(".")[2] for name in known} | {kind, *also}
    for pin, wanted in pins.items():
        if pin not in known:
            raise OptionError(f"space: {pin!r} is not a decision of this function. They are {sorted(known)}.")
        values, offered = as_options(wanted), set[Any]()
        for sketch, knobs in list(kept.items()):
            names = [name for name in knobs if pin in (name, name.rpartition(".")[2])]
            offered |= {sketch.partition("+")[0]} if pin == kind else {v for name in names for v in knobs[name]}
            for name in names:
                knobs[name] = tuple(option for option in knobs[name] if option in values)
            if not (sketch.partition("+")[0] in values if pin == kind else names and all(knobs.values())):
                del kept[sketch]
        if not kept:
            raise OptionError(f"space: no plan has {pin} = {wanted!r}. It can be {sorted(offered)}.")
    return dict(kept)
