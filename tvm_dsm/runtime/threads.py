"""One pool of threads for the parallel loops of all CPU kernels.

TVM's own gives each calling thread a pool, on half of the cores, and pins that thread. A forked child inherits it
without its workers, and waits for them in its first loop, or as it exits. Generated code reaches its pool through a
pointer that is set when it is loaded, so pool.ll takes its place.
"""

import functools
import os
import platform

import tvm_ffi

from .native import load_llvm
from .target import usable_cores

_MOST_THREADS = 1024  # the length of @beds
_PAUSE = {"x86_64": "pause", "aarch64": "isb"}  # each lets a spinning core rest for some tens of cycles


def use_pool() -> None:
    """Call it before CPU code is loaded. The workers start with the first parallel loop."""
    _pool()["resize"](max(1, min(_MOST_THREADS, int(os.environ.get("TVM_NUM_THREADS") or usable_cores()))))


@functools.cache
def _pool() -> tvm_ffi.Module:
    instruction = _PAUSE.get(platform.machine(), "")
    pause = f'define internal void @pause() {{\n  call void asm sideeffect "{instruction}", ""()\n  ret void\n}}'
    pool = load_llvm("pool.ll", pause)
    pool["register"]()
    os.register_at_fork(after_in_child=pool["forget"])
    return pool
