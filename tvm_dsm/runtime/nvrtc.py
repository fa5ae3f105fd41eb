"""Compiles CUDA source to a cubin with NVRTC, through a cache on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from ..errors import BuildError
from .cudart import wheel_folders
from .folders import cache_folder, trim

EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'
_SEAL_BYTES = hashlib.sha256().digest_size
_PRELUDE = """
struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };
#define INFINITY __int_as_float(0x7f800000)
"""

# TVM's header includes libcu++ for a few names. Parsing the real files takes 90% of a compilation.
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_TRAITS = "is_same is_same_v is_integral is_signed is_unsigned is_floating_point enable_if conditional"
_LIGHT_HEADERS = {
    "cuda/std/cstdint": "".join(
        f"using int{bits}_t = signed {kind}; using uint{bits}_t = unsigned {kind};" for bits, kind in _INTEGERS.items()
    ),
    "cuda/std/type_traits": "".join(f"struct {name};" for name in _TRAITS.split()),
}


def compile_cubin(source: str, architecture: str) -> bytes:
    """Without fast math, which TVM's own wrapper would force on float32 code."""
    key = hashlib.sha256(f"{_nvrtc().nvrtcVersion()[1:]} {architecture} {_PRELUDE}{source}".encode()).hexdigest()
    path = cache_folder() / "cubins" / f"{key}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored == _sealed(cubin := stored[:-_SEAL_BYTES]):
            return cubin
    cubin, _ = compile_with_log(source, architecture)
    with contextlib.suppress(OSError):  # a read-only or full cache costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as beside:
            (partial := Path(beside, path.name)).write_bytes(_sealed(cubin))
            partial.replace(path)
        if key.startswith("0"):  # one in 16, since listing a full folder is slow
            trim(path.parent)
    return cubin


def _sealed(cubin: bytes) -> bytes:
    """With its digest after it, so that a file that a crash has cut short or left blank is never used."""
    return cubin + hashlib.sha256(cubin).digest()


def compile_with_log(source: str, architecture: str) -> tuple[bytes, str]:
    """The cubin, and ptxas's report of registers and spills."""
    light = {name: f"namespace cuda::std {{ {body} }}" for name, body in _LIGHT_HEADERS.items()}
    cubin, log = _compile(source, architecture, light)
    if cubin is None:
        cubin, log = _compile(source, architecture, {})
    if cubin is None:
        raise BuildError(f"NVRTC could not compile the kernel:\n{log}")
    return cubin, log


def _compile(source: str, architecture: str, headers: dict[str, str]) -> tuple[bytes | None, str]:
    nvrtc = _nvrtc()
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    _, program = nvrtc.nvrtcCreateProgram((_PRELUDE + source).encode(), b"kernel.cu", len(names), texts, names)
    try:
        options = [f"--gpu-architecture={architecture}", "-default-device", "-diag-suppress=177,550", "-Xptxas=-v"]
        options += ["--no-cache"]  # NVRTC's own would start CUDA in every builder
        options += [f"-I{folder}" for folder in include_folders()]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            return None, text
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise BuildError(f"NVRTC is missing ({error}). Install the extra: pip install 'tvm-dsm[cuda]'") from None
    return nvrtc


@functools.cache
def include_folders() -> list[Path]:
    roots = list(map(Path, wheel_folders()))
    roots += [Path(os.environ[name]) for name in ("CUDA_PATH", "CUDA_HOME") if name in os.environ]
    folders = [root / "include" for root in (*roots, Path("/usr/local/cuda"))]
    folders = [each for folder in folders for each in (folder, folder / "cccl") if each.is_dir()]
    if not any((folder / "cuda_fp16.h").exists() for folder in folders):
        raise BuildError("The CUDA headers are missing. Install the extra: pip install 'tvm-dsm[cuda]'")
    return folders
