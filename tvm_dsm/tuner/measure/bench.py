"""Verifies and times built candidates, on arrays that stay in place between them."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi

from ...ir.arithmetic import ceil_div
from ...runtime.arrays import upload
from ...runtime.binary import Binary
from ...runtime.driver import api, checked, gpu_that_runs
from ...runtime.timing import cpu_time_us, gpu_time_us
from ...search.problem import Case, Problem, random_array
from .difference import DTYPES, GpuDifference
from .graphs import GraphTimer, Launch, turn_on
from .operands import cold_sets, flushing_bytes, new_scratch
from .reference import Expected, poison_for

_FEWEST_CALLS, _MOST_CALLS = 4, 256
_GPU_US = 3000
_CLOSE, _BARELY = 1.05, 0.98
_LEADER_GRAPHS = 3
_BACK_TO_BACK = 0.25  # of the calls of a function that stands alone
_LEAST_SHARE = 0.25  # of a graph's time, whatever noise has made the ordinary kernels seem to take
_HOPELESS = (1.8, 1.3, 1.1, 1.0, 1.0, 1.0, 1.0)  # after each turn, in times the leader's
_TURN_SECONDS, _LONGEST_COMPARED_US = 0.002, 5e4
_SMALL_OUTPUT = 1 << 20  # bytes


class Bench:
    def __init__(self, case: Case, device: tvm.runtime.Device) -> None:
        self.case, self._device = replace(case, expected={}), device  # Expected has them in fewer bytes
        self._arrays = [tvm.runtime.tensor(array, device) for array in case.arrays]
        self._expected = {i: Expected(value, case.arrays[i], case.tolerance) for i, value in case.expected.items()}
        self._poisons = {i: tvm.runtime.tensor(poison_for(case.arrays[i]), device) for i in self._expected}
        self._leader: Callable[[], Any] | None = None
        self._leader_us = math.inf

    def _function(self, binary: Binary) -> Callable[..., Any]:
        return functools.partial(binary.module["main"], *upload(self.case.constants(binary.signature), self._device))

    def _poison(self, binary: Binary) -> None:
        for i, poison in self._poisons.items():
            is_read = binary.signature.params[i].role == "inout"
            self._arrays[i].copyfrom(self.case.arrays[i] if is_read else poison)

    def _verify(self, binary: Binary) -> None:
        for i, expected in self._expected.items():
            expected.verify(binary.signature.params[i], self._squares(i))

    def _squares(self, output: int) -> float:
        return self._expected[output].squares(self._arrays[output].numpy())

    def time_us(self, binary: Binary) -> float:
        function = self._function(binary)
        self._poison(binary)
        function(*self._arrays)
        self._verify(binary)
        time_us = self._beside_leader(call := functools.partial(function, *self._arrays))
        if time_us < self._leader_us:
            self._leader, self._leader_us = call, time_us
        return time_us

    def _beside_leader(self, call: Callable[[], Any]) -> float:
        """A shared machine's speed jumps about, so a candidate takes turns with the fastest so far.

        A loser's time is on the leader's scale. A winner's is its own, unless a slow spell would hide its win.
        """
        if not self._leader or self._leader_us > _LONGEST_COMPARED_US:
            return cpu_time_us(call)
        times, ratios = [], []
        for hopeless in _HOPELESS:
            times.append(cpu_time_us(call, _TURN_SECONDS))
            ratios.append(times[-1] / cpu_time_us(self._leader, _TURN_SECONDS))
            if min(ratios) > hopeless:
                break
        if (ratio := statistics.median(ratios)) >= 1:
            return self._leader_us * ratio
        return min(statistics.median(times), self._leader_us * max(ratio, _BARELY))


class GpuBench(Bench):
    """Times calls in a CUDA graph, over enough copies of the cold arrays to flush L2.

    A function that stands alone follows an ordinary kernel, behind which dependent launch hides less than behind ours.
    """

    def __init__(self, case: Case, gpu: int) -> None:
        super().__init__(case, tvm.cuda(gpu))
        cold_bytes = sum(case.arrays[i].nbytes for i in case.cold)
        calls = ceil_div(flushing_bytes(gpu), cold_bytes) if cold_bytes else 20
        with turn_on(gpu):
            self._calls = cold_sets(self._arrays, case.cold, min(max(calls, _FEWEST_CALLS), _MOST_CALLS))
            self._device.sync()
        self._differences = {
            i: GpuDifference(expected, self._arrays[i])
            for i, expected in self._expected.items()
            if case.arrays[i].nbytes > _SMALL_OUTPUT and case.arrays[i].dtype.name in DTYPES
        }
        self._timer = GraphTimer(gpu)

    def _squares(self, output: int) -> float:
        return self._differences[output].squares() if output in self._differences else super()._squares(output)

    def time_us(self, binary: Binary) -> float:
        self.case.constants(binary.signature)  # converts before our turn
        with turn_on(self._device.index):
            return self._time_us(binary)

    def _time_us(self, binary: Binary) -> float:
        cuda, function, scratch = api(), self._function(binary), new_scratch(binary, self._device)
        for array in scratch:  # it may be the memory in which the last candidate left right values
            checked(cuda.cuMemsetD8(array.data_ptr(), 0xFF, array.numel() * array.dtype.itemsize))
        self._poison(binary)
        with tvm_ffi.use_raw_stream(self._device, stream := int(self._timer.stream)):
            function(*self._arrays, *scratch)
            checked(cuda.cuStreamSynchronize(self._timer.stream))
            self._verify(binary)
            calls = self._calls
            if not self.case.cold:  # a slow candidate needs fewer calls
                once_us = gpu_time_us(lambda: function(*self._arrays, *scratch), stream, 1)
                calls = calls[: max(2, int(_GPU_US / 4 / once_us))]
        launches = [functools.partial(function, *arrays, *scratch) for arrays in calls]
        time_us = self._call_us(binary, launches)
        if time_us < _CLOSE * self._leader_us:  # some plans are fast in one graph and slow in the next
            time_us = max(time_us, *(self._call_us(binary, launches) for _ in range(_LEADER_GRAPHS - 1)))
        if all(param.role != "inout" for param in binary.signature.params):
            self._verify(binary)  # launches overlap only in a graph, so a race between them shows only now
        self._leader_us = min(self._leader_us, time_us)
        return time_us

    def _call_us(self, binary: Binary, calls: Sequence[Launch]) -> float:
        """The last calls follow one another all the same, so that those knobs count which matter only then.

        They are all in one run: an early release costs nothing in a pair of calls, and up to a quarter in a longer run.
        """
        apart = 0 if self.case.follows_ours else len(calls) - int(_BACK_TO_BACK * len(calls))
        launches = [each for call in calls[:apart] for each in (self._timer.ordinary, call)] + [*calls[apart:]]
        others_us = apart and apart * self._ordinary_us
        self._poison(binary)
        total_us = self._graph_us(launches)
        return max(total_us - others_us, _LEAST_SHARE * total_us) / len(calls)

    @functools.cached_property
    def _ordinary_us(self) -> float:
        return self._graph_us([self._timer.ordinary] * _MOST_CALLS) / _MOST_CALLS

    def _graph_us(self, launches: Sequence[Launch]) -> float:
        return self._timer.time_us(launches, _GPU_US / (1 if self.case.cold else 3))


def new_bench(problem: Problem, gpu: int | None) -> Bench:
    """On the GPU of this index, or with None on the CPU."""
    if gpu is None:
        return Bench(problem.case(), tvm.cpu())
    with ThreadPoolExecutor(1) as beside:
        case = beside.submit(problem.case)
        tvm.runtime.empty((1,), "int8", tvm.cuda(gpu))  # starts CUDA meanwhile
        return GpuBench(case.result(), gpu)


def unchecked_time_us(binary: Binary) -> float:
    """In this process, on random arrays. It is for stock schedules, which need no reference."""
    case = Case([random_array(param, seed) for seed, param in enumerate(binary.signature.params)], {})
    architecture = binary.signature.architecture
    bench = GpuBench(case, gpu_that_runs(architecture) or 0) if architecture else Bench(case, tvm.cpu())
    return bench.time_us(binary)
