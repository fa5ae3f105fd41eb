"""tvm_dsm in PyTorch. Importing it registers the `torch.compile` backend "tvm_dsm". docs/pytorch.md describes it."""

import contextlib

import torch._dynamo

from .pytorch.backend import backend
from .pytorch.operators import custom_op
from .pytorch.reports import report

__all__ = ["backend", "custom_op", "report"]

with contextlib.suppress(AssertionError):  # the entry point has registered it already
    torch._dynamo.register_backend(backend, "tvm_dsm")
