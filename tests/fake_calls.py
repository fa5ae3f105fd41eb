"""Calls each export in a JSON file with arrays at made-up addresses, through TVM or with tvm-ffi alone."""

import ctypes
import json
import os
import sys

import numpy as np
import tvm_ffi

WORKSPACE = 15 << 32


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint64), ("device", ctypes.c_int * 3), ("code", ctypes.c_uint8))


def on_gpu(address, shape, dtype):
    host = np.empty(shape, f"u{tvm_ffi.dtype(dtype).itemsize}").__dlpack__()
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    tensor = Tensor.from_address(pointer(host, b"dltensor"))
    tensor.data, tensor.device[0], tensor.code = address, 2, tvm_ffi.dtype(dtype).type_code
    return tvm_ffi.from_dlpack(host)


def alone(path, arrays):
    kernel = tvm_ffi.load_module(path + ".alone.so")
    kernel.run(*arrays, on_gpu(WORKSPACE, [kernel.workspace_bytes(*arrays)], "uint8"))


def through_tvm(path, arrays):
    import tvm_dsm

    kernel, constants, scratch, address = tvm_dsm.load(path), [], [], WORKSPACE
    for each in kernel._constants:
        if isinstance(each, np.ndarray):
            through_tvm.allocated += 1
            data = each.view(np.uint8).astype(np.int64)
            print("copy", through_tvm.allocated << 36, data @ np.arange(1, data.size + 1), flush=True)
            each = on_gpu(through_tvm.allocated << 36, each.shape, each.dtype.name)
        constants.append(each)
    for param in kernel._binary.signature.scratch:
        shape = [arrays[0].shape[0] if isinstance(extent, str) else extent for extent in param.shape]
        scratch.append(on_gpu(address, shape, param.dtype))
        address += (int(np.prod(shape)) * tvm_ffi.dtype(param.dtype).itemsize // 256 + 1) * 256
    kernel._binary.module["main"](*constants, *arrays, *scratch)


through_tvm.allocated = 0

if __name__ == "__main__":
    with open(sys.argv[2]) as file, tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 0x50):
        for path, sizes, specs in json.load(file):
            os.environ.update(sizes)
            globals()[sys.argv[1]](path, [on_gpu(*spec) for spec in specs])
    assert sys.argv[1] == "through_tvm" or not {"tvm", "tvm_dsm"} & set(sys.modules)
