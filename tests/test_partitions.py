"""Functions of several stages: how they are cut, and that each part and the whole are right."""

import re

import graphs
import numpy as np
import pytest
import tvm
from graphs import Function, Value
from programs import HOPPER
from tvm import te, topi

import tvm_dsm
from tvm_dsm.dense.lowering import Call
from tvm_dsm.dense.partition import partition
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.dense.reference import reference
from tvm_dsm.errors import OptionError
from tvm_dsm.runtime.nvrtc import compile_with_log


def layers(f, count=5):
    y = f.input(40, 64)
    for _ in range(count):
        y = f.rounded(f.activated(f.linear(y, 64, bias=True), "relu"))
    return [y]


def block(f, norm, rows=7, width=192):
    x = f.input(rows, width, mean=3.0)
    return [f.rounded(f.add(x, f.linear(f.rounded(f.gated(f.rounded(norm(x)), 128)), width)))]


def queries_keys_values(f):
    x = f.rounded(f.rms_norm(f.input(20, 128)))
    return [f.heads(f.rounded(f.linear(x, cols, bias=True)), cols // 32) for cols in (128, 64, 64)]


def slices(f):
    whole = f.linear(f.input(70, 72), 100, bias=True)
    return [f.rounded(f.columns(whole, *ends)) for ends in ((0, 40), (40, 51), (56, 96))]


def before_and_after(f):
    y = f.linear(f.input(33, 64), 48, bias=True)
    return [f.rounded(f.times(y, 2.0)), f.rounded(f.activated(y))]


def lora(f):
    x = f.input(24, 128)
    return [f.rounded(f.add(f.linear(x, 96), f.times(f.linear(f.rounded(f.linear(x, 8)), 96), 0.5)))]


def batched_chain(f):
    hidden = f.rounded(f.activated(f.linear(f.input(2, 3, 50, 72), 80, batched=True)))
    return [f.rounded(f.linear(hidden, 40, transposed=True, batched=True))]


def attention(f):
    x = f.input(48, 64)
    q, k, v = (f.heads(f.rounded(f.linear(x, 64)), 2) for _ in "qkv")
    weights = f.rounded(f.softmax(f.times(f.product(q, k), 32**-0.5)))
    return [f.rounded(f.linear(f.merged(f.rounded(f.product(weights, v, transposed=True))), 64))]


def made_weights(f):
    weights = f.rounded(f.linear(f.input(96, 40), 64, transposed=True))
    return [f.rounded(f.product(f.rounded(f.linear(f.input(16, 32), 64)), f.rounded(f.times(weights, 0.125))))]


def with_float32(f):
    y = f.linear(f.activated(f.linear(f.input(30, 64), 48)), 56, dtype="float32")
    return [f.rounded(f.linear(f.rounded(y), 32))]


def with_scan(f):
    y = f.linear(f.input(6, 64), 24)
    return [f.rounded(f.linear(f.rounded(Value(topi.cumsum(y.tensor, 1), y.array.cumsum(1))), 32))]


def embedded(f):
    table, ids = f.input(50, 64), f.input(9, scale=0, dtype="int32")
    f.params[-1].array[:] = rows = np.arange(9) * 5
    x = Value(te.compute((9, 64), lambda i, j: table.tensor[ids.tensor[i], j]), table.array[rows])
    return [f.rounded(f.linear(x, 40))]


def statistics(f):
    x = f.input(37, 100)
    peak = Value(topi.max(graphs.wide(x), 1, True), x.array.max(1, keepdims=True))
    return [f.times(peak, 2.0), f.rounded(f.add(x, peak))]


def channels_first(f):
    x, w = f.input(2, 16, 9, 9), f.input(24, 16, 3, 3, scale=1 / 12)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x.array, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3))
    y = topi.nn.conv2d_nchw(x.tensor, w.tensor, 1, 1, 1, "float32")
    return [f.rounded(Value(y, np.einsum("ncijrs,ocrs->noij", windows, w.array)))]


# With what each part computes.
FUNCTIONS = {
    "five_layers": (layers, None),
    "rms_norm_block": (lambda f: block(f, f.rms_norm), ["norm + gated gemm + gemm"]),
    "layer_norm_block": (lambda f: block(f, f.layer_norm), ["norm + gated gemm + gemm"]),
    "one_row": (lambda f: block(f, f.layer_norm, 1, 2304), ["norm + gated gemm + gemm"]),
    "two_rows": (lambda f: block(f, f.rms_norm, 2, 200), ["norm + gated gemm + gemm"]),
    "queries_keys_values": (queries_keys_values, ["norm + stacked gemm"]),
    "slices": (slices, ["gemm"]),
    "before_and_after": (before_and_after, ["gemm"]),
    "lora": (lora, ["stacked gemm", "gemm"]),
    "batched_chain": (batched_chain, ["batched gemm + batched gemm"]),
    "work_before": (lambda f: [f.linear(f.rounded(f.activated(f.input(50, 88))), 40)], ["elementwise + gemm"]),
    "transposed": (lambda f: [f.transposed(f.rounded(f.linear(f.input(50, 88), 40)))], ["gemm"]),
    "attention": (attention, ["stacked gemm", "batched gemm + softmax + batched gemm", "gemm"]),
    "made_weights": (made_weights, ["gemm", "gemm + gemm"]),
    "with_float32": (with_float32, ["gemm", "float32 by float32", "gemm"]),
    "with_scan": (with_scan, None),
    "embedded": (embedded, ["elementwise + gemm"]),
    "softmax": (lambda f: [f.rounded(f.softmax(f.input(3, 5, 1000, scale=20.0)))], ["softmax"]),
    "long_softmax": (lambda f: [f.softmax(f.input(2, 131_077, dtype="float32"))], ["softmax"]),
    "short_norm": (lambda f: [f.rounded(f.layer_norm(f.input(1001, 24)))], ["norm"]),
    "statistics": (statistics, ["row reduction"]),
    "channels_first": (channels_first, ["implicit gemm"]),
}


def function(name, dtype="float16"):
    f = Function(dtype=dtype)
    return f.returning(*FUNCTIONS[name][0](f))


def parts_of(f, cost=lambda func: 1):
    return partition(read_stages(f.mod["main"]), cost)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_parts_together_are_the_same_program(name):
    f, wanted = function(name), FUNCTIONS[name][1]
    said = [part.reason or re.search(": (.*?), \\d+ rows", str(part))[1] for part in parts_of(f)]
    assert wanted is None or all(a == b or a in b.partition("multiplies")[2] for a, b in zip(wanted, said, strict=True))
    assert not all(part.reason for part in parts_of(f))
    f.check_calls_on_cpu(f.random_calls(0))


@pytest.mark.parametrize("name", ["layer_norm_block", "attention", "slices", "statistics", "channels_first"])
def test_the_tuners_reference_agrees_with_numpy(name):
    f = function(name)
    f.check([*[None] * len(f.params), *reference(read_stages(f.mod["main"]), f.arrays).values()])


@pytest.mark.parametrize("seed", range(16))
def test_a_random_graph_is_right_on_the_cpu_and_runs_no_reduction_twice(seed):
    f = graphs.sample(seed)
    f.check_kernel(tvm_dsm.tune(f.mod, "llvm").build(), tvm.cpu())
    f.check_calls_on_cpu(f.random_calls(seed))
    graph = read_stages(f.mod["main"])
    runs = [block.name for stage in graph.stages for block in stage.blocks if getattr(block, "summed", ())]
    assert sorted(runs) == sorted(nest.name for nest in graph.nests if nest.reduced)


def test_the_cost_decides_where_a_run_of_products_is_cut():
    f = Function()
    f.returning(*layers(f, 3))

    def lengths(pair_us):
        return [len(part.stages) for part in parts_of(f, lambda func: pair_us(func) if func.params[4:] else 1)]

    assert lengths(lambda func: 3) == [1, 1, 1]
    assert lengths(lambda func: 1 if any(each.name == "P0" for each in func.params) else 3) == [2, 1]
    assert lengths(lambda func: 3 if any(each.name == "P0" for each in func.params) else 1) == [1, 2]


def test_the_result_lists_each_part_with_its_plan_or_its_reason(tmp_path):
    f = function("with_float32")
    result = tvm_dsm.tune(f.mod, HOPPER, max_trials=0)
    assert result.fallback_reason is None
    assert [task.plan is None for task in result.tasks] == [False, True, False]
    assert re.search(r"(?s)Part 1. product.*tiles.*Part 2. product_1.*float32 by float32.*Part 3", str(result))
    names = re.findall(r"\b(dsm_\w+)\(", source := tvm_dsm.build(result.schedule, HOPPER).source)
    assert {"dsm_gemm_30x64x48", "dsm_gemm_30x56x32"} < set(names)
    assert source == result.build().source
    result.report(tmp_path / "plan.html")
    overview = (tmp_path / "plan.html").read_text().split("<h1>")[1]
    assert re.findall(r"Part \d|predicted|not timed", overview)[1::2] == ["predicted", "not timed", "predicted"]
    assert sum(map(int, re.findall(r"(\d+)%", overview))) == 100


def test_equal_parts_are_tuned_once():
    f = Function()
    tasks = tvm_dsm.tune(f.returning(*layers(f, 6)).mod, HOPPER, max_trials=0).tasks
    assert len(set(tasks)) < len(tasks)


def test_a_decision_holds_for_each_part_that_has_it():
    result = tvm_dsm.tune(function("attention").mod, HOPPER, max_trials=0, space={"hidden": 16})
    assert ["x16x32 tiles of H" in str(task.plan) for task in result.tasks] == [False, True, False]
    with pytest.raises(OptionError, match="'colour' is not a decision"):
        tvm_dsm.tune(function("lora").mod, HOPPER, max_trials=0, space={"colour": 1})


@pytest.mark.parametrize(("transform", "kernels"), [(1, 1), (0, 2)])
def test_a_norm_runs_in_its_products_kernel_or_in_one_of_its_own(transform, kernels):
    space = {"transform": transform, "splits": 1}
    source = tvm_dsm.tune(function("queries_keys_values").mod, HOPPER, max_trials=0, space=space).build().source
    assert len(set(re.findall(r"\bdsm_\w+", source))) == kernels
    assert "ld.global.v4" in source
    assert not re.search(r"[1-9]\d* bytes (stack|spill)", compile_with_log(source, "sm_90a")[1])


def test_a_long_row_is_tuned_over_a_cluster():
    result = tvm_dsm.tune(function("long_softmax").mod, HOPPER, max_trials=0)
    assert result.plan.cluster > 1
    assert "st.async" in result.build().source


def test_a_deep_reuse_of_values_is_read_in_linear_time():
    f = Function()
    y = f.linear(f.input(8, 16), 16)
    for _ in range(40):
        y = f.activated(y)
    assert 2 < len(parts_of(f.returning(y))) < 20


def varying_block(rows):
    f = Function(rows=rows)
    return f.returning(*block(f, f.rms_norm, rows))


def test_a_norm_keeps_its_plans_where_the_rows_vary():
    result = tvm_dsm.tune(varying_block(7).mod, HOPPER, max_trials=0, space={"placement": "global", "cluster": 1})
    assert [task.fallback_reason for task in result.tasks] == [None] * 5


def check_on_gpu(f, kernel):
    f.check_kernel(kernel, tvm.cuda())
    graphs.check_with_late_operands(f, kernel)


@pytest.mark.gpu
@pytest.mark.digest(seed=[0])
@pytest.mark.parametrize("seed", [None, 0, 1, 2])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_is_right_on_the_gpu(name, seed):
    f = function(name, "bfloat16" if seed == 2 else "float16")
    sch = tvm_dsm.tune(f.mod, HOPPER, max_trials=0).schedule if seed is None else f.random_schedule(seed)
    check_on_gpu(f, tvm_dsm.build(sch, HOPPER))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(64))
def test_a_random_graph_is_right_on_the_gpu(seed):
    f = graphs.sample(seed)
    check_on_gpu(f, tvm_dsm.build(f.random_schedule(seed), HOPPER))


@pytest.mark.gpu
@pytest.mark.digest(seed=range(6))
@pytest.mark.parametrize("seed", range(24))
def test_a_norm_in_the_kernel_is_right_with_any_plan(seed):
    f = Function(seed)
    f.returning(*block(f, f.layer_norm if seed % 2 else f.rms_norm, [1, 2, 3, 16, 33, 130][seed % 6], 328))
    (part,) = parts_of(f)
    sch = graphs.random_plan(tvm.IRModule({"main": part.func}), seed, transform=1)[1]
    arrays = [list(f.mod["main"].params).index(each) for each in part.arrays]
    check_on_gpu(f, tvm_dsm.build(graphs.with_parts(f.mod, [Call(sch.mod["main"], arrays)]), HOPPER))


@pytest.mark.gpu
@pytest.mark.parametrize("transform", [0, 1])
@pytest.mark.parametrize("scale", [1.5e4, 1e-6])
def test_a_norm_neither_overflows_nor_underflows_in_float16(scale, transform):
    f = Function()
    x = f.input(4, 256, scale=scale)
    f.returning(f.rounded(f.linear(f.rounded(f.times(f.rms_norm(x), 8.0)), 64)))
    f.check_kernel(tvm_dsm.tune(f.mod, HOPPER, max_trials=0, space={"transform": transform}).build(), tvm.cuda())


@pytest.mark.gpu
def test_a_norm_and_a_chain_serve_any_number_of_rows():
    kernel = tvm_dsm.tune(varying_block(7).mod, HOPPER, max_trials=0).build()
    for rows in (1, 7, 17, 300, 2048 + 70):
        varying_block(rows).check_kernel(kernel, tvm.cuda())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention", "long_softmax", "rms_norm_block"])
def test_every_candidate_of_every_part_passes_its_check(name):
    f = function(name)
    result = tvm_dsm.tune(f.mod, HOPPER, max_trials=8)
    assert result.measured
    assert all(float(record.run_secs[0]) < 1e-3 for record in result.database.get_all_tuning_records())
    f.check_kernel(result.build(), tvm.cuda())


@pytest.mark.gpu
def test_a_float32_result_of_a_16_bit_hidden_layer_can_be_tuned():
    mod = tvm_dsm.workloads.ffn(4, 2048, 768, gated=True, dtype="bfloat16", experts=(4, 2))
    result = tvm_dsm.tune(mod, HOPPER, max_trials=4)
    assert result.measured
    assert all(float(record.run_secs[0]) < 1e-3 for record in result.database.get_all_tuning_records())


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["global", "register"])
def test_a_nan_in_one_token_reaches_that_row_through_relu(placement):
    kernel = tvm_dsm.tune(
        tvm_dsm.workloads.ffn(8, 64, 128), HOPPER, max_trials=0, space={"placement": placement}
    ).build()
    x, *weights = (np.ones(param.shape, "float16") / 8 for param in kernel.params[:-1])
    x[3, 5] = np.nan
    y = kernel(*(tvm.runtime.tensor(each, tvm.cuda()) for each in (x, *weights))).numpy()
    assert np.isnan(y[3]).all()
    assert (np.delete(y, 3, 0) == 16).all()
