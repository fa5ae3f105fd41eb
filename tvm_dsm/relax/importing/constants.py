"""PyTorch's tensors as Relax constants."""

import contextlib
import types
from typing import Any

import numpy as np
import torch
import tvm
from tvm import relax

from ...ir.expressions import FLOAT8S
from .refusal import Refusal

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
DTYPES += FLOAT8S
_ALIGNMENT = 64  # what TVM's buffers assume
_WORTH_SHARING = 1 << 16  # bytes


def dtype_name(dtype: Any) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise Refusal(f"{name} is not among the types that it takes")
    return name


def constant(tensor: Any) -> relax.Expr:
    """It keeps the present values, whatever becomes of the tensor."""
    dtype, tensor = dtype_name(tensor.dtype), tensor.detach()
    if tensor.layout is not torch.strided or type(tensor) is not torch.Tensor or tensor.is_meta:
        raise Refusal("it is not a dense tensor with values")
    if not tensor.numel():
        return relax.const(tvm.runtime.empty(tuple(tensor.shape), dtype))
    owner = _copied_on_write(tensor)
    if owner is None:
        owner = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    # DLPack would ask for a writable address, and so for the copy.
    memory = {"data": (address(owner), False), "shape": (owner.nbytes,), "typestr": "|u1", "version": 3}
    flat = np.asarray(types.SimpleNamespace(__array_interface__=memory, owner=owner))
    return relax.const(tvm.runtime.from_dlpack(flat)._create_view(tuple(tensor.shape), dtype))


def address(tensor: Any) -> int:
    """Unlike `data_ptr`, it does not count as a write."""
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size()


def _copied_on_write(tensor: Any) -> Any:
    """A twin that shares the memory until PyTorch writes to the original, which then moves."""
    fits = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg() and address(tensor) % _ALIGNMENT == 0
    # A storage that cannot be resized is known to others, such as NumPy, who would write behind PyTorch's back.
    if fits and tensor.nbytes >= _WORTH_SHARING and tensor.untyped_storage().resizable():
        with contextlib.suppress(RuntimeError):  # the memory is not of PyTorch's own allocator
            return torch._lazy_clone(tensor)
    return None
