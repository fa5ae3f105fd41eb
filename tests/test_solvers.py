"""`linear_operator` in SciPy's solvers."""

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse import linalg

from tvm_dsm.errors import ArgumentError, OptionError
from tvm_dsm.sparse import linear_operator

N = 60
RANDOM = scipy.sparse.random_array((N, N), density=0.05, rng=0)
SPREAD = scipy.sparse.diags_array(np.arange(3.0, N + 3))


@pytest.fixture(scope="module", params=[1, 1j], ids=["real", "complex"])
def hermitian(request):
    a = SPREAD + request.param * RANDOM + (request.param * RANDOM).conj().T
    return a, linear_operator(a, "llvm", max_trials=0)


@pytest.mark.parametrize("solver", [linalg.cg, linalg.bicg, linalg.gmres, linalg.lsqr])
def test_a_solver_takes_it(hermitian, solver):
    (a, operator), b = hermitian, np.arange(N)
    np.testing.assert_allclose(solver(operator, b)[0], solver(a, b)[0], rtol=1e-3, atol=1e-3)


def test_and_so_do_the_eigensolvers(hermitian):
    (a, operator), start = hermitian, np.random.default_rng(0).random((N, 3))
    want = np.linalg.eigvalsh(a.toarray())[-3:]
    np.testing.assert_allclose(np.sort(linalg.eigsh(operator, 3)[0]), want)
    np.testing.assert_allclose(np.sort(linalg.lobpcg(operator, start.astype(a.dtype), maxiter=200)[0]), want)


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_types_shapes_and_adjoints_are_scipys_and_the_matrix_is_a_copy(target):
    arrays = np if target == "llvm" else pytest.importorskip("cupy")
    a = scipy.sparse.csr_array(RANDOM.toarray()[:7], dtype=np.float32)
    operator, dense = linear_operator(a, target, max_trials=0), arrays.asarray(a.toarray())
    a.data[:] = 0
    for shape, dtype in (((), "float32"), ((1,), "int64"), ((5,), "complex64"), ((0,), "float32")):
        x = arrays.ones((N, *shape), dtype)
        for got, want in ((operator @ x, dense @ x), (operator.H @ x[:7], dense.T @ x[:7])):
            assert (got.dtype, got.shape) == (want.dtype, want.shape) and arrays.allclose(got, want)


def test_a_mistake_is_refused_at_once():
    with pytest.raises(OptionError, match="trials"):
        linear_operator(RANDOM, "llvm", trials=3)
    with pytest.raises(ArgumentError, match="sparse matrix"):
        linear_operator(np.eye(3), "llvm")
