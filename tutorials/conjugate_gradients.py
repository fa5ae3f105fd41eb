"""Solves a Poisson problem by conjugate gradients: with SciPy's solver, and then with a whole step as one kernel."""

import numpy as np
import scipy.sparse
import tvm
from scipy.sparse.linalg import cg

import tvm_dsm

STEP = """let q[i] = A[i,k] * p[k]
          let alpha = rho / (p[i] * q[i])
          x[i] = x[i] + alpha * p[i]
          r[i] = r[i] - alpha * q[i]
          let fresh = r[i] * r[i]
          p[i] = r[i] + fresh / rho * p[i]
          rho = fresh"""
SIDE, TOLERANCE, STEPS_BETWEEN_LOOKS = 150, 1e-12, 10

line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
laplacian = scipy.sparse.kronsum(line, line)
expected = np.random.default_rng(0).standard_normal(SIDE * SIDE)
b = laplacian @ expected


def check(name, solution, steps):
    error = np.linalg.norm(solution - expected) / np.linalg.norm(expected)
    print(f"{name}, {steps} steps. Relative error of the solution: {error:.1e}")
    assert error < 1e-6


iterates = []
operator = tvm_dsm.sparse.linear_operator(laplacian, "llvm", max_trials=8)
check("SciPy's solver", cg(operator, b, rtol=TOLERANCE, callback=iterates.append)[0], len(iterates))

# All of the state, scalars too, stays on the device. The host only looks at the residual now and then.
device, target = (tvm.cuda(), "cuda") if tvm.cuda().exist else (tvm.cpu(), "llvm")
state = {"p": b, "rho": np.array(b @ b), "x": np.zeros_like(b), "r": b}
step = tvm_dsm.tune(tvm_dsm.sparse.compute(STEP, A=laplacian, **state), target, max_trials=8).build()
state = {name: tvm.runtime.tensor(array, device) for name, array in state.items()}
arguments, steps = [state[param.name] for param in step.params], 0
while state["rho"].numpy() > TOLERANCE**2 * (b @ b):
    for _ in range(STEPS_BETWEEN_LOOKS):
        step(*arguments)
    steps += STEPS_BETWEEN_LOOKS
check("One kernel a step", state["x"].numpy(), steps)
