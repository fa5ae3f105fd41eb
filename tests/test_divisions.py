"""Indices with divisions that TVM alone would rewrite into other indices."""

import numpy as np
import pytest
import tvm
from programs import HOPPER
from tvm import te

import tvm_dsm

INDICES = ["(63 - i) // 8", "(3 - i) % 8", "(t - j // 2) % 8", "(j + i * 8 + 13) // 8 % 2", "(i * 4 + j - 3) // 2 % 9"]
X, T = np.arange(64, dtype="float32"), np.array([3], "int32")


@pytest.mark.parametrize("target", ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("index", INDICES)
def test_a_stock_kernel_reads_the_element_that_it_names(index, target):
    x, t = te.placeholder((64,), "float32"), te.placeholder((1,), "int32")
    for shape in [(4, 4), (4, 12)]:
        func = te.create_prim_func([x, t, te.compute(shape, lambda i, j: x[eval(index, {"i": i, "j": j, "t": t[0]})])])
        arrays = [tvm.runtime.tensor(each, tvm.cpu() if target == "llvm" else tvm.cuda()) for each in (X, T)]
        want = X[eval(index, dict(zip("ij", np.indices(shape), strict=True), t=3))]
        for kernel in tvm_dsm.tune(func, target).build(), tvm_dsm.build(tvm.IRModule({"main": func}), target):
            np.testing.assert_array_equal(kernel(*arrays).numpy(), want)


@pytest.mark.gpu
@pytest.mark.parametrize("index", INDICES)
def test_an_epilogue_does_too(index):
    x, t, k = te.placeholder((64,), "float32"), te.placeholder((1,), "int32"), te.reduce_axis((0, 32))
    a = te.placeholder((64, 32), "float16")
    sums = te.compute((64, 64), lambda i, j: te.sum(a[i, k].astype("float32") * a[j, k].astype("float32"), k))
    y = te.compute((64, 64), lambda i, j: sums[i, j] + x[eval(index, {"i": i, "j": j, "t": t[0]})])
    result = tvm_dsm.tune(te.create_prim_func([x, t, a, y]), HOPPER, max_trials=0)
    got = result.build()(*(tvm.runtime.tensor(each, tvm.cuda()) for each in (X, T, np.ones((64, 32), "float16"))))
    assert result.plan
    np.testing.assert_array_equal(
        got.numpy(), 32 + X[eval(index, dict(zip("ij", np.indices((64, 64)), strict=True), t=3))]
    )
