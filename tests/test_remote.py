"""Measuring on other hosts, with a real tracker and servers on this one's loopback."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading

import fake_gpus
import numpy as np
import programs
import psutil
import pytest
import scipy.sparse
from processes import wait_until
from tvm import rpc
from tvm.s_tir import meta_schedule as ms

import tvm_dsm
from tvm_dsm.errors import DeviceError, OptionError, TuningError
from tvm_dsm.search import DQNAnnealing

Tracker = pytest.importorskip("tvm.rpc.tracker", exc_type=ImportError).Tracker
HOST = "127.0.0.1"
MATRIX = scipy.sparse.random_array((300, 200), density=0.05, rng=0, dtype=np.float32)
SPMM = tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=MATRIX, B=(200, 32))


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def tracker():
    started = Tracker(HOST, port := free_port(), port + 100, silent=True)
    yield started
    started.terminate()


def listed(tracker, key):
    return sum(
        each["key"] == f"server:{key}" for each in rpc.connect_tracker(HOST, tracker.port).summary()["server_info"]
    )


class Host:
    """A server with a cache of its own."""

    def __init__(self, address, cache, env):
        command = [sys.executable, "-m", "tvm_dsm.cli", "serve", address, "--port", str(free_port())]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.cache, self.process = cache, psutil.Popen(command, env=env | {"TVM_DSM_CACHE": str(cache)}, **quiet)

    def built(self):
        return len(list(self.cache.glob("candidates/*/signature.json")))

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [self.process, *self.process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        self.process.wait()


@pytest.fixture
def hosts(tracker, tmp_path, no_torch):
    started = []

    def start(key, count, env=os.environ):
        started.extend(Host(f"{HOST}:{tracker.port}/{key}", tmp_path / f"host{i}", env) for i in range(count))
        wait_until(lambda: listed(tracker, key) == count)
        return started

    yield start
    for each in started:
        each.kill()


def when(condition, action):
    threading.Thread(target=lambda: (wait_until(condition), action()), daemon=True).start()


def test_a_server_that_is_killed_in_mid_run_costs_no_trial(tracker, hosts, tmp_path, caplog):
    doomed, other = hosts("pair", 2)
    when(lambda: doomed.built() >= 3, doomed.kill)
    with caplog.at_level(logging.INFO, "tvm_dsm"):
        config = ms.runner.RPCConfig(HOST, tracker.port, "pair")
        result = tvm_dsm.tune(SPMM, "llvm", max_trials=32, strategy=DQNAnnealing(stop_early=False), rpc=config)
    assert (result.measured, result.trials) == (True, 32)
    assert "lost" in caplog.text
    assert "A candidate failed" not in caplog.text
    assert 3 <= doomed.built() < other.built()
    assert not (tmp_path / "cache" / "candidates").exists()
    b = np.random.default_rng(0).standard_normal((200, 32), np.float32)
    np.testing.assert_allclose(result.build()(b), MATRIX @ b, atol=1e-5)


def test_a_server_outlives_its_clients_errors_and_its_own_loss_keeps_the_records(tracker, hosts, tmp_path):
    (host,), options = hosts("lone", 1), {"rpc": f"{HOST}:{tracker.port}/lone", "work_dir": tmp_path / "records"}
    with pytest.raises(DeviceError, match="no GPU that runs sm_75"):
        tvm_dsm.tune(SPMM, "cuda -arch=sm_75", **options)
    when(host.built, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        tvm_dsm.tune(SPMM, "llvm", rpc=options["rpc"])
    records = tmp_path / "records" / "database_tuning_record.json"
    when(records.exists, host.kill)
    with pytest.raises(DeviceError, match="has no server"):
        tvm_dsm.tune(SPMM, "llvm", strategy=DQNAnnealing(stop_early=False), **options)
    assert 0 < tvm_dsm.tune(SPMM, "llvm", cache="only", **options).trials < 64


@fake_gpus.needs_no_driver
def test_plans_and_records_are_for_the_servers_gpu(tracker, hosts, tmp_path):
    hosts("h200", 1, fake_gpus.environment(tmp_path, fake_gpus.H200))
    options = {"rpc": f"{HOST}:{tracker.port}/h200", "work_dir": tmp_path / "records"}
    with pytest.raises(TuningError, match="Wrong result"):  # as that GPU runs nothing
        tvm_dsm.tune(SPMM, programs.HOPPER, max_trials=1, **options)
    (record,) = ms.database.JSONDatabase(work_dir=str(options["work_dir"])).get_all_tuning_records()
    assert record.target.attrs["model"] == "NVIDIA H200, 132 SMs"


def test_a_server_that_lacks_our_functions_is_named(tracker):
    stock = rpc.Server(HOST, port := free_port(), port + 100, tracker_addr=(HOST, tracker.port), key="stock")
    try:
        wait_until(lambda: listed(tracker, "stock"))
        with pytest.raises(DeviceError, match="Start it with: tvm-dsm serve"):
            tvm_dsm.tune(SPMM, "llvm", rpc=f"{HOST}:{tracker.port}/stock")
    finally:
        stock.terminate()


def test_a_tracker_that_is_not_there_is_reported_at_once():
    with socket.socket() as closed, pytest.raises(DeviceError, match="No tracker answers"):
        closed.bind((HOST, 0))
        tvm_dsm.tune(SPMM, "llvm", rpc=f"{HOST}:{closed.getsockname()[1]}")


@pytest.mark.parametrize("address", ["", HOST, f"{HOST}:99999", f"{HOST}:9190/a b", 9190, ms.runner.RPCConfig()])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(OptionError, match="a tracker and a key"):
        tvm_dsm.tune(SPMM, "llvm", rpc=address)


@pytest.mark.gpu
def test_a_chain_and_a_sparse_product_are_measured_on_a_servers_gpu(tracker, hosts):
    (host,), program = hosts("h100", 1), programs.chain(64, 128, 256, 128)
    options = {"rpc": f"{HOST}:{tracker.port}/h100", "max_trials": 8}
    results = [tvm_dsm.tune(mod, programs.HOPPER, **options) for mod in (program.mod, SPMM)]
    assert all(result.measured for result in results)
    assert host.built() > 8
    programs.check_on_gpu(program, results[0].build())
