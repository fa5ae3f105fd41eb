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

from . import driver
from .arguments import Call
from .autograd import is_guarded, note_writes
from .numpy_call import numpy_call
from .signature import Signature

FastPath = Callable[[tuple[Any, ...]], bool]
"""Runs the kernel on all of its arguments, or says that they have to take the long way."""
_REMEMBERED = 1024  # sets of addresses


def fast_path_for(
    signature: Signature, call: Call, function: functools.partial[Any], of_thread: threading.local
) -> FastPath | None:
    """For later calls with PyTorch's, NumPy's or TVM's arrays, as in this one, where the outputs come last.

    `of_thread` has the scratch, by device and stream. Nothing here may refer to the kernel, which would be a cycle.
    """
    torch: Any = sys.modules.get("torch")
    kind = type(call.values[-1])
    is_torch = torch is not None and kind is torch.Tensor
    roles = [param.role for param in signature.params if param.shape is not None]
    named = any(isinstance(extent, str) for param in signature.scratch for extent in param.shape or ())
    outputs = len(roles) - roles.count("input")
    if not outputs or len(roles) < len(call.values) or "input" in roles[-outputs:] or named:
        return None
    if kind is np.ndarray:
        is_plain = all(type(each.value) is kind and each.layout.direct for each in call.arrays.values())
        return numpy_call(signature, function) if is_plain else None
    if not is_torch and (call.extents or not issubclass(kind, tvm_ffi.Tensor)):
        return None
    kinds = frozenset((kind, torch.nn.Parameter) if is_torch else (kind,))
    sizes = [math.prod(each.layout.shape) * each.layout.itemsize for _, each in sorted(call.arrays.items())]
    device = call.gpu if signature.architecture else tvm.cpu()
    index, misaligned, varies = device.index, signature.alignment - 1, bool(call.extents)
    on_gpu = bool(signature.architecture)
    current_gpu = torch._C._cuda_getDevice if is_torch and on_gpu and torch.cuda.device_count() > 1 else None
    safe, are_outputs = set[tuple[int, ...]](), [role != "input" for role in roles]

    def is_safe(args: tuple[Any, ...], starts: tuple[int, ...]) -> bool:
        """With fixed sizes it depends on the addresses alone, which recur from call to call."""
        lengths = [each.nbytes for each in args] if varies else sizes
        if is_torch and on_gpu and args[-1].get_device() != index:
            return False
        reached = written = 0  # the furthest ends so far, of all arrays and of the outputs
        for start, length, is_output in sorted(zip(starts, lengths, are_outputs)):  # noqa: B905
            if start & misaligned or start < (reached if is_output else written):
                return False
            if start + length > reached:
                reached = start + length
            if is_output:
                written = reached
        if not varies:
            if len(safe) >= _REMEMBERED:
                safe.clear()
            safe.add(starts)
        return True

    def scratch() -> list[Any] | None:
        """None for a launch that is being captured, or is this thread's first on its stream."""
        if current_gpu and current_gpu() != index:
            return None
        stream = torch._C._cuda_getCurrentRawStream(index) if is_torch else tvm_ffi.get_raw_stream(device)
        if stream and (torch._C._cuda_isCurrentStreamCapturing() if is_torch else driver.capture_id(stream)):
            return None
        if not signature.scratch:
            return []
        found = of_thread.__dict__.get((index, stream))  # type: ignore[call-overload]
        return found and found.arrays

    names: dict[str, Any] = {"kind": kind, "kinds": kinds, "safe": safe, "is_safe": is_safe, "function": function}
    names |= {"scratch": scratch, "is_guarded": is_guarded, "note_writes": note_writes}
    if is_torch:
        names |= {"forward_ad": torch.autograd.forward_ad, "is_recording": torch.is_grad_enabled}
        names |= {"count_version": torch._C._increment_version}
    exec(_compiled(len(sizes), outputs, is_torch, on_gpu, "inout" in roles), names)
    return names.pop("fast_path")  # these are its globals, and would close a cycle


@functools.cache
def _compiled(count: int, outputs: int, is_torch: bool, on_gpu: bool, updates: bool) -> CodeType:
    """Spelled out for so many arrays, as a loop over them would take as long as the checks."""
    arrays = [f"a{i}" for i in range(count)]
    checks = [f"type({each}) {'in kinds' if i < count - outputs else 'is kind'}" for i, each in enumerate(arrays)]
    checks += [*(f"not {each}.is_neg()" for each in arrays), "forward_ad._current_level < 0"] * is_torch
    checks += ["not is_recording()"] * (is_torch and updates)
    checks += ["(hidden := scratch()) is not None"] * on_gpu
    needs_gradient = " or ".join(f"{each}.requires_grad" for each in arrays)
    tell_pytorch = f"""
                if is_recording() and ({needs_gradient}) and ({outputs > 1} or not is_guarded(*args)):
                    note_writes(args[:-{outputs}], args[-{outputs}:])
                else:
                    count_version(args[-{outputs}:])"""
    source = f"""
def fast_path(args):
    try:
        {", ".join(arrays)}, = args
        if {" and ".join(checks)}:
            starts = {", ".join(f"{each}.data_ptr()" for each in arrays)},
            if starts in safe or is_safe(args, starts):{tell_pytorch * is_torch}
                function({"*args, *hidden" if on_gpu else "*args"})
                return True
    except (TypeError, ValueError, RuntimeError, BufferError):
        pass
    return False
"""
    return compile(source, "<tvm_dsm fast path>", "exec")
