"""Prints the table of chains in docs/performance.md. It needs an H100 and PyTorch.

python benchmarks/chains.py [G4 S2@16 C5@32 gated:8960,1536,1536 ...]
"""

import argparse
import functools
import math
import statistics
import tempfile
import time

import chain_cases
import torch
from torch.nn.functional import conv2d, linear, relu, silu

import tvm_dsm
from tvm_dsm.runtime.timing import replayed_us

COLD_BYTES = 200 << 20  # four times L2


def convolved(image, weights):
    return conv2d(image.movedim(3, 1), weights.movedim(3, 1), padding="same").movedim(1, 3)


def separate(x, *weights):
    if x.ndim == 4:
        return convolved(relu(convolved(x, weights[0])), weights[1])
    hidden = linear(x, weights[0])
    return linear(relu(hidden) if len(weights) == 2 else silu(hidden) * linear(x, weights[1]), weights[-1])


@torch.compile(dynamic=False)
def gate_times_up(both):
    half = both.shape[1] // 2
    return silu(both[:, :half]) * both[:, half:]


def relu_in_cudnn(x, first, second):
    edges, ones = [first.shape[1] // 2] * 2, [1, 1]
    hidden = torch.cudnn_convolution_relu(x.movedim(3, 1), first.movedim(3, 1), None, ones, edges, ones, 1).movedim(
        1, 3
    )
    return linear(hidden, second.flatten(1)) if second.shape[1] == 1 else convolved(hidden, second)


def fused_by_pytorch(x, copies):
    """ReLU inside cuBLASLt's first GEMM; or gate and up as one GEMM, and one kernel for the activation."""
    if x.ndim == 4 and all(weights.shape[1] == 1 for weights in copies[0]):
        x, copies = x.flatten(0, 2), [[weights.flatten(1) for weights in each] for each in copies]
    if x.ndim == 4:
        return [functools.partial(relu_in_cudnn, x, *weights) for weights in copies]
    if len(copies[0]) == 2:
        bias = x.new_zeros(len(copies[0][0]))
        return [lambda a=a, b=b: linear(torch._addmm_activation(bias, x, a.T), b) for a, b in copies]
    packed = [(torch.vstack((gate, up)), down) for gate, up, down in copies]
    return [lambda a=a, b=b: linear(gate_times_up(linear(x, a)), b) for a, b in packed]


def operands(kernel):
    """The input, enough copies of the weights to keep each cold, and the output."""
    like = {"device": "cuda", "dtype": getattr(torch, kernel.params[0].dtype)}
    first, *shapes, last = (param.shape for param in kernel.params)
    count = min(256, max(4, COLD_BYTES // sum(2 * math.prod(shape) for shape in shapes) + 1))
    copies = [[torch.randn(shape, **like) * math.prod(shape[1:]) ** -0.5 for shape in shapes] for _ in range(count)]
    return torch.randn(first, **like), copies, torch.full(last, torch.nan, **like)


def between_us(calls):
    """What a call adds between two ordinary kernels."""
    spacer = torch.zeros(1024, device="cuda").neg_
    return 2 * replayed_us([each for call in calls for each in (spacer, call)]) - replayed_us([spacer] * len(calls))


def compare(name, options):
    with tempfile.TemporaryDirectory() as empty:
        started, mod = time.perf_counter(), chain_cases.module(name, options.dtype)
        result = tvm_dsm.tune(mod, "cuda -arch=sm_90a", max_trials=options.trials, work_dir=empty)
        kernel, seconds = result.build(), time.perf_counter() - started
    x, copies, y = operands(kernel)
    ours = replayed_us(calls := [functools.partial(kernel, x, *weights, y) for weights in copies])
    expected = separate(x.double(), *(weight.double() for weight in copies[-1]))
    error = torch.dist(y.double(), expected) / expected.norm()
    if not error < (1e-3 if options.dtype == "float16" else 8e-3):
        raise SystemExit(f"{name} is wrong: relative error {error:.2g}")
    variants = ([functools.partial(separate, x, *weights) for weights in copies], fused_by_pytorch(x, copies))
    peer, between = min(map(replayed_us, variants)), min(map(between_us, variants)) / between_us(calls)
    sizes = ", ".join(map(str, chain_cases.parse(name)[2]))
    cells = [name, sizes, *(f"{t:.1f}" for t in (result.floor_us, peer, ours)), f"{peer / ours:.2f}", f"{between:.2f}"]
    print("|", " | ".join([*cells, f"{seconds:.0f}", str(result.plan)]), "|", flush=True)
    return peer / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*chain_cases.PLAIN, *chain_cases.GATED, *chain_cases.CONVOLUTIONS])
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), default="float16")
    options = parser.parse_args()
    torch._dynamo.config.recompile_limit = 1000
    torch.backends.cudnn.benchmark = True
    print("| Case | Sizes | Floor | PyTorch | tvm_dsm | Ratio | Between | Tuning, s | Plan |\n" + "|---" * 9 + "|")
    ratios = {name: compare(name, options) for name in options.cases}
    for kind in ("plain", "gated", "conv"):
        if group := [ratio for name, ratio in ratios.items() if chain_cases.parse(name)[0] == kind]:
            print(f"\n{kind}: geometric mean {statistics.geometric_mean(group):.2f}, worst {min(group):.2f}")


if __name__ == "__main__":
    main()
