"""The generated part of a launcher: C tables of a kernel's launches, constants and parameters."""

import io
import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import tvm_ffi

from ...errors import BuildError
from ..binary import COOPERATES, STARTS_EARLY
from ..signature import Param, Signature

FORMAT = 1

_AXES = [f"{kind}Idx.{axis}" for kind in ("block", "thread", "clusterCta") for axis in "xyz"]
_SIZES = [*_AXES, "tirx.use_dyn_shared_memory"]
_FLAGS = (STARTS_EARLY, COOPERATES)
_FLOAT, _TENSOR_MAP = 2, 1  # DLPack's code of a type, and TVM's tag of a parameter


@dataclass(frozen=True)
class Launch:
    """The fields of a `Kernel` in launcher.c."""

    name: str
    params: str
    sizes: str
    flags: tuple[bool, ...]


def launches_in(device_module: bytes) -> list[Launch]:
    """From TVM's serialised CUDA module: its format, and each kernel's name, types, sizes and tags."""
    stream = io.BytesIO(device_module)

    def read(layout: str) -> tuple:
        return struct.unpack("<" + layout, stream.read(struct.calcsize("<" + layout)))

    def text() -> str:
        return stream.read(*read("Q")).decode()

    def each() -> range:
        return range(*read("Q"))

    text()
    launches = []
    for _ in each():
        name, _ = text(), text()
        types, sizes, tags = [read("BBH") for _ in each()], [text() for _ in each()], [read("i") for _ in each()]
        if unknown := set(sizes) - {*_SIZES, *_FLAGS}:
            raise BuildError(f"A standalone export cannot launch with {min(unknown)}. Use a plain one.")
        letters = [_letter(code, bits, tags[i : i + 1] == [(_TENSOR_MAP,)]) for i, (code, bits, _) in enumerate(types)]
        places = [str(_SIZES.index(size)) for size in sizes if size not in _FLAGS]
        launches.append(Launch(name, "".join(letters), "".join(places), tuple(flag in sizes for flag in _FLAGS)))
    return sorted(launches, key=lambda launch: launch.name)


def tables(signature: Signature, launches: Sequence[Launch], constants: Sequence[Any]) -> str:
    """The cubin and the constant arrays are read from files in the compiler's folder."""
    params, everything = signature.params, (*signature.params, *signature.scratch)
    extents = sorted({extent for param in params for extent in param.shape or () if isinstance(extent, str)})
    about = {"format": FORMAT, "architecture": signature.architecture, "params": list(map(asdict, params))}
    definitions = {
        "KERNELS": len(launches),
        "CONSTANTS": len(constants),
        "PARAMS": len(params),
        "SCRATCH": len(signature.scratch),
        "EXTENTS": len(extents),
        "MOST_RANK": 1 + max(len(param.shape or ()) for param in everything),
        "ALIGNMENT": signature.alignment,
        "ARCHITECTURE": _text(str(signature.architecture)),
        "NAMES": _text(", ".join(param.name for param in params)),
        "DESCRIPTION": _text(json.dumps(about)),
    }
    files = ["cubin", *(f"constant{i}" for i, each in enumerate(constants) if isinstance(each, np.ndarray))]
    kernels = (_braces([*map(_text, (k.name, k.params, k.sizes)), *map(int, k.flags)]) for k in launches)
    lines = [
        *(f"#define {name} {value}" for name, value in definitions.items()),
        *map(_embedded, files),
        f"static const Kernel kernels[] = {_braces(kernels)};",
        f"static const Constant constants[] = {_braces([*map(_constant, range(len(constants)), constants), '{0}'])};",
        f"static const Param params[] = {_braces(_param(param, extents) for param in everything)};",
    ]
    return "\n".join(lines) + "\n"


def _letter(code: int, bits: int, is_map: bool) -> str:
    if bits == 64:
        return "m" if is_map else "w"
    if bits != 32:
        raise BuildError(f"A standalone export cannot pass a number of {bits} bits. Use a plain one.")
    return "f" if code == _FLOAT else "i"


def _embedded(name: str) -> str:
    assembly = f'.pushsection .rodata\n.balign 64\n{name}: .incbin "{name}"\n.popsection'
    return f'__asm__({_text(assembly)});\nextern const char {name}[] __attribute__((visibility("hidden")));'


def _constant(position: int, value: Any) -> str:
    if isinstance(value, np.ndarray):
        return _braces([f"constant{position}", value.size, _dtype(value.dtype.name)])
    return _braces([0, int(value)])


def _param(param: Param, extents: list[str]) -> str:
    if param.shape is None:
        return _braces([_text(param.name), 0, -1])
    if unknown := [extent for extent in param.shape if isinstance(extent, str) and extent not in extents]:
        raise BuildError(f"A standalone export needs an array that gives the extent {unknown[0]}. Use a plain one.")
    shape = [-1 - extents.index(extent) if isinstance(extent, str) else extent for extent in param.shape]
    expected = f"a {param.dtype} array of the shape {param.shape}"
    fields = [len(shape), "(const int64_t[])" + _braces([*shape, 0]), _dtype(param.dtype), int(param.role != "input")]
    return _braces([_text(param.name), _text(expected), *fields])


def _dtype(name: str) -> str:
    dtype = tvm_ffi.dtype(name)
    return _braces([int(dtype.type_code), dtype.bits, dtype.lanes])


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _text(text: str) -> str:
    """A C string in which every byte but a letter or a digit is escaped."""
    return '"' + "".join(chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in text.encode()) + '"'
