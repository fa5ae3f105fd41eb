"""Solves a Poisson problem by conjugate gradients, with a tuned kernel as SciPy's LinearOperator."""

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, cg

import tvm_dsm

side = 150
line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
laplacian = scipy.sparse.kronsum(line, line)

mod = tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=laplacian, x=(side * side,))
result = tvm_dsm.tune(mod, target="llvm", max_trials=8)
print(result)
kernel = result.build()

operator = LinearOperator(laplacian.shape, matvec=lambda x: kernel(x.reshape(-1)), dtype=np.float64)
expected = np.random.default_rng(0).standard_normal(side * side)
solution, failed = cg(operator, laplacian @ expected, rtol=1e-12)

error = np.linalg.norm(solution - expected) / np.linalg.norm(expected)
print(f"Relative error of the solution: {error:.1e}")
assert not failed and error < 1e-6
