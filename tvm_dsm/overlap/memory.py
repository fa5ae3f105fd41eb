"""Memory that another process can map: a GPU's through CUDA IPC, and a CPU's through a file in /dev/shm."""

import contextlib
import ctypes
import mmap
import os
import pathlib
import socket
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ..errors import DeviceError, RankError
from ..runtime.driver import api, checked

_IPC_BYTES = 64


def host_identity() -> tuple:
    """Processes for which it is equal can map each other's memory, and tell each other apart by their numbers."""
    boot = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname(), boot, os.stat(_folder()).st_dev, os.stat("/proc/self/ns/pid").st_ino


def _folder() -> str:
    return "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()


@dataclass(frozen=True)
class Handle:
    process: int
    address: int
    name: Any


class Shared:
    """One rank's block, and its mappings of the others'."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._device, self._size, self._cleanup = device, nbytes, contextlib.ExitStack()
        self._mapped: list[torch.Tensor] = []
        try:
            self.own, name = self._on_gpu() if device.type == "cuda" else self._on_cpu()
        except (DeviceError, OSError) as error:
            raise RankError(f"Cannot allocate {nbytes} bytes to share on {device}: {error}") from None
        self.handle = Handle(os.getpid(), self.own.data_ptr(), name)

    def open(self, handle: Handle) -> int:
        """The address here of a rank's block."""
        if handle.process == os.getpid():
            return handle.address
        try:
            if self._device.type == "cpu":
                with open(handle.name, "r+b") as file:
                    self._mapped.append(self._tensor_of(file))
                return self._mapped[-1].data_ptr()
            cuda = api()
            ipc = cuda.CUipcMemHandle()
            ctypes.memmove(ipc.getPtr(), handle.name, _IPC_BYTES)
            address = checked(cuda.cuIpcOpenMemHandle(ipc, cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
        except (DeviceError, OSError) as error:
            raise RankError(f"Cannot map another rank's memory: {error}") from None
        self._cleanup.callback(cuda.cuIpcCloseMemHandle, address)
        return int(address)

    def withdraw(self) -> None:
        """Once every rank has opened it, a file needs no name, and no crash can leave it behind."""
        if self._device.type == "cpu":
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.handle.name)

    def unmap(self) -> None:
        self._cleanup.close()
        self._mapped.clear()

    def free(self) -> None:
        if self._device.type == "cuda":
            api().cuMemFree(self.handle.address)

    def _on_gpu(self) -> tuple[torch.Tensor, bytes]:
        """Not from PyTorch's allocator, whose blocks may be parts of larger ones, or not exportable at all."""
        address = checked(api().cuMemAlloc(self._size))
        layout = {"shape": (self._size,), "typestr": "|u1", "data": (int(address), False), "version": 2}
        tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=self._device)
        ipc = checked(api().cuIpcGetMemHandle(address))
        return tensor.zero_(), ctypes.string_at(ipc.getPtr(), _IPC_BYTES)

    def _on_cpu(self) -> tuple[torch.Tensor, str]:
        with tempfile.NamedTemporaryFile(prefix="tvm_dsm", dir=_folder(), delete=False) as file:
            try:
                os.posix_fallocate(file.fileno(), 0, self._size)  # or a full /dev/shm would crash a later store
            except OSError:
                os.unlink(file.name)
                raise
            return self._tensor_of(file), file.name

    def _tensor_of(self, file: Any) -> torch.Tensor:
        return torch.frombuffer(mmap.mmap(file.fileno(), self._size), dtype=torch.uint8)
