"""A model's virtual machine on one device, with its state and its part in the caller's CUDA graphs."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from ..runtime import binary, driver
from ..runtime.arrays import upload


@dataclass(eq=False)
class Captured:
    """The memory that a model's calls use in one of the caller's graphs. TVM's pool must not hand it out again."""

    storages: list[Any] = field(default_factory=list)
    planned: dict[int, Any] = field(default_factory=dict)
    """That of the intermediate values, which successive calls share."""


class _Current(threading.local):
    captured: Captured | None = None


_current = _Current()


class CpuMachine:
    def __init__(self, module: tvm.runtime.Module, state: Sequence[np.ndarray]) -> None:
        # TVM's pool would keep a block of each size for good, as lengths vary.
        self.main = relax.VirtualMachine(module, tvm.cpu(), memory_cfg="naive")["main"]
        self.state = upload(state, tvm.cpu())

    def copy(self, source: Any, into: Any) -> None:
        ctypes.memmove(into.data_ptr(), source.data_ptr(), _bytes(source))

    def host_state(self) -> list[np.ndarray]:
        return [each.numpy() for each in self.state]


class GpuMachine(CpuMachine):
    def __init__(self, module: tvm.runtime.Module, state: Sequence[np.ndarray], index: int) -> None:
        self.device = tvm.cuda(index)
        with driver.allocating(), tvm_ffi.use_raw_stream(self.device, 0):
            self.main = capturable_machine(module, self.device)["main"]
            self.state = upload(state, self.device)
            self.device.sync()

    def copy(self, source: Any, into: Any) -> None:
        if size := _bytes(source):
            stream = tvm_ffi.get_raw_stream(self.device)
            driver.checked(driver.api().cuMemcpyDtoDAsync(into.data_ptr(), source.data_ptr(), size, stream))

    def host_state(self) -> list[np.ndarray]:
        driver.synchronize(self.device.index)
        return super().host_state()

    def __del__(self, is_exiting: Any = sys.is_finalizing) -> None:
        if not is_exiting():
            vars(self).clear()
            tvm.get_global_func("vm.builtin.memory_manager.clear")()  # the weights have only gone back to the pool


def capturable_machine(module: tvm.runtime.Module, device: tvm.runtime.Device) -> relax.VirtualMachine:
    """It replays CUDA graphs of its own, but inside `capturing` it launches each kernel."""
    with ExitStack() as stack:
        for name, builtin in _builtins().items():  # a machine looks them up once
            stack.enter_context(binary.replaced(name, builtin))
        return relax.VirtualMachine(module, device)


@contextmanager
def capturing(captured: Captured) -> Iterator[None]:
    _current.captured = captured
    try:
        yield
    finally:
        _current.captured = None


@functools.cache
def _builtins() -> dict[str, Callable[..., Any]]:
    invoke = tvm.get_global_func("vm.builtin.invoke_closure")

    def storage(captured: Captured, own: Any, *args: Any) -> Any:
        captured.storages.append(made := own(*args))
        return made

    def planned(captured: Captured, own: Any, machine: Any, allocate: Any, number: int) -> Any:
        if number not in captured.planned:
            captured.planned[number] = invoke(machine, allocate)
        return captured.planned[number]

    def launches(captured: Captured, own: Any, machine: Any, region: Any, args: Any, *key: Any) -> Any:
        return invoke(machine, region, *args)

    def builtin(name: str, in_capture: Callable[..., Any]) -> Callable[..., Any]:
        own = tvm.get_global_func(name, allow_missing=True)
        return lambda *args: own(*args) if _current.captured is None else in_capture(_current.captured, own, *args)

    names = {"alloc_storage": storage, "cuda_graph.get_cached_alloc": planned, "cuda_graph.run_or_capture": launches}
    return {f"vm.builtin.{name}": builtin(f"vm.builtin.{name}", each) for name, each in names.items()}


def _bytes(tensor: Any) -> int:
    return int(np.prod(tensor.shape)) * int(tensor.dtype.itemsize)
