"""Repeats a call with few checks in Python. The compiled function checks the shapes, the types and the strides."""

import functools
import math
import sys
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from . import threads
from .arguments import Call
from .signature import Signature

FastPath = Callable[[tuple[Any, ...]], bool]
"""Runs the kernel on all of its arguments, or says that they have to take the long way."""
_REMEMBERED = 1024  # sets of addresses


class _Scratches(threading.local):
    def __init__(self) -> None:
        self.by_stream: dict[int, list[Any]] = {}


def fast_path_for(
    signature: Signature, call: Call, bound: Callable[[Any], Any], scratch: Callable[[Any, int], list[Any]]
) -> FastPath | None:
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
    kinds = frozenset((kind, torch.nn.Parameter) if is_torch else (kind,))
    sizes = [math.prod(each.layout.shape) * each.layout.itemsize for _, each in sorted(call.arrays.items())]
    device = call.gpu_and_stream()[0] if signature.architecture else tvm.cpu()
    function, index, misaligned, varies = bound(device), device.index, signature.alignment - 1, bool(call.extents)
    on_gpu = bool(signature.architecture)
    current_gpu = torch._C._cuda_getDevice if is_torch and on_gpu and torch.cuda.device_count() > 1 else None
    safe: set[tuple[int, ...]] = set()
    of_thread = _Scratches()

    def is_safe(args: tuple[Any, ...], starts: tuple[int, ...]) -> bool:
        """With fixed sizes it depends on the addresses alone, which recur from call to call."""
        lengths = [each.nbytes for each in args] if varies else sizes
        if is_torch and on_gpu and args[-1].get_device() != index:
            return False
        low, high = starts[-1], starts[-1] + lengths[-1]
        for start, length in zip(starts[:-1], lengths):  # noqa: B905
            if start & misaligned or (start < high and low < start + length):
                return False
        if low & misaligned:
            return False
        if not varies:
            if len(safe) >= _REMEMBERED:
                safe.clear()
            safe.add(starts)
        return True

    def current_scratch() -> list[Any]:
        if not is_torch:
            return scratch(device, tvm_ffi.get_raw_stream(device))
        stream = torch._C._cuda_getCurrentRawStream(index)
        if stream and torch._C._cuda_isCurrentStreamCapturing():
            return scratch(device, stream)
        return of_thread.by_stream.get(stream) or of_thread.by_stream.setdefault(stream, scratch(device, stream))

    names: dict[str, Any] = {"kind": kind, "kinds": kinds, "safe": safe, "is_safe": is_safe, "function": function}
    names |= {"state": threads.state, "current_gpu": current_gpu, "index": index, "scratch": current_scratch}
    is_ready = "current_gpu() == index" if current_gpu else "True" if on_gpu else "state.ready"
    exec(_compiled(len(sizes), is_torch, is_ready, bool(signature.scratch)), names)
    fast_path: FastPath = names["fast_path"]

    def from_numpy(args: tuple[Any, ...]) -> bool:
        try:
            is_plain = set(map(type, args)) == {np.ndarray} and args[-1].flags.writeable
            return is_plain and fast_path(tuple(map(tvm_ffi.from_dlpack, args)))
        except (TypeError, ValueError, BufferError):
            return False

    return from_numpy if is_numpy else fast_path


@functools.cache
def _compiled(count: int, is_torch: bool, is_ready: str, has_scratch: bool) -> CodeType:
    """Spelled out for so many arrays, as a loop over them would take as long as the checks."""
    arrays = [f"a{i}" for i in range(count)]
    checks = [f"type({arrays[-1]}) is kind", *(f"type({each}) in kinds" for each in arrays[:-1]), is_ready]
    checks += [f"not {each}.is_neg()" for each in arrays if is_torch]
    source = f"""
def fast_path(args):
    try:
        {", ".join(arrays)}, = args
        if {" and ".join(checks)}:
            starts = {", ".join(f"{each}.data_ptr()" for each in arrays)},
            if starts in safe or is_safe(args, starts):
                function({"*args, *scratch()" if has_scratch else "*args"})
                return True
    except (TypeError, ValueError, RuntimeError, BufferError):
        pass
    return False
"""
    return compile(source, "<tvm_dsm fast path>", "exec")
