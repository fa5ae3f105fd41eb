"""SpMM on a matrix that is stored whole."""

import numpy as np
import pytest
import scipy.sparse
import tvm
from programs import HOPPER
from sparse_sampling import dense_sample
from tvm.s_tir import Schedule, Trace

import tvm_dsm
from tvm_dsm.errors import OptionError, ResourceError
from tvm_dsm.ir.loops import private_copy
from tvm_dsm.runtime.nvrtc import compile_with_log
from tvm_dsm.sparse.schedule import read_plan


def random_matrix(rows, cols, density=0.3):
    return scipy.sparse.random_array((rows, cols), density=density, format="csr", rng=0).astype("f").ceil()


def picked(a, dtype="float16", target=HOPPER):
    mod = tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=a, B=(a.shape[1], 64), dtype=dtype)
    return tvm_dsm.tune(mod, target, max_trials=0, space={"format": "dense"})


@pytest.mark.parametrize("seed", range(4))
def test_it_replays_and_compiles_to_tma_and_asynchronous_wgmma(seed):
    case = dense_sample(seed)
    replayed = Schedule(private_copy(case.mod))
    Trace.apply_json_to_schedule(case.sch.trace.as_json(), replayed)
    assert read_plan(replayed.mod["main"]) == case.plan
    source = tvm_dsm.build(case.sch, HOPPER).source
    assert "cp.async.bulk.tensor" in source
    assert "serialized" not in compile_with_log(source, "sm_90a")[1]


@pytest.mark.gpu
@pytest.mark.digest(seed=range(3))
@pytest.mark.parametrize("seed", range(36))
def test_it_is_right_on_the_gpu(seed):
    case = dense_sample(seed)
    print(case.plan)
    case.check(tvm_dsm.build(case.sch, HOPPER))


def test_the_slots_are_the_matrix_in_rows_of_whole_cache_lines():
    a = random_matrix(5, 70)
    sources = picked(a).build().sources[: 5 * 128].reshape(5, 128)
    np.testing.assert_array_equal(sources[a.nonzero()], np.arange(a.nnz))
    assert (sources >= 0).sum() == a.nnz


@pytest.mark.gpu
def test_one_kernel_serves_a_matrix_of_any_size():
    kernel = picked(random_matrix(200, 500)).build()
    for a in (random_matrix(1, 1, 1), random_matrix(1000, 5003, 0.05), scipy.sparse.csr_array((9, 9))):
        b = np.random.default_rng(0).integers(-2, 3, (a.shape[1], 64)).astype("float16")
        got = kernel.with_matrix(a)(tvm.runtime.tensor(b, tvm.cuda()))
        np.testing.assert_array_equal(got.numpy(), a @ b.astype(float))


def test_what_it_cannot_hold_is_refused():
    a = random_matrix(2000, 2000, 0.005)
    with pytest.raises(OptionError, match="pads too much"):
        picked(a)
    for other in ({"dtype": "float32"}, {"target": "cuda -arch=sm_80"}, {"target": "llvm"}):
        with pytest.raises(OptionError, match="no plan has format"):
            picked(a[:9], **other)
    kernel = picked(a[:9]).build()
    with pytest.raises(ResourceError, match="needs a row and a column"):
        kernel.with_matrix(a[:, :0])
    with pytest.raises(ResourceError, match="would pad to"):
        kernel.with_matrix(scipy.sparse.eye_array(100_000))


@pytest.mark.parametrize(("shape", "density", "is_dense"), [((1536, 768), 0.3, True), ((9000, 9000), 0.001, False)])
def test_the_cost_model_picks_it_for_pruned_weights_and_not_for_a_graph(shape, density, is_dense):
    a = random_matrix(*shape, density)
    mod = tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=a, B=(shape[1], 384), dtype="bfloat16")
    assert (tvm_dsm.tune(mod, HOPPER, max_trials=0).plan.format == "dense") == is_dense
