"""PyTorch's own decompositions for each operator with no converter, and a few that it lacks or spells badly for us."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table as registered

from .converters import converter_of

aten = torch.ops.aten
_OWN: dict[Any, Callable[..., Any]] = {}


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    """A new one each time, since `run_decompositions` takes entries out of it."""
    return dict(_table())


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    def is_plain(op: Any) -> bool:
        """A random operator stays whole, to be refused by its name."""
        is_functional = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten" and not op._schema.is_mutable
        return is_functional and torch.Tag.nondeterministic_seeded not in op.tags

    table = {op: each for op, each in registered.items() if is_plain(op)}
    table |= torch.export.default_decompositions().materialize()
    return {op: each for op, each in table.items() if not converter_of(op)} | _OWN


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda function: _OWN.update(dict.fromkeys(ops, function))


@_decomposes(aten._native_batch_norm_legit_no_training.default)
def _frozen_batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float) -> Any:
    """One scale and one shift, which a convolution's layer takes in."""
    dtype, shape = torch.promote_types(x.dtype, torch.float32), (1, -1, *[1] * (x.ndim - 2))
    scale = (variance.to(dtype) + eps).rsqrt() * (1 if weight is None else weight.to(dtype))
    shift = (0 if bias is None else bias.to(dtype)) - mean.to(dtype) * scale
    return (x.to(dtype) * scale.view(shape) + shift.view(shape)).to(x.dtype), x.new_empty(0), x.new_empty(0)
