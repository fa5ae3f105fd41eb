"""Repeats a call on NumPy arrays in machine code. Passing them through DLPack would take as long as a small SpMV."""

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm_ffi

from .native import load_llvm
from .signature import Signature

_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_INT, _TENSOR = 1, 70  # TVMFFITypeIndex


def numpy_call(signature: Signature, bound: functools.partial[Any]) -> Callable[[tuple[Any, ...]], bool]:
    """For a kernel that takes only arrays, its outputs last. The compiled function checks their shapes."""
    first_args = np.array([_any(each) for each in bound.args], np.int64)
    params = np.array([_param(each.dtype, each.role != "input") for each in signature.params], np.int64)
    pointers = bound.func.__chandle__(), id(np.ndarray), first_args.ctypes.data, params.ctypes.data  # type: ignore[attr-defined]
    sizes = object.__basicsize__, tuple.__basicsize__, signature.alignment - 1, len(first_args), len(params)
    call = np.array([*pointers, *sizes], np.int64)
    native, address = _native(), call.ctypes.data

    def fast_path(args: tuple[Any, ...], kept: Any = (call, first_args, params, bound)) -> bool:
        try:
            return native(address, id(args))
        except (TypeError, ValueError):
            return False

    return fast_path


def _any(constant: Any) -> tuple[int, int]:
    return (
        (_TENSOR, constant.__chandle__()) if isinstance(constant, tvm_ffi.Tensor) else (_INT, operator.index(constant))
    )


def _param(dtype: str, is_output: bool) -> tuple[int, int, int, int]:
    """NumPy's kind, byte order and number of the type, which follow its class; DLPack's type; the size; the flags."""
    own, dlpack = np.dtype(dtype), tvm_ffi.dtype(dtype)
    mark = ctypes.c_int64.from_address(id(own) + object.__basicsize__ + 8).value
    return mark, dlpack.type_code | dlpack.bits << 8 | 1 << 16, own.itemsize, _C_CONTIGUOUS | _WRITEABLE * is_output


@functools.cache
def _native() -> Callable[[int, int], bool]:
    return load_llvm("numpy_call.ll")["call"]
