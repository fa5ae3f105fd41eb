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


@_decomposes(aten.masked_scatter.default)
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    if source.numel() == 0:
        return x.clone()
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[places].view(x.shape), x)


@_decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    sequence: Any, x: Any, *, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Any:
    """It counts the smaller entries, for which their order does not matter."""
    x = torch.full((), x, dtype=torch.result_type(sequence, x)) if not torch.is_tensor(x) else x
    entries, x = sequence.unsqueeze(-2) if sequence.ndim > 1 else sequence, x.unsqueeze(-1)
    is_after = (entries > x if right or side == "right" else entries >= x) | (entries.isnan() & ~x.isnan())
    return (~is_after).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@_decomposes(aten.kthvalue.default)
def _kthvalue(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    picked = (each.narrow(dim, k - 1, 1) if x.ndim else each for each in x.sort(dim=dim, stable=True))
    return tuple(each if keepdim else each.squeeze(dim) for each in picked)
