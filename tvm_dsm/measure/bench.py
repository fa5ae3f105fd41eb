"""Verifies and times built candidates, on arrays that stay in place between them."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi

from ..dataflow.sizes import ceil_div
from ..hardware import H100
from ..lower.binary import Binary
from ..runtime import threads
from ..runtime.arrays import upload
from ..runtime.driver import api, checked
from .problem import Case, Expected

_FEWEST_CALLS, _MOST_CALLS = 4, 256
_REPLAYS = 5
_CPU_SECONDS = 0.02


class Bench:
    def __init__(self, case: Case, device: tvm.runtime.Device) -> None:
        self._case, self._device = case, device
        self._arrays = [tvm.runtime.tensor(array, device) for array in case.arrays]
        self._expected = {i: Expected(value, case.arrays[i], case.tolerance) for i, value in case.expected.items()}

    def _function(self, binary: Binary) -> Callable[..., Any]:
        return functools.partial(binary.module["main"], *upload(self._case.constants(binary.signature), self._device))

    def _scratch(self, binary: Binary) -> list[Any]:
        return [tvm.runtime.empty(param.shape, param.dtype, self._device) for param in binary.signature.scratch]

    def _poison(self, binary: Binary) -> None:
        for i, expected in self._expected.items():
            is_read = binary.signature.params[i].role == "inout"
            self._arrays[i].copyfrom(self._case.arrays[i] if is_read else expected.poison)

    def _verify(self, binary: Binary) -> None:
        for i, expected in self._expected.items():
            expected.verify(binary.signature.params[i], self._arrays[i].numpy())

    def time_us(self, binary: Binary) -> float:
        """The lower quartile: on a shared machine, noise only adds time."""
        function = self._function(binary)
        self._poison(binary)
        threads.run(function, *self._arrays)
        self._verify(binary)
        times: list[float] = []
        while len(times) < _REPLAYS or sum(times) < _CPU_SECONDS:
            start = time.perf_counter()
            function(*self._arrays)
            times.append(time.perf_counter() - start)
        return 1e6 * statistics.quantiles(times)[0]


class GpuBench(Bench):
    """Times calls back to back in a CUDA graph, over enough copies of the cold arrays to flush L2."""

    def __init__(self, case: Case) -> None:
        super().__init__(case, tvm.cuda())
        cold_bytes = sum(case.arrays[i].nbytes for i in case.cold)
        calls = ceil_div(4 * H100.l2_bytes, cold_bytes) if cold_bytes else 20
        self._calls = [self._arrays] + [
            [array.copyto(self._device) if i in case.cold else array for i, array in enumerate(self._arrays)]
            for _ in range(min(max(calls, _FEWEST_CALLS), _MOST_CALLS) - 1)
        ]
        self._device.sync()
        self._stream = checked(api().cuStreamCreate(0))
        self._events = [checked(api().cuEventCreate(0)) for _ in range(2)]

    def time_us(self, binary: Binary) -> float:
        cuda, function, scratch = api(), self._function(binary), self._scratch(binary)
        for array in scratch:  # it may be the memory in which the last candidate left right values
            checked(cuda.cuMemsetD8(array.data_ptr(), 0xFF, array.numel() * array.dtype.itemsize))
        self._poison(binary)
        with tvm_ffi.use_raw_stream(self._device, int(self._stream)):
            function(*self._arrays, *scratch)
            checked(cuda.cuStreamSynchronize(self._stream))
            self._verify(binary)
            checked(cuda.cuStreamBeginCapture(self._stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                for arrays in self._calls:
                    function(*arrays, *scratch)
            finally:
                graph = checked(cuda.cuStreamEndCapture(self._stream))
        replay = checked(cuda.cuGraphInstantiate(graph, 0))
        try:
            self._poison(binary)
            times = [self._replay_us(replay) for _ in range(1 + _REPLAYS)]
        finally:
            cuda.cuGraphExecDestroy(replay)
            cuda.cuGraphDestroy(graph)
        if all(param.role != "inout" for param in binary.signature.params):
            self._verify(binary)  # launches overlap only here, so a race between them shows only here
        return statistics.median(times[1:]) / len(self._calls)

    def _replay_us(self, replay: Any) -> float:
        cuda, (start, end) = api(), self._events
        checked(cuda.cuGraphLaunch(replay, self._stream))  # keeps the GPU busy while the timed one is submitted
        checked(cuda.cuEventRecord(start, self._stream))
        checked(cuda.cuGraphLaunch(replay, self._stream))
        checked(cuda.cuEventRecord(end, self._stream))
        checked(cuda.cuEventSynchronize(end))
        return 1e3 * checked(cuda.cuEventElapsedTime(start, end))
