"""The table of converters. One takes the builder, and those arguments of the operator's schema that it names."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..builder import Builder
from ..refusal import Refusal

Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}
"""By the operator's name, as in aten.sum.dim_IntList, or as in aten.sum for all of its overloads."""

_PLACEMENT = ("device", "pin_memory", "memory_format", "non_blocking")  # they change no value


def converts(names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update({name if "::" in name else f"aten::{name}": converter for name in names.split()})
        return converter

    return register


def converter_of(op: Any) -> Converter | None:
    name = op._schema.name
    return CONVERTERS.get(f"{name}.{op._overloadname}") or CONVERTERS.get(name)


def convert(b: Builder, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The first argument goes by position. Any other that the converter does not name must have its default."""
    if (converter := converter_of(op)) is None:
        raise Refusal("there is no converter or decomposition for it")
    schema, named = op._schema.arguments, {}
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    for each in schema[1:]:
        value = given.get(each.name, each.default_value)
        if each.name in _names(converter):
            named[each.name] = value
        elif not _is_harmless(each.name, value) and not (_is_plain(value) and value == each.default_value):
            raise Refusal(f"it does not take {each.name}={value if _is_plain(value) else '...'}")
    return converter(b, given[schema[0].name], **named)


@functools.cache
def _names(converter: Converter) -> set[str]:
    return set(list(inspect.signature(converter).parameters)[2:])


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else not hasattr(value, "ty")


def _is_harmless(name: str, value: Any) -> bool:
    """The result's type is checked in any case."""
    return name in (*_PLACEMENT, "dtype") or (name == "layout" and value is torch.strided)
