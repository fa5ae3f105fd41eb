"""What tvm_dsm needs of a machine. What could crash is tried in another process."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import Requirement

from ..runtime.folders import cache_folder

PINS = {
    "apache-tvm==0.27.0.post1": "The lowering is written for this one release.",
    "apache-tvm-ffi>=0.1.14.post0,<0.1.15": "With a later one, TVM crashes whenever it stores a module.",
}
_START = "import sys; sys.modules['torch'] = None; import tvm; "
_NVRTC = (
    "from tvm_dsm.runtime.nvrtc import compile_with_log as c; c('#include <cuda_fp16.h>', 'sm_90a'); print('works')"
)
_GPU = "g = tvm.cuda(); print(g.device_name + ', sm_' + g.compute_version.replace('.', '') if g.exist else '')"
_PATIENCE = 120  # seconds


class Finding(NamedTuple):
    name: str
    state: str
    """"ok"; "limited" if some features are lost; or "broken"."""
    found: str
    remedy: str


def examine() -> list[Finding]:
    def finding(name: str, is_fine: object, found: str, remedy: str, otherwise: str = "limited") -> Finding:
        return Finding(name, "ok" if is_fine else otherwise, found, "" if is_fine else remedy)

    findings = []
    for text, reason in PINS.items():
        version = _version((wanted := Requirement(text)).name)
        fits, remedy = version and version in wanted.specifier, f"{reason} Run: pip install '{text}'"
        findings.append(finding(wanted.name, fits, version or "missing", remedy, "broken"))
    linker, folder = shutil.which("g++") or shutil.which("clang++"), cache_folder().absolute()
    writable = os.access(next(each for each in (folder, *folder.parents) if each.exists()), os.W_OK)
    imports, nvrtc, gpu = _tried("print('works')"), _tried(_NVRTC), _tried(_GPU)
    for_gpu = "Plans for chains need a Hopper GPU and a driver for CUDA 13. Without one they are only predicted."
    return [
        *findings,
        finding("Importing TVM", imports[0], imports[1], "Install tvm-dsm into a new environment.", "broken"),
        finding("NVRTC", nvrtc[0], nvrtc[1], "GPU kernels need it. Run: pip install 'tvm-dsm[cuda]'"),
        finding("GPU", gpu[1].endswith("sm_90"), gpu[1] or "none", for_gpu),
        finding("C++ compiler", linker, linker or "missing", "Exports need one to link with. Install g++."),
        finding("PyTorch", _version("torch"), _version("torch") or "missing", "Run: pip install 'tvm-dsm[torch]'"),
        finding("Cache", writable, str(folder), "Set TVM_DSM_CACHE to a folder that can be written."),
    ]


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _tried(code: str) -> tuple[bool, str]:
    """Whether it worked, and its last line."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _START + code], capture_output=True, text=True, timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        return False, "it hangs"
    text = (done.stderr or "it crashes") if done.returncode else done.stdout
    return done.returncode == 0, text.strip().rpartition("\n")[2]
