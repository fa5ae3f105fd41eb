"""What each rank does in the tests of tvm_dsm.overlap. As a script under torchrun, it runs the named scenarios."""

import contextlib
import itertools
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import tvm
import whole_layers
from tvm.script import tirx as T
from whole_layers import values

import tvm_dsm
from tvm_dsm import overlap
from tvm_dsm.errors import ArgumentError, OptionError, RankError, ScheduleError
from tvm_dsm.ir.expressions import HALVES
from tvm_dsm.overlap.attending import Attending
from tvm_dsm.overlap.checking import example, expected, verify
from tvm_dsm.overlap.operators import Operator
from tvm_dsm.overlap.plan import Operation, TileOrder
from tvm_dsm.overlap.space import space_of
from tvm_dsm.runtime.device import H100
from tvm_dsm.space.choice import Choice
from tvm_dsm.tuner.settings import Settings

SAMPLED, CALLS = range(10), int(os.environ.get("CALLS", 20))
WAYS = [
    {"engine": engine, "pull": pull, "interleaved": interleaved}
    for engine, pull, interleaved in itertools.product(("sm", "copy"), (0, 1), (0, 1))
] + [{"taper": 1, "pull": pull, "tile": 16} for pull in (0, 1)]


def assert_close(got, want):
    assert got.shape == want.shape
    assert torch.dist(got.double(), want) <= 1e-3 * want.norm(), float(torch.dist(got.double(), want) / want.norm())


def ways_of(ranks):
    ways = WAYS[::2] if ranks.count == 2 else WAYS if ranks.on_gpu else WAYS[1::2]
    return [way for way in ways if not (way["pull"] and any(ranks.hosts))]


def check(ranks, layer, calls=2, **options):
    """The ranks come late to the calls, at random."""
    (op, call), delays = layer(ranks, **{"max_trials": 0} | options), random.Random(ranks.rank)
    for seed in range(calls):
        time.sleep(4e-3 * delays.random() ** 4)
        assert_close(*call(seed))
    op.close()


def scatters_with_a_lead(ranks):
    for pull in (0, 1) * (ranks.on_gpu and not any(ranks.hosts)):
        pins = {"lead": 2, "tile": 64, "pull": pull}
        op = overlap.gemm_reduce_scatter(ranks, 200 * ranks.count, 64, 328, max_trials=2, space=pins)
        assert op.trials == 2 and op.plan.lead == 2
        check(ranks, whole_layers.scatter, CALLS, space=pins)


def every_way_of_a_block(ranks):
    for way in ways_of(ranks):
        check(ranks, whole_layers.block, space={"tile": 32} | way)
    scatters_with_a_lead(ranks)
    # A GPU stores whole tiles by TMA, and a trial checks its result.
    op = overlap.all_gather_gemm(ranks, 256 * ranks.count, 64, 328, activation="relu", max_trials=1)
    assert op.time_us and (not ranks.on_gpu or op.plan.gemm.staging)


def a_whole_mixture(ranks):
    for way in (WAYS[1], WAYS[4 if any(ranks.hosts) else 6]):
        check(ranks, whole_layers.experts, 4, space=way | {"tile": 16})
    if ranks.count == 2:  # a trial checks its result
        assert overlap.moe_reduce_scatter(ranks, 32, 16, 8, experts=3, top_k=9, dtype="bfloat16", max_trials=1).time_us


def sequence_parallel_attention(ranks):
    check(ranks, whole_layers.attention, max_trials=1)
    check(ranks, whole_layers.attention, causal=False, chunk=4, heads=(2, 2), space={"pull": int(not any(ranks.hosts))})


def all_reduce_and_its_norms(ranks):
    for norm, tokens, cols in [("rms", 1, 72), ("layer", 5, 4104), (None, 3, 8)][: 3 if ranks.count == 2 else 2]:
        check(ranks, whole_layers.all_reduce, norm=norm, tokens=tokens, cols=cols)


def many_calls_of_each_layer(ranks):
    for layer in (whole_layers.block, whole_layers.experts, whole_layers.attention, whole_layers.all_reduce):
        check(ranks, layer, CALLS)


def random_choice(seed, ranks=None, on_gpu=True):
    """An operation, and a legal choice and its plan for an H100 on each rank."""
    rng = random.Random(seed)
    ranks, gathers, mixes = ranks or rng.choice([1, 2, 3, 8]), seed % 5 not in (0, 3), seed % 5 in (2, 3)
    sizes, dtype = (ranks * rng.randint(1, 700), 8 * rng.randint(1, 60), 8 * rng.randint(1, 60)), rng.choice(HALVES)
    more = {"activation": "silu", "gated": seed % 2 == 0} if gathers else {}
    operation = Operation(gathers, ranks, on_gpu, *sizes, dtype, **more, experts=4 * mixes, top_k=1 + mixes)
    if seed % 5 == 4:
        width, shard, kv_heads = rng.choice([32, 72, 128, 256]), 16 * rng.randint(1, 24), rng.randint(1, 2)
        more = {
            "heads": kv_heads * rng.randint(1, 3),
            "kv_heads": kv_heads,
            "causal": seed % 3 > 0,
            "scale": width**-0.5,
        }
        operation = Attending(True, ranks, on_gpu, ranks * shard * kv_heads, 2 * width, width, dtype, **more)
    space = space_of(operation, H100.sms, 1e5, {})
    while True:
        sketch = rng.choice(list(space.sketches))
        choice = Choice.of(sketch, {name: rng.choice(values) for name, values in space.sketches[sketch].items()})
        with contextlib.suppress(ScheduleError):
            return operation, choice, space.plan(choice)


def random_order(seed, ranks=None):
    operation, _, plan = random_choice(seed, ranks)
    return TileOrder(operation, plan)


def sampled_plans(ranks):
    for seed in SAMPLED:
        operation, choice, plan = random_choice(seed, ranks.count, ranks.on_gpu)
        pins = {"engine": choice.sketch.partition("+")[0], **dict(choice.values)}
        op = Operator(ranks, operation, Settings(max_trials=0, space=pins))
        assert op.plan == plan or ranks.sms != H100.sms
        got = op(*example(operation, ranks.rank, ranks.device))
        ranks.check()
        verify(got, expected(operation, ranks.rank, ranks.device))
        op.close()


def tuning_agrees_and_is_recorded(ranks):
    first, again = (
        overlap.gemm_reduce_scatter(ranks, 64 * ranks.count, 64, 64, max_trials=3, cache=cache)
        for cache in ("use", "only")
    )
    ranks.agree("the result", (first.plan, first.time_us))
    assert (first.trials, first.plan) == (3, again.plan)
    assert first.time_us == pytest.approx(again.time_us)


def all_nine_primitives_in_tvmscript(ranks):
    """Each rank pushes its tiles to the next, pulls them back from there by a table, and copies them once more."""
    count, after, before = ranks.count, (ranks.rank + 1) % ranks.count, (ranks.rank - 1) % ranks.count
    matrices = dict.fromkeys(("mine", "theirs", "back", "copied"), (10, 8, "float32"))
    workspace, affine = overlap.Workspace(ranks, matrices, channels=3, peer_tiles=3), overlap.AffineMapping(10, 4)

    @T.inline
    def exchange(table, tiles):
        link = T.meta_var(workspace.link(table))
        listed = T.meta_var(overlap.TableMapping(tiles))
        for tile in range(3):
            overlap.tile_push_data(link, affine, tile, "mine", "theirs", (link.rank + 1) % count)
            overlap.producer_tile_notify(link, affine, tile, (link.rank + 1) % count)
        for tile in range(3):
            overlap.consumer_tile_wait(link, listed, tile)
            overlap.peer_tile_notify(link, tile, (link.rank + count - 1) % count)
        for tile in range(3):
            overlap.peer_tile_wait(link, tile, (link.rank + 1) % count)
            overlap.tile_pull_data(link, listed, tile, "theirs", "back")
        overlap.rank_notify(link, (link.rank + 1) % count)
        overlap.rank_wait(link, (link.rank + count - 1) % count)

    @T.prim_func
    def on_cpu(table: T.Buffer((len(workspace.table),), "int64"), tiles: T.Buffer((3, 5), "int32")):
        exchange(table, tiles)

    func = in_one_cta(exchange, len(workspace.table)) if ranks.on_gpu else on_cpu
    kernel = tvm_dsm.build(tvm.IRModule({"main": func}), ranks.target)
    rows = [[4 * tile, min(4, 10 - 4 * tile), after, tile, 1] for tile in range(3)]
    tiles = torch.tensor(rows, dtype=torch.int32, device=ranks.device)

    def call(seed):
        workspace.begin()
        workspace["mine"].copy_(values(ranks, seed + ranks.rank, 10, 8))
        kernel(workspace.table, tiles)
        overlap.rank_copy_data(workspace, ("back", 0, before), ("copied", 0, ranks.rank), 10)

    workspace.rehearse(lambda: call(0))
    for seed in (10, 20):
        call(seed)
        ranks.check()
        assert workspace["back"].equal(workspace["mine"])
        assert workspace["copied"].equal(values(ranks, seed + before, 10, 8).float())


def in_one_cta(body, fields):
    @T.prim_func
    def main(table: T.Buffer((fields,), "int64"), tiles: T.Buffer((3, 5), "int32")):
        T.device_entry()
        _cta = T.cta_id([1])
        _thread = T.thread_id([64])
        body(table, tiles)

    return main


def mistakes_reach_every_rank(ranks):
    with pytest.raises(RankError, match=r"disagree on the operator.*width=16.*rank 1.*width=24"):
        overlap.all_gather_gemm(ranks, 16 * ranks.count, 16 + 8 * ranks.rank, 16)
    with pytest.raises(RankError if ranks.rank else OptionError, match="multiple of"):
        overlap.all_gather_gemm(ranks, 16 * ranks.count, 16 - (ranks.rank == 0), 16)
    with pytest.raises(OptionError, match="no plan has pull"):
        overlap.all_gather_gemm(ranks, 16 * ranks.count, 16, 16, space={"pull": 2})
    with pytest.raises(OptionError, match="tokens must be a multiple of 32"):
        overlap.attention(ranks, 48, 4, 16)
    with pytest.raises(OptionError, match="norm must be"):
        overlap.gemm_all_reduce(ranks, 1, 16, 16, norm=["rms"])
    op = overlap.all_gather_gemm(ranks, 16 * ranks.count, 16, 16, max_trials=0)
    with pytest.raises(ArgumentError, match="must have the shape"):
        op(values(ranks, 0, 8, 16), values(ranks, 0, 16, 16))


def a_tile_that_never_comes_is_named(ranks):
    ranks = overlap.Ranks(ranks.device, timeout=2)
    op = overlap.all_gather_gemm(ranks, 32 * ranks.count, 16, 16, max_trials=0, space=WAYS[0] | {"tile": 16})
    x, w, y = values(ranks, 0, 32, 16), values(ranks, 0, 16, 16), values(ranks, 0, 32 * ranks.count, 16)
    if ranks.rank == 1:
        op._workspace.begin()
        ranks.check()
    else:
        with pytest.raises(RankError, match=r"waited 2 s for tile \d from rank 1"):
            op(x, w, y)
            ranks.check()
        assert y.isnan().all()
        with pytest.raises(RankError):
            op(x, w, y)
    ranks.gathered(None)


def a_rank_that_dies_is_named(ranks):
    ranks = overlap.Ranks(ranks.device, timeout=2)
    op = overlap.gemm_reduce_scatter(ranks, 16 * ranks.count, 16, 16, max_trials=0)
    if ranks.rank == ranks.count - 1:
        os._exit(0)
    last = ranks.count - 1
    with pytest.raises(RankError, match=f"for rank {last} to reach the start" if ranks.is_near(last) else "lost rank"):
        op(values(ranks, 0, 16 * ranks.count, 16), values(ranks, 0, 16, 16))
        ranks.check()


def two_hosts_are_told_apart(ranks):
    assert ranks.hosts == (0, 0, 2, 2)
    with pytest.raises(RankError, match="only the ranks of one host"):
        overlap.Workspace(ranks, {"x": (1, 4, "float32")}).link(None)
    groups = [torch.distributed.new_group(each) for each in ([0, 2], [1, 3])]
    check(overlap.Ranks(ranks.device, groups[ranks.rank % 2]), whole_layers.all_reduce)


def hosts_that_call_different_operators_are_stopped(ranks):
    ranks = overlap.Ranks(ranks.device, timeout=2)
    ops = [overlap.all_gather_gemm(ranks, 16 * ranks.count, width, 16, max_trials=0) for width in (16, 24)]
    x, y = values(ranks, 0, 16, 16 + 8 * (ranks.rank // 2)), values(ranks, 0, 16 * ranks.count, 16)
    with pytest.raises(RankError, match="makes other calls"):
        ops[ranks.rank // 2](x, x, y)
        ranks.check()
    assert y.isnan().all()
    ranks.gathered(None)


class ThreadRanks(overlap.Ranks):
    """Ranks that are threads of this process, each with a stream of its own."""

    def __init__(self, device, rank, slots, barrier):
        self._at, self._slots, self._barrier = rank, slots, barrier
        super().__init__(device, timeout=10)

    def _place(self):
        return self._at, len(self._slots)

    def gathered(self, value):
        self._slots[self._at] = value
        self._barrier.wait(120)
        found = list(self._slots)
        self._barrier.wait(120)
        return found


def calls_with_random_delays(ranks, calls, way):
    """Each call has other tokens, so a stale tile shows. On a GPU every second one is a graph's replay."""
    tokens, delays = 144 * ranks.count, random.Random(ranks.rank)
    op = overlap.ffn(ranks, tokens, 64, 96, max_trials=0, space=way | {"tile": 64})
    first, last = values(ranks, 1, ranks.count, 96, 64, scale=0.12), values(ranks, 2, ranks.count, 64, 96, scale=0.1)
    inputs = values(ranks, 3 + ranks.rank, calls, 144, 64)
    x, y, outputs = torch.empty_like(inputs[0]), torch.empty_like(inputs[0]), torch.empty_like(inputs)
    hidden = x.new_empty(tokens, 96)

    def call():
        op.down(op.up(x, first[ranks.rank], hidden), last[ranks.rank], y)

    ways, pause = [call], lambda share: time.sleep(2e-3 * share)
    if ranks.on_gpu:
        graph, pause = torch.cuda.CUDAGraph(), lambda share: torch.cuda._sleep(int(4e5 * share))
        ranks.gathered(None)
        for rank in range(ranks.count):
            with ranks.together():
                if rank == ranks.rank:
                    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                        call()
                    pause(1)
        ways.append(graph.replay)
    for i in range(calls):
        x.copy_(inputs[i])
        pause(delays.random() ** 4)
        ways[i % len(ways)]()
        outputs[i].copy_(y)
    with ranks.together():
        ranks.check()
    want = (inputs.double() @ first.flatten(0, 1).double().T).relu() @ torch.hstack(list(last)).double().T
    assert ((outputs - want).norm(dim=(1, 2)) < 1e-3 * want.norm(dim=(1, 2))).all()


def as_threads(device, count, scenario, *args):
    slots, barrier = [None] * count, threading.Barrier(count)

    def run(rank):
        try:
            with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
                scenario(ThreadRanks(device, rank, slots, barrier), *args)
        except BaseException as error:
            barrier.abort()
            if not isinstance(error, threading.BrokenBarrierError):
                raise

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(run, range(count)))


if __name__ == "__main__":
    if "RANK" not in os.environ:
        as_threads(sys.argv[1], 4, calls_with_random_delays, int(sys.argv[2]), WAYS[int(sys.argv[3])])
        sys.exit()
    torch.distributed.init_process_group("gloo")
    for name in sys.argv[2:]:
        globals()[name](overlap.Ranks(sys.argv[1]))
        print(f"{name} passed", flush=True)
    os._exit(0)  # a rank may have gone
