"""Lets TVM find the CUDA runtime that pip has installed, which is not on the dynamic loader's path."""

import contextlib
import ctypes
import importlib.util
import os
import sys


def wheel_folders() -> list[str]:
    """Where NVIDIA's wheels for CUDA 13 have their `lib` and `include`."""
    wheels = importlib.util.find_spec("nvidia")
    return [os.path.join(folder, "cu13") for folder in (wheels and wheels.submodule_search_locations) or ()]


def load() -> None:
    """TVM tries to load its CUDA library once, as it is imported, and says nothing if that fails."""
    for folder in wheel_folders():
        with contextlib.suppress(OSError):
            ctypes.CDLL(os.path.join(folder, "lib", "libcudart.so.13"))
            break
    if tvm := sys.modules.get("tvm"):
        with contextlib.suppress(OSError):  # there is no driver
            ctypes.CDLL(os.path.join(tvm.__path__[0], "lib", "libtvm_runtime_cuda.so"))
