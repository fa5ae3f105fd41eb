"""Arrays in tuples, lists, dicts and objects such as a cache of keys and values: walking, and rebuilding from JSON."""

import enum
import pkgutil
import types
from collections.abc import Callable, Iterator
from typing import Any

Path = tuple[str | int, ...]
"""The keys, positions and attribute names that lead to a part."""

_ATOMS = (type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType)
BASES: dict[str, type] = {"tuple": tuple, "list": list, "dict": dict, "object": object}


def parts_of(value: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value.items())
    is_numeric = hasattr(type(value), "__dlpack__") or hasattr(type(value), "__int__")
    if is_numeric or isinstance(value, _ATOMS) or not hasattr(value, "__dict__"):
        return None
    return dict(vars(value))


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any, dict[Any, Any] | None]]:
    """The value and all that it holds, each with its path and its parts."""
    yield path, value, (parts := parts_of(value))
    for key, part in (parts or {}).items():
        yield from walk(part, (*path, key))


def refill(container: Any, parts: dict[Any, Any]) -> Any:
    """Replaces what a list, a dict or an object holds."""
    if isinstance(container, list):
        container[:] = parts.values()
        return container
    holder = container if isinstance(container, dict) else vars(container)
    holder.clear()
    for key, part in parts.items():
        holder[key] = part
    return container


def assembled(kind: Any, parts: dict[Any, Any]) -> Any:
    """As unpickling does, it runs no constructor."""
    if issubclass(kind, tuple):
        return getattr(kind, "_make", kind)(parts.values())
    return refill(kind.__new__(kind), parts)


def mapped(value: Any, leaf: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy with other leaves."""
    if (parts := parts_of(value)) is None:
        return leaf(path, value)
    return assembled(type(value), {key: mapped(part, leaf, (*path, key)) for key, part in parts.items()})


def global_name(value: Any) -> str | None:
    """What `pkgutil.resolve_name` finds a class, a function or one of PyTorch's types by."""
    if isinstance(value, type | types.FunctionType):
        return f"{value.__module__}:{value.__qualname__}"
    if isinstance(value, enum.Enum):
        return f"{global_name(type(value))}.{value.name}"
    return str(value).replace(".", ":") if global_name(type(value)) == "torch:dtype" else None


def resolved(name: str, stand_in: Any) -> Any:
    """A deployed model may run where the library that defined its result's class is not installed."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return stand_in


def spelled(path: Path) -> str:
    return ".".join(map(str, path))
