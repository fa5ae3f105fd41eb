"""`torch.export` of a module as it is called: with keywords, caches and structured results."""

import contextlib
import inspect
import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim
from torch.fx.experimental import _config as shape_config

from ...errors import Error, OptionError
from ..interface import Tree, fixed
from ..trees import BASES, Path, global_name, mapped, parts_of, spelled, walk
from .attributes import (
    Key,
    TracedData,
    attributes_kept,
    buffers_of,
    changed_attributes,
    is_same,
    never_read_first,
    plain_attributes,
    write_assigned,
)
from .axes import axes_by_leaf
from .decompositions import decomposition_table
from .extents import is_symbolic
from .refusal import ConversionError, users_line


@dataclass(frozen=True)
class Trace:
    program: Any
    """An ExportedProgram with no mutation, whose inputs are the leaves that are parameters."""
    positional: list[str]
    leaves: list[tuple[Path, Tree]]
    axes: list[Any]
    """For each input, what `dynamic_shapes` says of it."""
    result: Tree
    """Here and in `changes`, a ["formula", position] still stands for an output of the program."""
    changes: list[tuple[Path, Tree]]


def trace(module: Any, example_inputs: Any, dynamic_shapes: Any) -> Trace:
    call = _Call(module, example_inputs)
    axes = axes_by_leaf(call.arguments, dynamic_shapes)
    call.vary([path for path, spec in axes.items() if spec and _is_int(call.leaves[path])])
    try:
        # By default PyTorch assumes that an extent is at least 2, and notes no condition for `x[:, 1]` or `n > 1`.
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), shape_config.patch(backed_size_oblivious=True):
            program = _exported(call, axes).run_decompositions(decomposition_table())
    except Error:
        raise
    except Exception as error:  # `forward` may raise anything
        where = users_line("".join(traceback.format_tb(error.__traceback__)))
        raise ConversionError(
            f"torch.export cannot trace the module{where}. {type(error).__name__}: {error}"
        ) from error
    positions = {path: ["parameter", position] for position, path in enumerate(call.inputs)}
    leaves = [(path, positions.get(path) or fixed(value)) for path, value in call.leaves.items()]
    return Trace(program, call.positional, leaves, [axes.get(path) for path in call.inputs], call.result, call.changes)


def _exported(call: "_Call", axes: dict[Path, Any]) -> Any:
    """What PyTorch cannot prove of the extents is deferred, and a built model checks it at each call."""
    while True:
        values = tuple(map(_example, call.inputs.values()))
        spec = tuple(axes.get(path) or (Dim.AUTO if _is_int(each) else None) for path, each in call.inputs.items())
        options = {"dynamic_shapes": (spec,), "prefer_deferred_runtime_asserts_over_guards": True} if any(spec) else {}
        with contextlib.suppress(_Again), attributes_kept(call.module):
            return torch.export.export(_Flat(call), values, **options)


class _Again(BaseException):
    """The trace has shown something that the next one must know from its start."""


class _Call:
    """Calls the module with other tensors in the example's structure, and notes what it returns and changes."""

    def __init__(self, module: Any, example: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise OptionError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}.")
        example = (example,) if isinstance(example, torch.Tensor) else example
        if not isinstance(example, tuple | list | Mapping):
            raise OptionError(f"example_inputs must be a tuple or a dict, not {type(example).__name__}.")
        self.module, self.by_keyword = module, isinstance(example, Mapping)
        params = inspect.signature(module.forward).parameters.values()
        self.positional = [each.name for each in params if each.kind <= each.POSITIONAL_OR_KEYWORD]
        if not self.by_keyword:
            self.positional += [f"args.{i}" for i in range(len(example) - len(self.positional))]
        self.arguments = dict(example if self.by_keyword else zip(self.positional, example, strict=False))
        self.leaves = {path: value for path, value, parts in _checked_walk(self.arguments) if path and not parts}
        self.inputs = {path: value for path, value in self.leaves.items() if isinstance(value, torch.Tensor)}
        self.assigned: set[Key] = set()
        """The attributes that `forward` assigns. It must do without their old values."""
        self.result: Tree = []
        self.changes: list[tuple[Path, Tree]] = []

    def __call__(self, inputs: tuple[Any, ...]) -> list[Any]:
        given = dict(zip(self.inputs, inputs, strict=True))
        arguments = mapped(self.arguments, lambda path, value: given.get(path, value))
        before = list(walk(arguments))
        attributes, buffers = plain_attributes(self.module), buffers_of(self.module)
        with never_read_first(self.assigned), TracedData():
            returned = self.module(**arguments) if self.by_keyword else self.module(*arguments.values())
        assigned = changed_attributes(attributes, self.module) - self.assigned
        changed = {path: (value, new) for path, value, old in before if (new := _new_parts(value, old))}
        counters = [
            (*path, key)
            for path, (_, parts) in changed.items()
            for key in parts
            if _is_int(self.leaves.get((*path, key))) and (*path, key) not in self.inputs
        ]
        if assigned or counters:
            self.assigned |= assigned
            self.vary(counters)
            raise _Again
        outputs: list[Any] = []
        known = {id(value): path for path, value, _ in before}
        self.result = _described(returned, known, outputs)
        self.changes = [(path, _contents(value, known, outputs)) for path, (value, _) in changed.items()]
        return write_assigned(buffers, self.module, outputs)

    def vary(self, integers: list[Path]) -> None:
        """Makes these leaves inputs too."""
        self.inputs = {path: value for path, value in self.leaves.items() if path in self.inputs or path in integers}


class _Flat(torch.nn.Module):
    def __init__(self, call: _Call) -> None:
        super().__init__()
        self.module, self._call = call.module, call.__call__

    def forward(self, *inputs: Any) -> list[Any]:
        return self._call(inputs)


def _checked_walk(arguments: dict[str, Any]) -> Iterator[tuple[Path, Any, Any]]:
    holders: dict[int, Path] = {}
    for path, value, parts in walk(arguments):
        if isinstance(value, torch.nn.Module) or (hasattr(value, "__dlpack__") and not torch.is_tensor(value)):
            raise OptionError(f"{spelled(path)} is a {type(value).__name__}. The example inputs must be tensors.")
        if parts and not isinstance(value, tuple) and holders.setdefault(id(value), path) != path:
            raise OptionError(f"{spelled(path)} is also {spelled(holders[id(value)])}. Give each its own copy.")
        yield path, value, parts


def _example(value: Any) -> Any:
    """A built model sees dense inputs that share no memory."""
    return value.detach().clone(memory_format=torch.contiguous_format) if torch.is_tensor(value) else value


def _is_int(value: Any) -> bool:
    return type(value) is int


def _new_parts(value: Any, old: dict[Any, Any] | None) -> list[Any]:
    new, old = parts_of(value) or {}, old or {}
    return [key for key in new | old if key not in new or key not in old or not is_same(new[key], old[key])]


def _described(value: Any, known: dict[int, Path], outputs: list[Any]) -> Tree:
    if value is None or isinstance(value, bool | int | float | str):
        return ["value", value]
    if id(value) in known:
        return ["input", known[id(value)]]
    if torch.is_tensor(value) or is_symbolic(value):
        if not any(value is each for each in outputs):
            outputs.append(value)
        return ["output" if torch.is_tensor(value) else "formula", [value is each for each in outputs].index(True)]
    if parts_of(value) is not None:
        return _contents(value, known, outputs)
    if (leaf := fixed(value))[0] == "opaque":
        raise ConversionError(f"forward gives a {type(value).__name__}, which a built model cannot. Return tensors.")
    return leaf


def _contents(value: Any, known: dict[int, Path], outputs: list[Any]) -> Tree:
    parts, base = parts_of(value) or {}, next(name for name, kind in BASES.items() if isinstance(value, kind))
    if not all(isinstance(key, str | int) for key in parts):
        raise ConversionError("forward gives a dict whose keys are not all strings or integers.")
    return [base, global_name(type(value)), list(parts), [_described(part, known, outputs) for part in parts.values()]]
