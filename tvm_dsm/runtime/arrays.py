"""One interface to NumPy, PyTorch, CuPy and TVM arrays. A library is used only if the caller passes its array."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi

from ..errors import ArgumentError
from ..ir.expressions import numpy_dtype

_OVERLAP_WORK = 100_000  # candidate solutions; the views that people make take a handful
_USER_DEFINED = 2  # as the types of ml_dtypes are, which NumPy's DLPack refuses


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

    @property
    def repeats(self) -> bool:
        """Whether two of its elements may share memory."""
        reach = self.itemsize
        for stride, extent in sorted(zip(map(abs, self.byte_strides), self.shape, strict=True)):
            if extent > 1 and stride < reach:
                return 0 not in self.shape
            reach += stride * (extent - 1)
        return False

    def overlaps(self, other: "Layout") -> bool:
        """Whether they have a byte in common. Two columns of one matrix have none."""
        (low, high), (start, end) = self.span, other.span
        if high <= start or end <= low:
            return False
        try:
            return np.shares_memory(self._outline(), other._outline(), max_work=_OVERLAP_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _outline(self) -> np.ndarray:
        """An array at the same addresses, never to be read."""
        interface = {"shape": self.shape, "strides": self.byte_strides, "typestr": f"|V{self.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (self.address, True), "version": 3}))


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

    def number_like(self, array: Any, number: float, dtype: str) -> Any:
        """An array with no axes."""
        return upload([np.array(number, numpy_dtype(dtype))], self.passed(array).device)[0]

    def to_numpy(self, array: Any) -> np.ndarray:
        return (array if isinstance(array, tvm.runtime.Tensor) else tvm.runtime.from_dlpack(array)).numpy()

    def as_pairs(self, array: Any, *, is_written: bool) -> Any:
        """A view of a complex array as a real one with a last axis of two. This is NumPy's way, and CuPy's."""
        return array[..., None].view(array.real.dtype)

    def as_complex(self, pairs: Any) -> Any:
        return pairs.view(np.result_type(pairs.dtype, np.complex64))[..., 0]

    def adopted(self, tensor: tvm.runtime.Tensor) -> Any:
        """A TVM tensor as an array of this library."""
        return tensor

    def stream(self, device: int) -> int:
        """The library's current stream."""
        return tvm_ffi.get_raw_stream(tvm.cuda(device))


class _NumPy(Library):
    def layout(self, array: Any) -> Layout:
        flags, dtype = array.flags, array.dtype
        is_plain = dtype.kind in "biuf" and dtype.isnative and dtype.isbuiltin != _USER_DEFINED
        direct = flags.c_contiguous and flags.writeable and is_plain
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

    def number_like(self, array: Any, number: float, dtype: str) -> Any:
        return np.array(number, numpy_dtype(dtype))

    def empty_like(self, array: Any, shape: tuple[int, ...], dtype: str) -> Any:
        nbytes = int(np.prod(shape)) * numpy_dtype(dtype).itemsize
        raw = np.empty(nbytes + 64, np.uint8)
        start = -raw.ctypes.data % 64
        return raw[start : start + nbytes].view(numpy_dtype(dtype)).reshape(shape)


class _Torch(Library):
    def layout(self, array: Any) -> Layout:
        torch = sys.modules["torch"]
        if torch._C._functorch.is_functorch_wrapped_tensor(array):
            raise ArgumentError(
                "torch.func cannot transform a kernel's call. Call tvm_dsm.torch.custom_op(kernel) in its place."
            )
        if array.layout is not torch.strided:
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
        host = array.detach().cpu().resolve_conj()
        return (host.float() if host.dtype == sys.modules["torch"].bfloat16 else host).numpy()

    def empty_like(self, array: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return array.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))

    def number_like(self, array: Any, number: float, dtype: str) -> Any:
        return self.empty_like(array, (), dtype).fill_(np.array(number, numpy_dtype(dtype)).item())

    def as_pairs(self, array: Any, *, is_written: bool) -> Any:
        if is_written and array.is_conj():
            raise ArgumentError("An output cannot be a conjugate view.")
        return sys.modules["torch"].view_as_real(array.resolve_conj())

    def as_complex(self, pairs: Any) -> Any:
        return sys.modules["torch"].view_as_complex(pairs)

    def adopted(self, tensor: tvm.runtime.Tensor) -> Any:
        return sys.modules["torch"].from_dlpack(tensor)

    def stream(self, device: int) -> int:
        return sys.modules["torch"].cuda.current_stream(device).cuda_stream


class _CuPy(Library):
    def layout(self, array: Any) -> Layout:
        dtype, device, direct = array.dtype, f"cuda:{array.device.id}", array.flags.c_contiguous
        return Layout(array.shape, dtype.name, device, array.data.ptr, array.strides, dtype.itemsize, direct)

    def passed(self, array: Any) -> Any:
        return tvm_ffi.from_dlpack(array.__dlpack__(stream=-1))  # Call.launching orders the streams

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

    def number_like(self, array: Any, number: float, dtype: str) -> Any:
        with array.device:
            return sys.modules["cupy"].full((), number, numpy_dtype(dtype))

    def adopted(self, tensor: tvm.runtime.Tensor) -> Any:
        return sys.modules["cupy"].from_dlpack(tensor)

    def stream(self, device: int) -> int:
        return sys.modules["cupy.cuda"].get_current_stream(device).ptr


_NUMPY, _TORCH, _CUPY, _DLPACK = _NumPy(), _Torch(), _CuPy(), Library()
_BY_CLASS = {("numpy", "ndarray"): _NUMPY, ("torch", "Tensor"): _TORCH, ("cupy", "ndarray"): _CUPY}


def library_of(array: Any) -> Library | None:
    for (module, name), library in _BY_CLASS.items():
        if module in sys.modules and isinstance(array, getattr(sys.modules[module], name, ())):
            return library
    return _DLPACK if hasattr(array, "__dlpack__") else None


def current_streams(device: int) -> list[int]:
    """Of the libraries that are in use. The garbage collector may ask while one is still being imported."""
    torch_cuda = sys.modules.get("torch.cuda")
    in_use = {_DLPACK: True, _TORCH: getattr(torch_cuda, "_initialized", False)}
    in_use[_CUPY] = hasattr(sys.modules.get("cupy.cuda"), "get_current_stream")
    return [library.stream(device) for library, is_used in in_use.items() if is_used]


def upload(constants: Sequence[Any], device: tvm.runtime.Device) -> list[Any]:
    """Copies the NumPy arrays among them to the device. They are there, for any stream, when it returns."""
    with tvm_ffi.use_raw_stream(device, 0):
        copies = [tvm.runtime.tensor(each, device) if isinstance(each, np.ndarray) else each for each in constants]
        if any(isinstance(each, np.ndarray) for each in constants):
            device.sync()
    return copies
