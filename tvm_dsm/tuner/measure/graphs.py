"""Times launches in CUDA graphs, when it is this process's turn on the GPU."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from filelock import FileLock

from ...runtime.driver import api, checked, uuid
from ...runtime.nvrtc import EMPTY_KERNEL, compile_cubin
from ...runtime.timing import gpu_time_us

Launch = Callable[[], Any]

_REPLAYS = 5
_SWITCHES = 24  # an H200 takes 16
_LONGEST_WAIT = 8  # seconds


class GraphTimer:
    """It has streams of its own, on a GPU where CUDA has started."""

    def __init__(self, gpu: int) -> None:
        self._device, cuda = tvm.cuda(gpu), api()
        self.stream, *self._others = (checked(cuda.cuStreamCreate(0)) for _ in range(3))
        architecture = "sm_" + self._device.compute_version.replace(".", "")
        module = checked(cuda.cuModuleLoadData(compile_cubin(EMPTY_KERNEL, architecture)))
        self._empty = checked(cuda.cuModuleGetFunction(module, b"empty"))

    def ordinary(self, stream: Any = None) -> None:
        """Launches a kernel that does nothing, and lets no other start early."""
        checked(api().cuLaunchKernel(self._empty, 1, 1, 1, 128, 1, 1, 0, stream or self.stream, 0, 0))

    def time_us(self, launches: Sequence[Launch], budget_us: float) -> float:
        """Of them all in a new graph, which replays as often as the budget allows."""
        cuda = api()
        with tvm_ffi.use_raw_stream(self._device, stream := int(self.stream)):
            checked(cuda.cuStreamBeginCapture(self.stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                for launch in launches:
                    launch()
            finally:
                graph = checked(cuda.cuStreamEndCapture(self.stream))
        replay = checked(cuda.cuGraphInstantiate(graph, 0))
        try:
            self._switch_streams()
            timed = functools.partial(gpu_time_us, lambda: checked(cuda.cuGraphLaunch(replay, self.stream)), stream)
            affordable = int(budget_us / timed(1))  # which also warms the graph
            return timed(min(max(affordable, 1), _REPLAYS))
        finally:
            cuda.cuGraphExecDestroy(replay)
            cuda.cuGraphDestroy(graph)

    def _switch_streams(self) -> None:
        """After a few such switches, a GPU starts each kernel later until it next serves another process.

        Programs that capture graphs soon get there, and some plans then crowd their CTAs on too few SMs.
        """
        for i in range(_SWITCHES):
            self.ordinary(stream := self._others[i % 2])
            checked(api().cuStreamSynchronize(stream))


@contextlib.contextmanager
def turn_on(gpu: int) -> Iterator[None]:
    """A user's runs take turns on a GPU, or each would time the others' slices. None waits long for a hung one."""
    lock = FileLock(os.path.join(tempfile.gettempdir(), f"tvm_dsm-{os.getuid()}-{uuid(gpu)}.lock"))
    with contextlib.suppress(OSError):  # its Timeout is one
        lock.acquire(_LONGEST_WAIT, poll_interval=0.001)
    try:
        yield
    finally:
        lock.release()
