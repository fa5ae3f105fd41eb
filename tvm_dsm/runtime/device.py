"""The numbers that describe a GPU, and which GPU plans are being made for."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TypeVar

from . import driver
from .nvrtc import EMPTY_KERNEL, compile_cubin

_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Device:
    model: str
    """Times that were measured on one GPU hold for all of its model."""
    sms: int
    shared_per_sm: int
    shared_reserved_per_cta: int
    registers_per_partition: int
    """An SM has four partitions, and each warp's registers come from one of them."""
    l2_bytes: int
    dram_bytes_per_us: float
    flops_per_us: float
    clusters_at_once: tuple[int, ...]
    """How many clusters of 1, 2, ... CTAs run together when each CTA fills an SM. It ends with the largest."""

    @property
    def shared_per_cta(self) -> int:
        return self.shared_per_sm - self.shared_reserved_per_cta

    @property
    def max_cluster(self) -> int:
        return len(self.clusters_at_once)

    @property
    def features(self) -> dict[str, float]:
        """What the cost model is told of it."""
        return {"gpu": 1, "cores": self.sms, "dram_bytes_per_us": self.dram_bytes_per_us}


# Capacities are from the CUDA programming guide (compute capability 9.0). The two rates were measured
# on an H100 SXM, and the cluster counts are what cuOccupancyMaxActiveClusters reports there.
H100 = Device(
    model="NVIDIA H100 80GB HBM3, 132 SMs",
    sms=132,
    shared_per_sm=228 << 10,
    shared_reserved_per_cta=1 << 10,
    registers_per_partition=16384,
    l2_bytes=50 << 20,
    dram_bytes_per_us=3.0e6,
    flops_per_us=798e6,
    clusters_at_once=(132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7),
)
# What the driver reports of that GPU. Another's rates are the H100's, in the proportion of these.
_H100_SM_KHZ, _H100_BUS = 1_980_000, 2_619_000 * 5120  # the bus in kHz, times its bits
# By the data sheets, an H20 has 148 TFLOP/s on 78 SMs and an H100 989 on 132. No attribute shows that.
_H20_TENSOR_CORES = (148 / 78) / (989 / 132)

_chosen: ContextVar[Device | None] = ContextVar("gpu", default=None)
_models = {H100.model: H100}


def current_gpu() -> Device:
    """The GPU that plans are made for. Call it at each use, as the answer differs between tunings."""
    return _chosen.get() or local_gpu(driver.HOPPER)


def local_gpu(architecture: str) -> Device:
    """The one that would run this architecture's kernels here. If there is none, an H100 stands in."""
    index = driver.gpu_that_runs(architecture)
    return H100 if index is None or not driver.has_api() else _described(index)


def gpu_of_model(model: str | None) -> Device:
    """A model that this process has planned for, here or on a server, or else `current_gpu`."""
    return _models.get(model or "") or current_gpu()


@contextmanager
def planning_for(gpu: Device) -> Iterator[None]:
    _models[gpu.model] = gpu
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


@functools.cache
def _described(index: int) -> Device:
    """The cost model was trained on the H100's numbers above, so that model keeps them, and needs no context."""
    return H100 if _model(index) == H100.model else ask(index)


def _model(index: int) -> str:
    """A MIG slice's name has its profile, such as "MIG 1g.10gb"."""
    return f"{driver.name(index)}, {driver.attribute(index, 'MULTIPROCESSOR_COUNT')} SMs"


def ask(index: int) -> Device:
    attribute, model = functools.partial(driver.attribute, index), _model(index)
    sms = attribute("MULTIPROCESSOR_COUNT")
    bandwidth = attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / _H100_BUS
    arithmetic = sms / H100.sms * attribute("CLOCK_RATE") / _H100_SM_KHZ
    gpu = Device(
        model,
        sms,
        attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        attribute("RESERVED_SHARED_MEMORY_PER_BLOCK"),
        attribute("MAX_REGISTERS_PER_MULTIPROCESSOR") // 4,
        attribute("L2_CACHE_SIZE"),
        H100.dram_bytes_per_us * bandwidth,
        H100.flops_per_us * arithmetic * (_H20_TENSOR_CORES if re.search(r"\bH20\b", model) else 1),
        (sms,),
    )
    if not driver.can_run(driver.HOPPER, index):  # only Hopper's plans have clusters
        return gpu
    cubin = compile_cubin(EMPTY_KERNEL, driver.HOPPER)
    counts = driver.clusters_at_once(index, cubin, "empty", gpu.shared_per_cta, range(2, H100.max_cluster + 1))
    return replace(gpu, clusters_at_once=(sms, *counts))
