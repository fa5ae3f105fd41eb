"""How a call of an imported module maps to its `main`, which takes and gives flat lists of tensors."""

import functools
import json
import math
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import ArgumentError
from .trees import BASES, Path, assembled, global_name, refill, resolved, spelled, walk

ATTRIBUTE = "tvm_dsm.interface"
"""Of `main`: its Interface, as JSON."""
INITIAL_STATE = "initial_state"
"""The function that gives the first values of the state, as a tuple."""

_OPERATORS = "add mul floordiv mod truediv pow eq ne lt le gt ge not_"

Formula = Any
"""A number, ["extent", parameter, axis], ["integer", parameter], or a key of OPERATIONS and then its operands."""
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")},
    **{"and": operator.and_, "or": operator.or_, "min": min, "max": max, "float": float},
}

Tree = list[Any]
"""A kind and its details: ["value", JSON], ["global", name], ["device"], ["opaque", text], ["parameter", position],
["output", position], ["formula", Formula], ["input", Path], or [a key of BASES, the class's name, keys, Trees]."""


@dataclass(frozen=True)
class Interface:
    """`main` takes the inputs and then the state. It returns the results, the written values, and then the checks."""

    positional: list[str]
    """The names of the arguments that may be given by position."""
    leaves: list[tuple[Path, Tree]]
    """All that the arguments hold: parameters of `main`, and values that were fixed by the import."""
    state: int
    """How many parameters, the last ones, live on from call to call."""
    written: list[int]
    """The parameters, inputs or state, that have a new value after a call."""
    checks: list[str]
    """The message of each boolean scalar that is true where PyTorch would have raised. No check guards memory."""
    conditions: list[tuple[Formula, str]]
    """What the extents must satisfy, and that in words."""
    result: Tree
    changes: list[tuple[Path, Tree]]
    """The lists, dicts and objects among the arguments that hold other things after a call."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "Interface":
        return Interface(**json.loads(text))

    def arguments(self, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name."""
        if len(args) > len(self.positional):
            raise ArgumentError(f"The model takes {len(self.positional)} arguments by position, but got {len(args)}.")
        given = dict(zip(self.positional, args, strict=False))
        if twice := given.keys() & named.keys():
            raise ArgumentError(f"{min(twice)} was given twice.")
        return given | named

    def inputs(self, arguments: dict[str, Any]) -> list[Any]:
        """What `main` takes before its state."""
        given, found = {path: value for path, value, parts in walk(arguments) if path and not parts}, []
        if given.keys() != self._leaves.keys():
            path = min(given.keys() ^ self._leaves.keys(), key=spelled)
            problem = "was not among the example inputs" if path in given else "is missing"
            raise ArgumentError(f"{spelled(path)} {problem}. Call the model as it was imported, or import it again.")
        for path, tree in self._leaves.items():
            if tree[0] == "parameter":
                found.append(given[path])
            elif (now := fixed(given[path])) != tree and repr(now) != repr(tree):  # a NaN is unequal to itself
                raise ArgumentError(
                    f"{spelled(path)} was {tree[-1]!r} at the import, which fixed it, and is now {given[path]!r}. "
                    "Pass a tensor for what varies, or import the module again."
                )
        return found

    def check_extents(self, inputs: Sequence[Any]) -> None:
        """For inputs that have the ranks of their parameters."""
        for formula, words in self.conditions:
            if not evaluated(formula, inputs):
                raise ArgumentError(f"The import holds only where {words}. Import the module again for these shapes.")

    def finish(self, arguments: dict[str, Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Changes the arguments' containers as `forward` does, and gives what it returns."""
        known = {path: value for path, value, _ in walk(arguments)} if self._needs_arguments else {}

        def built(kind: str, *details: Any) -> Any:
            match kind:
                case "value" | "opaque":
                    return details[0]
                case "global":
                    return _global(details[0], kind)
                case "device":
                    return getattr([*outputs, *inputs][0], "device", None)
                case "output":
                    return outputs[details[0]]
                case "formula":
                    return evaluated(details[0], inputs)
                case "input":
                    return known[tuple(details[0])]
            return assembled(_global(details[0], kind), parts(*details[1:]))

        def parts(keys: list[Any], trees: list[Tree]) -> dict[Any, Any]:
            return {key: built(*tree) for key, tree in zip(keys, trees, strict=True)}

        for path, tree in self.changes:
            refill(known[tuple(path)], parts(*tree[2:]))
        return built(*self.result)

    @functools.cached_property
    def _leaves(self) -> dict[Path, Tree]:
        return {tuple(path): tree for path, tree in self.leaves}

    @functools.cached_property
    def _needs_arguments(self) -> bool:
        return bool(self.changes) or '["input", ' in json.dumps(self.result)


def fixed(value: Any) -> Tree:
    """A leaf that is no array. A device is left open, as a module imported on one may be built for another."""
    if name := global_name(value):
        return ["global", name]
    if value is None or isinstance(value, bool | int | float | str):
        return ["value", value]
    if isinstance(value, tuple | list | dict):
        return ["opaque", "empty"]
    if global_name(type(value)) == "torch:device":
        return ["device"]
    return ["opaque", global_name(type(value)) if hasattr(value, "__dict__") else repr(value)]


def evaluated(formula: Formula, inputs: Sequence[Any]) -> Any:
    if not isinstance(formula, list):
        return formula
    name, *operands = formula
    if name == "extent":
        return inputs[operands[0]].shape[operands[1]]
    if name == "integer":
        return inputs[operands[0]]
    return OPERATIONS[name](*(evaluated(each, inputs) for each in operands))


@functools.cache
def _global(name: str, kind: str) -> Any:
    return resolved(name, types.SimpleNamespace if kind == "object" else BASES.get(kind, name))
