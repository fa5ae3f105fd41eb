"""The few calls to the CUDA driver that TVM does not make for us."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tvm

from ..errors import DeviceError

HOPPER = "sm_90a"
first_launch = threading.RLock()
"""TVM sets a kernel's shared memory limit in its first launch, and a second thread would not wait for that."""


@functools.cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError("GPU kernels need the extra: pip install 'tvm-dsm[cuda]'") from None
    return driver


@functools.cache
def has_api() -> bool:
    try:
        return bool(api())
    except DeviceError:
        return False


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


def current_index() -> int:
    """The GPU that this thread has chosen, as with `torch.cuda.set_device`, or else the first. It starts no context."""
    if compute_version(1) is None or not has_api():
        return 0
    status, device = api().cuCtxGetDevice()
    return 0 if status else int(device)


def current_for_threads() -> Callable[[], object]:
    """A function that gives another thread this one's choice of GPU."""
    if compute_version(1) is None or not has_api():
        return lambda: None
    return functools.partial(api().cuCtxSetCurrent, api().cuCtxGetCurrent()[1])


def gpu_that_runs(architecture: str) -> int | None:
    """The current GPU if it can, or else the first that can."""
    present = itertools.takewhile(compute_version, itertools.count())
    return next((each for each in itertools.chain([current_index()], present) if can_run(architecture, each)), None)


def _handle(device: int) -> Any:
    checked(api().cuInit(0))
    return checked(api().cuDeviceGet(device))


def name(device: int) -> str:
    return checked(api().cuDeviceGetName(256, _handle(device))).partition(b"\0")[0].decode()


def uuid(device: int) -> str:
    """The same in every process, whichever GPUs it sees. A MIG slice has its own."""
    return checked(api().cuDeviceGetUuid(_handle(device))).bytes.hex()


def attribute(device: int, name: str) -> int:
    which = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return checked(api().cuDeviceGetAttribute(which, _handle(device)))


@contextmanager
def _primary_context(device: int) -> Iterator[Any]:
    """If nothing else in the process uses it, it ends with the block."""
    context = checked(api().cuDevicePrimaryCtxRetain(handle := _handle(device)))
    try:
        yield context
    finally:
        api().cuDevicePrimaryCtxRelease(handle)


def clusters_at_once(device: int, cubin: bytes, kernel: str, shared_bytes: int, sizes: Iterable[int]) -> list[int]:
    """How many clusters of each size the GPU holds at once, up to the first size that it cannot run."""
    cuda, counts = api(), []
    with _primary_context(device) as context, allocating(), ExitStack() as undo:
        checked(cuda.cuCtxPushCurrent(context))
        undo.callback(cuda.cuCtxPopCurrent)
        undo.callback(cuda.cuModuleUnload, module := checked(cuda.cuModuleLoadData(cubin)))
        function, kinds = checked(cuda.cuModuleGetFunction(module, kernel.encode())), cuda.CUfunction_attribute
        checked(cuda.cuFuncSetAttribute(function, kinds.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes))
        checked(cuda.cuFuncSetAttribute(function, kinds.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
        for size in sizes:
            cluster, launch = cuda.CUlaunchAttribute(), cuda.CUlaunchConfig()
            cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = size, 1, 1
            launch.gridDimX, launch.gridDimY, launch.gridDimZ = size, 1, 1
            launch.blockDimX, launch.blockDimY, launch.blockDimZ = 128, 1, 1
            launch.sharedMemBytes, launch.attrs, launch.numAttrs = shared_bytes, [cluster], 1
            status, count = cuda.cuOccupancyMaxActiveClusters(function, launch)
            if status or not count:
                break
            counts.append(count)
    return counts


def synchronize(device: int) -> None:
    """Waits for all of the device's streams."""
    with _primary_context(device) as context:
        checked(api().cuCtxSynchronize_v2(context))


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
