import subprocess
import sys

import numpy as np
import pytest
from programs import HOPPER
from test_stock import WAYS, function, runner
from tvm import te, tirx

import tvm_dsm
from tvm_dsm.schedule import as_serial

X, B = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((6, 300), (6,)))
SEEN = np.arange(300) < 40 * np.arange(1, 7)[:, None]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("reduce", "ufunc"), [(te.sum, np.add), (te.max, np.maximum), (te.min, np.minimum)])
def test_where_and_init_count(reduce, ufunc, way):
    def masked(x, b):
        k = te.reduce_axis((0, 300))
        return te.compute((6,), lambda i: reduce(x[i, k], k, where=k < 40 * (i + 1), init=b[i]))

    found = runner(function(masked, X.shape, B.shape), way)(np.where(SEEN, X, np.nan), 3 * B)
    np.testing.assert_allclose(found, [ufunc.reduce(X[i, SEEN[i]], initial=3 * B[i]) for i in range(6)], atol=1e-4)


def test_a_reduction_of_pairs_takes_a_condition():
    argmax = te.comm_reducer(
        lambda a, b: tuple(tirx.Select(a[1] >= b[1], *each) for each in zip(a, b, strict=True)),
        lambda index, value: (tirx.const(-1, index), te.min_value(value)),
    )

    def last(x):
        k = te.reduce_axis((0, 300))
        return te.compute((6,), lambda i: argmax((k, x[i, k]), k, where=k < 40 * (i + 1)))[0]

    np.testing.assert_equal(runner(function(last, X.shape), "llvm")(X), np.where(SEEN, X, -np.inf).argmax(1))


@pytest.mark.parametrize("keyword", ["where", "init"])
def test_a_product_keeps_them_when_it_is_tuned_for_a_gpu(keyword):
    x, w = (te.placeholder((16, 64), "float16") for _ in "xw")
    bias, k = te.placeholder((16,)), te.reduce_axis((0, 64))

    def element(i, j):
        given = k <= i if keyword == "where" else bias[j]
        return te.sum(x[i, k].astype("float32") * w[j, k].astype("float32"), k, **{keyword: given})

    result = tvm_dsm.tune(te.create_prim_func([x, w, bias, te.compute((16, 16), element)]), HOPPER, max_trials=0)
    ones, steps = np.ones((16, 64), np.float16), np.arange(16, dtype=np.float32)
    found = tvm_dsm.build(as_serial(result.schedule.mod), "llvm")(ones, ones, steps)
    np.testing.assert_equal(found, np.broadcast_to(steps[:, None] + 1 if keyword == "where" else steps + 64, (16, 16)))


@pytest.mark.parametrize("imports", ["tvm, tvm_dsm", "tvm_dsm, tvm"])
def test_either_may_be_imported_first(imports, no_torch):
    code = f"""
import {imports}
x, k = tvm.te.placeholder((8,)), tvm.te.reduce_axis((0, 8), "k")
print(tvm.te.create_prim_func([x, tvm.te.compute((1,), lambda i: tvm.te.sum(x[k], k, where=k < 3))]))
"""
    assert "k < 3" in subprocess.check_output([sys.executable, "-c", code], text=True)
