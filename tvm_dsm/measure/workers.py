"""Worker processes that start in the background, and are replaced when a candidate kills them."""

import queue
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tvm.support.popen_pool import PopenWorker


@dataclass(frozen=True)
class Failure:
    reason: str


class Workers:
    def __init__(self, count: int, prepare: Callable[..., Any], *args: Any) -> None:
        """Each process calls `prepare(*args)` before its first job."""
        self._prepare, self._closed = (prepare, args), False
        self._all = [PopenWorker(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for _ in range(count)]
        self._idle: queue.SimpleQueue[PopenWorker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count)
        for worker in self._all:
            self._threads.submit(self._serve, worker, None, None, False)

    def submit(self, job: Callable[..., Any], *args: Any, timeout: float, restart: bool = False) -> Future:
        """The future gives the job's value or a Failure. With `restart`, a failure also ends the process."""
        return self._threads.submit(lambda: self._serve(self._idle.get(), (job, args), timeout, restart))

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._all:
            if (process := worker._proc) is not None:
                process.kill()  # wakes the thread that reads from it
        self._threads.shutdown()
        for worker in self._all:
            worker.kill()

    def _serve(self, worker: PopenWorker, job: tuple | None, timeout: float | None, restart: bool) -> Any:
        try:
            if self._closed:
                return Failure("Tuning was stopped.")
            if not worker.is_alive():
                worker.kill()
                path = list(sys.path)
                worker.send(lambda: setattr(sys, "path", path))  # so that it finds the modules that we did
                worker.recv()
                try:
                    _call(worker, self._prepare, None)
                except Exception:
                    worker.kill()
                    raise
            return _call(worker, job, timeout) if job else None
        except TimeoutError:
            return Failure(f"Timed out after {timeout:g} s.")
        except ChildProcessError:
            return Failure("The worker process crashed.")
        except Exception as error:
            if restart:
                worker.kill()
            return Failure(str(error))
        finally:
            self._idle.put(worker)


def _call(worker: PopenWorker, job: tuple, timeout: float | None) -> Any:
    worker.send(_guarded, job, timeout=timeout)
    result = worker.recv()
    if isinstance(result, Failure):
        raise RuntimeError(result.reason)
    return result


def _guarded(job: Callable[..., Any], args: tuple) -> Any:
    try:
        return job(*args)
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}")
