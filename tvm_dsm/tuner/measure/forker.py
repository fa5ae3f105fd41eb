"""A process that has imported TVM, and forks workers in milliseconds. It outlives a run by a minute, for the next."""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from ...runtime.folders import CACHE_VARIABLE, cache_folder

_IDLE_SECONDS = 60

# tvm_ffi imports PyTorch if it can, which would triple the start.
_MAIN = """
import sys
sys.path[:], sys.modules["torch"] = sys.argv[3:], None
import tvm_dsm.tuner.measure.measuring
from tvm_dsm.tuner.measure import forker, workers
del sys.modules["torch"]
if sys.argv[2] == "True":
    workers.load_compiler()
forker.serve(int(sys.argv[1]), workers.serve)
"""
# TVM's CUDA module starts a context, of half a gigabyte, when it is freed. So builders make the module that only holds
# source, as on a host with no GPU, and they see none.
_FOR_COMPILING = {"TVM_COMPILE_FORCE_FALLBACK": "1", "CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}


class _Forker:
    def __init__(self, compiles: bool) -> None:
        self._compiles = compiles
        self._lock = threading.Lock()
        self._process: subprocess.Popen | None = None
        self._setting: object = None

    def _start(self) -> None:
        """Returns at once. A forker from another environment is replaced, as its workers would inherit that."""
        affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        env = {name: value for name, value in os.environ.items() if name != CACHE_VARIABLE}
        ours = {name: value for name, value in env.items() if name.startswith(("CUDA", "TVM", "TMP"))}
        setting = (ours, list(sys.path), affinity)
        if self._process is None or self._process.poll() is not None or setting != self._setting:
            self.stop()
            self._requests, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-c", _MAIN, str(theirs.fileno()), str(self._compiles), *map(str, sys.path)]
                quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
                env |= _FOR_COMPILING if self._compiles else {}
                # In a session of its own, or Ctrl-C would crash the workers, and their candidates would be blamed.
                self._process = subprocess.Popen(
                    command, env=env, pass_fds=[theirs.fileno()], start_new_session=True, **quiet
                )
            self._setting = setting

    def fork(self) -> tuple[Connection, psutil.Process]:
        pipe, theirs = Pipe()
        with self._lock, theirs:
            self._start()
            socket.send_fds(self._requests, [b"?"], [theirs.fileno()])
        try:
            pipe.send(str(cache_folder().absolute()))
            return pipe, psutil.Process(pipe.recv())
        except psutil.Error as error:
            raise EOFError from error

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            self._requests.close()
            process.kill()
            process.wait()


# The workers that run kernels come from another process, which sees the GPU, and has had no NVRTC start CUDA.
_forkers = {compiles: _Forker(compiles) for compiles in (False, True)}
os.register_at_fork(after_in_child=lambda: _forkers.update({compiles: _Forker(compiles) for compiles in _forkers}))


def fork(compiles: bool) -> tuple[Connection, psutil.Process]:
    """With `compiles`, NVRTC is loaded. Raises EOFError or OSError if no worker can be started."""
    try:
        return _forkers[compiles].fork()
    except (EOFError, OSError):  # the forker may have just timed out
        return _forkers[compiles].fork()


def stop() -> None:
    for each in _forkers.values():
        each.stop()


def serve(descriptor: int, work: Callable[[Connection], None]) -> None:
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
                    os.environ[CACHE_VARIABLE] = pipe.recv()
                    pipe.send(os.getpid())
                    work(pipe)
                finally:
                    os._exit(0)
            os.close(descriptors[0])
    os._exit(0)
