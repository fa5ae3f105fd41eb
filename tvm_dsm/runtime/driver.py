"""The few calls to the CUDA driver that TVM does not make for us."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm

from ..errors import DeviceError

first_launch = threading.RLock()
"""TVM sets a kernel's shared memory limit in its first launch, and a second thread would not wait for that."""


@functools.cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError("GPU kernels need the extra: pip install 'tvm-dsm[cuda]'") from None
    return driver


def checked(result: tuple) -> Any:
    """The value of a driver call that succeeded."""
    if result[0]:
        raise DeviceError(f"The CUDA driver reports {result[0].name}.")
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def compute_version(device: int) -> tuple[int, int] | None:
    """None if there is no such GPU."""
    gpu = tvm.cuda(device)
    if not gpu.exist:
        return None
    major, minor = gpu.compute_version.split(".")
    return int(major), int(minor)


def can_run(architecture: str, device: int = 0) -> bool:
    """A cubin runs on later minor versions too, unless it uses one chip's own instructions."""
    version, built = compute_version(device), divmod(int(architecture[3:].rstrip("af")), 10)
    if version is None or version[0] != built[0]:
        return False
    return version == built if architecture.endswith("a") else version >= built


def synchronize(device: int) -> None:
    """Waits for all of the device's streams."""
    handle = checked(api().cuDeviceGet(device))
    try:
        checked(api().cuCtxSynchronize_v2(checked(api().cuDevicePrimaryCtxRetain(handle))))
    finally:
        api().cuDevicePrimaryCtxRelease(handle)


def capture_id(stream: int) -> int | None:
    """Names the graph that is being captured from this stream, if there is one."""
    if stream == 0:  # the legacy stream cannot be captured
        return None
    status, number, *_ = checked(api().cuStreamGetCaptureInfo(stream))
    return int(number) if status else None


@contextmanager
def launching() -> Iterator[None]:
    """Around a call of compiled code, which leaves its arrays' device as the current one."""
    context = api().cuCtxGetCurrent()[1]
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(f"The launch failed: {str(error).partition('// func_name')[0]}") from None
    finally:
        if context is not None and int(context):
            api().cuCtxSetCurrent(context)


@contextmanager
def allocating() -> Iterator[None]:
    """Lets this thread allocate while a graph is being captured."""
    exchange = api().cuThreadExchangeStreamCaptureMode
    checked(api().cuInit(0))
    before = checked(exchange(api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        exchange(before)
