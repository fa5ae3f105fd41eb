"""Processes that see made-up GPUs, through fake_gpu.c. Their kernels run nothing."""

import os
import subprocess
from pathlib import Path

import pytest

from tvm_dsm.runtime.driver import compute_version
from tvm_dsm.runtime.nvrtc import include_folders

needs_no_driver = pytest.mark.skipif(compute_version(0) is not None, reason="has a real driver")
H100 = "NVIDIA H100 80GB HBM3,9,132,50,2619000,5120,16;"
H200 = "NVIDIA H200,9,132,60,3201000,6016,16;"
H20 = "NVIDIA H20,9,78,60,2619000,6144,10;"
MIG_SLICE = "NVIDIA H100 80GB HBM3 MIG 1g.10gb,9,16,6,2619000,640,8;"
A100 = "NVIDIA A100-SXM4-80GB,8,108,40,1593000,5120,1;"

# Put before a script, it has the runner accept the outputs that no kernel has written.
UNCHECKED = """
from tvm_dsm.tuner.measure import reference, runner
def unchecked(problem, gpu):
    reference.Expected.verify = lambda *_: None
    runner._bench = runner.new_bench(problem, gpu)
runner._prepare = unchecked
"""


def environment(folder, gpus, *, runtime=True):
    """Without `runtime`, only the driver is made up, and nothing tells the loader where libcudart is."""
    library = folder / "libcuda.so.1"
    if not library.exists():
        headers, source = [f"-I{each}" for each in include_folders()], Path(__file__).with_name("fake_gpu.c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *headers, source, "-o", library], check=True
        )
    (folder / "contexts").write_text("")
    made_up = {"FAKE_GPUS": gpus, "FAKE_CONTEXTS": str(folder / "contexts"), "LD_LIBRARY_PATH": str(folder)}
    return os.environ | made_up | ({"LD_PRELOAD": str(library)} if runtime else {})


def contexts(folder):
    """The process and the GPU of each one that has started."""
    return [tuple(map(int, line.split())) for line in (folder / "contexts").read_text().splitlines()]
