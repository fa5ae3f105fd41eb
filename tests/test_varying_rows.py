"""Kernels for any number of rows, and for weights that lie side by side."""

import numpy as np
import programs
import pytest
import tvm
from programs import HOPPER
from sampling import random_plan
from tvm import te, topi

import tvm_dsm
from tvm_dsm.codegen.compiler import generate
from tvm_dsm.dense.lowering import Call, lower_ranges
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.dense.varying import RANGES, read_varying
from tvm_dsm.runtime.kernel import Kernel
from tvm_dsm.runtime.target import parse_target

M = tvm.ir.Var("M", "int32")
VARIANTS = [
    {"out": 40},
    {"out": 72, "gate": "apart", "bias": True, "residual": True, "activation": "softsign"},
    {"out": None, "bias": True, "transposed": True, "dtype": "bfloat16"},
    {"out": 33, "k": 100, "residual": True},
    {"out": 64, "gate": "packed", "out_dtype": "float32"},
]


def variant(rows, number):
    return programs.chain(rows, 200, **{"k": 72} | VARIANTS[number % len(VARIANTS)])


def check(kernel, program):
    arrays = program.inputs()
    want = program.reference(arrays)
    out = np.full(want.shape, np.nan, programs.numpy_dtype(kernel.params[-1].dtype))
    got = kernel(*(tvm.runtime.tensor(array, tvm.cuda()) for array in (*arrays, out))).numpy()
    return program.check(got, arrays) if want.size else None


def test_each_range_is_a_task_and_one_kernel_holds_them_all():
    result = tvm_dsm.tune(tvm_dsm.workloads.ffn("M", 64, 128), HOPPER, max_trials=0)
    assert [read_stages(task.schedule.mod["main"]).stages[0].rows for task in result.tasks] == list(RANGES)
    kernel = result.build()
    assert kernel.params[0].shape == ("M", 64)
    assert kernel.source.count("__launch_bounds__") >= len(RANGES)


@pytest.mark.parametrize("number", range(len(VARIANTS)))
def test_a_range_is_the_same_program_at_its_size(number):
    func = read_varying(variant((3, M), number).mod["main"]).functions[0]
    programs.check_on_cpu(variant((3, 6), number), random_plan(tvm.IRModule({"main": func}), number)[1])


@pytest.mark.parametrize(
    ("epilogue", "reason"),
    [
        (lambda total, i, j, p: total / M.astype("float32"), "computes with such a number"),
        (lambda total, i, j, p: total + p[M - 1 - i, j], "row by row"),
        (lambda total, i, j, p: total + p[i % 2, j], "row by row|more than"),
        (lambda total, i, j, p: total + i.astype("float32"), "a row's number"),
    ],
)
def test_a_function_that_treats_rows_unalike_falls_back(epilogue, reason):
    x, w, p = te.placeholder((M, 32), "float16"), te.placeholder((32, 32), "float16"), te.placeholder((M, 32))
    total = programs.product(x, w, "total")
    y = te.compute((M, 32), lambda i, j: epilogue(total[i, j], i, j, p))
    result = tvm_dsm.tune(programs.module(x, w, p, y), HOPPER, max_trials=0)
    assert any(part in result.fallback_reason for part in reason.split("|"))


def test_on_a_cpu_any_number_of_rows_works():
    kernel = tvm_dsm.tune(variant(M, 1).mod, "llvm").build()
    for rows in (1, 70):
        arrays = variant(rows, 1).inputs()
        variant(rows, 1).check(kernel(*arrays), arrays)
    x, *rest = variant(0, 1).inputs()
    aligned = np.ndarray(x.shape, x.dtype, kernel(*arrays), strides=(0, 0))
    assert kernel(x, *rest).shape == kernel(aligned, *rest).shape == (0, 72)


@pytest.mark.gpu
@pytest.mark.digest(seed=[1])
@pytest.mark.parametrize("seed", range(15))
def test_random_plans_serve_every_number_of_rows(seed):
    varying = read_varying(variant(M, seed).mod["main"])
    mods = [tvm.IRModule({"main": func}) for func in varying.functions[:3]]
    scheduled = [random_plan(mod, 3 * seed + i)[1].mod["main"] for i, mod in enumerate(mods)]
    ranges, target = [[Call(func, range(len(func.params)))] for func in scheduled], parse_target(HOPPER)
    kernel = Kernel(generate(lower_ranges(varying, ranges, target), target))
    for rows in (128, 1, 0, 16, 17, 65, 129, 128 * 3 + 20):
        check(kernel, variant(rows, seed))


@pytest.mark.gpu
def test_a_batch_and_a_length_both_vary():
    kernel = tvm_dsm.tune(variant((tvm.ir.Var("B", "int32"), M), 1).mod, HOPPER, max_trials=0).build()
    for rows in ((1, 5), (3, 50), (7, 700), (0, 4)):
        check(kernel, variant(rows, 1))


def side_by_side(rows, widths, transposed):
    x = te.placeholder((rows, 72), "float16", "X")
    weights = [te.placeholder((72, n) if transposed else (n, 72), "float16", f"W{i}") for i, n in enumerate(widths)]
    y = topi.cast(programs.product(x, topi.concatenate(weights, int(transposed)), "all", transposed), "float16")

    def meaning(x, *weights):
        return np.hstack([x @ (each if transposed else each.T) for each in weights])

    return programs.Program(programs.module(x, *weights, y), meaning, "float16")


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(6))
def test_concatenated_weights_are_read_where_they_are(seed, device):
    program = side_by_side(50, [(128, 64, 40), (32, 96)][seed % 2], seed > 2)
    _, sch = random_plan(program.mod, seed)
    kernel = tvm_dsm.build(sch, HOPPER)
    assert not any("repacked" in each.name for each in kernel._binary.signature.scratch)
    programs.check_on_gpu(program, kernel) if device == "gpu" else programs.check_on_cpu(program, sch)
