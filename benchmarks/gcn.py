"""Times a training step of a two-layer GCN, with our operators and with torch.sparse. It needs a GPU and PyTorch.

python benchmarks/gcn.py pubmed.npz [--hidden 16 256]
"""

import argparse
import statistics
import time

import numpy as np
import scipy.sparse
import torch

import tvm_dsm.torch

FEATURES, CLASSES = 500, 3  # as in pubmed


def normalised(a):
    a = ((a + a.T + scipy.sparse.eye_array(a.shape[0])) != 0).astype(np.float64)
    scale = scipy.sparse.diags_array(a.sum(1) ** -0.5)
    return scipy.sparse.csr_array(scale @ a @ scale, dtype=np.float32)


def on_gpu(a, dtype=torch.float32):
    arrays = (torch.tensor(each, device="cuda") for each in (a.indptr, a.indices, a.data))
    return torch.sparse_csr_tensor(*arrays, a.shape).to(dtype)


class Symmetric(torch.autograd.Function):
    """The best use of torch.sparse: its own backward pass transposes the matrix at every step."""

    @staticmethod
    def forward(ctx, a, x):
        ctx.a = a
        return a @ x

    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.a @ gradient


def trainer(aggregations, nodes, hidden, dtype=torch.float32):
    """A step returns the first layer's gradient."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        x, labels = torch.randn(nodes, FEATURES).to(dtype), torch.randint(CLASSES, (nodes,))
        first, second = torch.nn.Linear(FEATURES, hidden).to(dtype), torch.nn.Linear(hidden, CLASSES).to(dtype)
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], fused=True)

    def step():
        optimizer.zero_grad()
        scores = aggregations[1](second(aggregations[0](first(x)).relu()))
        torch.nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()
        return first.weight.grad

    return step


def step_us(step):
    started = time.perf_counter()
    for _ in range(50):
        step()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - started) / 50


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("matrix")
    parser.add_argument("--hidden", nargs="+", type=int, default=[16, 256])
    parser.add_argument("--trials", type=int, default=16)
    options = parser.parse_args()
    a = normalised(tvm_dsm.sparse.load(options.matrix))
    csr, nodes = on_gpu(a), a.shape[0]

    def operator(width):
        mod = tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=a, B=(nodes, width))
        kernel = tvm_dsm.tune(mod, "cuda", max_trials=options.trials).build()
        return tvm_dsm.torch.custom_op(kernel, max_trials=options.trials)

    print("| Hidden | torch.sparse | The same, with no transposing | tvm_dsm | Gradient's error |")
    for hidden in options.hidden:
        ways = [[csr.mm] * 2, [lambda x: Symmetric.apply(csr, x)] * 2, [operator(hidden), operator(CLASSES)]]
        steps = [trainer(way, nodes, hidden) for way in ways]
        want = trainer([on_gpu(a, torch.float64).mm] * 2, nodes, hidden, torch.float64)()
        error = torch.dist(steps[-1]().double(), want) / want.norm()
        times = map(statistics.median, zip(*([step_us(step) for step in steps] for _ in range(7)), strict=True))
        print(f"| {hidden} | {' | '.join(f'{each:.0f}' for each in times)} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
