import shutil
import subprocess
import sys
from pathlib import Path

import by_hand
import pytest

SCRIPT = """
import sys
sys.modules["torch"] = None  # tvm_ffi would load it, and the sanitizer instrument it
import by_hand, programs, tvm_dsm
makers = [make for make, _ in by_hand.SCHEDULES.values()] + [lambda: by_hand.with_reduce_scatter(k=73, depth=16)]
for make in makers:
    program, sch = make()
    programs.check_on_gpu(program, tvm_dsm.build(sch, programs.HOPPER))
    print("ran")
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean_on_a_plan_for_each_primitive():
    # cuda-bindings asks the driver for functions that it may lack, which would count as errors.
    command = [
        "compute-sanitizer",
        "--tool=memcheck",
        "--report-api-errors=no",
        "--error-exitcode=1",
        sys.executable,
        "-c",
        SCRIPT,
    ]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split().count("ran") == len(by_hand.SCHEDULES) + 1
    assert "ERROR SUMMARY: 0 errors" in done.stdout
