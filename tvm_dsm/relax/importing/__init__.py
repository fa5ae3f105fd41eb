"""PyTorch modules as Relax modules. docs/from-torch.md describes it."""

from typing import Any

import tvm


def from_torch(module: Any, example_inputs: Any, dynamic_shapes: Any = None) -> tvm.IRModule:
    """A Relax module that computes what `module` does. What it cannot convert is an error that names the operator.

    `example_inputs` is a tuple of positional arguments or a dict of keyword arguments. `dynamic_shapes` gives their
    axes that vary, as for `torch.export.export`.
    """
    from .tracing import trace  # these import torch
    from .translating import translate

    return translate(trace(module, example_inputs, dynamic_shapes))
