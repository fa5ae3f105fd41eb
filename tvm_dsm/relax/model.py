"""A built Relax module."""

import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from ..errors import ArgumentError
from ..ir.expressions import numpy_dtype
from ..runtime import binary, driver, lifetimes
from ..runtime.arguments import Call, bind
from ..runtime.arrays import Library
from ..runtime.autograd import note_writes
from ..runtime.signature import Param, Signature
from .interface import ATTRIBUTE, Interface
from .machine import Captured, CpuMachine, GpuMachine, capturing

_ALIGNMENT = 64  # what TVM's buffers assume

# All VMs on a GPU take their memory from one pool, which knows nothing of streams.
_turn = threading.RLock()
_last_streams: dict[int, int] = {}


def signature_of(func: relax.Function, architecture: str | None) -> Signature:
    """Its recipe is the interface of an imported module."""
    recipe, params = str(func.attrs.get(ATTRIBUTE, "")), []
    written = Interface.from_json(recipe).written if recipe else []
    for i, param in enumerate(func.params):
        ty, name = param.ty, str(param.name)
        if not isinstance(ty, relax.TensorType):
            params.append(Param(name, None, str(getattr(ty, "dtype", "handle"))))
            continue
        extents = ty.shape.values if isinstance(ty.shape, relax.ShapeExpr) else [f"{name}[{i}]" for i in range(ty.ndim)]
        shape = tuple(int(extent) if isinstance(extent, tirx.IntImm) else str(extent) for extent in extents)
        params.append(Param(name, shape, str(ty.dtype.dtype), "inout" if i in written else "input"))
    return Signature(tuple(params), (), architecture, _ALIGNMENT, recipe)


class Model(lifetimes.Owner):
    """Call it as the module that was imported, or with the inputs of `main`."""

    def __init__(self, built: binary.Binary, state: Sequence[np.ndarray] = ()) -> None:
        signature = built.signature
        self._machines: dict[str, CpuMachine] = {}
        self.executable = relax.VMExecutable(built.module)
        """For a `relax.VirtualMachine` of your own, and for the module's other functions."""
        self._binary, self._first_state, self._is_for_gpu = built, state, bool(signature.architecture)
        self._interface = Interface.from_json(signature.recipe) if signature.recipe else None
        inputs = len(signature.params) - (self._interface.state if self._interface else 0)
        self._signature = replace(signature, params=signature.params[:inputs])
        self._state_params = signature.params[inputs:]

    @staticmethod
    def of_export(built: binary.Binary, path: Path) -> "Model":
        model = Model(built)
        if params := model._state_params:
            stored = binary.exported_arrays(path, [f"state{i}" for i in range(len(params))])
            model._first_state = [each.view(numpy_dtype(p.dtype)) for each, p in zip(stored, params, strict=True)]
        return model

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes a shared library with its weights and its present state, which `tvm_dsm.load` opens."""
        state = {f"state{i}": each.view(f"u{each.itemsize}") for i, each in enumerate(self._host_state())}
        binary.export(self._binary, Path(path), state)

    @property
    def params(self) -> tuple[Param, ...]:
        return self._signature.params

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if self._interface is None:
            results = self._run(bind(self._signature, args, named))
            return results[0] if isinstance(results, tuple) and len(results) == 1 else results
        arguments = self._interface.arguments(args, named)
        inputs = self._interface.inputs(arguments)
        call = self._bound(inputs)
        self._interface.check_extents(call.values)
        return self._interface.finish(arguments, call.values, self._run(call))

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._binary, self._host_state())

    def _bound(self, inputs: list[Any]) -> Call:
        if any(hasattr(each, "__dlpack__") for each in inputs):
            return bind(self._signature, tuple(inputs), {})
        # An empty array says where to run, and what library the results are for.
        kind, torch = "cuda" if self._is_for_gpu else "cpu", sys.modules.get("torch")
        empty = (
            torch.empty(0, dtype=torch.uint8, device=kind) if torch else tvm.runtime.empty(0, "uint8", tvm.device(kind))
        )
        signature = replace(self._signature, params=(*self.params, Param("device", (0,), "uint8")))
        return bind(signature, (*inputs, empty), {})

    def _run(self, call: Call) -> Any:
        given, copies = call.passed(_ALIGNMENT)
        passed = [_as_tensor(each) if i in call.arrays else each for i, each in enumerate(given[: len(self.params)])]
        try:
            with _turn:
                results = self._launch(call, passed, copies) if self._is_for_gpu else self._main(call, passed)
        except (TypeError, ValueError, IndexError) as error:
            raise ArgumentError(str(error)) from None
        for i, copy in copies.items():
            if call.arrays[i].param.role == "inout":
                call.arrays[i].library.copy_back(call.values[i], copy)
        return _adopted(results, next(iter(call.arrays.values())).library, call.values)

    def _launch(self, call: Call, passed: list[Any], copies: dict[int, Any]) -> Any:
        with call.launching(copies) as (device, stream):
            if (graph := lifetimes.graph_of(stream)) is not None:
                with driver.allocating(), capturing(graph.needs.setdefault((self, stream), Captured())):
                    return self._main(call, passed)
            if _last_streams.setdefault(device.index, stream) != stream:
                driver.synchronize(device.index)
                _last_streams[device.index] = stream
            return self._main(call, passed)

    def _main(self, call: Call, passed: list[Any]) -> Any:
        machine = self._machine(call.device)
        params = [*passed, *machine.state]
        outputs = machine.main(*params)
        if (interface := self._interface) is None:
            return outputs
        checks, outputs = [] if self._is_for_gpu else interface.checks, list(outputs)
        end = len(outputs) - len(checks)
        for message, failed in zip(checks, outputs[end:], strict=True):
            if failed.numpy():
                raise ArgumentError(message)
        start = end - len(interface.written)
        for i, value in zip(interface.written, outputs[start:end], strict=True):
            if value.data_ptr() != params[i].data_ptr():
                machine.copy(value, params[i])
        return outputs[:start]

    def _machine(self, device: str) -> CpuMachine:
        if device not in self._machines:
            if self._state_params and self._machines:
                raise ArgumentError(f"The model's state is on {min(self._machines)}. Call a copy of it on {device}.")
            args = self._binary.module, self._first_state
            self._machines[device] = GpuMachine(*args, int(device[5:])) if self._is_for_gpu else CpuMachine(*args)
            self._first_state = ()
        return self._machines[device]

    def _host_state(self) -> Sequence[np.ndarray]:
        with _turn:
            return next((each.host_state() for each in self._machines.values()), self._first_state)


def _as_tensor(array: Any) -> Any:
    return array if isinstance(array, tvm_ffi.Tensor) else tvm_ffi.from_dlpack(array)


def _adopted(value: Any, library: Library, inputs: list[Any]) -> Any:
    if isinstance(value, tvm_ffi.Array | list):
        return tuple(_adopted(each, library, inputs) for each in value)
    if isinstance(value, tvm_ffi.Tensor):
        note_writes(inputs, [value := library.adopted(value)])
    return value
