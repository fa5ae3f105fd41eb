"""Assignments to a module's attributes, which a trace does not see. A buffer's is kept, and other state is refused."""

import contextlib
import logging
import traceback
from collections.abc import Collection, Iterator
from typing import Any
from unittest import mock

import torch

from ..trees import parts_of, refill
from .refusal import ConversionError, users_line

Key = tuple[Any, str]
"""A module, and the name of its attribute."""
_ABSENT = object()
_MAX_DEPTH = 4  # of the search in an attribute: enough for a cache's layers, and an end to cycles
_EVERY_MODULES = set(vars(torch.nn.Module()))
_BOOKKEEPING = ("_flat_weights", "_flat_weight_refs", "_output_capturing_hooks_installed")  # of RNNs and transformers


def _own(owner: Any) -> dict[str, Any]:
    return {key: x for key, x in vars(owner).items() if key not in _EVERY_MODULES and key not in _BOOKKEEPING}


def _containers(value: Any, depth: int = _MAX_DEPTH) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """The lists, dicts and objects in an attribute, each with its parts."""
    if depth and not isinstance(value, torch.nn.Module | logging.Logger) and (parts := parts_of(value)) is not None:
        yield value, parts
        for part in parts.values():
            yield from _containers(part, depth - 1)


def is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, int | float | str) and new == old)


def _are_same(new: Collection[Any], old: Collection[Any]) -> bool:
    return len(new) == len(old) and all(map(is_same, new, old))


def plain_attributes(module: Any) -> dict[Key, list[Any]]:
    """All that each holds."""
    return {
        (owner, name): [value, *(part for _, parts in _containers(value) for part in parts.values())]
        for owner in module.modules()
        for name, value in _own(owner).items()
    }


def changed_attributes(before: dict[Key, list[Any]], module: Any) -> set[Key]:
    return {key for key, held in plain_attributes(module).items() if not _are_same(held, before.get(key, ()))}


@contextlib.contextmanager
def attributes_kept(module: Any) -> Iterator[None]:
    """A trace leaves no fake tensor behind."""
    saved = {owner: _own(owner) for owner in module.modules()}
    held = [pair for own in saved.values() for value in own.values() for pair in _containers(value)]
    try:
        yield
    finally:
        for owner, own in saved.items():
            for name in _own(owner).keys() - own.keys():
                del vars(owner)[name]
            vars(owner).update(own)
        for container, parts in held:
            if not _are_same((parts_of(container) or {}).values(), parts.values()):
                refill(container, parts)


class TracedData(torch.overrides.TorchFunctionMode):
    """A trace does not follow `tensor.data`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__set__:
            raise ConversionError(f"forward assigns to a tensor's data{_here()}, which is not traced. Use copy_.")
        return args[0].detach() if func == torch.Tensor.data.__get__ else func(*args, **kwargs or {})


def _here() -> str:
    return users_line("".join(traceback.format_stack()))


@contextlib.contextmanager
def never_read_first(assigned: set[Key]) -> Iterator[None]:
    """An attribute that `forward` sets is harmless if its old value is not used."""
    stale = set(assigned)

    def watcher(name: str, default: Any) -> property:
        def read(owner: Any) -> Any:
            if (owner, name) in stale:
                raise ConversionError(
                    f"forward reads self.{name}{_here()} and then changes it, but a "
                    "built model keeps only buffers. Make it one, or if it is set only once, call the module first."
                )
            if (value := vars(owner).get(name, default)) is _ABSENT:
                raise AttributeError(name)  # and so on to the module's parameters
            return value

        def write(owner: Any, value: Any) -> None:
            stale.discard((owner, name))
            vars(owner)[name] = value

        return property(read, write, lambda owner: vars(owner).pop(name))

    with contextlib.ExitStack() as stack:
        for kind, name in {(type(owner), name) for owner, name in assigned}:
            stack.enter_context(mock.patch.object(kind, name, watcher(name, getattr(kind, name, _ABSENT)), create=True))
        yield


def buffers_of(module: Any) -> dict[Key, Any]:
    """With the parameters."""
    return {(owner, name): x for owner in module.modules() for name, x in (owner._buffers | owner._parameters).items()}


def write_assigned(before: dict[Key, Any], module: Any, outputs: list[Any]) -> list[Any]:
    """Turns `self.buffer = value` into a write to the buffer. The outputs keep the values that they had."""
    assigned = {key: new for key, new in buffers_of(module).items() if new is not before.get(key)}
    for (owner, name), new in assigned.items():
        old = before.get((owner, name))
        if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
            raise ConversionError(
                f"forward gives the buffer {name} of {type(owner).__name__} another shape or type. Allocate it at its "
                "full size, or if it is set only once, call the module first."
            )
    outputs = [x.clone() if assigned and torch.is_tensor(x) else x for x in outputs]
    for (owner, name), new in [(key, new.clone()) for key, new in assigned.items()]:
        (owner._buffers if name in owner._buffers else owner._parameters)[name] = before[owner, name].copy_(new)
    return outputs
