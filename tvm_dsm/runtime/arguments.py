"""Matches a call's arguments to a signature, and refuses what would give a wrong result."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from ..errors import ArgumentError, DeviceError
from ..ir.expressions import numpy_dtype
from . import driver, lifetimes
from .arrays import Layout, Library, library_of
from .autograd import note_writes
from .signature import Param, Signature


@dataclass(frozen=True)
class Argument:
    param: Param
    value: Any
    library: Library
    layout: Layout


@dataclass(frozen=True)
class Call:
    values: list[Any]
    """One for each parameter."""
    arrays: dict[int, Argument]
    extents: dict[str, int]
    device: str

    def passed(self, alignment: int) -> tuple[list[Any], dict[int, Any]]:
        """What a compiled function takes, and by position the copies that stand in for awkward arrays."""
        passed, copies = list(self.values), {}
        for i, each in self.arrays.items():
            if 0 in each.layout.shape:  # it may have any strides, which TVM refuses
                with nullcontext() if self.device == "cpu" else driver.allocating():
                    place = tvm.cpu() if self.device == "cpu" else self.gpu
                    passed[i] = tvm.runtime.empty(each.layout.shape, each.layout.dtype, place)
            elif each.layout.direct and each.layout.address % alignment == 0:
                passed[i] = each.library.passed(each.value)
            else:
                copies[i] = each.library.dense_copy(each.value)
                passed[i] = each.library.passed_copy(copies[i])
        if self.device != "cpu" and len({each.library for each in self.arrays.values()}) > 1:
            for i in self.arrays:  # given one of PyTorch's own tensors, tvm-ffi would switch to PyTorch's stream
                passed[i] = passed[i] if isinstance(passed[i], tvm_ffi.Tensor) else tvm_ffi.from_dlpack(passed[i])
        return passed, copies

    @property
    def gpu(self) -> tvm.runtime.Device:
        return tvm.cuda(int(self.device.removeprefix("cuda:")))

    @contextmanager
    def launching(self, copied: Collection[int]) -> Iterator[tuple[tvm.runtime.Device, int]]:
        """The device and the stream to launch on. Each library sees the launch in order with its own work."""
        device, (stream, *others) = self.gpu, self._streams(copied)
        lifetimes.used_gpus.add(device.index)
        lifetimes.collect()
        with driver.launching(), tvm_ffi.use_raw_stream(device, stream):
            for other in others:
                _order(device, other, stream)
            yield device, stream
            for other in others:
                _order(device, stream, other)

    def _streams(self, copied: Collection[int]) -> list[int]:
        """A graph cannot wait for a stream outside its capture, so only those inside count, if there are any."""
        of_library = {each: each.stream(self.gpu.index) for each in {each.library for each in self.arrays.values()}}
        streams = list(dict.fromkeys(of_library[each.library] for each in self.arrays.values()))
        captured = [each for each in streams if len(streams) > 1 and driver.capture_id(each) is not None]
        for i in copied if captured else ():
            if of_library[self.arrays[i].library] not in captured:
                raise ArgumentError(
                    f"{self.arrays[i].param.name} is strided or misaligned, and its library would copy it outside the "
                    "graph that is being captured. Pass a dense array."
                )
        return captured or streams


def _order(device: tvm.runtime.Device, earlier: int, later: int) -> None:
    tvm.get_global_func("runtime.Device_StreamSyncFromTo")(device, earlier, later)


def bind(signature: Signature, args: tuple[Any, ...], named: dict[str, Any]) -> Call:
    """Allocates the outputs that were left out, and tells PyTorch that all outputs are being written."""
    params = signature.params
    values = in_order(params, args, named)
    arrays: dict[int, Argument] = {}
    extents: dict[str, int] = {}
    for i, (param, value) in enumerate(zip(params, values, strict=True)):
        if value is None and param.role != "output":
            raise ArgumentError(f"{param.name} is missing. The kernel takes {_names(params)}.")
        if value is None:
            continue
        if param.shape is None or (param.shape == () and param.role == "input" and _is_number(value)):
            values[i] = _number(param, value)
            if param.shape is None:
                extents[param.name] = int(value) if param.dtype.startswith("int") else 0
        else:
            arrays[i] = _checked(param, value, extents)
    if not arrays:
        raise ArgumentError(f"Give at least one array, which says where to run. The kernel takes {_names(params)}.")
    first = next(iter(arrays.values()))
    _check_device(signature, first, arrays)
    for i, param in enumerate(params):
        if param.shape is not None and i not in arrays:
            if values[i] is None:
                values[i] = first.library.empty_like(first.value, sized(param, extents), param.dtype)
            else:
                values[i] = first.library.number_like(first.value, values[i], param.dtype)
            arrays[i] = _checked(param, values[i], extents)
    _check_writes(list(arrays.values()))
    note_writes(*([each.value for each in arrays.values() if each.param.role != but] for but in ("output", "input")))
    return Call(values, arrays, extents, first.layout.device)


def sized(param: Param, extents: dict[str, int]) -> tuple[int, ...]:
    try:
        return tuple(extents[extent] if isinstance(extent, str) else extent for extent in param.shape or ())
    except KeyError as unknown:
        raise ArgumentError(f"The inputs do not give the extent {unknown} of {param.name}. Pass that array.") from None


def in_order(params: tuple[Param, ...], args: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
    if len(args) > len(params):
        raise ArgumentError(f"The kernel takes {len(params)} arguments, {_names(params)}, but got {len(args)}.")
    values = [*args, *[None] * (len(params) - len(args))]
    for name, value in named.items():
        matches = [i for i, param in enumerate(params) if param.name == name]
        if name == "out" and not matches:
            matches = [i for i, param in enumerate(params) if param.role == "output"]
        if len(matches) != 1:
            raise ArgumentError(f"{name!r} does not name one parameter. The kernel takes {_names(params)}.")
        if values[matches[0]] is not None:
            raise ArgumentError(f"{params[matches[0]].name} was given twice.")
        values[matches[0]] = value
    return values


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, np.generic) and np.can_cast(value.dtype, np.float64))


def _number(param: Param, value: Any) -> Any:
    if not _is_number(value):
        raise ArgumentError(f"{param.name} must be a number, not {type(value).__name__}.")
    number = value.item() if isinstance(value, np.generic) else value
    if "int" in param.dtype:
        limits = np.iinfo(numpy_dtype(param.dtype))
        if not (isinstance(number, int) and limits.min <= number <= limits.max):
            raise ArgumentError(f"{param.name} must be an integer that {param.dtype} holds, not {value}.")
    return number


def _checked(param: Param, value: Any, extents: dict[str, int]) -> Argument:
    library = library_of(value)
    if library is None:
        raise ArgumentError(f"{param.name} must be a NumPy, PyTorch, CuPy or TVM array, not {type(value).__name__}.")
    layout = library.layout(value)
    if layout.dtype != param.dtype:
        raise ArgumentError(
            f"{param.name} must be {param.dtype}, not {layout.dtype}. Convert it, or tune for that type."
        )
    if layout.shape != param.shape:
        pairs = zip(param.shape or (), layout.shape, strict=False)
        wanted = tuple(extents.setdefault(want, got) if isinstance(want, str) else want for want, got in pairs)
        if wanted != layout.shape or len(layout.shape) != len(param.shape or ()):
            raise ArgumentError(
                f"{param.name} must have the shape {param.shape}, not {layout.shape}. Tune a kernel for that shape."
            )
    return Argument(param, value, library, layout)


def _check_device(signature: Signature, first: Argument, arrays: dict[int, Argument]) -> None:
    built_for = signature.architecture
    if built_for and driver.compute_version(0) is None:
        raise DeviceError(f"The kernel was built for an {built_for} GPU, and this machine has no CUDA GPU.")
    for each in arrays.values():
        device = each.layout.device
        if not device.startswith("cuda:" if built_for else "cpu"):
            raise ArgumentError(
                f"{each.param.name} is on {device}, and the kernel runs on {'a GPU' if built_for else 'the CPU'}. "
                "Move the array there."
            )
        if device != first.layout.device:
            raise ArgumentError(f"{each.param.name} is on {device}, but {first.param.name} on {first.layout.device}.")
    if built_for and not driver.can_run(built_for, index := int(first.layout.device[5:])):
        major, minor = driver.compute_version(index) or (0, 0)
        raise DeviceError(
            f"The kernel was built for {built_for}, and {first.layout.device} is sm_{major}{minor}. "
            f'Tune it again with target="cuda -arch=sm_{major}{minor}".'
        )


def _check_writes(arrays: list[Argument]) -> None:
    for out in arrays:
        if out.param.role == "input":
            continue
        if not out.layout.writable or (not out.layout.direct and out.layout.repeats):
            raise ArgumentError(f"The output {out.param.name} is read-only or broadcast. Give an array of its own.")
        for other in arrays:
            if other is not out and out.layout.overlaps(other.layout):
                raise ArgumentError(f"The output {out.param.name} overlaps {other.param.name}. Give it its own memory.")


def _names(params: tuple[Param, ...]) -> str:
    return f"({', '.join(param.name for param in params)})"
