"""A run survives its candidates, and its records survive the run."""

import errno
import os
import resource
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import psutil
import pytest
import scipy.sparse
import tvm
from processes import are_gone, wait_until
from programs import HOPPER
from tvm.s_tir import meta_schedule as ms

import tvm_dsm
from tvm_dsm.errors import CacheMissError, FormatError
from tvm_dsm.runtime.binary import unstash
from tvm_dsm.runtime.folders import cache_folder
from tvm_dsm.runtime.kernel import Kernel
from tvm_dsm.runtime.nvrtc import compile_cubin
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.tuner.building import lower
from tvm_dsm.tuner.measure.artifacts import build_artifact
from tvm_dsm.tuner.records.folder import RECORDS
from tvm_dsm.tuner.records.store import Records

ADD_ONE = """
@T.prim_func(s_tir=True)
def main(X: T.Buffer((64,), "float32"), Y: T.Buffer((64,), "float32")):
    for i in {loop}:
        with T.sblock("Y"):
            v = T.axis.spatial(64, i)
            {fault}
            Y[v] = X[v] + T.float32(1)
"""
FAULTS = {
    "llvm": {
        'T.call_extern("int32", "pause")': "Timed out",
        'T.call_extern("int32", "abort")': "crashed",
        'T.call_extern("int32", "raise", 9)': "crashed",  # as Linux ends a process that has run out of memory
    },
    HOPPER: {
        'T.call_extern("void", "__trap")': "CUDA",
        'while 1: T.call_extern("void", "__nanosleep", 999)': "Timed out",
    },
}


def add_one(loop="range(64)", fault=""):
    return tvm.IRModule({"main": tvm.script.from_source(ADD_ONE.format(loop=loop, fault=fault))})


@pytest.mark.parametrize("target", ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)])
def test_a_hang_a_crash_or_a_lack_of_memory_costs_one_trial(target, monkeypatch):
    monkeypatch.setattr("tvm_dsm.tuner.measure.measuring._RUN_TIMEOUT", 3 if target == "llvm" else 6)
    loop = "range(64)" if target == "llvm" else 'T.thread_binding(64, "threadIdx.x")'
    candidates = [add_one(loop, each) for fault in FAULTS[target] for each in (fault, "")]
    with tvm_dsm.measuring(add_one(), target) as (builder, runner):
        built = builder.build([ms.builder.BuilderInput(mod, parse_target(target)) for mod in candidates])
        assert not [each.error_msg for each in built if each.error_msg]
        results = [f.result() for f in runner.run([ms.runner.RunnerInput(b.artifact_path, "", []) for b in built])]
    for reason, faulty, sound in zip(FAULTS[target].values(), results[::2], results[1::2], strict=True):
        assert reason in faulty.error_msg
        assert 0 < float(sound.run_secs[0]) < 0.05  # other tests may share the device


# Each measurement leaves a mark as it starts. The fifth hangs, after the fourth has taken a while.
TUNING = """
import os, sys, time, scipy.sparse, tvm_dsm
from tvm_dsm.tuner.measure import runner
folder, pause = sys.argv[1], float(sys.argv[2])
def marking(path):
    with open(folder + "/started", "a") as marks:
        marks.write(".")
    time.sleep({4: pause, 5: 600}.get(os.path.getsize(folder + "/started"), 0))
    return runner._bench.time_us(runner.unstash(path))
runner._run = marking
mod = tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=scipy.sparse.eye_array(99), B=(99, 32), dtype="float64")
tvm_dsm.tune(mod, "llvm", work_dir=folder, max_trials=8)
"""


def spmm(dtype="float64"):
    return tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=scipy.sparse.eye_array(99), B=(99, 32), dtype=dtype)


@pytest.mark.parametrize(("how", "pause"), [(signal.SIGINT, 0), (signal.SIGKILL, 1.5)], ids=["Ctrl-C", "kill"])
def test_a_run_that_is_ended_in_a_round_leaves_no_process_and_resumes(how, pause, tmp_path, no_torch):
    marks, command = tmp_path / "started", [sys.executable, "-c", TUNING, tmp_path, str(pause)]
    with psutil.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True) as run:
        wait_until(lambda: marks.exists() and marks.read_text() == ".....")
        if how == signal.SIGKILL:
            wait_until(lambda: (tmp_path / RECORDS).exists() and len((tmp_path / RECORDS).read_text().split("\n")) == 5)
        family = run.children(recursive=True)
        os.killpg(run.pid, how)
        assert how == signal.SIGKILL or run.stderr.read().splitlines()[-1].startswith("KeyboardInterrupt")
    wait_until(lambda: are_gone(family), 5)
    assert tvm_dsm.tune(spmm(), "llvm", work_dir=tmp_path, cache="only").trials == 4
    resumed = tvm_dsm.tune(spmm(), "llvm", work_dir=tmp_path, max_trials=8)
    assert resumed.trials == len({str(each.trace) for each in resumed.database.get_all_tuning_records()}) == 8


@pytest.mark.parametrize("room", [100, None], ids=["the temporary folder", "the records' folder"])
def test_a_full_disk_is_an_error_that_loses_no_record(room, tmp_path, monkeypatch):
    tvm_dsm.tune(spmm(), "llvm", work_dir=tmp_path, max_trials=4)
    add, limits = Records.add, resource.getrlimit(resource.RLIMIT_FSIZE)

    def add_to_full_disk(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room or (tmp_path / RECORDS).stat().st_size + 100, limits[1]))
        try:
            add(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(FormatError, match="Cannot keep records"):
        patch.setattr(Records, "add", add_to_full_disk)
        tvm_dsm.tune(spmm(), "llvm", work_dir=tmp_path, max_trials=5)
    assert tvm_dsm.tune(spmm(), "llvm", work_dir=tmp_path, cache="only").trials == 4
    assert len(tvm_dsm.tune(spmm(), "llvm", work_dir=tmp_path, max_trials=6).database) == 6


def test_a_record_is_no_hit_for_another_target_type_or_pattern(tmp_path):
    tvm_dsm.tune(spmm(), "llvm", work_dir=tmp_path, max_trials=1)
    shifted = tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=scipy.sparse.csr_array(np.eye(99)[::-1]), B=(99, 32))
    others = [(spmm(), HOPPER), (spmm(), "llvm -mcpu=x86-64"), (spmm("float32"), "llvm"), (shifted, "llvm")]
    for mod, target in others:
        with pytest.raises(CacheMissError):
            tvm_dsm.tune(mod, target, work_dir=tmp_path, cache="only")


@pytest.mark.parametrize("left", [0, 0.5])
def test_files_of_the_cache_that_are_cut_short_are_made_again(left, tmp_path):
    source = 'extern "C" __global__ void kernel() {}'
    cubin = compile_cubin(source, "sm_90a")
    tvm_dsm.tune(spmm(), "llvm", work_dir=tmp_path / "first", max_trials=3)
    candidates = sorted(cache_folder().glob("candidates/*"))
    damaged = [next(each.glob(name)) for each, name in zip(candidates, ("host.*", "*.json", "*"), strict=True)]
    whole = {path: path.read_bytes() for path in (*damaged, *cache_folder().glob("cubins/*"))}
    for path, content in whole.items():
        path.write_bytes(content[: int(left * len(content))])
    assert compile_cubin(source, "sm_90a") == cubin
    again = tvm_dsm.tune(spmm(), "llvm", work_dir=tmp_path / "second", max_trials=3)
    assert [record.run_secs[0] < 1 for record in again.database.get_all_tuning_records()] == [True] * 3
    assert all(path.stat().st_size >= 0.9 * len(content) for path, content in whole.items())


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, caplog):
    """A file in its place stops even root."""
    cache_folder().touch()
    assert tvm_dsm.tune(spmm(), "llvm", work_dir=tmp_path / "records", max_trials=2).measured
    result = tvm_dsm.tune(spmm(), "llvm", max_trials=2)
    assert (result.measured, len(result.database), caplog.text.count("will not be remembered")) == (True, 2, 1)
    with pytest.raises(FormatError, match="Cannot keep records"):
        tvm_dsm.tune(spmm(), "llvm", work_dir=cache_folder(), max_trials=2)


def test_a_candidate_that_does_not_fit_into_the_cache_is_kept_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.copytree", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    target = parse_target("llvm")
    path = build_artifact(lambda: lower(add_one()["main"], target), target, "name", tmp_path)
    assert Kernel(unstash(path))(np.zeros(64, np.float32)).tolist() == [1] * 64
    assert not list(cache_folder().glob("candidates/*"))


def test_records_in_a_folder_that_cannot_be_written_are_read(tmp_path):
    first = tvm_dsm.tune(spmm(), "llvm", max_trials=2)
    (lock,) = cache_folder().glob("records/*/lock")
    lock.unlink()
    lock.mkdir()  # which nobody can open to write
    again = tvm_dsm.tune(spmm(), "llvm", cache="only")
    assert (again.time_us, len(again.database)) == (pytest.approx(first.time_us), 2)
