"""Our strategy and cost model inside stock MetaSchedule, and the stock ones inside `tune`. It runs on a CPU."""

import pathlib
import tempfile

import numpy as np
import scipy.sparse
import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

import tvm_dsm

folder = pathlib.Path(tempfile.mkdtemp())
target = tvm.target.Target({"kind": "llvm", "num-cores": 2})

# 1. An ordinary matmul, with TVM's own rules.
x, w, k = te.placeholder((128, 128), name="X"), te.placeholder((128, 128), name="W"), te.reduce_axis((0, 128))
matmul = te.create_prim_func([x, w, te.compute((128, 128), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k), "Y")])
model = tvm_dsm.cost.MultimodalModel()

# TVM's own builder and runner also work. Ours start faster, and check each candidate's result.
with tvm_dsm.measuring(matmul, target) as (builder, runner):
    parts = {"strategy": tvm_dsm.search.DQNAnnealing(seed=0), "cost_model": model, "builder": builder, "runner": runner}
    database = ms.tune_tir(matmul, target, str(folder / "matmul"), max_trials_global=16, **parts)
sch = ms.tir_integration.compile_tir(database, matmul, target)
a, b = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
error = np.linalg.norm(tvm_dsm.build(sch, target)(a, b) - a @ b) / np.linalg.norm(a @ b)
print(f"Relative error: {error:.1e}")
assert error < 1e-5

# 2. A sparse product with our rules, searched by a stock strategy.
matrix = scipy.sparse.random_array((2000, 2000), density=0.01, dtype=np.float32, rng=0)
mod = tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=matrix, x=(2000,))
strategy = ms.search_strategy.EvolutionarySearch(population_size=32, init_min_unmeasured=8)
result = tvm_dsm.tune(mod, "llvm", max_trials=6, strategy=strategy, cost_model=model, work_dir=folder / "sparse")
print(result)

# 3. The model learns from those records, and is kept for later tasks.
model.fine_tune([result])
model.save(folder / "model.zip")
later = tvm_dsm.cost.MultimodalModel()
later.load(folder / "model.zip")
print(tvm_dsm.tune(mod, "llvm", max_trials=0, cost_model=later, work_dir=folder / "none"))
