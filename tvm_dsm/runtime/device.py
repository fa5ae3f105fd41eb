"""The numbers that describe the GPU."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Device:
    sms: int
    max_cluster: int
    shared_per_sm: int
    shared_reserved_per_cta: int
    registers_per_partition: int
    """An SM has four partitions, and each warp's registers come from one of them."""
    l2_bytes: int
    dram_bytes_per_us: float
    flops_per_us: float
    clusters_at_once: tuple[int, ...]
    """How many clusters of 1, 2, ... CTAs run together when each CTA fills an SM."""

    @property
    def shared_per_cta(self) -> int:
        return self.shared_per_sm - self.shared_reserved_per_cta


# Capacities are from the CUDA programming guide (compute capability 9.0). The two rates were measured
# on an H100 SXM, and the cluster counts are what cuOccupancyMaxActiveClusters reports there.
H100 = Device(
    sms=132,
    max_cluster=16,
    shared_per_sm=228 << 10,
    shared_reserved_per_cta=1 << 10,
    registers_per_partition=16384,
    l2_bytes=50 << 20,
    dram_bytes_per_us=3.0e6,
    flops_per_us=798e6,
    clusters_at_once=(132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7),
)

_chosen: ContextVar[Device | None] = ContextVar("gpu", default=None)


def current_gpu() -> Device:
    """The GPU that plans are made for. Call it at each use, as the answer differs between tunings."""
    return _chosen.get() or H100


@contextmanager
def planning_for(gpu: Device) -> Iterator[None]:
    outside = _chosen.set(gpu)
    try:
        yield
    finally:
        _chosen.reset(outside)


def cached_per_gpu(most: int) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """`lru_cache`, for a function of positional arguments whose result also depends on `current_gpu`."""

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        cached = functools.lru_cache(most)(lambda gpu, *args: function(*args))
        return functools.wraps(function)(lambda *args: cached(current_gpu(), *args))

    return decorate
