"""Prints the figures of docs/overlap.md. It needs an H100 and PyTorch.

python benchmarks/overlap.py gather:16384,2048 scatter:16384,4096                 # across PCIe
python benchmarks/overlap.py gather:8192,4096,1792 scatter:8192,1792,4096 --in-place
torchrun --standalone --nproc-per-node 8 benchmarks/overlap.py gather:8192,4096,1792 scatter:8192,1792,4096

A case is tokens, width and output width, as one rank's product has them. With only the tokens and the width that
is moved, the third is chosen so that the link and the product take equally long. Under torchrun each rank takes a GPU,
and the peer is cuBLAS with NCCL.
"""

import argparse
import functools
import os
import statistics

import torch
import torch.distributed as dist
from phantom_ranks import COUNT, PhantomWorkspace

from tvm_dsm import overlap
from tvm_dsm.overlap.checking import example, expected, verify
from tvm_dsm.overlap.executor import Executor
from tvm_dsm.overlap.plan import Operation, TileOrder
from tvm_dsm.overlap.tuning import Tuner
from tvm_dsm.runtime.timing import replayed_us
from tvm_dsm.tuner.settings import Settings

PCIE, NO_LINK = 5e4, 1e8  # bytes for each microsecond
DTYPE = "bfloat16"


class PhantomTuner(Tuner):
    def _trial(self, plan):
        workspace = self._workspace
        workspace.order = TileOrder(self._operation, plan)
        if not workspace.in_place:
            return super()._trial(plan)
        return replayed_us([product_alone(workspace, plan)[0]] * 4, 5)


def prepared(workspace, plan):
    workspace.order = TileOrder(workspace.operation, plan)
    call, inputs = Executor(workspace, workspace.order), example(workspace.operation, 0, workspace.ranks.device)
    rows = workspace.operation.tokens if workspace.operation.gathers else workspace.operation.shard
    out = inputs[0].new_empty(rows, workspace.operation.out_width)
    workspace.rehearse(lambda: call(*inputs, out))
    return call, inputs, out


def product_alone(workspace, plan):
    """Our product with its waits and notifications, and cuBLAS's on the same operands."""
    workspace.in_place = True
    call, (x, w), out = prepared(workspace, plan)
    workspace.begin()
    if workspace.operation.gathers:
        x, y = workspace["gathered"].normal_(), out
    else:
        y = workspace["partial"]
    call.multiply(x, [w], out)
    verify(y[-512:], x[-512:].double() @ w.double().T)
    return functools.partial(call.multiply, x, [w], out), functools.partial(torch.mm, x, w.T, out=y)


def in_turns(*calls):
    """The GPU's clock falls as it warms, so the contenders take turns."""
    rounds = [[replayed_us([call] * 4, 5) for call in calls] for _ in range(3)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def in_chunks(workspace, x, w, out, pieces, side):
    """The same work on two PyTorch streams, with each shard in so many pieces."""
    main, gathers = torch.cuda.current_stream(), workspace.operation.gathers
    side.wait_stream(main)
    if gathers:
        torch.mm(x, w.T, out=out.chunk(COUNT)[0])
    for rank in range(1, COUNT):
        far = workspace.shard(rank, *(("gathered", rank) if gathers else ("inbox", 0)))
        near = workspace.shard(0, "gathered" if gathers else "partial", rank)
        dense = (out if gathers else x).chunk(COUNT)[rank]
        for there, here, rows in zip(*(each.chunk(pieces) for each in (far, near, dense)), strict=True):
            if not gathers:
                torch.mm(rows, w.T, out=here)
                side.wait_stream(main)
            with torch.cuda.stream(side):
                here.copy_(there, non_blocking=True) if gathers else there.copy_(here, non_blocking=True)
            if gathers:
                main.wait_stream(side)
                torch.mm(here, w.T, out=rows)
    if not gathers:
        torch.mm(x.chunk(COUNT)[0], w.T, out=workspace.shard(0, "inbox", 0))
        torch.sum(workspace["inbox"].unflatten(0, (COUNT, -1)), 0, out=out)
    main.wait_stream(side)


def plain_copy(gathers, like, tokens, width):
    near = like.new_empty(tokens - tokens // COUNT, width)
    far = near.cpu().pin_memory()
    return functools.partial(*((near.copy_, far) if gathers else (far.copy_, near)), non_blocking=True)


def across_pcie(workspace, plan):
    operation, side = workspace.operation, torch.cuda.Stream()
    call, (x, w), out = prepared(workspace, plan)
    workspace.poison()
    for rank in () if operation.gathers else range(1, COUNT):
        workspace.shard(rank, "inbox", 0).fill_(torch.nan)
    call(x, w, out)
    workspace.ranks.check()
    verify(out, expected(operation, 0, x.device))
    for rank in () if operation.gathers else range(1, COUNT):
        verify(workspace.shard(rank, "inbox", 0).cuda(), x.chunk(COUNT)[rank].double() @ w.double().T)
    chunked = [functools.partial(in_chunks, workspace, x, w, out, pieces, side) for pieces in (1, 2, 4, 8)]
    whole, y = x.new_empty(operation.tokens, operation.width).normal_(), x.new_empty(operation.tokens, len(w))
    copy = plain_copy(operation.gathers, x, operation.tokens, operation.moved_width)
    ours, moving, computing, *chunks = in_turns(
        lambda: call(x, w, out), copy, lambda: torch.mm(whole, w.T, out=y), *chunked
    )
    hidden = (moving + computing - ours) / min(moving, computing)
    times = f"copy {moving:.0f}, cuBLAS {computing:.0f}, in chunks {min(chunks):.0f}, ours {ours:.0f} us"
    return f"{times}: {hidden:.0%} hidden"


def balanced(gathers, tokens, moved_width):
    """With the third size at which cuBLAS takes as long as a copy over this host's link."""
    sizes = [12288, moved_width]
    for _ in range(2):
        width, out_width = sizes[::-1] if gathers else sizes
        x, w = (torch.randn(rows, width, dtype=getattr(torch, DTYPE), device="cuda") for rows in (tokens, out_width))
        moving, computing = in_turns(plain_copy(gathers, x, tokens, moved_width), functools.partial(torch.mm, x, w.T))
        sizes[0] = 256 * round(sizes[0] * moving / computing / 256)
    return tokens, *(sizes[::-1] if gathers else sizes)


def on_one_gpu(gathers, sizes, options):
    operation = Operation(gathers, COUNT, True, *sizes, DTYPE)
    workspace = PhantomWorkspace(operation, NO_LINK if options.in_place else PCIE)
    workspace.in_place, pins = (
        options.in_place,
        {"pull": int(gathers)} | ({"engine": "copy"} if options.in_place else {}),
    )
    plan = PhantomTuner(workspace, operation, Settings(max_trials=options.trials, space=pins)).best()[0]
    if not options.in_place:
        return across_pcie(workspace, plan), plan
    ours, theirs = in_turns(*product_alone(workspace, plan))
    return f"cuBLAS {theirs:.0f}, ours {ours:.0f} us: {theirs / ours:.2f}", plan


def on_many_gpus(ranks, nccl, gathers, sizes, options):
    make = overlap.all_gather_gemm if gathers else overlap.gemm_reduce_scatter
    ours, operation = (
        make(ranks, *sizes, dtype=DTYPE, max_trials=options.trials),
        Operation(gathers, ranks.count, True, *sizes, DTYPE),
    )
    x, w = example(operation, ranks.rank, ranks.device)
    between, out = x.new_empty(operation.tokens, operation.moved_width), ours(x, w)
    verify(out, expected(operation, ranks.rank, ranks.device))

    def theirs():
        if gathers:
            dist.all_gather_into_tensor(between, x, nccl)
            torch.mm(between, w.T, out=out)
        else:
            dist.reduce_scatter_tensor(out, torch.mm(x, w.T, out=between), group=nccl)

    mine, peer = map(max, zip(*ranks.gathered(in_turns(lambda: ours(x, w, out), theirs)), strict=True))
    ranks.check()
    return f"cuBLAS + NCCL {peer:.0f}, ours {mine:.0f} us: {peer / mine:.2f}", ours.plan


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--in-place", action="store_true", help="only the product, with its signals")
    parser.add_argument("--trials", type=int, default=16)
    options, measure = parser.parse_args(), on_one_gpu
    if "RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("gloo")
        measure = functools.partial(on_many_gpus, overlap.Ranks("cuda"), dist.new_group(backend="nccl"))
    for case in options.cases:
        kind, _, sizes = case.partition(":")
        sizes = tuple(map(int, sizes.split(",")))
        sizes = sizes if len(sizes) == 3 else balanced(kind == "gather", *sizes)
        figures, plan = measure(kind == "gather", sizes, options)
        if os.environ.get("RANK", "0") == "0":
            print(f"{kind}:{','.join(map(str, sizes))}: {figures}\n    {plan}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
