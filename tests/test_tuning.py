"""The tuner, on a CPU rule of a user's own, and its picks for the GPU."""

import json
import subprocess
import sys
import time

import numpy as np
import programs
import psutil
import pytest
import scipy.sparse
import tvm
from programs import HOPPER, check_on_cpu
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

import tvm_dsm
from tvm_dsm.errors import CacheMissError, FormatError, OptionError, TargetError, TuningError
from tvm_dsm.workloads import ffn


@derived_object
class SplitRows(ms.schedule_rule.PyScheduleRule):
    def __init__(self, spoil=None):
        super().__init__()
        self.spoil = spoil

    def _initialize_with_tune_context(self, context):
        pass

    def apply(self, sch, block):
        if sch.get(block).name_hint == "first":
            factor = sch.sample_categorical([1, 2, 3, 4, 6, 8, 12, 24], [1 / 8] * 8)
            outer, _ = sch.split(sch.get_loops(block)[0], [None, factor])
            if self.spoil:
                sch.annotate(outer, self.spoil, 1)
        return [sch]

    def clone(self):
        return SplitRows(self.spoil)


SMALL = programs.chain(24, 16, 16, dtype="float32")


def tune_on_cpu(work_dir, target="llvm", mod=SMALL.mod, **options):
    return tvm_dsm.tune(mod, target, work_dir=work_dir, **{"rules": [SplitRows()], "max_trials": 3} | options)


def test_a_users_rule_is_measured_and_remembered(tmp_path):
    first = tune_on_cpu(tmp_path)
    assert (first.measured, first.trials, first.fallback_reason) == (True, 3, None)
    assert not [
        each for child in psutil.Process().children() for each in child.children() if each.status() == "running"
    ]
    arrays = SMALL.inputs()
    SMALL.check(first.build()(*arrays), arrays)

    again = tune_on_cpu(tmp_path, cache="only")
    assert again.time_us == pytest.approx(first.time_us)
    tvm.ir.assert_structural_equal(again.schedule.mod, first.schedule.mod)
    assert len(tune_on_cpu(tmp_path).database) == 3
    assert len(tune_on_cpu(tmp_path, max_trials=4).database) == 4
    assert len(tune_on_cpu(tmp_path, max_trials=1, cache="refresh").database) == 5
    assert len(ms.database.JSONDatabase(work_dir=str(tmp_path))) == 5

    for other in ({"target": "llvm -mcpu=x86-64"}, {"mod": programs.chain(24, 16, 8, dtype="float32").mod}):
        with pytest.raises(CacheMissError):
            tune_on_cpu(tmp_path, cache="only", **other)


def test_a_space_that_is_used_up_can_be_refreshed(tmp_path):
    trials = tune_on_cpu(tmp_path, max_trials=20).trials
    assert tune_on_cpu(tmp_path, max_trials=20, cache="refresh").trials == trials == 8


def test_a_stock_strategy_and_model_can_stand_in(tmp_path):
    parts = {"strategy": ms.search_strategy.ReplayTrace(), "cost_model": ms.cost_model.RandomModel()}
    assert tune_on_cpu(tmp_path, **parts).trials == 3


def test_a_time_budget_ends_the_run_and_keeps_its_records(tmp_path):
    result = tune_on_cpu(tmp_path, max_trials=500, time_budget=0.001, strategy=ms.search_strategy.ReplayTrace())
    assert result.measured
    assert result.trials == len(result.database) < 500


def test_a_builder_that_always_fails_gives_its_reason(tmp_path):
    with pytest.raises(TuningError, match=r"None of 3 candidates.*sm_90a"):
        tune_on_cpu(tmp_path, rules=[SplitRows("dsm.cluster")])


def test_the_pick_without_trials_is_quick_right_and_called_a_prediction():
    program, started = programs.chain(33, 200, 72, 40, gate="apart", activation="silu"), time.process_time()
    result = tvm_dsm.tune(program.mod, HOPPER, max_trials=0)
    assert time.process_time() - started < 10
    assert (result.measured, result.trials, result.fallback_reason, result.tasks) == (False, 0, None, (result,))
    assert result.time_us > result.floor_us > 0
    assert "prediction" in str(result)
    check_on_cpu(program, result.schedule)
    replayed = Schedule(program.mod)
    result.schedule.trace.apply_to_schedule(replayed, remove_postproc=True)
    tvm.ir.assert_structural_equal(replayed.mod, result.schedule.mod)


def test_tuning_leaves_the_users_module_alone():
    mod = ffn(128, 256, 512)
    before = tvm.ir.save_json(mod)
    tvm_dsm.tune(mod, HOPPER, max_trials=0).build()
    assert tvm.ir.save_json(mod) == before


def test_a_large_chain_streams_through_two_kernels_and_a_tiny_one_is_fused():
    assert tvm_dsm.tune(ffn(128, 4096, 16384), HOPPER, max_trials=0).plan.placement == "global"
    assert tvm_dsm.tune(ffn(128, 64, 128), HOPPER, max_trials=0).plan.placement != "global"


def test_space_pins_decisions():
    space = {"placement": "dsm", "cluster": [2, 4], "rows": 64}
    plan = tvm_dsm.tune(ffn(128, 256, 256), HOPPER, max_trials=0, space=space).plan
    assert (plan.placement, plan.rows) == ("dsm", 64)
    assert plan.cluster in (2, 4)
    up, down = tvm_dsm.tune(ffn(128, 256, 256), HOPPER, max_trials=0, space={"down.reducers": 3}).plan.kernels
    assert (down.reducers, up.atomic, down.atomic) == (3, False, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"colour": 1}}, "not a decision"),
        ({"space": {"rows": 65}}, r"It can be \[16, 32, 64, 128\]"),
        ({"space": {"cluster": 17}}, "No plan"),
        ({"space": {"atomic": 1}}, "no plan has atomic"),
        ({"max_trials": -1}, "max_trials"),
        ({"time_budget": "1s"}, "time_budget"),
        ({"cache": "never"}, "cache"),
        ({"strategy": "evolutionary"}, "SearchStrategy"),
        ({"rules": ["fuse"]}, "ScheduleRule"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(OptionError, match=message):
        tvm_dsm.tune(ffn(128, 256, 256), HOPPER, **{"max_trials": 0} | options)


@pytest.mark.parametrize("target", ["tpu", "cuda -arch=sm_9", "cuda -arch", "cuda -colour=red", "", None, {"kind": 3}])
def test_an_unknown_target_is_refused(target):
    with pytest.raises(TargetError, match="sm_90a"):
        tvm_dsm.tune(ffn(8, 8, 8), target)


@pytest.mark.parametrize(
    "target", ["cuda -arch=sm_90", {"kind": "cuda", "arch": "sm_90a"}, tvm.target.Target("nvidia/nvidia-h100")]
)
def test_each_spelling_of_hopper_gets_our_plans(target):
    assert tvm_dsm.tune(ffn(8, 8, 8), target, max_trials=0).fallback_reason is None


def test_records_of_a_later_release_or_damaged_ones_are_refused_and_kept(tmp_path):
    (tmp_path / "format.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(FormatError, match="Upgrade"):
        tvm_dsm.tune(ffn(8, 8, 8), HOPPER, work_dir=tmp_path)
    (tmp_path / "format.json").unlink()
    (tmp_path / "database_workload.json").write_text("not json\n")
    with pytest.raises(FormatError, match="Cannot read the records"):
        tvm_dsm.tune(ffn(8, 8, 8), HOPPER, work_dir=tmp_path)
    assert (tmp_path / "database_workload.json").read_text() == "not json\n"


def test_on_a_cpu_a_chain_runs_through_the_stock_rules():
    program = programs.chain(5, 24, 16, 8)
    result, arrays = tvm_dsm.tune(program.mod, "llvm"), program.inputs()
    assert "stock schedule, because" in str(result)
    out = result.build()(*arrays)
    assert isinstance(out, np.ndarray)
    program.check(out, arrays)


def test_an_array_past_the_size_limit_is_refused():
    with pytest.raises(tvm_dsm.errors.ResourceError, match=r"up has 2\*\*31 elements"):
        tvm_dsm.tune(ffn(200_000, 64, 20_000), HOPPER)


def test_a_script_with_no_main_guard_prints_nothing_and_leaves_no_file(tmp_path, no_torch):
    (folder := tmp_path / "here").mkdir()
    (tmp_path / "script.py").write_text("""
import scipy.sparse, tvm_dsm
mod = tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=scipy.sparse.eye_array(9), x=(9,))
print(tvm_dsm.tune(mod, "llvm", max_trials=2).trials)
""")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], cwd=folder, capture_output=True, text=True)
    assert (done.stdout, done.stderr, list(folder.iterdir())) == ("2\n", "", [])


def test_a_notebook_is_shown_no_table(monkeypatch):
    monkeypatch.setattr("builtins.get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    monkeypatch.setitem(sys.modules, "pandas", None)
    mod = tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=scipy.sparse.eye_array(9), x=(9,))
    assert tvm_dsm.tune(mod, "llvm", max_trials=2).trials == 2
    assert tvm.get_global_func("s_tir.meta_schedule.using_ipython")()
