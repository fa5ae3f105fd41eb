"""Worker processes that start in the background, and are replaced when a candidate kills them."""

import contextlib
import os
import queue
import select
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from ...errors import BuildError
from ...ir import row_states, transforms
from ...runtime.nvrtc import compile_with_log
from ...runtime.target import HOPPER
from . import forker

called_off: ContextVar[threading.Event | None] = ContextVar("called_off", default=None)
"""For a tuning that runs beside others, in a thread that Ctrl-C does not reach."""


@dataclass(frozen=True)
class Failure:
    reason: str


def awaited(future: Future) -> Any:
    """Its result. Ctrl-C does not end an endless wait once a native library has put its own handler in between."""
    while not wait([future], 0.1).done:
        if (event := called_off.get()) and event.is_set():
            raise KeyboardInterrupt
    return future.result()


class Workers:
    def __init__(self, count: int, prepare: Callable[..., Any], *args: Any, compiles: bool = False) -> None:
        """Each process calls `prepare(*args)` before its first job. With `compiles`, it starts with NVRTC loaded."""
        first_job = cloudpickle.dumps((_start, (row_states.ROW_STATES, transforms.TRANSFORMS, prepare, args)))
        self._all = [_Worker(first_job, compiles) for _ in range(count)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count)
        for worker in self._all:
            self._threads.submit(self._serve, worker, None, None, False)

    def submit(self, job: Callable[..., Any], *args: Any, timeout: float, restart: bool = False) -> Future:
        """The future gives the job's value or a Failure. With `restart`, a failure also ends the process."""
        return self._threads.submit(lambda: self._serve(self._idle.get(), (job, args), timeout, restart))

    def close(self) -> None:
        for worker in self._all:
            worker.retire()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._all:
            worker.stop()

    def _serve(self, worker: "_Worker", job: tuple | None, timeout: float | None, restart: bool) -> Any:
        try:
            result = worker.start()
            if job and result is None:
                result = worker.call(cloudpickle.dumps(job), timeout)
                if restart and isinstance(result, Failure):
                    worker.stop()
            return result
        finally:
            self._idle.put(worker)


def _start(states: list, loads: list, prepare: Callable[..., Any], args: tuple) -> Any:
    """In a worker, which needs the parts that the user has added to read a function as the caller does."""
    row_states.ROW_STATES[:], transforms.TRANSFORMS[:] = states, loads
    return prepare(*args)


class _Worker:
    def __init__(self, prepare: bytes, compiles: bool) -> None:
        self._prepare, self._compiles = prepare, compiles
        self._process: psutil.Process | None = None
        self._unusable: Failure | None = None

    def start(self) -> Failure | None:
        """A process that cannot even prepare is not tried again."""
        if self._process is None and self._unusable is None:
            try:
                self._pipe, self._process = forker.fork(self._compiles)
            except (EOFError, OSError):
                self._unusable = self._unusable or Failure("A worker process could not be started.")
            if self._unusable is None and isinstance(result := self.call(self._prepare, None), Failure):
                self._unusable = result
        return self._unusable

    def call(self, job: bytes, timeout: float | None) -> Any:
        try:
            self._pipe.send_bytes(job)
            if self._pipe.poll(timeout):
                return cloudpickle.loads(self._pipe.recv_bytes())
            reason = f"Timed out after {timeout:g} s."
        except (EOFError, OSError):
            reason = "The worker process crashed."
        self.stop()
        return Failure(reason)

    def retire(self) -> None:
        """Safe from any thread: it wakes the one that waits for a result."""
        self._unusable = Failure("Tuning was stopped.")
        self._kill()

    def stop(self) -> None:
        if self._process:
            self._kill()
            with contextlib.suppress(EOFError, OSError):
                self._pipe.poll(forker.DYING_SECONDS)  # its end of the pipe closes shortly before it is gone
            self._pipe.close()
            forker.await_end(self._process)
            self._process = None

    def _kill(self) -> None:
        if process := self._process:
            with contextlib.suppress(psutil.Error):
                process.kill()


def load_compiler() -> None:
    with contextlib.suppress(BuildError):
        compile_with_log("#include <cuda_fp16.h>\n__global__ void warm() {}", HOPPER)


def serve(pipe: Connection) -> None:
    """A worker's life. It ends with its parent's end of the pipe, even in the middle of a job."""
    threading.Thread(target=_exit_with, args=(pipe,), daemon=True).start()
    with contextlib.suppress(OSError):  # Linux then kills a worker, and not the caller, when memory runs out
        Path("/proc/self/oom_score_adj").write_text("1000")
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            job, args = cloudpickle.loads(message)
            result = job(*args)
        except Exception as error:
            result = Failure(f"{type(error).__name__}: {error}")
        pipe.send_bytes(cloudpickle.dumps(result))


def _exit_with(pipe: Connection) -> None:
    hangup = select.poll()
    hangup.register(pipe, select.POLLHUP)
    hangup.poll()
    os._exit(0)
