"""Ranks that overlap their products with communication: real processes, threads, and the GPU's code."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from programs import HOPPER

from tvm_dsm.codegen.compiler import generate
from tvm_dsm.errors import OptionError, RankError
from tvm_dsm.runtime.nvrtc import compile_with_log
from tvm_dsm.runtime.target import parse_target

pytest.importorskip("torch")

import torch
from on_ranks import SAMPLED, random_order

from tvm_dsm.overlap import Ranks
from tvm_dsm.overlap.executor import kernels_of
from tvm_dsm.overlap.kernels import built
from tvm_dsm.overlap.layout import Field
from tvm_dsm.overlap.routing import Route, Tables

SCRIPT = Path(__file__).with_name("on_ranks.py")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LAYERS = "every_way_of_a_block a_whole_mixture sequence_parallel_attention all_reduce_and_its_norms"
ON_FOUR = LAYERS + " many_calls_of_each_layer" * ("CALLS" in os.environ)
SCENARIOS = {
    2: f"all_nine_primitives_in_tvmscript {LAYERS} many_calls_of_each_layer tuning_agrees_and_is_recorded "
    "mistakes_reach_every_rank a_tile_that_never_comes_is_named",
    4: f"{ON_FOUR} a_rank_that_dies_is_named",
}


def run(*command, **environment):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun(count, *command):
    local = ["--master-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run("-m", "torch.distributed.run", *local, f"--nproc-per-node={count}", *command, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", SCENARIOS)
def test_real_processes(count, device):
    printed = torchrun(count, SCRIPT, device, *SCENARIOS[count].split())
    assert all(f"{name} passed" in printed for name in SCENARIOS[count].split())


@pytest.mark.parametrize("device", DEVICES)
def test_two_hosts_with_no_shared_memory(device):
    if subprocess.run("unshare -rnm ip link add cable type veth", shell=True, capture_output=True).returncode:
        pytest.skip("It needs iproute2, and leave to make namespaces.")
    names = f"two_hosts_are_told_apart {ON_FOUR} hosts_that_call_different_operators_are_stopped".split()
    command = ["unshare", "-rnm", "sh", SCRIPT.with_name("two_hosts.sh"), sys.executable, SCRIPT, device]
    done = subprocess.run([*command, *names, "a_rank_that_dies_is_named"], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [done.stdout.count(f"{name} passed") for name in (*names, "dies_is_named")] == [4] * len(names) + [3]


@pytest.mark.parametrize(
    ("device", "calls", "way"),
    [("cpu", 100, 1), *(pytest.param("cuda", 1000, way, marks=pytest.mark.gpu) for way in (1, 2, 4, 7))],
)
def test_many_calls_with_random_delays(device, calls, way):
    # Streams that shared a hardware queue would wait behind each other's spinning kernels.
    assert not run(SCRIPT, device, str(calls), str(way), CUDA_DEVICE_MAX_CONNECTIONS="32")


def test_the_tutorial():
    assert "Relative error" in torchrun(2, SCRIPT.parents[1] / "tutorials" / "tensor_parallel_layer.py")


@pytest.mark.gpu
@pytest.mark.digest(builds=sum(len(kernels_of(random_order(seed, 2))) for seed in SAMPLED))
def test_sampled_plans_are_right_on_the_gpu():
    for seed in SAMPLED:  # for the digest, as the ranks build theirs in other processes
        for step in kernels_of(random_order(seed, 2)).values():
            generate(step.lower(), parse_target(HOPPER))
    assert "sampled_plans passed" in torchrun(2, SCRIPT, "cuda", "sampled_plans")


@pytest.mark.parametrize("seed", range(30))
def test_a_sender_and_a_receiver_agree_on_each_place_and_every_tile_has_one(seed):
    order = random_order(seed)
    for rank in range(order.operation.ranks):
        places = range(order.count)
        assert all(order.sender(order.receiver(rank, place), place) == rank for place in places)
        assert sorted(order.tile(order.sender(rank, place), place) for place in places) == list(places)
        assert all(order.place(*order.split(place)) == place for place in range(order.remote))


@pytest.mark.parametrize("seed", range(60))
def test_the_runs_cover_each_remote_tile_once_and_stay_within_a_shard(seed):
    order = random_order(seed)
    assert [first + i for first, length in order.runs for i in range(length)] == list(range(order.remote))
    assert all(order.split(first)[0] == order.split(first + length - 1)[0] for first, length in order.runs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", [2, 3, 7, 8, 12, 13, 17, 18])
def test_routing_gives_each_choice_a_row_in_a_block_of_its_expert_and_the_blocks_in_their_turn(seed, device):
    order, rng = random_order(seed), np.random.default_rng(seed)
    operation, size = dataclasses.replace(order.operation, on_gpu=device == "cuda"), order.plan.block
    route = Route.of(dataclasses.replace(order, operation=operation))
    (region, offset), rank = operation.layout.region("routing"), seed % operation.ranks
    tables = Tables(*(torch.zeros(n, dtype=torch.int32, device=device) for n in route.sizes))
    token = np.arange(operation.tokens).repeat(operation.top_k)
    places = {
        order.tile(order.sender(rank, p) if operation.gathers else order.receiver(rank, p), p): p
        for p in range(order.count)
    }
    place = np.array(
        [places[t // operation.shard * order.per_shard + t % operation.shard // order.plan.tile] for t in token]
    )
    for low, high in ((-1, 5), (2, 3), (7, 8), (0, 4)):
        routing = torch.tensor(rng.integers(low, high, (region.rows, region.cols)), dtype=torch.int32, device=device)
        table = torch.zeros(int(Field.PEERS) + operation.ranks, dtype=torch.int64, device=device)
        table[Field.RANK], table[Field.OWN] = rank, routing.data_ptr() - offset
        built(route, parse_target(HOPPER if device == "cuda" else "llvm"))(table, *tables)
        blocks, sources, rows, needed = (each.cpu().numpy() for each in tables[:4])
        expert = routing[:: 2 - operation.gathers, : len(token) // operation.ranks].cpu().numpy().ravel()
        real, (starts, filled, _, first, count, owner) = (expert >= 0) & (expert < 4), blocks.reshape(-1, 6).T
        block, remote = rows[real] // size, place[real] < (order.remote if operation.gathers else order.count)
        assert (rows[~real] == operation.rows).all() and (starts == size * np.arange(len(starts))).all()
        assert sorted(rows[real]) == [start + i for start, n in zip(starts, filled, strict=True) for i in range(n)]
        assert (sources[rows[real]] == (token if operation.gathers else np.arange(len(token)))[real]).all()
        assert (owner[block] == expert[real]).all() and (np.diff(first + count * operation.gathers) >= 0).all()
        assert ((first[block] <= place[real]) & (place[real] < (first + count)[block]))[remote].all()
        assert operation.gathers or (block < needed[place[real] + 1]).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_gpu_kernels_compile_with_system_scope_and_asynchronous_wgmma(seed):
    steps = kernels_of(random_order(seed))
    sources = {name: generate(step.lower(), parse_target(HOPPER)).source for name, step in steps.items()}
    assert "wgmma.mma_async" in sources["product"]
    assert "serialized" not in compile_with_log(sources["product"], "sm_90a")[1]
    assert "acquire.sys" in "".join(sources.values())


def test_ranks_need_a_process_group_and_a_device():
    with pytest.raises(RankError, match="init_process_group"):
        Ranks("cpu")
    with pytest.raises(OptionError, match="device must be"):
        Ranks("tpu")
