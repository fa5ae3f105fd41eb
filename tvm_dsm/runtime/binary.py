"""Compiled code, and how it moves between processes and files."""

import hashlib
import io
import mmap
import re
import shutil
import struct
import subprocess
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from ..errors import BuildError, DeviceError, FormatError
from . import threads
from .nvrtc import compile_cubin
from .signature import Signature
from .target import HOPPER

STARTS_EARLY, COOPERATES = "tirx.use_programtic_dependent_launch", "tirx.use_cooperative_launch"
_COMPILE = "tvm_callback_cuda_compile"
_DESCRIBE, _DESCRIPTION = "tvm_dsm_describe", "tvm_dsm.description"
_MAPPED_BYTES = 1 << 24  # a larger library, with a model's weights, is worth the file descriptor of a mapping
_global_functions = threading.RLock()


@dataclass(frozen=True)
class Binary:
    module: tvm.runtime.Module
    signature: Signature
    source: str
    library: bytes | mmap.mmap | None = None
    """The exported file that it was loaded from."""
    origin: str | None = None
    """The digest of what it is a copy of."""

    def __post_init__(self) -> None:
        if self.signature.architecture is None:
            threads.use_pool()

    def digest(self) -> str:
        """Of all its code, the host's included: that says which part of an array a GPU kernel is given."""
        if self.origin or self.library:
            return self.origin or hashlib.sha256(self.library or b"").hexdigest()
        device = device_bytes(self.module) if self.module.imports else b""
        host = self.module.inspect_source("ll") if device else self.source
        host = re.sub(r'!"0x[0-9a-f]+', "", host)  # TVM names alias classes by addresses in its own heap
        return hashlib.sha256(host.encode() + device).hexdigest()

    def __deepcopy__(self, memo: object) -> "Binary":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """As its exported library."""
        if self.library is not None:
            return _unpickled, (self.library[:], self.signature, self.digest())
        with tempfile.TemporaryDirectory() as folder:
            _link(self, made := Path(folder, "kernel.so"))
            return _unpickled, (made.read_bytes(), self.signature, self.digest() if self.source else None)


def _unpickled(library: bytes, signature: Signature, origin: str | None) -> Binary:
    return replace(_loaded(library, "The pickle"), signature=signature, origin=origin)


def stash(binary: Binary, folder: Path) -> None:
    """Leaves it for `unstash` in another process. Without a linker, that one has to compile the host code."""
    folder.mkdir()
    binary.module.write_to_file(str(folder / "host.o"))
    try:
        link = ["cc", "-shared", "-o", "host.so", "host.o", "-lm"]
        subprocess.run(link, cwd=folder, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        binary.module.write_to_file(str(folder / "host.ll"))
    (folder / "host.o").unlink()
    (folder / "signature.json").write_text(binary.signature.to_json())
    if binary.module.imports:
        (folder / "device.bin").write_bytes(device_bytes(binary.module))


def stashed_signature(folder: Path) -> Signature:
    return Signature.from_json((folder / "signature.json").read_text())


def unstash(folder: Path) -> Binary:
    signature = stashed_signature(folder)
    threads.use_pool()
    module = tvm.runtime.load_module(str(folder / ("host.ll" if (folder / "host.ll").exists() else "host.so")))
    if (folder / "device.bin").exists():
        with compiling_for(signature.architecture):
            load = tvm.get_global_func("ffi.Module.load_from_bytes.cuda")
            module.import_module(load((folder / "device.bin").read_bytes()))
    return Binary(module, signature, "")


def export(binary: Binary, path: Path, arrays: Mapping[str, np.ndarray] | None = None) -> None:
    """A stock TVM library, plus a function that reports the signature and the source. `arrays` follow it as a ZIP."""
    with exporting(path) as made:
        if binary.library is None:
            _link(binary, made)
        else:
            made.write_bytes(binary.library)
        if arrays:
            with zipfile.ZipFile(made, "a") as archive:
                for name, array in arrays.items():
                    with archive.open(name, "w", force_zip64=True) as file:
                        np.lib.format.write_array(file, array, allow_pickle=False)


@contextmanager
def exporting(path: Path) -> Iterator[Path]:
    """A file to write, in a folder of its own. It replaces `path` only when it is whole."""
    if not path.parent.is_dir() or path.is_dir():
        raise FormatError(f"Cannot export to {path}: give the name of a file in a folder that exists.")
    try:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir=path.parent) as beside:
            yield (made := Path(folder, "kernel.so"))
            Path(shutil.copy(made, beside)).replace(path)
    except OSError as error:
        raise FormatError(f"Cannot export to {path}: {error.strerror}.") from None


def exported_arrays(path: Path, names: Sequence[str]) -> list[np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [np.lib.format.read_array(io.BytesIO(archive.read(name)), allow_pickle=False) for name in names]
    except (zipfile.BadZipFile, KeyError, ValueError, OSError) as error:
        raise FormatError(f"{path} has lost its matrix ({error}). Export it again.") from None


def describer(signature: Signature, source: str) -> tvm.runtime.Module:
    report = tirx.Evaluate(tirx.call_packed(_DESCRIPTION, signature.to_json(), source))
    return tirx.build(tirx.PrimFunc([], report).with_attr("global_symbol", _DESCRIBE), "llvm")


def _link(binary: Binary, path: Path) -> None:
    library = binary.module
    if not library.implements_function("vm_load_executable"):  # a model has its describer
        library = describer(binary.signature, binary.source)
        library.import_module(binary.module)
    try:
        library.export_library(str(path))
    except (RuntimeError, ValueError, TypeError, OSError) as error:
        raise BuildError(f"Exporting needs a C++ compiler, such as g++, to link with: {error}") from error


def load_exported(path: Path) -> Binary:
    try:
        library = path.read_bytes()
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror}.") from None
    if _DESCRIBE.encode() not in library and b"__tvm_ffi_workspace_bytes" in library:
        raise FormatError(f"{path} is a standalone export. Open it with tvm_ffi.load_module.")
    if _DESCRIBE.encode() not in library or _length(library) > len(library):
        raise FormatError(f"{path} is not a whole kernel that tvm_dsm exported.")
    return _loaded(library, str(path))


def _loaded(library: bytes, name: str) -> Binary:
    """It is unloaded with the last of its functions."""
    threads.use_pool()
    # From a copy, as the dynamic loader would hand back an earlier file of the same name.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.so").write_bytes(library)
        try:
            with compiling_for(_architecture_in(library)):
                module = tvm_ffi.load_module(Path(folder, "kernel.so"), keep_module_alive=False)
        except (RuntimeError, ValueError) as error:
            if "load_from_bytes.cuda" in str(error) or "{cuda}" in str(error):
                raise DeviceError(f"{name} holds a GPU kernel, and loads only where there is a CUDA driver.") from None
            raise FormatError(f"{name} cannot be loaded: {error}") from None
        with Path(folder, "kernel.so").open("rb") as file:
            length = _length(library)
            kept = library[:length] if length < _MAPPED_BYTES else mmap.mmap(file.fileno(), length, prot=mmap.PROT_READ)
    description: list[str] = []
    with replaced(_DESCRIPTION, lambda *texts: description.extend(map(str, texts))):
        module.get_function(_DESCRIBE, query_imports=True)()
    return Binary(module, Signature.from_json(description[0]), description[1], kept)


def _length(library: bytes) -> int:
    """An ELF file ends with its section headers. The loader would crash on one that is cut short."""
    if not library.startswith(b"\x7fELF"):
        return len(library)
    start, size, count = struct.unpack_from("<Q10xHH", library.ljust(64), 40)
    return start + size * count


def _architecture_in(library: bytes) -> str:
    """An export that was made without a GPU holds source, which TVM compiles before we can ask for this."""
    _, found, rest = library.partition(b'"architecture": "')
    return rest[: rest.index(b'"')].decode() if found else HOPPER


def device_bytes(module: tvm.runtime.Module) -> bytes:
    """The CUDA module's serialised form. TVM packs it last, after its kind and its length."""
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
    return packed.partition(struct.pack("<Q", 4) + b"cuda")[2][8:]


def compiling_for(architecture: str | None) -> Any:
    return replaced(_COMPILE, lambda source, *_: bytearray(compile_cubin(str(source), architecture or HOPPER)))


@contextmanager
def replaced(name: str, function: Callable[..., Any]) -> Iterator[None]:
    with _global_functions:
        before = tvm_ffi.get_global_func(name, allow_missing=True)
        tvm_ffi.register_global_func(name, function, override=True)
        try:
            yield
        finally:
            if before is not None:
                tvm_ffi.register_global_func(name, before, override=True)
