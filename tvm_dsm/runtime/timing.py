"""Times launches on a GPU, and calls on a CPU."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from .driver import api, checked

_FEWEST_CALLS, _ENOUGH_CALLS, _MOST_CALLS = 3, 5, 256


def gpu_time_us(launch: Callable[[], Any], stream: int, repeats: int) -> float:
    """The median of launches back to back. One more comes first, and keeps the GPU busy while they are submitted."""
    cuda = api()
    with ExitStack() as undo:
        events = [checked(cuda.cuEventCreate(0)) for _ in range(repeats + 1)]
        for event in events:
            undo.callback(cuda.cuEventDestroy, event)
        for event in events:
            launch()
            checked(cuda.cuEventRecord(event, stream))
        checked(cuda.cuEventSynchronize(events[-1]))
        return 1e3 * statistics.median(checked(cuda.cuEventElapsedTime(*pair)) for pair in itertools.pairwise(events))


def replayed_us(calls: Sequence[Callable[[], Any]], repeats: int = 7) -> float:
    """The time of one call, when they all replay from a CUDA graph. PyTorch captures it, so they may allocate."""
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in calls[:3]:
            call()
    with ExitStack() as stack:
        if gc.isenabled():  # it might free another graph, or memory, which ends a capture with an error
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"))
        for call in calls:
            call()
    return gpu_time_us(graph.replay, torch.cuda.current_stream().cuda_stream, repeats) / len(calls)


def cpu_time_us(call: Callable[[], Any], seconds: float = 0.02) -> float:
    """The lower quartile: on a shared machine, noise only adds time."""
    times: list[float] = []
    spent = 0.0
    while len(times) < _FEWEST_CALLS or (
        spent < seconds * (3 if len(times) < _ENOUGH_CALLS else 1) and len(times) < _MOST_CALLS
    ):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return 1e6 * statistics.quantiles(times, method="inclusive")[0]
