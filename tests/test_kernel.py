"""Calling, exporting and loading a kernel. The checks are the same for a CPU and a GPU."""

import itertools
import subprocess
import sys

import numpy as np
import programs
import pytest
import scipy.sparse
import tvm
from programs import HOPPER
from tvm import te
from tvm.support.cc import get_cc

import tvm_dsm
from tvm_dsm.errors import ArgumentError, DeviceError, FormatError
from tvm_dsm.runtime import driver

PROGRAM = programs.chain(8, 16, 8, 8)

needs_linker = pytest.mark.skipif(not get_cc(), reason="exporting needs a C++ compiler")


@pytest.fixture(scope="module")
def kernel():
    return tvm_dsm.build(PROGRAM.mod, "llvm")


def test_by_position_by_name_or_with_out(kernel):
    x, w1, w2 = arrays = PROGRAM.inputs()
    assert [param.name for param in kernel.params[:-1]] == ["X", "W1", "W2"]
    out = np.full((8, 8), np.nan, "float16")
    assert kernel(x, w1, W2=w2, out=out) is out
    for got in (out, kernel(x, w1, w2), kernel(W2=w2, X=x, W1=w1)):
        PROGRAM.check(got, arrays)
    assert isinstance(kernel(*map(tvm.runtime.tensor, arrays)), tvm.runtime.Tensor)


def test_strided_read_only_and_byte_swapped_arrays(kernel):
    x, w1, w2 = arrays = PROGRAM.inputs()
    w2.flags.writeable = False
    wide = np.zeros((8, 16), "float16")
    kernel(x[::-1].copy()[::-1], np.asfortranarray(w1).astype(">f2"), w2, wide[:, ::2])
    PROGRAM.check(wide[:, ::2], arrays)
    assert not wide[:, 1::2].any()


@pytest.fixture(scope="module")
def scaled():
    a = scipy.sparse.csr_array([[1.0, 2], [3, 4]])
    mod = tvm_dsm.sparse.compute("y[i] = alpha * A[i,k] * x[k]", A=a, alpha=(), x=(2,))
    return tvm_dsm.tune(mod, "llvm", max_trials=0).build()


@pytest.mark.parametrize("library", ["numpy", "torch", "tvm"])
def test_a_number_stands_for_an_array_with_no_axes(scaled, library):
    make = tvm.runtime.tensor if library == "tvm" else pytest.importorskip(library).asarray
    x, y = make(np.ones(2)), make(np.zeros(2))
    for alpha in (make(np.array(3.0)), 0.1, 2, np.float32(0.5), np.int64(-1)):
        assert scaled(alpha, x, y) is y
        number = float(np.from_dlpack(alpha) if hasattr(alpha, "__dlpack__") else alpha)
        np.testing.assert_allclose(np.from_dlpack(y), [3 * number, 7 * number], 1e-15)
    for wrong in ("0.5", 1j, [0.5]):
        with pytest.raises(ArgumentError, match="alpha must be"):
            scaled(wrong, x)


def test_an_output_may_lie_between_the_elements_of_an_input(scaled):
    v = np.array([[1.0, 0], [1, 0]])
    scaled(1, v[:, 0], v[:, 1])
    assert v.tolist() == [[1, 3], [1, 7]]


def test_views_are_refused_exactly_if_they_share_an_element(scaled):
    pairs = [(start, step) for start in range(5) for step in (-2, -1, 1, 2, 3) if 0 <= start + step < 6]
    for (a, a_step), (b, b_step) in itertools.product(pairs, repeat=2):
        v = np.ones(6)
        x, y = v[a::a_step][:2], v[b::b_step][:2]
        if {a, a + a_step} & {b, b + b_step}:
            with pytest.raises(ArgumentError, match="overlaps x"):
                scaled(np.ones(()), x, y)
        else:
            assert scaled(np.ones(()), x, y).tolist() == [3, 7]


def test_bfloat16_in_numpy():
    program = programs.chain(8, 16, 8, dtype="bfloat16")
    program.check(tvm_dsm.build(program.mod, "llvm")(*program.inputs()), program.inputs())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x, w1, w2: k(x[:4], w1, w2), r"X must have the shape \(8, 8\), not \(4, 8\)"),
        (lambda k, x, w1, w2: k(x[None], w1, w2), "shape"),
        (lambda k, x, w1, w2: k(x.astype("float32"), w1, w2), "X must be float16, not float32"),
        (lambda k, x, w1, w2: k(x.tolist(), w1, w2), "not list"),
        (lambda k, x, w1, w2: k(x, w1), "W2 is missing"),
        (lambda k, x, w1, w2: k(x, w1, w2, x, x), "takes 4 arguments"),
        (lambda k, x, w1, w2: k(x, w1, w2, X=x), "given twice"),
        (lambda k, x, w1, w2: k(x, w1, w2, Z=x), "does not name"),
        (lambda k, x, w1, w2: k(x, w1, w2, x), "overlaps X"),
        (lambda k, x, w1, w2: k(x, w1, w2, w1[4:12][::-1]), "overlaps W1"),
        (lambda k, x, w1, w2: k(x, w1, w2, np.broadcast_to(x[0].copy(), (8, 8))), "read-only or broadcast"),
        (lambda k, x, w1, w2: k(x, w1, w2, np.lib.stride_tricks.as_strided(x.copy(), x.shape, (2, 2))), "broadcast"),
    ],
)
def test_a_wrong_call_is_refused(kernel, call, message):
    with pytest.raises(ArgumentError, match=message):
        call(kernel, *PROGRAM.inputs())


@pytest.mark.parametrize(
    ("version", "error", "message"), [(None, DeviceError, "no CUDA GPU"), ((9, 0), ArgumentError, "X is on cpu")]
)
def test_a_gpu_kernel_refuses_the_cpu(monkeypatch, version, error, message):
    kernel = tvm_dsm.tune(PROGRAM.mod, HOPPER, max_trials=0).build()
    monkeypatch.setattr(driver, "compute_version", lambda device: version)
    with pytest.raises(error, match=message):
        kernel(*PROGRAM.inputs())


@pytest.mark.parametrize(
    ("architecture", "version", "runs"),
    [
        ("sm_90a", (9, 0), True),
        ("sm_90a", (10, 0), False),
        ("sm_90a", (8, 9), False),
        ("sm_80", (8, 6), True),
        ("sm_86", (8, 0), False),
    ],
)
def test_which_gpus_run_a_kernel(monkeypatch, architecture, version, runs):
    monkeypatch.setattr(driver, "compute_version", lambda device: version)
    assert driver.can_run(architecture) == runs


def test_a_symbolic_shape_and_two_outputs():
    x = te.placeholder((te.var("n"),), "float32", "x")
    mod = programs.module(x, te.compute(x.shape, lambda i: x[i] + 1, "a"), te.compute(x.shape, lambda i: x[i] * 2, "b"))
    assert "__global__" in tvm_dsm.tune(mod, HOPPER).build().source
    a, b = tvm_dsm.tune(mod, "llvm").build()(np.arange(3, dtype="float32"))
    assert (a.tolist(), b.tolist()) == ([1, 2, 3], [0, 2, 4])


@needs_linker
def test_an_export_loads_in_a_new_process(kernel, tmp_path, no_torch):
    path = tmp_path / "an ffn; $(echo).so"
    kernel.export(path)
    script = "import sys, numpy, tvm_dsm; k = tvm_dsm.load(sys.argv[1]);"
    script += "print(k(*(numpy.ones(p.shape, p.dtype) for p in k.params[:3]))[0, 0])"
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == "128.0"


@needs_linker
def test_a_file_that_was_exported_over_loads_anew(kernel, tmp_path):
    path, other = tmp_path / "k.so", programs.chain(8, 16, 8, 8, activation="silu")
    kernel.export(path)
    first = tvm_dsm.load(path)
    tvm_dsm.build(other.mod, "llvm").export(path)
    other.check(tvm_dsm.load(path)(*other.inputs()), other.inputs())
    first.export(path)
    assert tvm_dsm.load(path).source == kernel.source
    PROGRAM.check(tvm_dsm.load(path)(*PROGRAM.inputs()), PROGRAM.inputs())


@needs_linker
def test_a_missing_foreign_cut_or_later_file_is_refused(kernel, tmp_path):
    kernel.export(tmp_path / "whole.so")
    whole = (tmp_path / "whole.so").read_bytes()
    files = {"text.so": b"hello", "cut.so": whole[:-500], "later.so": whole.replace(b'{"format": 1', b'{"format": 9')}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for name in (*files, "missing.so"):
        with pytest.raises(FormatError):
            tvm_dsm.load(tmp_path / name)
    with pytest.raises(FormatError, match="folder that exists"):
        kernel.export(tmp_path / "nowhere" / "k.so")
