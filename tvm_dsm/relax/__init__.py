"""Relax passes that put our kernels into a model. docs/models.md describes them."""

from .applying import ApplyDatabase
from .fusing import FuseChains
from .importing import from_torch
from .pruned import UseSparseWeights
from .sparse_calls import call_sparse

__all__ = ["ApplyDatabase", "FuseChains", "UseSparseWeights", "call_sparse", "from_torch"]
