"""One interface to NumPy, PyTorch, CuPy and TVM arrays. A library is used only if the caller passes its array."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi

from ..errors import ArgumentError
from ..ir.expressions import numpy_dtype


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device: str
    """Either "cpu", or the kind and the index, as in cuda:0."""
    address: int
    byte_strides: tuple[int, ...]
    itemsize: int
    direct: bool
    """Whether it is dense and DLPack can pass it as it is."""
    writable: bool = True

    @property
    def span(self) -> tuple[int, int]:
        """The addresses from its first byte to just past its last."""
        if 0 in self.shape:
            return 0, 0
        reaches = [stride * (extent - 1) for stride, extent in zip(self.byte_strides, self.shape, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.itemsize


class Library:
    """TVM's own tensors, and any others that speak DLPack."""

    def layout(self, array: Any) -> Layout:
        tensor = self.passed(array)
        shape, itemsize = tuple(tensor.shape), tensor.dtype.itemsize
        kind, _ = tensor.__dlpack_device__()
        device = "cpu" if kind == 1 else str(tensor.device).replace("(", ":").rstrip(")")
        strides = tuple(stride * itemsize for stride in tensor.strides)
        return Layout(shape, str(tensor.dtype), device, tensor.data_ptr(), strides, itemsize, tensor.is_contiguous())

    def passed(self, array: Any) -> Any:
        """What a compiled function takes for a direct array."""
        return array if isinstance(array, tvm_ffi.Tensor) else tvm_ffi.from_dlpack(array)

    def dense_copy(self, array: Any) -> Any:
        if self.layout(array).device != "cpu":
            raise ArgumentError("Cannot copy a strided or misaligned array of this library. Pass a dense one.")
        return _NUMPY.dense_copy(np.from_dlpack(array))

    def passed_copy(self, copy: Any) -> Any:
        return copy

    def copy_back(self, array: Any, copy: Any) -> None:
        _NUMPY.copy_back(np.from_dlpack(array), copy)

    def empty_like(self, array: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return tvm.runtime.empty(shape, dtype, self.passed(array).device)

    def to_numpy(self, array: Any) -> np.ndarray:
        return (array if isinstance(array, tvm.runtime.Tensor) else tvm.runtime.from_dlpack(array)).numpy()

    def adopted(self, tensor: tvm.runtime.Tensor) -> Any:
        """A TVM tensor as an array of this library."""
        return tensor

    def stream(self, device: int) -> int | None:
        """The library's current stream, if it keeps one."""
        return None


class _NumPy(Library):
    def layout(self, array: Any) -> Layout:
        flags, dtype = array.flags, array.dtype
        direct = flags.c_contiguous and flags.writeable and dtype.kind in "biuf" and dtype.isnative
        direct = direct and array.size > 0  # an empty one may have any strides, which TVM refuses
        address = array.__array_interface__["data"][0]
        return Layout(array.shape, dtype.name, "cpu", address, array.strides, dtype.itemsize, direct, flags.writeable)

    def dense_copy(self, array: Any) -> Any:
        return tvm.runtime.tensor(np.asarray(array, array.dtype.newbyteorder("=") if array.dtype.kind != "V" else None))

    def copy_back(self, array: Any, copy: Any) -> None:
        array[...] = copy.numpy()

    def to_numpy(self, array: Any) -> np.ndarray:
        return array

    def adopted(self, tensor: tvm.runtime.Tensor) -> Any:
        return tensor.numpy()

    def empty_like(self, array: Any, shape: tuple[int, ...], dtype: str) -> Any:
        nbytes = int(np.prod(shape)) * numpy_dtype(dtype).itemsize
        raw = np.empty(nbytes + 64, np.uint8)
        start = -raw.ctypes.data % 64
        return raw[start : start + nbytes].view(numpy_dtype(dtype)).reshape(shape)


class _Torch(Library):
    def layout(self, array: Any) -> Layout:
        if array.layout is not sys.modules["torch"].strided:
            raise ArgumentError(f"Expected a dense tensor, not one with the layout {array.layout}.")
        itemsize, direct = array.element_size(), array.is_contiguous() and not array.is_neg()
        strides = tuple(stride * itemsize for stride in array.stride())
        dtype = str(array.dtype).removeprefix("torch.")
        return Layout(tuple(array.shape), dtype, str(array.device), array.data_ptr(), strides, itemsize, direct)

    def passed(self, array: Any) -> Any:
        return array.detach() if array.requires_grad else array

    def dense_copy(self, array: Any) -> Any:
        return array.new_empty(array.shape).copy_(array.detach())

    def copy_back(self, array: Any, copy: Any) -> None:
        array.detach().copy_(copy)

    def to_numpy(self, array: Any) -> np.ndarray:
        host = array.detach().cpu()
        return (host.float() if host.dtype == sys.modules["torch"].bfloat16 else host).numpy()

    def empty_like(self, array: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return array.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))

    def adopted(self, tensor: tvm.runtime.Tensor) -> Any:
        return sys.modules["torch"].from_dlpack(tensor)

    def stream(self, device: int) -> int:
        return sys.modules["torch"].cuda.current_stream(device).cuda_stream


class _CuPy(Library):
    def layout(self, array: Any) -> Layout:
        dtype, device, direct = array.dtype, f"cuda:{array.device.id}", array.flags.c_contiguous
        return Layout(array.shape, dtype.name, device, array.data.ptr, array.strides, dtype.itemsize, direct)

    def passed(self, array: Any) -> Any:
        return tvm_ffi.from_dlpack(array.__dlpack__(stream=-1))  # we run on its stream, so it need not wait

    def dense_copy(self, array: Any) -> Any:
        return array.copy(order="C")

    def passed_copy(self, copy: Any) -> Any:
        return self.passed(copy)

    def copy_back(self, array: Any, copy: Any) -> None:
        array[...] = copy

    def to_numpy(self, array: Any) -> np.ndarray:
        return array.get()

    def empty_like(self, array: Any, shape: tuple[int, ...], dtype: str) -> Any:
        with array.device:
            return sys.modules["cupy"].empty(shape, numpy_dtype(dtype))

    def adopted(self, tensor: tvm.runtime.Tensor) -> Any:
        return sys.modules["cupy"].from_dlpack(tensor)

    def stream(self, device: int) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(device).ptr


_NUMPY, _DLPACK = _NumPy(), Library()
_BY_CLASS = {("numpy", "ndarray"): _NUMPY, ("torch", "Tensor"): _Torch(), ("cupy", "ndarray"): _CuPy()}


def library_of(array: Any) -> Library | None:
    for (module, name), library in _BY_CLASS.items():
        if module in sys.modules and isinstance(array, getattr(sys.modules[module], name, ())):
            return library
    return _DLPACK if hasattr(array, "__dlpack__") else None


def upload(constants: Sequence[Any], device: tvm.runtime.Device) -> list[Any]:
    """Copies the NumPy arrays among them to the device. They are there, for any stream, when it returns."""
    with tvm_ffi.use_raw_stream(device, 0):
        copies = [tvm.runtime.tensor(each, device) if isinstance(each, np.ndarray) else each for each in constants]
        if any(isinstance(each, np.ndarray) for each in constants):
            device.sync()
    return copies
