import shutil
import subprocess
import sys
from pathlib import Path

import by_hand
import pytest
from test_sparse_plans import GPU_PARTS

START = """
import sys
sys.modules["torch"] = None  # tvm_ffi would load it, and the sanitizer instrument it
import tvm
del sys.modules["torch"]
sys.path.insert(0, "")
import by_hand, programs, tvm_dsm
"""
CHAINS = """
makers = [make for make, _ in by_hand.SCHEDULES.values()] + [lambda: by_hand.with_reduce_scatter(k=73, depth=16)]
for make in makers:
    program, sch = make()
    programs.check_on_gpu(program, tvm_dsm.build(sch, programs.HOPPER))
    print("ran")
"""
SPARSE = """
from test_sparse_plans import GPU_PARTS, sddmm, spmm
cases = [spmm(programs.HOPPER, dtype).with_random_plan(0, **pins) for dtype, pins, _ in GPU_PARTS.values()]
for case in [*cases, sddmm("float16", 0), sddmm("float32", 0)]:
    case.check(tvm_dsm.build(case.sch, programs.HOPPER))
    print("ran")
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("script", "count"), [(CHAINS, len(by_hand.SCHEDULES) + 1), (SPARSE, len(GPU_PARTS) + 2)], ids=["chains", "sparse"]
)
def test_memcheck_is_clean_on_a_plan_for_each_part(script, count):
    # cuda-bindings asks the driver for functions that it may lack, which would count as errors.
    command = [
        "compute-sanitizer",
        "--tool=memcheck",
        "--report-api-errors=no",
        "--error-exitcode=1",
        sys.executable,
        "-c",
        START + script,
    ]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split().count("ran") == count
    assert "ERROR SUMMARY: 0 errors" in done.stdout
