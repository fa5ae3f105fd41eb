"""Prints the figures of docs/overlap.md. It needs an H100 and PyTorch.

python benchmarks/overlap.py gather:16384,2048 scatter:16384,4096 experts:16384,4096     # across PCIe
python benchmarks/overlap.py gather:8192,4096,1792 attention:32768,32,8 --in-place
torchrun --standalone --nproc-per-node 8 benchmarks/overlap.py scatter:8192,1792,4096 reduce:1,1792,4096

A case is tokens, width and output width, as one rank's product has them. With only the tokens and the width that
is moved, the third is chosen so that the link and the product take equally long. `experts` is the scatter of 2 of 8
experts. `attention` is causal, and takes tokens, heads of 128, and heads of keys. Under torchrun each rank takes a GPU,
and the peer is PyTorch with NCCL. `reduce` is GEMM + AllReduce + RMSNorm, which runs only there.
"""

import argparse
import dataclasses
import functools
import os
import statistics
import time
from unittest import mock

import torch
import torch.distributed as dist
from overlap_peers import shard_of, steps
from phantom_ranks import COUNT, PhantomWorkspace

from tvm_dsm import overlap
from tvm_dsm.overlap.attending import Attending
from tvm_dsm.overlap.checking import example, expected, params_of, verify
from tvm_dsm.overlap.executor import executor_of, kernels_of
from tvm_dsm.overlap.kernels import built
from tvm_dsm.overlap.link import Link
from tvm_dsm.overlap.operators import Operator
from tvm_dsm.overlap.plan import Operation, TileOrder
from tvm_dsm.overlap.tuning import Tuner
from tvm_dsm.runtime.timing import replayed_us
from tvm_dsm.tuner.settings import Settings

PCIE, NO_LINK = 5e4, 1e8  # bytes for each microsecond
REST_SECONDS = 0.1
DTYPE, HEAD = "bfloat16", 128


def operation_of(kind, count, sizes):
    if kind == "attention":
        tokens, heads, kv_heads = sizes
        more = {"heads": heads, "kv_heads": kv_heads, "scale": HEAD**-0.5}
        return Attending(True, count, True, tokens * kv_heads, 2 * HEAD, HEAD, DTYPE, **more)
    return Operation(
        kind == "gather", count, True, *sizes, DTYPE, **{"experts": 8, "top_k": 2} if kind == "experts" else {}
    )


class PhantomTuner(Tuner):
    def _trial(self, plan):
        workspace = self._workspace
        workspace.order = TileOrder(self._operation, plan)
        if not workspace.in_place:
            return super()._trial(plan)
        return replayed_us([product_alone(workspace, plan)] * 4, 5)


@dataclasses.dataclass(frozen=True)
class WithNoSignals:
    kernel: object

    def lower(self):
        with mock.patch.object(Link, "wait"), mock.patch.object(Link, "notify"):
            return self.kernel.lower()


def operands(operation, rank, device):
    """Our inputs, PyTorch's, the matrix that is moved, and the output."""
    inputs = example(operation, rank, device)
    routing = zip(*(example(operation, each, device)[1:3] for each in range(operation.ranks)), strict=True)
    theirs = [inputs[0], *map(torch.cat, routing), inputs[3]] if operation.experts else inputs
    moved = inputs[0].new_empty(operation.tokens, operation.moved_width).normal_()
    return inputs, theirs, moved, inputs[0].new_empty(params_of(operation)[-1].shape)


def prepared(workspace, plan):
    workspace.order = TileOrder(workspace.operation, plan)
    call, (inputs, *_, out) = (
        executor_of(workspace, workspace.order),
        operands(workspace.operation, 0, workspace.ranks.device),
    )
    workspace.rehearse(lambda: call(*inputs, out))
    workspace.poison()
    return call, inputs, out


def product_alone(workspace, plan, signals=True):
    """The product's launches in a whole call, with the tiles already there. A lead takes the same arguments."""
    call, inputs, out = prepared(workspace, plan)
    watched = call._kernels["product"] = mock.Mock(wraps=call._kernels["product"])
    call(*inputs, out)
    verify(out, expected(workspace.operation, 0, out.device))
    kernels = filter(None, map(kernels_of(workspace.order).get, ("lead", "product")))
    launches = [built(each if signals else WithNoSignals(each), workspace.ranks.target) for each in kernels]
    return lambda: [launch(*watched.call_args.args) for launch in launches]


def in_turns(*calls):
    """The GPU's clock falls under load, so the contenders take turns, each after the same rest."""

    def rested_us(call):
        time.sleep(REST_SECONDS)
        return replayed_us([call] * 4, 5)

    return [statistics.median(times) for times in zip(*[list(map(rested_us, calls)) for _ in range(3)], strict=True)]


def in_chunks(workspace, work, out, side):
    """The same work on two PyTorch streams."""
    main, gathers = torch.cuda.current_stream(), workspace.operation.gathers
    side.wait_stream(main)
    for places, product in work:
        if not gathers:
            product()
            side.wait_stream(main)
        with torch.cuda.stream(side):
            for rank, rows in (each for each in places if each[0] or not gathers):
                far = workspace.shard(rank, *(("gathered", rank) if gathers else ("inbox", 0)))[rows]
                near = workspace.shard(0, "gathered" if gathers else "partial", rank)[rows]
                near.copy_(far, non_blocking=True) if gathers else far.copy_(near, non_blocking=True)
        if gathers:
            main.wait_stream(side)
            product()
    main.wait_stream(side)
    if not gathers:
        torch.sum(workspace["inbox"].unflatten(0, (COUNT, -1)), 0, out=out)


def phases(operation):
    """A plain copy over the link, and PyTorch's whole product."""
    _, theirs, moved, out = operands(operation, 0, torch.device("cuda"))
    far = (near := moved[operation.shard :].clone()).cpu().pin_memory()
    copy = functools.partial(*((near.copy_, far) if operation.gathers else (far.copy_, near)), non_blocking=True)
    return copy, steps(operation, 0, theirs, moved, out)[0][1]


def across_pcie(workspace, plan):
    operation, side = workspace.operation, torch.cuda.Stream()
    (alone,) = in_turns(product_alone(workspace, plan))
    call, inputs, out = prepared(workspace, plan)
    call(*inputs, out)
    workspace.ranks.check()
    verify(out, expected(operation, 0, out.device))
    for rank in () if operation.gathers else range(1, COUNT):
        verify(workspace.shard(rank, "inbox", 0).cuda(), workspace.part(0, rank))
    theirs, moved = operands(operation, 0, out.device)[1], workspace["gathered" if operation.gathers else "partial"]
    works = (steps(operation, 0, theirs, moved, out, pieces) for pieces in (1, 2, 4, 8))
    chunked = [functools.partial(in_chunks, workspace, work, out, side) for work in works]
    ours, moving, computing, *chunks = in_turns(lambda: call(*inputs, out), *phases(operation), *chunked)
    hidden = (moving + (fastest := min(computing, alone)) - ours) / min(moving, fastest)
    times = f"copy {moving:.0f}, PyTorch {computing:.0f}, our product {alone:.0f}, in chunks {min(chunks):.0f}"
    return f"{times}, ours {ours:.0f} us: {hidden:.0%} hidden"


def balanced(kind, tokens, moved_width):
    """With the third size at which PyTorch's product takes as long as a copy over this host's link."""
    sizes, step = [12288, moved_width], -1 if kind == "gather" else 1
    for _ in range(2):
        moving, computing = in_turns(*phases(operation_of(kind, COUNT, (tokens, *sizes[::step]))))
        sizes[0] = 256 * round(sizes[0] * moving / computing / 256)
    return tokens, *sizes[::step]


def on_one_gpu(kind, sizes, options):
    operation = operation_of(kind, COUNT, sizes)
    workspace = PhantomWorkspace(operation, NO_LINK if options.in_place else PCIE, options.in_place)
    pins = {"pull": int(operation.gathers)} | ({"engine": "copy"} if options.in_place and kind != "attention" else {})
    plan = PhantomTuner(workspace, operation, Settings(max_trials=options.trials, space=pins)).best()[0]
    if not options.in_place:
        return across_pcie(workspace, plan), plan
    bare, ours, theirs = in_turns(
        product_alone(workspace, plan, False), product_alone(workspace, plan), phases(operation)[1]
    )
    return f"PyTorch {theirs:.0f}, ours with no signals {bare:.0f}, with them {ours:.0f} us", plan


def tiles_and_nccl(ranks, nccl, operation, trials):
    ours, (inputs, all_inputs, moved, out) = (
        Operator(ranks, operation, Settings(max_trials=trials)),
        operands(operation, ranks.rank, ranks.device),
    )
    ((_, product),) = steps(operation, ranks.rank, all_inputs, moved, out)

    def theirs():
        if operation.gathers:
            dist.all_gather_into_tensor(moved, shard_of(operation, inputs), nccl)
        product()
        if not operation.gathers:
            dist.reduce_scatter_tensor(out, moved, group=nccl)
        return out

    return ours, inputs, theirs


def all_reduce_and_nccl(ranks, nccl, sizes, trials):
    ours = overlap.gemm_all_reduce(ranks, *sizes, norm="rms", dtype=DTYPE, max_trials=trials)
    torch.manual_seed(0)
    inputs = x, w, residual, gain = [torch.randn(p.shape, device=ranks.device).bfloat16() for p in ours.params[:4]]

    def theirs():
        dist.all_reduce(y := x @ w.T, group=nccl)
        return torch.nn.functional.rms_norm(y + residual, gain.shape, gain, 1e-6)

    return ours, inputs, theirs


def on_many_gpus(ranks, nccl, kind, sizes, options):
    if kind == "reduce":
        ours, inputs, theirs = all_reduce_and_nccl(ranks, nccl, sizes, options.trials)
    else:
        ours, inputs, theirs = tiles_and_nccl(ranks, nccl, operation_of(kind, ranks.count, sizes), options.trials)
    outputs = ours(*inputs) if kind == "reduce" else [ours(*inputs)]
    verify(outputs[-1], theirs().double())
    mine, peer = map(max, zip(*ranks.gathered(in_turns(lambda: ours(*inputs, *outputs), theirs)), strict=True))
    ranks.check()
    return f"PyTorch + NCCL {peer:.0f}, ours {mine:.0f} us: {peer / mine:.2f}", ours.plan


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--in-place", action="store_true", help="only the product, with its signals and without")
    parser.add_argument("--trials", type=int, default=16)
    options, measure, kinds = parser.parse_args(), on_one_gpu, ["gather", "scatter", "experts", "attention"]
    if "RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("gloo")
        measure = functools.partial(on_many_gpus, overlap.Ranks("cuda"), dist.new_group(backend="nccl"))
        kinds.append("reduce")
    for case in options.cases:
        kind, _, sizes = case.partition(":")
        if kind not in kinds:
            parser.error(f"A case starts with one of {kinds}.")
        sizes = tuple(map(int, sizes.split(",")))
        sizes = sizes if len(sizes) == 3 else balanced(kind, *sizes)
        figures, plan = measure(kind, sizes, options)
        if os.environ.get("RANK", "0") == "0":
            print(f"{kind}:{','.join(map(str, sizes))}: {figures}\n    {plan}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
