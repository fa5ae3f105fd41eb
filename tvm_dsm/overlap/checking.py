"""Seeded operands for any rank, so that each can work out its own right result alone."""

import itertools
from typing import Any

import torch

from ..errors import TuningError
from ..runtime.signature import Param
from .attending import Attending
from .plan import Operation

_ACTIVATIONS = {name: getattr(torch.nn.functional, name) for name in ("relu", "silu", "gelu")} | {
    "identity": lambda x: x,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}
_TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5}
_QUERIES_AT_ONCE = 1024


def params_of(operation: Operation) -> tuple[Param, ...]:
    """The output is the last."""
    dtype, shard, tokens, mixes = operation.dtype, operation.shard, operation.tokens, bool(operation.experts)
    if isinstance(operation, Attending):
        q, kv = (
            (n, operation.keys // operation.ranks, operation.out_width) for n in (operation.heads, operation.kv_heads)
        )
        return Param("q", q, dtype), Param("k", kv, dtype), Param("v", kv, dtype), Param("y", q, dtype, "output")
    weights = (*[operation.experts] * mixes, operation.out_width, operation.width)
    rows = [(shard,), (tokens, *[operation.top_k] * mixes)][:: 1 if operation.gathers else -1]
    return (
        Param("x", (*rows[0], operation.width), dtype),
        *[Param("routing", (shard, operation.top_k), "int32")] * mixes,
        *[Param("shares", (shard, operation.top_k), "float32")] * (mixes and not operation.gathers),
        *(Param(name, weights, dtype) for name in (("w_gate", "w_up") if operation.gated else ("w",))),
        Param("y", (*rows[1], operation.out_width), dtype, "output"),
    )


def example(operation: Operation, rank: int, device: torch.device) -> list[torch.Tensor]:
    random = torch.Generator(device).manual_seed(rank)

    def made(param: Param) -> torch.Tensor:
        if param.name == "routing":
            return torch.randint(operation.experts, param.shape, generator=random, device=device, dtype=torch.int32)
        scale = operation.width**-0.5 if param.name.startswith("w") else 1
        return (torch.randn(param.shape, generator=random, device=device) * scale).to(getattr(torch, param.dtype))

    return [made(param) for param in params_of(operation)[:-1]]


def expected(operation: Operation, rank: int, device: torch.device) -> torch.Tensor:
    """In float64."""
    everyone, own = (
        (example(operation, each, device) for each in range(operation.ranks)),
        example(operation, rank, device),
    )
    if isinstance(operation, Attending):
        return _attended(
            operation, rank, own[0], *(torch.cat(x, 1) for x in zip(*(x[1:] for x in everyone), strict=True))
        )
    mixes = bool(operation.experts)
    if not operation.gathers:
        return sum(scattered_part(operation, rank, each, own) for each in everyone)
    x, *routings = (torch.cat(shards) for shards in zip(*(each[: 1 + mixes] for each in everyone), strict=True))
    if not mixes:
        return _product(operation, x, None, own[1:])
    return _product(operation, x[:, None].expand(-1, operation.top_k, -1), routings[0], own[2:])


def scattered_part(operation: Operation, rank: int, senders: list[torch.Tensor], own: list[torch.Tensor]) -> Any:
    """What a sender adds to this rank's rows, from the inputs of both."""
    x, routing = senders[0].chunk(operation.ranks)[rank], own[1] if operation.experts else None
    results = _product(operation, x, routing, senders[-1:])
    return (results * own[2][..., None]).sum(1) if operation.experts else results


def positions(operation: Attending, rank: int) -> torch.Tensor:
    starts = torch.tensor([operation.chunk_number(rank, each) * operation.page for each in range(operation.chunks)])
    return (starts[:, None] + torch.arange(operation.page)).view(-1)


def _product(operation: Operation, x: torch.Tensor, routing: Any, weights: list[torch.Tensor]) -> torch.Tensor:
    if routing is None:
        first, *up = (x.double() @ each.double().T for each in weights)
        return _ACTIVATIONS[operation.activation](first) * (up[0] if up else 1)
    out = x.new_zeros((*routing.shape, operation.out_width), dtype=torch.float64)
    for expert in range(operation.experts):
        out[routing == expert] = _product(operation, x[routing == expert], None, [each[expert] for each in weights])
    return out


def _attended(operation: Attending, rank: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    at = torch.stack([positions(operation, each) for each in range(operation.ranks)]).to(q.device)
    out = torch.empty_like(q, dtype=torch.float64)
    for head, first in itertools.product(range(len(q)), range(0, q.shape[1], _QUERIES_AT_ONCE)):
        rows, shared = slice(first, first + _QUERIES_AT_ONCE), head * len(k) // len(q)
        scores = operation.scale * q[head, rows].double() @ k[shared].double().T
        is_hidden = (at.view(-1) > at[rank, rows, None]) & operation.causal
        out[head, rows] = scores.masked_fill(is_hidden, -torch.inf).softmax(1) @ v[shared].double()
    return out


def verify(got: torch.Tensor, want: torch.Tensor) -> None:
    error = float(torch.dist(got.double(), want) / want.norm().clamp(min=1e-300))
    if not error <= _TOLERANCES[str(got.dtype).removeprefix("torch.")]:
        raise TuningError(f"Wrong result: it is off by {error:.2g}.")
