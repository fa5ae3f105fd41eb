"""A schedule for each primitive, written as a user would write it."""

import programs
from tvm.s_tir import Schedule

from tvm_dsm.schedule import (
    cluster_bind,
    dsm_all_exchange,
    dsm_reduce_scatter,
    dsm_shuffle,
    inter_cluster_reduce,
    multicast,
    place,
)


def tiled_gemm(k=512, sharers=2, depth=64):
    """Returns the loops that are left to bind: two column tiles, and the sharers of the sum."""
    program = programs.chain(100, 136, k)
    sch = Schedule(program.mod)
    m, n, terms = sch.get_loops(sch.get_sblock("first"))
    m0, m1 = sch.split(m, [None, 64])
    n0, pair, n1 = sch.split(n, [None, 2, 32])
    k0, k1, k2 = sch.split(terms, [sharers, None, depth])
    sch.reorder(m0, n0, pair, k0, k1, m1, n1, k2)
    sch.bind(m0, "blockIdx.x")
    sch.bind(n0, "blockIdx.y")
    return program, sch, pair, k0


def with_multicast():
    program, sch, pair, _ = tiled_gemm()
    cluster_bind(sch, pair)
    multicast(sch, pair)
    sch.annotate(sch.get_sblock("first"), "dsm.shared_kb", 40)
    return program, sch


def with_reduce_scatter(k=512, sharers=2, depth=64):
    program, sch, pair, shared = tiled_gemm(k, sharers, depth)
    sch.bind(pair, "blockIdx.z")
    cluster_bind(sch, shared)
    dsm_reduce_scatter(sch, "first", shared)
    return program, sch


def with_inter_cluster_reduce(atomic=False):
    program, sch, pair, shared = tiled_gemm()
    cluster_bind(sch, pair)
    inter_cluster_reduce(sch, "first", shared, atomic=atomic)
    return program, sch


def fused(holders=1, slices=1, gate=None):
    """`holders` CTAs split the output's columns. Returns the loop over the `slices` of a round."""
    program = programs.chain(100, 200, 136, 72, gate=gate, activation="silu")
    sch = Schedule(program.mod)
    sch.compute_inline(sch.get_sblock("hidden"))
    (hidden,) = sch.get_producers(sch.get_sblock("down"))
    m, cols, n = sch.get_loops(sch.get_sblock("down"))
    m0, m1 = sch.split(m, [None, 64])
    holder, cols1 = sch.split(cols, [holders, 80 // holders])
    rounds, n1, n2 = sch.split(n, [None, slices, 32])
    sch.reorder(m0, rounds, holder, n1, m1, cols1, n2)
    sch.bind(m0, "blockIdx.x")
    sch.compute_at(hidden, rounds)
    rows, cols = sch.get_loops(hidden)[-2:]
    piece, tile = sch.split(cols, [slices, 32])
    sch.reorder(piece, rows, tile)
    sums = []
    for product in sch.get_producers(hidden):
        sch.compute_at(product, piece)
        i, j, k = sch.get_loops(product)[-3:]
        k0, k1, k2 = sch.split(k, [2, None, 32])
        sch.reorder(k0, k1, i, j, k2)
        sums.append((product, k0))
    cluster_bind(sch, holder)
    return program, sch, hidden, piece, sums


def with_place(level="shared"):
    program, sch, hidden, _, _ = fused()
    place(sch, hidden, level)
    return program, sch


def with_shuffle():
    program, sch, hidden, piece, _ = fused(holders=2, slices=2)
    cluster_bind(sch, piece)
    dsm_shuffle(sch, hidden, piece)
    place(sch, hidden, "dsm")
    return program, sch


def with_all_exchange():
    program, sch, _, _, [(product, halves)] = fused(holders=2)
    cluster_bind(sch, halves)
    dsm_all_exchange(sch, product, halves)
    return program, sch


def with_gate_and_up_apart():
    program, sch, hidden, _, _ = fused(holders=2, gate="apart")
    dsm_all_exchange(sch, hidden)
    return program, sch


def softmax(cols=200_003, ctas=8, level="shared"):
    program = programs.softmax(5, cols)
    sch = Schedule(program.mod)
    row, _ = sch.get_loops(sch.get_sblock("Y"))
    sch.bind(row, "blockIdx.x")
    for name in ("total", "exp", "peak"):
        sch.compute_at(sch.get_sblock(name), row)
    for name in ("peak", "total"):
        part, _, thread = sch.split(sch.get_loops(sch.get_sblock(name))[-1], [ctas, None, 512])
        sch.bind(thread, "threadIdx.x")
        cluster_bind(sch, part)
        dsm_all_exchange(sch, name, part)
    if level:
        place(sch, "exp", level)
    return program, sch


# Each with an instruction that only its primitive emits.
SCHEDULES = {
    "multicast": (with_multicast, ".multicast::cluster"),
    "reduce_scatter": (with_reduce_scatter, "st.async"),
    "ordered_between_clusters": (with_inter_cluster_reduce, "ld.global.v4.f32"),
    "atomic_between_clusters": (lambda: with_inter_cluster_reduce(atomic=True), "cp.reduce.async.bulk"),
    "place_in_shared": (with_place, "st.shared.b32"),
    "place_in_registers": (lambda: with_place("register"), "wgmma_f16_rs"),
    "shuffle": (with_shuffle, "cp.async.bulk.shared::cluster.shared::cta"),
    "all_exchange": (with_all_exchange, "st.async"),
    "gate_and_up_apart": (with_gate_and_up_apart, "st.async"),
    "softmax": (softmax, "st.async"),
    "softmax_in_registers": (lambda: softmax(50_001, 16, "register"), "st.async"),
    "softmax_on_one_sm": (lambda: softmax(3000, 1, None), "= __shfl_xor_sync("),
}
