"""State that a module keeps in plain attributes. A trace would fix it at its first value, so it is refused."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ..trees import parts_of, refill
from .extents import is_symbolic
from .refusal import ConversionError, users_line

Key = tuple[Any, str]
"""A module, and the name of its attribute."""
_EVERY_MODULES = set(vars(torch.nn.Module()))


def _own(owner: Any) -> dict[str, Any]:
    """Without PyTorch's bookkeeping."""
    skipped = ("_flat_weight",) if isinstance(owner, torch.nn.RNNBase) else ()
    return {key: x for key, x in vars(owner).items() if key not in _EVERY_MODULES and not key.startswith(skipped)}


def plain_attributes(module: Any) -> dict[Key, tuple[str, Any]]:
    """Each one's full name, and something to compare. Flags, such as libraries set on a first call, are left out."""
    found = {}
    for prefix, owner in module.named_modules(prefix="self"):
        for name, value in _own(owner).items():
            if isinstance(value, tuple | list | dict):
                found[owner, name] = f"{prefix}.{name}", tuple(map(id, (parts_of(value) or {}).values()))
            elif torch.is_tensor(value) or is_symbolic(value) or type(value) in (int, float):
                found[owner, name] = f"{prefix}.{name}", value
    return found


@contextlib.contextmanager
def attributes_kept(module: Any) -> Iterator[None]:
    """A trace leaves no fake tensor behind."""
    saved = {owner: _own(owner) for owner in module.modules()}
    held = [(x, parts_of(x) or {}) for own in saved.values() for x in own.values() if type(x) in (list, dict)]
    try:
        yield
    finally:
        for owner, name in plain_attributes(module):
            del vars(owner)[name]
        for owner, own in saved.items():
            vars(owner).update(own)
        for container, parts in held:
            refill(container, parts)


@contextlib.contextmanager
def never_read_first(assigned: dict[Key, str]) -> Iterator[None]:
    """An attribute that `forward` sets is harmless if its old value is not used."""
    stale = dict(assigned)

    def watcher(name: str, default: Any) -> property:
        def read(owner: Any) -> Any:
            if words := stale.get((owner, name)):
                raise ConversionError(
                    f"forward reads {words}{users_line(''.join(traceback.format_stack()))} and then changes it, but a "
                    "built model keeps only buffers. Make it one, or if it is set only once, call the module first."
                )
            return vars(owner).get(name, default)

        def write(owner: Any, value: Any) -> None:
            stale.pop((owner, name), None)
            vars(owner)[name] = value

        return property(read, write, lambda owner: vars(owner).pop(name))

    with contextlib.ExitStack() as stack:
        for kind, name in {(type(owner), name) for owner, name in assigned}:
            stack.enter_context(mock.patch.object(kind, name, watcher(name, getattr(kind, name, None)), create=True))
        yield
