"""A decoder layer whose weights are split over the ranks: a prompt, and then one new token. It needs torch.

    torchrun --standalone --nproc-per-node 2 tutorials/tensor_parallel_layer.py

Each rank takes an H100, or they share the one that there is. With none, they run on the CPU.
"""

import os

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from tvm_dsm import overlap

torch.distributed.init_process_group("gloo")
gpus = torch.cuda.device_count()
ranks = overlap.Ranks(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
tokens, width, head, own_heads, own_hidden = 64 * ranks.count, 256, 32, 2, 192
own_width, eps, options = own_heads * head, 1e-6, {"max_trials": 2}

torch.manual_seed(0)  # so that every rank has the whole layer, and can check its part


def weight(*shape):
    """A slice for each rank."""
    return (torch.randn(ranks.count, *shape) / width**0.5).half().to(ranks.device)


qkv, out = weight(3 * own_width, width), weight(width, own_width)
gate, up, down = weight(own_hidden, width), weight(own_hidden, width), weight(width, own_hidden)
x, gain, me = torch.randn(tokens + 1, width).half().to(ranks.device), 1 + weight(width)[0], ranks.rank


def norm(h):
    return rms_norm(h, [width], gain.to(h.dtype), eps)


def attend(projected):
    q, k, v = projected.view(-1, 3, own_heads, head).permute(1, 2, 0, 3)
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).reshape(-1, own_width)


# The prompt. Each rank has its share of the tokens, which are gathered and scattered behind the products.
project = overlap.all_gather_gemm(ranks, tokens, width, 3 * own_width, **options)
merge = overlap.gemm_reduce_scatter(ranks, tokens, own_width, width, **options)
block = overlap.ffn(ranks, tokens, width, own_hidden, activation="silu", gated=True, **options)

h = x[:-1].chunk(ranks.count)[me]
cache = project(norm(h), qkv[me])
h = h + merge(attend(cache), out[me])
prompt = h + block(norm(h), gate[me], up[me], down[me])

# The new token. Each rank has all of it, and an AllReduce ends with the residual and the next norm.
after_attention = overlap.gemm_all_reduce(ranks, 1, own_width, width, norm="rms", eps=eps, **options)
after_block = overlap.gemm_all_reduce(ranks, 1, own_hidden, width, norm="rms", eps=eps, **options)

cache = torch.cat([cache, norm(x[-1:]) @ qkv[me].T])
h, normed = after_attention(attend(cache)[-1:], out[me], x[-1:], gain)
token, _ = after_block(silu(normed @ gate[me].T) * (normed @ up[me].T), down[me], h, gain)
ranks.check()

x, qkv, out, gate, up, down = (each.double() for each in (x, qkv, out, gate, up, down))
h = x + sum(attend(norm(x) @ qkv[rank].T) @ out[rank].T for rank in range(ranks.count))
want = h + (silu(norm(h) @ gate.mT) * (norm(h) @ up.mT) @ down.mT).sum(0)
pairs = (prompt, want[:-1].chunk(ranks.count)[me]), (token, want[-1:])
error = max(ranks.gathered(max(float(torch.dist(got.double(), right) / right.norm()) for got, right in pairs)))
if me == 0:
    print(f"Gather:  {project.plan}\nScatter: {merge.plan}\nRelative error: {error:.1e}")
assert error < 2e-3
for each in project, merge, block, after_attention, after_block:
    each.close()
torch.distributed.destroy_process_group()
