"""A process that has imported TVM, and forks workers in milliseconds. It outlives a run by a minute, for the next."""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from ...runtime.folders import CACHE_VARIABLE, cache_folder

_IDLE_SECONDS = 60
DYING_SECONDS = 10

# tvm_ffi imports PyTorch if it can, which would triple the start.
_MAIN = """
import sys
sys.path[:], sys.modules["torch"] = sys.argv[2:], None
import tvm_dsm.tuner.measure.measuring
from tvm_dsm.tuner.measure import forker, workers
del sys.modules["torch"]
forker.serve(int(sys.argv[1]), workers.serve, workers.load_compiler)
"""
# TVM's CUDA module starts a context, of half a gigabyte, when it is freed. So builders make the module that only holds
# source, as on a host with no GPU, and they see none.
_FOR_COMPILING = {"TVM_COMPILE_FORCE_FALLBACK": "1", "CUDA_VISIBLE_DEVICES": ""}
# Or glibc returns NVRTC's heap after each build, and the next pays for its page faults again.
_KEPT_HEAP = {"MALLOC_TOP_PAD_": str(128 << 20)}
_BUILDERS_NICE = 5  # where tunings share the cores, each one's search and trials are what its builders wait for


class _Forker:
    def __init__(self, parent: "_Forker | None" = None) -> None:
        """With a `parent`, it is forked from that one, which spares a second import, and then loads NVRTC."""
        self._parent, self._lock = parent, threading.Lock()
        self._process: psutil.Process | None = None
        self._setting: object = None

    def _start(self) -> None:
        """A forker from another environment is replaced, as its workers would inherit that."""
        affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        env = {name: value for name, value in os.environ.items() if name != CACHE_VARIABLE}
        ours = {name: value for name, value in env.items() if name.startswith(("CUDA", "TVM", "TMP"))}
        setting = (ours, list(sys.path), affinity)
        if self._process and is_alive(self._process) and setting == self._setting:
            return
        self.stop()
        if self._parent:
            pipe, process = self._parent.fork(to_compile=True)
            with pipe:
                self._requests = socket.socket(fileno=os.dup(pipe.fileno()))
        else:
            self._requests, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)]
                quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
                # In a session of its own, or Ctrl-C would crash the workers, and their candidates would be blamed.
                process = psutil.Popen(
                    command, env=_KEPT_HEAP | env, pass_fds=[theirs.fileno()], start_new_session=True, **quiet
                )
        self._process, self._setting = process, setting

    def start(self) -> None:
        with self._lock:
            self._start()

    def fork(self, *, to_compile: bool = False) -> tuple[Connection, psutil.Process]:
        """A worker, or a forker of those that compile."""
        pipe, theirs = Pipe()
        with self._lock, theirs:
            self._start()
            socket.send_fds(self._requests, [b"?"], [theirs.fileno()])
        try:
            pipe.send((str(cache_folder().absolute()), to_compile))
            return pipe, psutil.Process(pipe.recv())
        except psutil.Error as error:
            raise EOFError from error

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            self._requests.close()
            with contextlib.suppress(psutil.Error):
                process.kill()
                process.wait() if isinstance(process, psutil.Popen) else await_end(process)


def _new_forkers() -> None:
    """The workers that run kernels come from the first, which sees the GPU, and has had no NVRTC start CUDA."""
    _forkers[:] = (first := _Forker()), _Forker(first)


_forkers: list[_Forker] = []
_new_forkers()
os.register_at_fork(after_in_child=_new_forkers)


def fork(compiles: bool) -> tuple[Connection, psutil.Process]:
    """With `compiles`, NVRTC is loaded. Raises EOFError or OSError if no worker can be started."""
    try:
        return _forkers[compiles].fork()
    except (EOFError, OSError):  # the forker may have just timed out
        return _forkers[compiles].fork()


def start() -> None:
    """It returns at once, and the import runs beside whatever the caller does before its first worker."""
    with contextlib.suppress(OSError):
        _forkers[0].start()


def stop() -> None:
    for each in reversed(_forkers):
        each.stop()


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def await_end(process: psutil.Process) -> None:
    """Not psutil's own wait, which also waits for a zombie that nobody may reap."""
    deadline = time.monotonic() + DYING_SECONDS
    while is_alive(process) and time.monotonic() < deadline:
        time.sleep(0.001)


def serve(descriptor: int, work: Callable[[Connection], None], load_compiler: Callable[[], None]) -> None:
    """A forker's life."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # or a worker's first collection would copy every page
    requests = socket.socket(fileno=descriptor)
    requests.settimeout(_IDLE_SECONDS)
    with contextlib.suppress(OSError):
        while descriptors := socket.recv_fds(requests, 1, 1)[1]:
            if os.fork() == 0:
                try:
                    requests.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    pipe = Connection(descriptors[0])
                    os.environ[CACHE_VARIABLE], to_compile = pipe.recv()
                    pipe.send(os.getpid())
                    if to_compile:
                        os.environ.update(_FOR_COMPILING)
                        os.nice(_BUILDERS_NICE)
                        load_compiler()
                        serve(descriptors[0], work, load_compiler)
                    work(pipe)
                finally:
                    os._exit(0)
            os.close(descriptors[0])
    os._exit(0)
