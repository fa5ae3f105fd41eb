"""Tuning asks the GPU what it is, and starts one context on it. Most of the GPUs here are made up."""

import dataclasses
import json
import subprocess
import sys

import fake_gpus
import psutil
import pytest
import scipy.sparse
import tvm
from programs import HOPPER

import tvm_dsm
from tvm_dsm.runtime import device
from tvm_dsm.runtime.device import H100, planning_for
from tvm_dsm.runtime.target import parse_target, with_model
from tvm_dsm.tuner.records.store import Record, Records
from tvm_dsm.workloads import ffn

H200 = dataclasses.replace(H100, model="NVIDIA H200, 132 SMs", l2_bytes=60 << 20, dram_bytes_per_us=4.3e6)
SLICE = dataclasses.replace(H100, model="A slice", sms=16, l2_bytes=6 << 20, clusters_at_once=(16, 8, 4, 4))


def printed(code, env, *loader):
    code = "import json, os, sys; sys.modules['torch'] = None\n" + code
    return json.loads(subprocess.check_output([*loader, sys.executable, "-c", code], env=env))


@pytest.fixture
def plug_in(monkeypatch):
    """Makes `tune` take a GPU for the one here."""
    return lambda gpu: monkeypatch.setattr("tvm_dsm.tuner.settings.local_gpu", lambda architecture: gpu)


@fake_gpus.needs_no_driver
def test_each_gpu_of_a_host_has_its_own_numbers(tmp_path):
    gpus = fake_gpus.A100 + fake_gpus.H100 + fake_gpus.H200 + fake_gpus.H20 + fake_gpus.MIG_SLICE
    code = """
import dataclasses, tvm
from tvm_dsm.runtime import device
found = [device.local_gpu("sm_80"), device.current_gpu(), device.local_gpu("sm_120")]
for index in (2, 3, 4):
    tvm.cuda(index).sync()  # which makes it the current one
    found.append(device.current_gpu())
print(json.dumps(list(map(dataclasses.asdict, found))))
"""
    a100, first_hopper, absent, h200, h20, part = printed(code, fake_gpus.environment(tmp_path, gpus))
    assert first_hopper == absent == json.loads(json.dumps(dataclasses.asdict(H100)))
    assert (a100["sms"], a100["clusters_at_once"]) == (108, [108])
    assert (h200["model"], h200["l2_bytes"]) == (H200.model, H200.l2_bytes)
    assert h200["dram_bytes_per_us"] == pytest.approx(H200.dram_bytes_per_us, rel=0.01)
    assert h20["flops_per_us"] / h200["flops_per_us"] == pytest.approx(148 / 989)
    assert (part["dram_bytes_per_us"], part["clusters_at_once"]) == (3e6 / 8, [16, 8, 4, 4, 2, 2, 2, 2])
    assert [index for _, index in fake_gpus.contexts(tmp_path)] == [2, 3, 4]


@fake_gpus.needs_no_driver
def test_a_tuning_starts_one_context_on_the_gpu_that_can_run_it(tmp_path):
    code = """
import scipy.sparse, tvm_dsm
mod = tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=scipy.sparse.eye_array(99), x=(99,))
result = tvm_dsm.tune(mod, "cuda -arch=sm_90a", max_trials=3)
models = {record.target.attrs["model"] for record in result.database.get_all_tuning_records() if record.run_secs[0] < 1}
print(json.dumps([os.getpid(), result.trials, *models]))
"""
    env = fake_gpus.environment(tmp_path, fake_gpus.A100 + fake_gpus.H100)
    caller, *found = printed(fake_gpus.UNCHECKED + code, env)
    ((process, index),) = fake_gpus.contexts(tmp_path)
    assert (*found, index) == (3, H100.model, 1)
    assert process != caller


SEVERAL = """
import _thread, psutil, scipy.sparse, signal, threading, time, tvm, tvm_dsm
from tvm_dsm.tuner import jobs, side_by_side
side_by_side.usable_cores, spans, tune = (lambda: 16), [], jobs.Job.tune
def watched(job, settings):
    spans.append(span := [time.monotonic()])
    BEFORE
    return (tune(job, settings), span.append(time.monotonic()))[0]
jobs.Job.tune = watched
text = "y[i] = A[i,k] * x[k]; z[i] = max(A[i,k] * y[k])"
mod = tvm_dsm.sparse.compute(text, A=scipy.sparse.eye_array(99), x=(99,))
tvm.cuda(1).sync()
"""


@fake_gpus.needs_no_driver
def test_steps_are_tuned_side_by_side_on_the_callers_gpu_and_one_that_fails_again_alone(tmp_path):
    code = SEVERAL.replace("BEFORE", "if len(spans) == 2: raise tvm_dsm.errors.TuningError('no memory')")
    code += """
result = tvm_dsm.tune(mod, "cuda -arch=sm_90a", max_trials=2)
print(json.dumps([result.trials, result.measured, spans[1][0] < spans[0][1] < spans[2][0]]))
"""
    env = fake_gpus.environment(tmp_path, 2 * fake_gpus.H100)
    assert printed(fake_gpus.UNCHECKED + code, env) == [2, True, True]
    assert {index for _, index in fake_gpus.contexts(tmp_path)} == {1}


@fake_gpus.needs_no_driver
def test_ctrl_c_ends_all_that_are_tuned_side_by_side(tmp_path):
    # No real signal, which Z3 would swallow if it came while TVM proves the bounds of an uneven split.
    code = SEVERAL.replace(
        "BEFORE", "if spans[1:] and span is spans[1]: threading.Timer(1, _thread.interrupt_main).start()"
    )
    code += """
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    tvm_dsm.tune(mod, "cuda -arch=sm_90a", max_trials=64)
except KeyboardInterrupt:
    print(json.dumps([list(map(len, spans)), len(psutil.Process().children(recursive=True))]))
"""
    assert printed(fake_gpus.UNCHECKED + code, fake_gpus.environment(tmp_path, 2 * fake_gpus.H100)) == [[1, 1], 0]


@fake_gpus.needs_no_driver
@pytest.mark.parametrize("imports", ["tvm, tvm_dsm", "tvm_dsm, tvm"])
def test_the_cuda_extra_and_a_driver_are_enough(imports, tmp_path):
    code = f"import {imports}; print(json.dumps(bool(tvm.get_global_func('device_api.cuda', allow_missing=True))))"
    loader = next(each.path for each in psutil.Process().memory_maps() if "/ld-" in each.path)
    env = fake_gpus.environment(tmp_path, fake_gpus.H100, runtime=False)
    assert printed(code, env, loader, "--inhibit-cache")  # which hides a toolkit that is installed


@pytest.mark.parametrize(("timed_on", "used_on"), [(None, H200), (H100, H200), (H200, H100)])
def test_records_of_another_model_are_a_starting_point(timed_on, used_on, plug_in, tmp_path):
    mod, target = ffn(128, 256, 512), parse_target(HOPPER)
    plug_in(timed_on or H100)
    unusual = tvm_dsm.tune(mod, HOPPER, max_trials=0, space={"rows": 16, "placement": "global"})
    store = Records(tmp_path, mod, with_model(target, timed_on) if timed_on else target)
    store.add([Record(unusual.schedule.trace, 1234.0)], [])
    own = tvm_dsm.tune(mod, HOPPER, work_dir=tmp_path, cache="only")
    assert (own.measured, own.trials, own.time_us) == (True, 1, pytest.approx(1234))
    plug_in(used_on)
    other = tvm_dsm.tune(mod, HOPPER, work_dir=tmp_path, cache="only")
    assert (other.plan, other.measured, other.trials) == (unusual.plan, False, 0)
    assert other.floor_us < other.time_us < 100


def test_plans_and_floors_are_the_gpus_own_whichever_came_before(plug_in):
    mod, results = ffn(128, 768, 3072), []
    for gpu in (H100, SLICE, H200):
        plug_in(gpu)
        results.append(tvm_dsm.tune(mod, HOPPER, max_trials=0))
    whole, part, faster = results
    assert max(each.cluster for each in part.plan.kernels) <= 4 < max(each.cluster for each in whole.plan.kernels)
    assert part.time_us > 2 * whole.time_us
    assert faster.floor_us == pytest.approx(whole.floor_us * 3 / 4.3)
    with planning_for(SLICE), pytest.raises(tvm_dsm.errors.ResourceError, match="at most 4"):
        tvm_dsm.build(whole.schedule, HOPPER)


@pytest.mark.gpu
def test_what_this_gpu_says_of_itself_is_plausible():
    asked, known = device.ask(0), device.current_gpu()
    print(asked)
    assert (asked.model, asked.sms) == (known.model, tvm.cuda().multi_processor_count)
    for field in dataclasses.fields(asked)[1:-1]:
        assert getattr(asked, field.name) == pytest.approx(getattr(known, field.name), rel=0.01)
    assert (known is H100) == ("H100 80GB HBM3" in asked.model and asked.sms == 132)
    assert asked.max_cluster == known.max_cluster >= 8
    assert all(asked.sms / 2 < size * count <= asked.sms for size, count in enumerate(asked.clusters_at_once, 1))


@pytest.mark.gpu
def test_no_builder_opens_the_gpu():
    mod = tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=scipy.sparse.eye_array(99), x=(99,))
    scheduled = tvm_dsm.tune(mod, HOPPER, max_trials=0).schedule.mod
    with tvm_dsm.measuring(mod, HOPPER) as (builder, _):
        (built,) = builder.build([tvm.s_tir.meta_schedule.builder.BuilderInput(scheduled, parse_target(HOPPER))])
        mapped = [
            each.path for worker in builder.workers._all if worker._process for each in worker._process.memory_maps()
        ]
    assert not built.error_msg
    assert any("libnvrtc" in path for path in mapped)
    assert not [path for path in mapped if path.startswith("/dev/nvidia")]


@fake_gpus.needs_no_driver
def test_a_plan_that_wins_between_its_neighbours_is_picked_and_recorded(tmp_path):
    code = """
import tvm_dsm
from tvm import te
from tvm_dsm.tuner import neighbours
def second_wins(jobs, leaders, order, timed=neighbours._timed):
    seen.append([order, len(timed(jobs, leaders, order)), str(leaders[0][1].mod)])
    return [(1, 1e-3), (0, 0)]
seen, neighbours._timed, neighbours._CLOSE = [], second_wins, 1e9
def product(rows):
    x, w, k = te.placeholder((rows, 64), "float16"), te.placeholder((64, 64), "float16"), te.reduce_axis((0, 64))
    return x, w, te.compute((rows, 64), lambda i, j: te.sum(x[i, k].astype("float32") * w[j, k].astype("float32"), k))
func = te.create_prim_func([*product(16), *product(64)])
both = [tvm_dsm.tune(func, "cuda -arch=sm_90a", max_trials=6) for _ in range(2)]
((order, timed, winner),) = seen
print(json.dumps([order, timed, *([each.trials, str(each.tasks[0].schedule.mod) == winner] for each in both)]))
"""
    env = fake_gpus.environment(tmp_path, fake_gpus.H100)
    assert printed(fake_gpus.UNCHECKED + code, env) == [[0, 1], 2, [6, True], [6, True]]
