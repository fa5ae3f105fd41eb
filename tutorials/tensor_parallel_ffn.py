"""A gated feed-forward block whose weights are split over the ranks, and whose tokens are too. It needs torch.

    torchrun --standalone --nproc-per-node 2 tutorials/tensor_parallel_ffn.py

Each rank takes an H100, or they share the one that there is. With none, they run on the CPU.
"""

import os

import torch

from tvm_dsm import overlap

torch.distributed.init_process_group("gloo")
gpus = torch.cuda.device_count()
ranks = overlap.Ranks(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
tokens, width, hidden = 128 * ranks.count, 256, 384 * ranks.count

block = overlap.ffn(ranks, tokens, width, hidden // ranks.count, activation="silu", gated=True, max_trials=2)

torch.manual_seed(0)  # so that every rank has the whole problem, and can check its part
x, gate, up, down = (
    (torch.randn(shape) * scale).half().to(ranks.device)
    for shape, scale in [
        ((tokens, width), 1),
        ((hidden, width), 0.06),
        ((hidden, width), 0.06),
        ((width, hidden), 0.04),
    ]
)


def mine(whole, axis=0):
    return whole.chunk(ranks.count, axis)[ranks.rank].contiguous()


y = block(mine(x), mine(gate), mine(up), mine(down, 1))
ranks.check()

own = mine(x).double()
want = (torch.nn.functional.silu(own @ gate.double().T) * (own @ up.double().T)) @ down.double().T
error = max(ranks.gathered(float(torch.dist(y.double(), want) / want.norm())))
if ranks.rank == 0:
    print(f"Gather:  {block.up.plan}\nScatter: {block.down.plan}\nRelative error: {error:.1e}")
assert error < 1e-3
block.close()
torch.distributed.destroy_process_group()
