"""The operator families: each one's lowering, and the rules that schedule its functions."""

from tvm import tirx
from tvm.s_tir import meta_schedule as ms

from tvm_dsm.dense.family import DenseLowering
from tvm_dsm.search.family import Lowering
from tvm_dsm.sparse.chains.lowering import SparseChainLowering
from tvm_dsm.sparse.family import SparseLowering

from .rules import FuseChain, ReduceRows, SparseFormats

# The first that owns a function gets it.
_FAMILIES: dict[Lowering, tuple[type, ...]] = {
    SparseLowering(): (SparseFormats,),
    SparseChainLowering(): (SparseFormats,),
    DenseLowering(): (ReduceRows, FuseChain),
}


def lowering_of(func: tirx.PrimFunc) -> Lowering:
    return next(each for each in _FAMILIES if each.owns(func))


def rules_for(func: tirx.PrimFunc) -> list[ms.ScheduleRule]:
    return [rule() for rule in _FAMILIES[lowering_of(func)]]
