"""Kernels across threads, forks and pickles, and when they are freed."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import programs
import psutil
import pytest
import scipy.sparse
import tvm
from processes import wait_until
from programs import HOPPER
from tvm.script import tirx as T

import tvm_dsm
from tvm_dsm.runtime import threads

A = scipy.sparse.random_array((500, 500), density=0.04, rng=0, format="csr")
B = np.random.default_rng(0).random((500, 32))
CHAIN = programs.chain(64, 128, 64, 64)


def spmm(target):
    return tvm_dsm.tune(
        tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=A, B=B.shape), target, max_trials=0
    ).build()


@pytest.fixture(scope="module")
def kernel():
    built = spmm("llvm")
    assert "ParallelLaunch" in built.source
    return built


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_forked_child_exits_with_its_own_code(kernel, tmp_path, no_torch):
    kernel.export(tmp_path / "k.so")
    script = """if True:
        import os, signal, sys, time, numpy, tvm_dsm
        kernel, b, cores = tvm_dsm.load(sys.argv[1]), numpy.ones((500, 32)), os.sched_getaffinity(0)
        want = kernel(b)
        for pause, calls, code in ((0, 0, 0), (0, 2, 0), (0.5, 0, 3), (0.5, 2, 0)):
            time.sleep(pause)  # the workers spin at first, and then sleep
            if not os.fork():
                signal.alarm(20)
                sys.exit(code if all((kernel(b) == want).all() for _ in range(calls)) else 1)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        assert (kernel(b) == want).all() and os.sched_getaffinity(0) == cores
    """
    command, env = [sys.executable, "-c", script, tmp_path / "k.so"], os.environ | {"TVM_NUM_THREADS": "3"}
    assert subprocess.check_output(command, env=env, text=True).split() == ["0", "0", "3", "0"]


def test_all_threads_share_one_pool(kernel):
    want, counts = kernel(B), []
    np.testing.assert_allclose(want, A @ B)
    before = psutil.Process().num_threads()

    def call():
        if (kernel(B) == want).all():
            counts.append(psutil.Process().num_threads())

    for _ in range(200):
        (thread := threading.Thread(target=call)).start()
        thread.join()
    assert len(counts) == 200 and np.median(counts) <= before + 1
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda i: (kernel(B * 2**i) == want * 2**i).all(), range(40)))


def test_each_share_runs_once_when_workers_are_late(monkeypatch):
    @T.prim_func(s_tir=True)
    def count(x: T.Buffer((64,), "int32")):
        for i in T.parallel(64):
            x[i] = x[i] + 1

    with monkeypatch.context() as patch:
        patch.setenv("TVM_NUM_THREADS", str(psutil.cpu_count() + 3))
        threads.use_pool()
        function, x = tvm.tirx.build(count, "llvm")["count"], tvm.runtime.tensor(np.zeros(64, "int32"))
        for _ in range(5000):
            function(x)
    threads.use_pool()
    assert (x.numpy() == 5000).all()


def test_an_error_in_a_worker_reaches_the_caller():
    @T.prim_func(s_tir=True)
    def checked(x: T.Buffer((64,), "int32"), y: T.Buffer((64,), "int32")):
        for i in T.parallel(64):
            assert x[i] < 63, "too large"
            y[i] = x[i]

    threads.use_pool()
    function, y = tvm.tirx.build(checked, "llvm")["checked"], tvm.runtime.empty((64,), "int32")
    with pytest.raises(RuntimeError, match="too large"):
        function(tvm.runtime.tensor(np.arange(64, dtype="int32")), y)
    function(tvm.runtime.tensor(np.ones(64, "int32")), y)
    assert y.numpy().all()


@pytest.mark.parametrize("library", [np.asarray, tvm.runtime.tensor])
def test_a_kernel_that_was_called_is_freed_when_it_is_dropped(kernel, library, no_collector):
    arrays, gone = [library(B), library(B.copy())], []
    for i in range(200):
        each = kernel.with_values(A.data + i)
        each(*arrays), each(*arrays)
        gone += [weakref.ref(each), weakref.ref(each._bound(tvm.cpu()))]
    del each
    assert not any(each() for each in gone)


def test_loading_again_and_again_maps_nothing_more(kernel, tmp_path, no_collector, monkeypatch):
    monkeypatch.setattr("tvm_dsm.runtime.binary._MAPPED_BYTES", 0, raising=False)  # as for a large model
    kernel.export(tmp_path / "k.so")
    pickle.loads(pickle.dumps(tvm_dsm.load(tmp_path / "k.so"))).export(tmp_path / "k.so")

    def mappings():
        return sum("kernel.so" in each.path for each in psutil.Process().memory_maps(grouped=False))

    before = mappings()
    for _ in range(10):
        np.testing.assert_allclose(tvm_dsm.load(tmp_path / "k.so")(B), A @ B)
    assert mappings() == before


@pytest.mark.parametrize("target", ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)])
def test_a_copy_or_a_pickle_works(target):
    device = tvm.cpu() if target == "llvm" else tvm.cuda()
    kernels = tvm_dsm.tune(CHAIN.mod, target, max_trials=0).build(), spmm(target)
    for again in (copy.copy, copy.deepcopy, *[lambda each: pickle.loads(pickle.dumps(each))] * 2):
        np.testing.assert_allclose(kernels[1](tvm.runtime.tensor(B, device)).numpy(), A @ B)
        dense, sparse = kernels = tuple(map(again, kernels))
        CHAIN.check(programs.run(dense, CHAIN.inputs(), device), CHAIN.inputs())
        np.testing.assert_allclose(sparse.with_values(-A.data)(tvm.runtime.tensor(B, device)).numpy(), -A @ B)


def called_on_gpu(placement):
    """Twice, so that it has its fast path."""
    torch = pytest.importorskip("torch")
    kernel = tvm_dsm.tune(CHAIN.mod, HOPPER, max_trials=0, space={"placement": placement}).build()
    gc.collect()  # TVM leaves an exception in a cycle, which holds this frame
    tensors = [torch.from_numpy(each).cuda() for each in CHAIN.inputs()]
    tensors.append(kernel(*tensors))
    kernel(*tensors)
    return torch, kernel, tensors


@pytest.mark.gpu
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_kernel_that_is_dropped_in_a_capture_is_freed_after_it(in_a_cycle, no_collector):
    torch, kernel, tensors = called_on_gpu("global")
    function, graph, holder = weakref.ref(kernel._bound(tvm.cuda())), torch.cuda.CUDAGraph(), [kernel]
    other, kernel = copy.copy(kernel), None
    holder += [holder] * in_a_cycle
    with torch.cuda.graph(graph):
        del holder
        gc.collect()
        doubled = 2 * tensors[0]
        assert in_a_cycle or function() is not None  # the collector clears weak references to all that it finds
    graph.replay()
    assert torch.equal(doubled, 2 * tensors[0])
    CHAIN.check(other(*tensors).cpu(), CHAIN.inputs())
    assert function() is None
    gone = weakref.ref(other._bound(tvm.cuda()))
    del other
    assert gone() is None


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["global", "register"])
def test_a_graph_keeps_its_kernel_for_as_long_as_it_lives(placement, no_collector):
    torch, kernel, tensors = called_on_gpu(placement)
    graph, kept, other = torch.cuda.CUDAGraph(), weakref.ref(kernel), copy.copy(kernel)
    with torch.cuda.graph(graph):
        kernel(*tensors)
    del kernel
    other(*tensors[:-1])
    assert kept() is not None
    tensors[-1].fill_(torch.nan)
    graph.replay()
    CHAIN.check(tensors[-1].cpu(), CHAIN.inputs())
    del graph
    wait_until(lambda: (torch.cuda.synchronize(), other(*tensors[:-1]), kept())[-1] is None, 10)
