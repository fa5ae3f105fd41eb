"""A task's name, and its module and space.

A name is `gpu chain G4`, or a device, a product, a type, a width and a pattern, as in `cpu SpMM float32 256 cora`.
On `gpu`, an H100, calls follow back to back. On `h100` and `h200` they follow an ordinary kernel, as a function on
its own does in a tuning. `cpu` is two of Intel's cores, `cpu16` sixteen, and `amd` two of AMD's.
layers.py has those that start with `gpu layer`.
"""

import dataclasses
import pathlib
import sys
from typing import NamedTuple

import layers
import patterns
import scipy.sparse

import tvm_dsm
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.meta_schedule_rules import FuseChain, SparseFormats
from tvm_dsm.meta_schedule_rules.chain_space import ChainSpace
from tvm_dsm.meta_schedule_rules.sparse_space import SparseSpace
from tvm_dsm.runtime.device import H100, planning_for
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.search.family import Options
from tvm_dsm.sparse.formats.statistics import Statistics
from tvm_dsm.sparse.notation.product import analyze

sys.path.append(str(pathlib.Path(__file__).parents[1] / "benchmarks"))
import chain_cases
from sparse_cases import PRODUCTS, dense_shapes

H200 = dataclasses.replace(H100, model="NVIDIA H200, 132 SMs", l2_bytes=60 << 20, dram_bytes_per_us=4.308e6)
GPUS = {"gpu": H100, "h100": H100, "h200": H200}
DENSE = ("chain", "layer")


class Name(NamedTuple):
    device: str
    op: str
    case: str
    dtype: str = "float16"
    width: int = 0

    @staticmethod
    def of(text):
        device, op, *middle, case = text.split()
        return Name(device, op, case, middle[0], int(middle[1])) if middle else Name(device, op, case)

    @property
    def on_gpu(self):
        return self.device in GPUS

    @property
    def target(self):
        return parse_target("cuda -arch=sm_90a" if self.on_gpu else "llvm")

    def __str__(self):
        middle = [] if self.op in DENSE else [self.dtype, str(self.width)]
        return " ".join([self.device, self.op, *middle, self.case])


def module(name, matrix=None):
    """A sparse task needs its matrix, or a shape for an empty one."""
    if name.op == "chain":
        return chain_cases.module(name.case)
    matrix = matrix if scipy.sparse.issparse(matrix) else scipy.sparse.coo_array(tuple(matrix))
    shapes = dense_shapes(name.op, matrix.shape, name.width)
    return tvm_dsm.sparse.compute(PRODUCTS[name.op], A=matrix, dtype=name.dtype, **shapes)


def family(name, folder):
    """On this machine's target, with the pattern itself. `folder` has the real matrices."""
    rule = FuseChain() if name.op == "chain" else SparseFormats()
    matrix = None if name.op == "chain" else patterns.pattern(name.case, folder)
    return rule.family(module(name, matrix), name.target, Options())


class PlannedFor:
    """A space that answers for its own GPU, whichever is here."""

    def __init__(self, gpu, space):
        self._gpu, self._space = gpu, space

    def __getattr__(self, name):
        found = getattr(self._space, name)
        return planning_for(self._gpu)(found) if callable(found) else found


def stored_space(name, target, shape=None, answers=None):
    """The space from a pattern's stored statistics, which cover only the measured plans."""
    with planning_for(gpu := GPUS.get(name.device, H100)):
        return PlannedFor(gpu, _space(name, target, shape, answers))


def _space(name, target, shape, answers):
    if name.op == "layer":
        return ChainSpace(layers.outline(shape), follows_ours=True)
    if name.op == "chain":
        return ChainSpace(read_stages(module(name)["main"]), follows_ours=name.device == "gpu")
    operands = {"A": tuple(shape), **dense_shapes(name.op, shape, name.width)}
    product = analyze(PRODUCTS[name.op], operands, "A", name.dtype)
    statistics = answers if isinstance(answers, Statistics) else Statistics(answers)
    return SparseSpace(product, statistics, parse_target(target), Options())
