"""Links TVM's host function, the cubin, a kernel's constants and the launcher into one library."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tvm_ffi import libinfo

from ...errors import BuildError, ResourceError
from ..binary import Binary, device_bytes, exporting
from ..nvrtc import compile_cubin, include_folders
from .tables import launches_in, tables

MAX_CONSTANT_BYTES = 2**30  # the linker places data within 2 GiB of the code
_PUBLIC = "{ global: __tvm_ffi_run; __tvm_ffi_workspace_bytes; __tvm_ffi_describe; local: *; };"
_PROVIDED = {"__tvm_set_device", "runtime.cuTensorMapEncodeTiled"}


def export_standalone(built: Binary, constants: Sequence[Any], path: Path) -> None:
    architecture = built.signature.architecture
    if built.library is not None:
        raise BuildError("A kernel that was loaded cannot be made standalone. Export it from result.build().")
    if architecture is None or not built.module.imports:
        raise BuildError("Only a GPU kernel can be exported standalone.")
    arrays = {f"constant{i}": each for i, each in enumerate(constants) if isinstance(each, np.ndarray)}
    if sum(each.nbytes for each in arrays.values()) > MAX_CONSTANT_BYTES:
        raise ResourceError("A standalone export holds a packed matrix of 1 GiB at most. Use a plain one.")
    launches = launches_in(device_bytes(built.module))
    callees = re.findall(r'^@"?(?:\.tvm_func\.|__(?=TVMBackend))([^" ]+)', built.module.inspect_source("ll"), re.M)
    if missing := set(callees) - _PROVIDED - {launch.name for launch in launches}:
        raise BuildError(f"The kernel calls {min(missing)}, which needs TVM's runtime. Use a plain export.")
    with exporting(path) as made:
        folder = made.parent
        built.module.write_to_file(str(folder / "host.o"))
        (folder / "cubin").write_bytes(compile_cubin(built.source, architecture))
        for name, array in arrays.items():
            (folder / name).write_bytes(array.tobytes())
        (folder / "tables.h").write_text(tables(built.signature, launches, constants))
        (folder / "public").write_text(_PUBLIC)
        headers = [folder, *libinfo.include_paths(), *include_folders()]
        command = ["cc", "-O2", "-shared", "-fPIC", "-pthread", *(f"-I{each}" for each in headers)]
        command += [str(Path(__file__).with_name("launcher.c")), "host.o", "-ldl", "-lm", "-o", made.name]
        try:
            done = subprocess.run([*command, "-Wl,--version-script=public"], cwd=folder, capture_output=True, text=True)
        except FileNotFoundError:
            raise BuildError("A standalone export needs a C compiler, such as gcc, under the name cc.") from None
        if done.returncode:
            raise BuildError(f"The launcher did not compile:\n{done.stderr}")
