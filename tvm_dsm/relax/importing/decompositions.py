"""PyTorch's own decompositions for each operator with no converter, and a few that it lacks or spells badly for us."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table as registered

from .converters import converter_of

Decomposition = Callable[..., Any]
aten = torch.ops.aten
_PRIMITIVES = "abs add clone exp log maximum minimum mul neg reshape round sqrt sub where"
"""Those that PyTorch's decompositions call directly, and that mean what its function of that name does."""
_OWN: dict[Any, Decomposition] = {}


def decomposition_table() -> dict[Any, Decomposition]:
    """A new one each time, since `run_decompositions` takes entries out of it."""
    return dict(_table())


@functools.cache
def _table() -> dict[Any, Decomposition]:
    def is_plain(op: Any) -> bool:
        """A random operator stays whole, to be refused by its name."""
        is_functional = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten" and not op._schema.is_mutable
        return is_functional and torch.Tag.nondeterministic_seeded not in op.tags

    table = {op: each for op, each in registered.items() if is_plain(op)}
    table |= torch.export.default_decompositions().materialize()
    for name in _PRIMITIVES.split():
        table[getattr(torch.ops.prims, name).default] = getattr(torch, name)
    return {op: each for op, each in table.items() if not converter_of(op)} | _OWN


def _decomposes(*ops: Any) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        _OWN.update(dict.fromkeys(ops, function))
        return function

    return register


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


@_decomposes(aten.median.dim)
def _median(x: Any, dim: int, keepdim: bool = False) -> Any:
    """The lower of two middles, or the first NaN."""
    middle = _kthvalue(x, (x.size(dim) + 1) // 2 if x.ndim else 1, dim, keepdim)
    greatest = x.max(dim, keepdim)
    return tuple(torch.where(greatest[0].isnan(), *pair) for pair in zip(greatest, middle, strict=True))


@_decomposes(aten.median.default)
def _median_of_all(x: Any) -> Any:
    return _median(x.flatten(), 0)[0] if x.numel() else x.mean(dtype=torch.float32).to(x.dtype)


def _evenly_spaced(start: Any, end: Any, steps: int, dtype: Any, device: Any) -> Any:
    """In float64, from the nearer end, between ends that are first rounded to the result's type."""
    ends = (x if torch.is_tensor(x) else torch.full((), x, dtype=torch.float64, device=device) for x in (start, end))
    start, end = (each.to(dtype).double() for each in ends)
    i, step = torch.arange(steps, device=device), (end - start) / max(1, steps - 1)
    return torch.where(i < max(1, steps // 2), start + step * i, end - step * (steps - 1 - i))


_ENDS = ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


@_decomposes(*(getattr(aten.linspace, each) for each in _ENDS))
def _linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    dtype = dtype or torch.get_default_dtype()
    return _evenly_spaced(start, end, steps, dtype, device).to(dtype)


@_decomposes(*(getattr(aten.logspace, each) for each in _ENDS))
def _logspace(
    start: Any, end: Any, steps: int, base: float = 10, *, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    dtype = dtype or torch.get_default_dtype()
    return torch.pow(base, _evenly_spaced(start, end, steps, dtype, device)).to(dtype)


@_decomposes(aten.sign.default)
def _sign(x: Any) -> Any:
    return ((x > 0).to(torch.int8) - (x < 0).to(torch.int8)).to(x.dtype)


@_decomposes(aten.take.default)
def _take(x: Any, index: Any) -> Any:
    return x.flatten()[index.flatten()].view(index.shape)


@_decomposes(aten.bilinear.default)
def _bilinear(left: Any, right: Any, weight: Any, bias: Any = None) -> Any:
    pairs = (left.unsqueeze(-1) * right.unsqueeze(-2)).flatten(-2)
    return torch.nn.functional.linear(pairs, weight.flatten(1), bias)
