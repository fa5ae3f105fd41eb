"""Each operator between ranks beside what one rank would compute alone, in float64. Each seed has other operands."""

import torch
from torch.nn import functional

from tvm_dsm import overlap


def values(ranks, seed, *shape, scale=1.0):
    """The same on every rank."""
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).half().to(ranks.device)


def mine(ranks, whole, axis=0):
    return whole.chunk(ranks.count, axis)[ranks.rank].contiguous()


def block(ranks, **options):
    """Shards of 120 rows are no multiple of any tile."""
    tokens, hidden = 120 * ranks.count, 88 * ranks.count
    op = overlap.ffn(ranks, tokens, 40, 88, activation="silu", gated=True, **options)
    gate, up = values(ranks, 1, 2, hidden, 40, scale=0.15)
    down = values(ranks, 2, 40, hidden, scale=0.1)

    def call(seed):
        x = mine(ranks, values(ranks, seed, tokens, 40))
        got = op(x, mine(ranks, gate), mine(ranks, up), mine(ranks, down, 1))
        return got, functional.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T) @ down.double().T

    return op, call


def scatter(ranks, **options):
    """It is wide enough for a lead's narrower tiles."""
    tokens, width = 200 * ranks.count, 64 * ranks.count
    op, w = overlap.gemm_reduce_scatter(ranks, tokens, 64, 328, **options), values(ranks, 1, 328, width, scale=0.1)

    def call(seed):
        x = values(ranks, seed, tokens, width)
        return op(mine(ranks, x, 1), mine(ranks, w, 1)), mine(ranks, x).double() @ w.double().T

    return op, call


def experts(ranks, **options):
    """The routing is even, all on one expert, partly on none, or leaves most experts empty."""
    tokens, count, hidden = 40 * ranks.count, 5, 24 * ranks.count
    op = overlap.moe(ranks, tokens, 48, 24, experts=count, top_k=2, activation="gelu_tanh", **options)
    up, down = values(ranks, 1, count, hidden, 48, scale=0.15), values(ranks, 2, count, 48, hidden, scale=0.1)

    def call(seed):
        low, high = [(0, count), (3, 4), (-1, count + 1), (0, 2)][seed % 4]
        routing = torch.randint(low, high, (tokens, 2), generator=torch.Generator().manual_seed(seed)).to(ranks.device)
        x, shares = values(ranks, seed, tokens, 48), values(ranks, seed + 1, tokens, 2).float().softmax(1)
        x, routing, shares = (mine(ranks, each) for each in (x, routing, shares))
        got = op(x, routing.int(), shares, mine(ranks, up, 1), mine(ranks, down, 2))
        h = functional.gelu(torch.einsum("tk,tjnk->tjn", x.double(), up.double()[routing % count]), approximate="tanh")
        shares = shares.double() * ((routing >= 0) & (routing < count))
        return got, torch.einsum("tj,tjk,tjnk->tn", shares, h, down.double()[routing % count])

    return op, call


def attention(ranks, causal=True, chunk=24, heads=(6, 2), width=40, **options):
    tokens = 2 * chunk * ranks.count
    op = overlap.attention(ranks, tokens, heads[0], width, kv_heads=heads[1], causal=causal, **options)
    assert sorted(torch.cat(ranks.gathered(op.positions.cpu())).tolist()) == list(range(tokens))
    assert not causal or len(set(ranks.gathered(int(op.positions.sum())))) == 1

    def call(seed):
        q, k, v = values(ranks, seed, heads[0] + 2 * heads[1], tokens, width).split([*heads, heads[1]])
        want = functional.scaled_dot_product_attention(
            q.double(), k.double(), v.double(), is_causal=causal, enable_gqa=True
        )
        return op(*(each[:, op.positions] for each in (q, k, v))), want[:, op.positions]

    return op, call


def all_reduce(ranks, norm="rms", tokens=3, cols=72, **options):
    op = overlap.gemm_all_reduce(ranks, tokens, 32, cols, norm=norm, eps=0.01, **options)
    w, (gain, bias) = values(ranks, 1, cols, 32 * ranks.count, scale=0.1), values(ranks, 2, 2, cols)

    def call(seed):
        x, residual = values(ranks, seed, tokens, 32 * ranks.count), values(ranks, seed + 1, tokens, cols)
        more, y = {None: [], "rms": [residual, gain], "layer": [residual, gain, bias]}[norm], x.double() @ w.double().T
        got = op(mine(ranks, x, 1), mine(ranks, w, 1), *more)
        if norm:
            function = functional.rms_norm if norm == "rms" else functional.layer_norm
            y = y + residual
            got, y = (
                torch.cat(got),
                torch.cat([y, function(y, [cols], *(each.double() for each in more[1:]), eps=0.01)]),
            )
        if seed < 4:
            ranks.agree("the bits", got.tolist())
        return got, y

    return op, call
