"""tvm_dsm in PyTorch. Importing it registers the `torch.compile` backend "tvm_dsm". docs/pytorch.md describes it."""

import contextlib
import os
from typing import Any

import torch._dynamo

from .pytorch.backend import backend
from .pytorch.graphs.operations import spmm
from .pytorch.operators import custom_op
from .pytorch.reports import report

__all__ = ["accelerate", "backend", "custom_op", "from_pretrained", "report", "spmm"]


def accelerate(model: Any) -> Any:
    """Gives PyTorch Geometric's GCN, GraphSAGE, GAT and Transformer layers our kernels. The model itself is changed."""
    from .pytorch.graphs import geometric

    return geometric.accelerate(model)


def from_pretrained(name: str | os.PathLike, model_class: Any = None, **options: Any) -> Any:
    """A Hugging Face model, by default a causal language model, whose quantised weights stay as they are stored."""
    from .pytorch.checkpoints.loading import load

    return load(name, model_class, **options)


with contextlib.suppress(AssertionError):  # the entry point has registered it already
    torch._dynamo.register_backend(backend, "tvm_dsm")
