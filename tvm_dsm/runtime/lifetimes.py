"""When code and memory on a GPU are freed: with their owner, after the graphs that use them, and never in a capture.

Freeing waits for the device, which ends a capture with an error, and TVM aborts on that error.
"""

import collections
import contextlib
import ctypes
import sys
from collections.abc import Hashable
from typing import Any

from . import driver
from .arrays import current_streams

used_gpus: set[int] = set()
"""Those that have been given code or memory."""
_dropped: collections.deque[dict[Any, Any]] = collections.deque()
_graphs: dict[int, "Graph"] = {}


class Owner:
    """Its attributes are freed when it is, or else at the first `collect` after the capture that is under way."""

    _is_for_gpu = True

    def __del__(self, is_exiting: Any = sys.is_finalizing) -> None:
        if not is_exiting() and used_gpus and self._is_for_gpu:
            _dropped.append(vars(self).copy())
            vars(self).clear()
            collect()


class Graph:
    """What a CUDA graph's launches need. It is kept until the graph and all its instances have been destroyed."""

    def __init__(self, handle: Any) -> None:
        self.needs: dict[Hashable, Any] = {}
        # CUDA reports the end from a thread of its own, which may neither call CUDA nor wait for Python.
        self._ended, self._is_over, self._libc = (ctypes.c_int64 * 8)(), False, ctypes.CDLL(None)
        self._libc.sem_init(self._ended, 0, 0)
        cuda, report = driver.api(), ctypes.cast(self._libc.sem_post, ctypes.c_void_p).value
        unordered = int(cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        token = driver.checked(cuda.cuUserObjectCreate(ctypes.addressof(self._ended), report, 1, unordered))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._ended))  # a graph may outlast the interpreter
        move = int(cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        driver.checked(cuda.cuGraphRetainUserObject(handle, token, 1, move))

    def is_over(self) -> bool:
        if self._libc.sem_trywait(self._ended) == 0:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._ended))
            self._is_over = True
        return self._is_over

    def inherit(self, key: Hashable) -> Any:
        """Takes over what a destroyed graph had under this key, as nothing can be freed between captures."""
        ended = (graph.needs.pop(key, None) for graph in list(_graphs.values()) if graph.is_over())
        return next(filter(None, ended), None)


def graph_of(stream: int) -> Graph | None:
    """The graph that is being captured from this stream, if there is one."""
    if (number := driver.capture_id(stream)) is None:
        return None
    if number not in _graphs:
        _graphs[number] = Graph(driver.checked(driver.api().cuStreamGetCaptureInfo(stream))[2])
    return _graphs[number]


def collect() -> None:
    """Frees what dropped owners and destroyed graphs have left, unless this thread is capturing."""
    for number, graph in list(_graphs.items()):
        if graph.is_over():
            _dropped.append(graph.needs)
            _graphs.pop(number, None)
    with contextlib.suppress(RuntimeError):  # after a fault or a fork, nothing can be freed
        if _dropped and not any(driver.capture_id(each) for gpu in list(used_gpus) for each in current_streams(gpu)):
            with driver.launching(), driver.allocating(), contextlib.suppress(IndexError):  # others may be capturing
                while True:
                    _dropped.popleft().clear()
