"""A task's name, and its module and space.

A name is `gpu chain G4`, or a device, a product, a type, a width and a pattern, as in `cpu SpMM float32 256 cora`.
`cpu` is two of Intel's cores, and `cpu16` sixteen. layers.py has those that start with `gpu layer`.
"""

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
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.search.family import Options
from tvm_dsm.sparse.formats.statistics import Statistics
from tvm_dsm.sparse.notation.product import analyze

sys.path.append(str(pathlib.Path(__file__).parents[1] / "benchmarks"))
import chain_cases
from sparse_cases import PRODUCTS, dense_shapes

TARGETS = {"gpu": "cuda -arch=sm_90a", "cpu": "llvm", "cpu16": "llvm", "amd": "llvm"}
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
    return rule.family(module(name, matrix), parse_target(TARGETS[name.device]), Options())


def stored_space(name, target, shape=None, answers=None):
    """The space from a pattern's stored statistics, which cover only the measured plans."""
    if name.op == "layer":
        return ChainSpace(layers.outline(shape))
    if name.op == "chain":
        return ChainSpace(read_stages(module(name)["main"]))
    operands = {"A": tuple(shape), **dense_shapes(name.op, shape, name.width)}
    product = analyze(PRODUCTS[name.op], operands, "A", name.dtype)
    statistics = answers if isinstance(answers, Statistics) else Statistics(answers)
    return SparseSpace(product, statistics, parse_target(target), Options())
