"""Writes a sample of each stored format into a new folder. A release that changes a format adds one."""

import shutil
import sys
from pathlib import Path

import numpy as np
import scipy.sparse
from tvm import relax

import tvm_dsm
from tvm_dsm.tuner.records.store import Record, Records

CPU, GPU = "llvm -mcpu=x86-64 -num-cores=2", "cuda -arch=sm_90a"
MATRIX = scipy.sparse.csr_array(np.tril(np.arange(1, 37, dtype=np.float32).reshape(6, 6)))


def spmv():
    return tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=MATRIX, x=(6,))


def model(after):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((6,), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(after(builder.emit(tvm_dsm.relax.call_sparse(spmv(), x))))
    return builder.get()


def chain():
    return tvm_dsm.workloads.ffn(16, 64, 128)


def make(folder):
    folder.mkdir()
    learned, records = tvm_dsm.cost.MultimodalModel(pretrained=False), folder / "records"
    result = tvm_dsm.tune(spmv(), CPU, max_trials=4, work_dir=records, cost_model=learned)
    learned.fine_tune([result])
    learned.save(str(folder / "cost_model.zip"))
    result.build().export(folder / "sparse.so")
    tvm_dsm.tune(model(relax.op.negative), CPU, max_trials=0).build().export(folder / "model.so")
    tvm_dsm.tune(tvm_dsm.workloads.linear(1, 6, 6, dtype="float32"), CPU).build().export(folder / "dense.so")
    picked = tvm_dsm.tune(chain(), GPU, max_trials=0)  # its record holds the predicted time
    picked.build().export(folder / "standalone.so", standalone=True)
    Records(records, chain(), picked.target).add([Record(picked.schedule.trace, picked.time_us)], [])
    (folder / "plans.txt").write_text(f"{result.plan}\n{picked.plan}\n")
    shutil.rmtree(records / "settled", ignore_errors=True)
    (records / "lock").unlink()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
