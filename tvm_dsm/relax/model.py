"""A built Relax module."""

import functools
import os
import threading
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from ..errors import ArgumentError
from ..runtime import binary, driver, threads
from ..runtime.arguments import bind
from ..runtime.arrays import Library
from ..runtime.signature import Param, Signature

_ALIGNMENT = 64  # what TVM's buffers assume

# All VMs on a device take their memory from one pool, which knows nothing of streams.
_turn = threading.RLock()
_last_streams: dict[int, int] = {}


def signature_of(func: relax.Function, architecture: str | None) -> Signature:
    params = []
    for param in func.params:
        ty, name = param.ty, str(param.name)
        if not isinstance(ty, relax.TensorType):
            params.append(Param(name, None, str(getattr(ty, "dtype", "handle"))))
            continue
        extents = ty.shape.values if isinstance(ty.shape, relax.ShapeExpr) else [f"{name}[{i}]" for i in range(ty.ndim)]
        shape = tuple(int(extent) if isinstance(extent, tirx.IntImm) else str(extent) for extent in extents)
        params.append(Param(name, shape, str(ty.dtype.dtype)))
    return Signature(tuple(params), (), architecture, _ALIGNMENT)


class Model:
    """Call it with the inputs of `main`. It returns arrays of the first input's library."""

    def __init__(self, built: binary.Binary) -> None:
        self.executable = relax.VMExecutable(built.module)
        """For a `relax.VirtualMachine` of your own, and for the module's other functions."""
        self._binary, self._signature = built, built.signature
        self._main = functools.cache(self._started)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes a shared library with its weights, which `tvm_dsm.load` opens."""
        binary.export(self._binary, Path(path))

    @property
    def params(self) -> tuple[Param, ...]:
        return self._signature.params

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        call, results = bind(self._signature, args, named), list[Any]()
        passed = [
            tvm_ffi.from_dlpack(each) if hasattr(each, "__dlpack__") and not isinstance(each, tvm_ffi.Tensor) else each
            for each in call.passed(_ALIGNMENT)[0]
        ]
        try:
            with _turn:
                if self._signature.architecture:
                    results.append(self._launch(*call.gpu_and_stream(), passed))
                else:
                    threads.run(lambda: results.append(self._main(None)(*passed)))
        except (TypeError, ValueError) as error:
            raise ArgumentError(str(error)) from None
        result = _adopted(results[0], next(iter(call.arrays.values())).library)
        return result[0] if isinstance(result, tuple) and len(result) == 1 else result

    def _started(self, gpu: int | None) -> Any:
        device = tvm.cpu() if gpu is None else tvm.cuda(gpu)
        main = relax.VirtualMachine(self.executable.mod, device)["main"]
        device.sync()
        return main

    def _launch(self, device: tvm.runtime.Device, stream: int, passed: list[Any]) -> Any:
        if driver.capture_id(stream) is not None:
            raise ArgumentError("A Relax model replays CUDA graphs of its own, and cannot be captured in another.")
        with driver.launching(), tvm_ffi.use_raw_stream(device, stream):
            main = self._main(device.index)
            if _last_streams.setdefault(device.index, stream) != stream:
                driver.synchronize(device.index)
                _last_streams[device.index] = stream
            return main(*passed)


def _adopted(value: Any, library: Library) -> Any:
    if isinstance(value, tvm_ffi.Array):
        return tuple(_adopted(each, library) for each in value)
    return library.adopted(value) if isinstance(value, tvm_ffi.Tensor) else value
