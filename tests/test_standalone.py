"""Exports that need only tvm-ffi. STANDALONE_PYTHON names another environment's interpreter to open them with."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import programs
import pytest
import sampling
import scipy.sparse
import sparse_sampling
import tvm_ffi
from fake_calls import on_gpu
from programs import HOPPER
from tvm import te

import tvm_dsm
from tvm_dsm.errors import BuildError, FormatError
from tvm_dsm.runtime.driver import can_run
from tvm_dsm.runtime.nvrtc import include_folders

HERE = Path(__file__).parent
PYTHON = os.environ.get("STANDALONE_PYTHON", sys.executable)


def picked(mod, **options):
    return tvm_dsm.tune(mod, HOPPER, max_trials=0, **options).build()


def parameter_sizes(source):
    """By kernel, from its declaration."""

    def size(param):
        return 8 if "*" in param or "int64_t" in param else 128 if "CUtensorMap" in param else 4

    declared = re.findall(r"__global__ void .*?\b(dsm_\w+)\((.*?)\)", source)
    return {name: " ".join(str(size(param)) for param in params.split(",")) for name, params in declared}


@pytest.mark.skipif(can_run("sm_90a"), reason="has a real driver")
def test_the_launcher_asks_of_the_driver_what_tvm_does(tmp_path, no_torch):
    kernels = [tvm_dsm.build(sampling.sample(seed)[2], HOPPER) for seed in range(5)]
    kernels += [tvm_dsm.build(sparse_sampling.sample(seed, HOPPER).sch, HOPPER) for seed in range(5)]
    kernels += [tvm_dsm.build(sparse_sampling.dense_sample(0).sch, HOPPER)]
    kernels += [picked(tvm_dsm.workloads.ffn(128, 256, 2048), space={"cluster": [16]})]
    kernels += [picked(tvm_dsm.workloads.ffn(128, 256, 2048), space={"placement": "persistent"})]
    kernels += [picked(tvm_dsm.workloads.ffn("rows", 64, 128)), picked(programs.softmax(9, 70).mod)]
    headers = include_folders()
    build = ["cc", "-shared", "-fPIC", *(f"-I{each}" for each in headers), HERE / "fake_driver.c", "-o", "libcuda.so.1"]
    subprocess.run(build, cwd=tmp_path, check=True)
    calls = []
    for n, kernel in enumerate(kernels):
        kernel.export(path := str(tmp_path / str(n)))
        kernel.export(path + ".alone.so", standalone=True)
        for rows in (3, 5000) if "rows" in kernel.params[0].shape else (0,):
            shapes = [[rows if extent == "rows" else extent for extent in param.shape] for param in kernel.params]
            arrays = [((i + 1) << 32, shapes[i], param.dtype) for i, param in enumerate(kernel.params)]
            calls.append((path, parameter_sizes(kernel.source), arrays))
    (tmp_path / "calls.json").write_text(json.dumps(calls))
    libraries = os.pathsep.join([str(tmp_path), str(headers[0].with_name("lib"))])
    env = os.environ | {"LD_LIBRARY_PATH": libraries, "LD_PRELOAD": str(tmp_path / "libcuda.so.1")}
    ours, theirs = (
        subprocess.check_output([python, HERE / "fake_calls.py", way, "calls.json"], cwd=tmp_path, env=env, text=True)
        for python, way in ((PYTHON, "alone"), (sys.executable, "through_tvm"))
    )
    assert ours.splitlines() == theirs.splitlines()
    assert len(re.findall("launch .* on 0x50", ours)) > len(calls)


def test_wrong_arguments_are_refused_before_any_launch_and_names_stay_text(tmp_path):
    name, x = 'x"); exit(1); %s é', te.placeholder((8, 64), "float32", 'x"); exit(1); %s é')
    mod = programs.module(x, te.compute((8, 64), lambda i, j: x[i, j] + 1, "Y"))
    picked(mod).export(tmp_path / "kernel.so", standalone=True)
    kernel, y = tvm_ffi.load_module(str(tmp_path / "kernel.so")), on_gpu(1 << 32, (8, 64), "float32")
    assert [param["name"] for param in json.loads(kernel.describe())["params"]] == [name, "Y"]
    for wrong, reason in [
        (on_gpu(4096, (8, 65), "float32"), f"{name} must be a float32 array of the shape (8, 64)"),
        (on_gpu(4096, (8, 64), "int32"), "must be a float32 array"),
        (3, "must be a float32 array"),
        (on_gpu(4100, (8, 64), "float32"), "aligned"),
        (tvm_ffi.from_dlpack(np.ones((8, 64), np.float32)), "on one GPU"),
        (on_gpu((1 << 32) + 1024, (8, 64), "float32"), "Y overlaps"),
    ]:
        with pytest.raises(ValueError, match=re.escape(reason)):
            kernel.run(wrong, y)
    with pytest.raises(TypeError, match="run takes"):
        kernel.run(y)
    with pytest.raises(FormatError, match=r"tvm_ffi\.load_module"):
        tvm_dsm.load(tmp_path / "kernel.so")


def test_a_plan_with_scratch_needs_a_workspace_of_its_own(tmp_path):
    built = picked(tvm_dsm.workloads.ffn(64, 64, 64), space={"placement": "global"})
    built.export(tmp_path / "kernel.so", standalone=True)
    kernel = tvm_ffi.load_module(str(tmp_path / "kernel.so"))
    arrays = [on_gpu(i << 32, (64, 64), "float16") for i in range(1, 5)]
    size = kernel.workspace_bytes(*arrays)
    assert size >= 2 * 64 * 64
    for workspace in ([], [on_gpu(4096, (size - 1,), "uint8")], [on_gpu(1 << 32, (size,), "uint8")]):
        with pytest.raises(ValueError, match="workspace"):
            kernel.run(*arrays, *workspace)


def test_a_kernel_for_the_cpu_is_refused(tmp_path):
    with pytest.raises(BuildError, match="Only a GPU kernel"):
        tvm_dsm.tune(tvm_dsm.workloads.linear(4, 4, 4), "llvm").build().export(tmp_path / "k.so", standalone=True)


SERVING = """
import sys, torch, tvm_ffi
kernel, arrays = tvm_ffi.load_module("./kernel.so"), [each.cuda() for each in torch.load("arrays.pt")]
workspace = torch.empty(kernel.workspace_bytes(*arrays), dtype=torch.uint8, device="cuda")
kernel.run(*arrays, workspace)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    kernel.run(*arrays, workspace)
arrays[-1].fill_(torch.nan)
graph.replay()
torch.save(arrays[-1].cpu(), "out.pt")
assert not {"tvm", "tvm_dsm"} & set(sys.modules)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dsm", "global", "persistent", "csr", "dense"])
def test_it_is_right_on_the_gpu(kind, tmp_path):
    import torch

    torch.manual_seed(0)
    if kind in ("csr", "dense"):
        dtype, a = "float32" if kind == "csr" else "float16", scipy.sparse.random_array((900, 700), density=0.1, rng=0)
        mod = tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=a, B=(700, 64), dtype=dtype)
        kernel, inputs = picked(mod, space={"format": kind}), [torch.randn(700, 64, dtype=getattr(torch, dtype))]
        wanted = torch.from_numpy(a @ inputs[0].double().numpy())
    else:
        kernel = picked(tvm_dsm.workloads.ffn(128, 256, 1024), space={"placement": kind})
        x, w1, w2 = inputs = [(torch.randn(param.shape) / 8).half() for param in kernel.params[:3]]
        wanted = (x.double() @ w1.double().T).relu() @ w2.double().T
    kernel.export(tmp_path / "kernel.so", standalone=True)
    torch.save([*inputs, torch.empty_like(wanted, dtype=inputs[0].dtype)], tmp_path / "arrays.pt")
    subprocess.run([PYTHON, "-c", SERVING], cwd=tmp_path, check=True)
    error = (torch.load(tmp_path / "out.pt") - wanted).norm() / wanted.norm()
    assert error < (1e-6 if kind == "csr" else 2e-3)
