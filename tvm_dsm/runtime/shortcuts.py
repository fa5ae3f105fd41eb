"""Repeats a call with few checks in Python. The compiled function checks the shapes, the types and the strides."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from . import threads
from .arguments import Call
from .signature import Signature

Shortcut = Callable[[tuple[Any, ...]], bool]
"""Runs the kernel on all of its arguments, or says that they have to take the long way."""


def shortcut_for(
    signature: Signature, call: Call, bound: Callable[[Any], Any], scratch: Callable[[Any, int], list[Any]]
) -> Shortcut | None:
    """For later calls with PyTorch's, NumPy's or TVM's arrays, as in this one, where the last is the only output."""
    torch: Any = sys.modules.get("torch")
    is_numpy = type(call.values[-1]) is np.ndarray
    kind = tvm.runtime.Tensor if is_numpy else type(call.values[-1])
    is_torch = torch is not None and kind is torch.Tensor
    roles = [param.role for param in signature.params if param.shape is not None]
    named = any(isinstance(extent, str) for param in signature.scratch for extent in param.shape or ())
    if roles != ["input"] * (len(call.values) - 1) + ["output"] or named:
        return None
    if not is_torch and (call.extents or not issubclass(kind, tvm_ffi.Tensor)):
        return None
    kinds = (kind, torch.nn.Parameter) if is_torch else (kind,)
    sizes = [math.prod(each.layout.shape) * each.layout.itemsize for _, each in sorted(call.arrays.items())]
    device = call.gpu_and_stream()[0] if signature.architecture else tvm.cpu()
    function, index, misaligned, varies = bound(device), device.index, signature.alignment - 1, bool(call.extents)
    on_gpu, has_scratch, state = bool(signature.architecture), bool(signature.scratch), threads.state

    def shortcut(args: tuple[Any, ...]) -> bool:
        if len(args) != len(sizes) or type(out := args[-1]) is not kind:
            return False
        try:
            low = out.data_ptr()
            high = low + (out.nbytes if varies else sizes[-1])
            for each, size in zip(args[:-1], sizes):  # noqa: B905
                if type(each) not in kinds or (is_torch and each.is_neg()):
                    return False
                start = each.data_ptr()
                if start & misaligned or (start < high and low < start + (each.nbytes if varies else size)):
                    return False
            if low & misaligned or (is_torch and out.is_neg()) or not (on_gpu or state.ready):
                return False
            if on_gpu and is_torch and not out.get_device() == index == torch._C._cuda_getDevice():
                return False
            if has_scratch:
                stream = torch._C._cuda_getCurrentRawStream(index) if is_torch else tvm_ffi.get_raw_stream(device)
                function(*args, *scratch(device, stream))
            else:
                function(*args)
        except (TypeError, ValueError, RuntimeError, BufferError):
            return False
        return True

    def from_numpy(args: tuple[Any, ...]) -> bool:
        try:
            is_plain = set(map(type, args)) == {np.ndarray} and args[-1].flags.writeable
            return is_plain and shortcut(tuple(map(tvm_ffi.from_dlpack, args)))
        except (TypeError, ValueError, BufferError):
            return False

    return from_numpy if is_numpy else shortcut
