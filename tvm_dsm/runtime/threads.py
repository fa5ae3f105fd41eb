"""Starts TVM's CPU thread pool on all usable cores, and keeps it working after a fork."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tvm

from .target import usable_cores

_SHARE_ALL_CORES = -3  # TVM's affinity mode that takes its number of threads from a list of cores


class _State(threading.local):
    ready = False
    """TVM has a pool for each calling thread."""
    orphaned = False
    """This thread came through a fork, and its pool's workers did not."""


state = _State()
_environment = threading.Lock()


def run(function: Callable[..., Any], *args: Any) -> None:
    if state.orphaned:
        _stand_in().submit(run, function, *args).result()
        return
    if not state.ready:
        _start_pool()
    function(*args)


def _start_pool() -> None:
    """By default TVM takes half of the cores, and pins the calling thread to one of them."""
    cores = int(os.environ.get("TVM_NUM_THREADS") or usable_cores())
    with _environment:
        unset = "TVM_BIND_THREADS" not in os.environ
        os.environ.setdefault("TVM_BIND_THREADS", "0")
        try:
            tvm.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, cores, list(map(str, range(cores))))
        finally:
            if unset:
                del os.environ["TVM_BIND_THREADS"]
    state.ready = True


@functools.cache
def _stand_in() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)


def _after_fork() -> None:
    global _environment
    _environment = threading.Lock()
    _stand_in.cache_clear()
    state.ready, state.orphaned = False, True


os.register_at_fork(after_in_child=_after_fork)
