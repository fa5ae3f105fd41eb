"""What a user has stored stays whole: through kills, and in a new process."""

import json
import os
import platform
import random
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from samples.make import CPU, GPU, MATRIX, chain, model, spmv
from tvm import relax

import tvm_dsm
from tvm_dsm.errors import FormatError
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.tuner.records.store import Records

RELEASES = sorted(Path(__file__).parent.glob("samples/[0-9]*"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_records_and_the_cost_model_of_each_release_open(release, tmp_path):
    records = shutil.copytree(release / "records", tmp_path / "records")
    results = [tvm_dsm.tune(*task, work_dir=records, cache="only") for task in ((spmv(), CPU), (chain(), GPU))]
    assert [str(result.plan) for result in results] == (release / "plans.txt").read_text().splitlines()
    assert [result.trials for result in results] == [4, 1]
    (learned := tvm_dsm.cost.MultimodalModel(pretrained=False)).load(str(release / "cost_model.zip"))
    learned.save(str(tmp_path / "again.zip"))
    with zipfile.ZipFile(release / "cost_model.zip") as old, zipfile.ZipFile(tmp_path / "again.zip") as new:
        assert json.loads(old.read("manifest.json")).items() <= json.loads(new.read("manifest.json")).items()
    assert tvm_dsm.tune(spmv(), CPU, max_trials=0, cost_model=learned).plan


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples are x86-64 code")
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_exports_of_each_release_run(release):
    x, sums = np.ones(6, np.float32), MATRIX.sum(1)
    assert tvm_dsm.load(release / "sparse.so")(x).tolist() == sums.tolist()
    assert tvm_dsm.load(release / "sparse.so").with_matrix(MATRIX.T)(x).tolist() == MATRIX.sum(0).tolist()
    assert tvm_dsm.load(release / "model.so")(x).tolist() == (-sums).tolist()
    assert tvm_dsm.load(release / "dense.so")(x[None], MATRIX.toarray()).tolist() == [sums.tolist()]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples are x86-64 code")
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_standalone_export_of_each_release_opens(release):
    about = json.loads(tvm_ffi.load_module(str(release / "standalone.so")).describe())
    assert about["architecture"] == "sm_90a"
    assert [param["shape"] for param in about["params"]] == [[16, 64], [128, 64], [64, 128], [16, 64]]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_record_rebuilds_in_another_process(release, tmp_path):
    function = tvm.IRModule({"main": spmv()["main"]})
    stored = Records(shutil.copytree(release / "records", tmp_path / "records"), function, parse_target(CPU)).stored()
    assert len(stored) == 4
    for record in stored:
        record.trace.apply_to_schedule(sch := tvm.s_tir.Schedule(spmv()), remove_postproc=False)
        assert tvm_dsm.build(sch, CPU)(np.ones(6, np.float32)).tolist() == MATRIX.sum(1).tolist()


def test_a_sparse_kernel_and_a_model_load_in_a_new_process_without_the_tuner(tmp_path, no_torch):
    for name, mod in (("kernel.so", spmv()), ("model.so", model(relax.op.negative))):
        tvm_dsm.tune(mod, "llvm", max_trials=0).build().export(tmp_path / name)
    script = """
import sys, numpy as np, tvm_dsm
print([tvm_dsm.load(name)(np.ones(6, np.float32)).tolist() for name in ("kernel.so", "model.so")])
assert "xgboost" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == str([MATRIX.sum(1).tolist(), (-MATRIX.sum(1)).tolist()]), done.stderr
    assert done.returncode == 0, done.stderr


def test_a_loaded_sparse_kernel_takes_other_values_and_a_cut_one_is_refused(tmp_path):
    tvm_dsm.tune(spmv(), "llvm", max_trials=0).build().export(path := tmp_path / "kernel.so")
    tvm_dsm.load(path).with_values(np.ones(MATRIX.nnz)).export(path)
    assert tvm_dsm.load(path)(np.ones(6, np.float32)).tolist() == [1, 2, 3, 4, 5, 6]
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(FormatError, match="lost its matrix"):
        tvm_dsm.load(path)


WRITERS = """
import itertools, os, signal, sys
sys.modules["torch"] = None
from pathlib import Path
import tvm, tvm_dsm
from tvm_dsm.tuner.records.store import Record, Records
from tvm_dsm.runtime.target import parse_target
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
store = Records(Path(sys.argv[1]), tvm_dsm.workloads.linear(4, 4, 4), parse_target("llvm"))
for line in sys.stdin:
    if os.fork() == 0:
        os.write(1, b"pid %d\\n" % os.getpid())
        for number in itertools.count(int(line)):
            store.add([Record(tvm.s_tir.Trace([], {}), number)], [])
            os.write(1, b"%d\\n" % number)
"""


def test_50_kills_at_random_moments_lose_no_record_that_was_reported(tmp_path):
    rng, pipes = random.Random(0), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", WRITERS, tmp_path], **pipes) as parent:
        reported = []
        for kill in range(50):
            print(1 + 10_000 * kill, file=parent.stdin)
            while not (line := parent.stdout.readline()).startswith("pid"):
                reported.append(int(line))
            time.sleep(rng.uniform(0, 0.06))
            os.kill(int(line.split()[1]), signal.SIGKILL)
        reported += map(int, parent.communicate()[0].split())
    stored = Records(tmp_path, tvm_dsm.workloads.linear(4, 4, 4), parse_target("llvm")).stored()
    assert reported
    assert set(reported) <= {round(record.time_us) for record in stored}


@pytest.mark.gpu
def test_a_sparse_kernel_and_a_model_for_the_gpu_load(tmp_path):
    for mod in (spmv(), model(relax.op.abs)):
        tvm_dsm.tune(mod, "cuda", max_trials=0).build().export(tmp_path / "built.so")
        got = tvm_dsm.load(tmp_path / "built.so")(tvm.runtime.tensor(np.ones(6, np.float32), tvm.cuda()))
        assert got.numpy().tolist() == MATRIX.sum(1).tolist()
