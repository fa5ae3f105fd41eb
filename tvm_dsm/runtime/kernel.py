"""A built kernel."""

import contextlib
import functools
import os
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import tvm

from ..errors import ArgumentError
from . import binary, driver, lifetimes
from .arguments import Call, bind, sized
from .arrays import upload
from .fast_path import FastPath, fast_path_for
from .signature import Param
from .standalone.linking import export_standalone

_KNOWN_SIZES = 1024


class _Scratch(lifetimes.Owner):
    def __init__(self, params: Sequence[Param], shapes: Sequence[Any], device: tvm.runtime.Device) -> None:
        self.shapes = shapes
        with driver.allocating():
            self.arrays = [tvm.runtime.empty(shape, p.dtype, device) for shape, p in zip(shapes, params, strict=True)]


class Kernel(lifetimes.Owner):
    """Call it with its parameters in order or by name. An output that is left out is allocated."""

    def __init__(self, built: binary.Binary, constants: Sequence[Any] = ()) -> None:
        """`constants` are numbers and NumPy arrays that the function takes before the caller's arguments."""
        self._binary, self._constants = built, constants
        self._is_for_gpu = bool(built.signature.architecture)
        self._outputs = [i for i, param in enumerate(built.signature.params) if param.role != "input"]
        self._last: Any = slice(-len(self._outputs), None) if self._outputs[1:] else -1
        self._functions: dict[int, functools.partial[Any]] = {}
        self._launched: set[tuple[int, ...]] = set()
        self._of_thread = threading.local()
        """Launches that can overlap never share scratch: each thread, stream and captured graph has its own."""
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
            return args[self._last]
        signature = self._binary.signature
        call = bind(signature, args, named)
        (passed, copies), is_captured = call.passed(signature.alignment), False
        try:
            if signature.architecture:
                is_captured = self._launch(call, passed, copies)
            else:
                self._bound(tvm.cpu())(*passed)
        except (TypeError, ValueError) as error:
            raise ArgumentError(str(error)) from None
        if is_captured:
            self._fast_path = None  # the next call takes the long way, which frees what destroyed graphs have left
        elif not copies and len(args) == len(self.params):
            function = self._bound(call.gpu if signature.architecture else tvm.cpu())
            self._fast_path = fast_path_for(signature, call, function, self._of_thread)
        outputs = self._outputs
        for i in copies.keys() & outputs:
            call.arrays[i].library.copy_back(call.values[i], copies[i])
        return call.values[outputs[0]] if len(outputs) == 1 else tuple(call.values[i] for i in outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._binary, self._constants)

    def __repr__(self) -> str:
        params = ", ".join(f"{param.name}: {param.dtype}{list(param.shape or ())}" for param in self.params)
        return f"Kernel({params}) for {self._binary.signature.architecture or 'the CPU'}"

    def _export(self, path: Path) -> None:
        binary.export(self._binary, path)

    def _bound(self, device: tvm.runtime.Device) -> functools.partial[Any]:
        """The compiled function, with its constants on this device."""
        if device.index not in self._functions:
            with driver.allocating() if self._binary.signature.architecture else contextlib.nullcontext():
                constants = upload(self._constants, device)
            self._functions.setdefault(device.index, functools.partial(self._binary.module["main"], *constants))
        return self._functions[device.index]

    def _launch(self, call: Call, passed: list[Any], copied: Collection[int]) -> bool:
        """Returns whether the launch went into a graph."""
        with call.launching(copied) as (device, stream):
            graph, kind = lifetimes.graph_of(stream), (device.index, *call.extents.values())
            # A launch blocks while its stream's queue is full, and must not hold up other threads meanwhile.
            with contextlib.nullcontext() if kind in self._launched else driver.first_launch:
                self._bound(device)(*passed, *self._scratch(device, stream, call.extents, graph))
                if len(self._launched) < _KNOWN_SIZES:
                    self._launched.add(kind)
        return graph is not None

    def _scratch(
        self, device: tvm.runtime.Device, stream: int, extents: dict[str, int], graph: lifetimes.Graph | None = None
    ) -> list[Any]:
        params = self._binary.signature.scratch
        shapes = tuple(sized(param, extents) for param in params)
        if graph is not None:
            key = (self, stream, shapes)  # which also keeps the code and the constants
            graph.needs[key] = graph.needs.get(key) or graph.inherit(key) or _Scratch(params, shapes, device)
            return graph.needs[key].arrays
        own: dict[Any, _Scratch] = vars(self._of_thread)
        place = device.index, stream
        if place not in own or own[place].shapes != shapes:
            own[place] = _Scratch(params, shapes, device)
        return own[place].arrays
