"""`dynamic_shapes`, as the axes that vary in each input."""

from typing import Any

import torch

from ...errors import OptionError
from ..trees import Path, parts_of, spelled, walk


def axes_by_leaf(arguments: dict[str, Any], dynamic_shapes: Any) -> dict[Path, Any]:
    """The axes that are given for an object, or for a list of tensors, hold for each tensor in it that has them."""
    if dynamic_shapes is not None and not isinstance(dynamic_shapes, dict):
        if not isinstance(dynamic_shapes, tuple | list) or len(dynamic_shapes) != len(arguments):
            raise OptionError("dynamic_shapes must be a dict by argument, or have one entry for each argument.")
        dynamic_shapes = dict(zip(arguments, dynamic_shapes, strict=True))
    return _spread(arguments, dynamic_shapes, ())


def _spread(value: Any, spec: Any, path: Path) -> dict[Path, Any]:
    parts, inner = parts_of(value), parts_of(spec) if _is_nested(spec) else None
    if spec is None or inner == {}:
        return {}
    if parts is None and (torch.is_tensor(value) or inner is None):
        return {path: inner or spec}
    is_axes = inner and all(isinstance(key, int) for key in inner) and not any(map(_is_nested, inner.values()))
    if path and parts and inner and is_axes:
        tensors = ((at, each) for at, each, _ in walk(value, path) if torch.is_tensor(each))
        return {at: {axis: dim for axis, dim in inner.items() if axis < x.ndim} for at, x in tensors}
    if inner is None or parts is None or inner.keys() - parts.keys():
        raise OptionError(f"dynamic_shapes does not fit {spelled(path) or 'the names of the arguments'}.")
    return {at: axes for key, each in inner.items() for at, axes in _spread(parts[key], each, (*path, key)).items()}


def _is_nested(spec: Any) -> bool:
    return isinstance(spec, tuple | list | dict)
