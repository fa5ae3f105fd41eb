"""Seeded operands for any rank, so that each can work out its own right result alone."""

import torch

from ..errors import TuningError
from ..runtime.signature import Param
from .plan import Operation

_ACTIVATIONS = {"identity": lambda x: x, **{n: getattr(torch.nn.functional, n) for n in ("relu", "silu", "gelu")}}
_TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5}


def params_of(operation: Operation) -> tuple[Param, ...]:
    """The output is the last."""
    dtype, shard, tokens = operation.dtype, operation.shard, operation.tokens
    weights = (*[operation.experts] * bool(operation.experts), operation.out_width, operation.width)
    rows = (tokens, operation.top_k) if operation.experts else (tokens if operation.gathers else shard,)
    return (
        Param("x", (shard if operation.gathers else tokens, operation.width), dtype),
        *[Param("routing", (shard, operation.top_k), "int32")] * bool(operation.experts),
        *(Param(name, weights, dtype) for name in (("w_gate", "w_up") if operation.gated else ("w",))),
        Param("y", (*rows, operation.out_width), dtype, "output"),
    )


def example(operation: Operation, rank: int, device: torch.device) -> list[torch.Tensor]:
    random = torch.Generator(device).manual_seed(rank)

    def made(param: Param) -> torch.Tensor:
        if param.name == "routing":
            return torch.randint(operation.experts, param.shape, generator=random, device=device, dtype=torch.int32)
        scale = 1 if param.name == "x" else operation.width**-0.5
        return (torch.randn(param.shape, generator=random, device=device) * scale).to(getattr(torch, param.dtype))

    return [made(param) for param in params_of(operation)[:-1]]


def expected(operation: Operation, rank: int, device: torch.device) -> torch.Tensor:
    """In float64."""
    everyone = (example(operation, each, device) for each in range(operation.ranks))
    if not operation.gathers:
        return sum(x[rank * operation.shard :][: operation.shard].double() @ w.double().T for x, w in everyone)
    mixes = bool(operation.experts)
    x, *routing = (torch.cat(shards) for shards in zip(*(each[: 1 + mixes] for each in everyone), strict=True))
    weights = example(operation, rank, device)[1 + mixes :]

    def result(rows: torch.Tensor, *expert: int) -> torch.Tensor:
        first, *up = (rows.double() @ each[expert].double().T for each in weights)
        return _ACTIVATIONS[operation.activation](first) * (up[0] if up else 1)

    if not mixes:
        return result(x)
    out = x.new_zeros((*routing[0].shape, operation.out_width), dtype=torch.float64)
    for expert in range(operation.experts):
        tokens, choices = torch.nonzero(routing[0] == expert, as_tuple=True)
        out[tokens, choices] = result(x[tokens], expert)
    return out


def verify(got: torch.Tensor, want: torch.Tensor) -> None:
    error = float(torch.dist(got.double(), want) / want.norm().clamp(min=1e-300))
    if not error <= _TOLERANCES[str(got.dtype).removeprefix("torch.")]:
        raise TuningError(f"Wrong result: it is off by {error:.2g}.")
