"""A built kernel."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from ..errors import ArgumentError
from . import binary, driver, threads
from .arguments import Call, bind, sized
from .arrays import upload
from .fast_path import FastPath, fast_path_for
from .signature import Param
from .standalone.linking import export_standalone

# A CUDA graph can be replayed at any time, so the code and the scratch that it captured are never freed.
_captured: dict[tuple[int, int, int], tuple[Any, list[Any], list[Any]]] = {}


class Kernel:
    """Call it with its parameters in order or by name. An output that is left out is allocated."""

    def __init__(self, built: binary.Binary, constants: Sequence[Any] = ()) -> None:
        """`constants` are numbers and NumPy arrays that the function takes before the caller's arguments."""
        self._binary, self._constants = built, constants
        self._functions: dict[int, Callable[..., Any]] = {}
        self._launched: set[int] = set()
        self._of_thread = threading.local()
        self._scratch_shapes = [param.shape for param in built.signature.scratch]
        self._fast_path: FastPath | None = None

    @property
    def params(self) -> tuple[Param, ...]:
        return self._binary.signature.params

    @property
    def source(self) -> str:
        """The generated CUDA, or LLVM IR for a CPU."""
        return self._binary.source

    def export(self, path: str | os.PathLike[str], *, standalone: bool = False) -> None:
        """Writes a shared library that `tvm_dsm.load` opens, or a standalone one that needs only tvm-ffi."""
        if standalone:
            export_standalone(self._binary, self._constants, Path(path))
        else:
            self._export(Path(path))

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if self._fast_path and not named and self._fast_path(args):
            return args[-1]
        signature = self._binary.signature
        call = bind(signature, args, named)
        passed, copies = call.passed(signature.alignment)
        try:
            if signature.architecture:
                self._launch(call, passed)
            else:
                threads.run(self._bound(tvm.cpu()), *passed)
        except (TypeError, ValueError) as error:
            raise ArgumentError(str(error)) from None
        if not copies and len(args) == len(self.params):
            self._fast_path = fast_path_for(signature, call, self._bound, self._scratch)
        outputs = [i for i, param in enumerate(self.params) if param.role != "input"]
        for i in copies.keys() & outputs:
            call.arrays[i].library.copy_back(call.values[i], copies[i])
        return call.values[outputs[0]] if len(outputs) == 1 else tuple(call.values[i] for i in outputs)

    def __repr__(self) -> str:
        params = ", ".join(f"{param.name}: {param.dtype}{list(param.shape or ())}" for param in self.params)
        return f"Kernel({params}) for {self._binary.signature.architecture or 'the CPU'}"

    def _export(self, path: Path) -> None:
        binary.export(self._binary, path)

    def _bound(self, device: tvm.runtime.Device) -> Callable[..., Any]:
        """The compiled function, with its constants on this device."""
        if device.index not in self._functions:
            with driver.allocating() if self._binary.signature.architecture else contextlib.nullcontext():
                constants = upload(self._constants, device)
            self._functions.setdefault(device.index, functools.partial(self._binary.module["main"], *constants))
        return self._functions[device.index]

    def _launch(self, call: Call, passed: list[Any]) -> None:
        device, stream = call.gpu_and_stream()
        is_known = device.index in self._launched and not call.extents
        with driver.launching(), contextlib.nullcontext() if is_known else driver.first_launch:
            function, scratch = self._bound(device), self._scratch(device, stream, call.extents)
            with tvm_ffi.use_raw_stream(device, stream):
                function(*passed, *scratch)
            self._launched.add(device.index)

    def _scratch(self, device: tvm.runtime.Device, stream: int, extents: dict[str, int] | None = None) -> list[Any]:
        """Launches that can overlap never share scratch: each thread, stream and captured graph has its own."""
        params = self._binary.signature.scratch
        shapes: list[Any] = [sized(param, extents) for param in params] if extents else self._scratch_shapes
        capture = driver.capture_id(stream)
        store: dict[Any, Any]
        key: Any
        if capture is None:
            store, key = vars(self._of_thread), f"{device.index} {stream}"
        else:
            store, key = _captured, (id(self), capture, hash((stream, *shapes)))
        if key not in store or store[key][1] != shapes:
            with driver.allocating():
                arrays = [tvm.runtime.empty(shape, p.dtype, device) for shape, p in zip(shapes, params, strict=True)]
            store[key] = (self if capture is not None else None, shapes, arrays)
        return store[key][2]
