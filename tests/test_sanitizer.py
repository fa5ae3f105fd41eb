import re
import shutil
import subprocess
import sys
from pathlib import Path

import by_hand
import pytest
from test_sparse_plans import GPU_PARTS, SAMPLED_PARTS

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
from test_sparse_plans import GPU_PARTS, SAMPLED_PARTS, sddmm, sparse_space, spmm
sparse_space._LARGE_OPERAND = 0
cases = [spmm(programs.HOPPER, dtype).with_random_plan(0, **pins) for dtype, pins, _ in GPU_PARTS.values()]
for case in [*cases, *(sddmm(part, 0) for part in SAMPLED_PARTS)]:
    case.check(tvm_dsm.build(case.sch, programs.HOPPER))
    print("ran")
"""
ATTENTION = """
import tvm, test_attention as a, test_layer_epilogues as e
cases = [a.attention(a.Function(), group=2, queries=n, mask=mask) for n, mask in ((70, "causal"), (1, "filled"))]
cases += [a.attention(a.Function(), mask="array with holes"), a.paged(a.Function(), 16)]
for f, reducers in zip(cases, (1, 4, 2, 3)):
    f.check_kernel(a.built(f, 0, reducers=reducers), tvm.cuda())
    print("ran")
f = e.projections(a.Function(), "norm and halves", normed=True)
f.check_kernel(tvm_dsm.build(f.random_schedule(0), programs.HOPPER), tvm.cuda())
print("ran")
"""
SCRIPTS = {
    "chains": (CHAINS, len(by_hand.SCHEDULES) + 1),
    "sparse": (SPARSE, len(GPU_PARTS) + len(SAMPLED_PARTS)),
    "attention": (ATTENTION, 5),
}


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(("tool", "family"), [*(("memcheck", each) for each in SCRIPTS), ("racecheck", "attention")])
def test_it_is_clean_on_a_plan_for_each_part(tool, family):
    script, count = SCRIPTS[family]
    # cuda-bindings asks the driver for functions that it may lack, which would count as errors.
    command = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--report-api-errors=no",
        "--error-exitcode=1",
        sys.executable,
        "-c",
        START + script,
    ]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split().count("ran") == count
    assert re.search(r"SUMMARY: 0 (errors|hazards)", done.stdout)
