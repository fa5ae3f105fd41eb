"""Times PyTorch and tvm_dsm calls alike."""

import statistics

import torch


def replayed_us(calls, repeats=15):
    """The median time of one call, when all of them run back to back from a CUDA graph."""
    for call in calls[:3]:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in events) / len(calls)
