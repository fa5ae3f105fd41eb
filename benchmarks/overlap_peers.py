"""An operator's products in PyTorch, whole or in steps that another stream's copies can overlap."""

import functools

import torch
from torch.nn.attention.bias import causal_lower_right

from tvm_dsm.overlap.attending import Attending


def shard_of(operation, inputs):
    """What a rank gives to a gather."""
    return torch.cat(inputs[1:], 2).flatten(0, 1) if isinstance(operation, Attending) else inputs[0]


def steps(operation, rank, inputs, moved, out, pieces=None):
    """Each is the (owner, rows of its shard) that it needs or makes, and its work. With no pieces there is one.

    `moved` is the gathered matrix, or a scatter's partial sums. A mixture's routing and shares are all ranks'.
    """
    owners = [(rank + 1 + hop) % operation.ranks for hop in range(operation.ranks)]
    if isinstance(operation, Attending):
        per_head = operation.shard // operation.kv_heads
        return [
            (
                [(owner, slice(heads.start * per_head, heads.stop * per_head)) for owner in owners],
                functools.partial(_attend, operation, rank, inputs[0], moved, out, heads),
            )
            for heads in _cut(operation.kv_heads, pieces or 1)
        ]

    def product(rows):
        if operation.experts:
            return lambda: _mix(*(each[rows] for each in inputs[:3]), inputs[3], moved[rows])
        x, y = (moved, out) if operation.gathers else (inputs[0], moved)
        return functools.partial(torch.mm, x[rows], inputs[1].T, out=y[rows])

    if pieces is None:
        return [([(owner, slice(None)) for owner in owners], product(slice(None)))]
    return [
        ([(owner, rows)], product(slice(owner * operation.shard + rows.start, owner * operation.shard + rows.stop)))
        for owner in (owners[::-1] if operation.gathers else owners)
        for rows in _cut(operation.shard, 1 if owner == rank else pieces)
    ]


def _cut(count, pieces):
    size = -(-count // pieces)
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def _attend(operation, rank, q, gathered, out, heads):
    group, page = operation.heads // operation.kv_heads, operation.page
    pages = gathered.view(operation.ranks, operation.kv_heads, 2, page, -1)[:, heads]
    k, v = torch.cat([pages[:, :, 0], pages[:, :, 1].flip(0)]).transpose(0, 1).flatten(1, 2)[None].chunk(2, 3)
    for chunk in range(2):
        own = slice(heads.start * group, heads.stop * group), slice(chunk * page, (chunk + 1) * page)
        seen = (operation.chunk_number(rank, chunk) + 1) * page
        out[own] = torch.nn.functional.scaled_dot_product_attention(
            q[own][None], k[:, :, :seen], v[:, :, :seen], causal_lower_right(page, seen), enable_gqa=True
        )[0]


def _mix(x, routing, shares, w, out):
    experts, order = routing.view(-1).sort()
    ends = torch.searchsorted(experts, torch.arange(len(w), device=x.device), right=True, out_int32=True)
    results = torch._grouped_mm(x.flatten(0, 1)[order], w.mT, ends)[order.argsort()]
    torch.bmm(shares[:, None].to(x.dtype), results.view(*routing.shape, -1), out=out[:, None])
