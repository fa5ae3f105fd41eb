"""The parts of the runtime that are written in LLVM's own language, which TVM compiles in this process."""

import tempfile
from pathlib import Path

import tvm
import tvm_ffi


def load_llvm(name: str, more: str = "") -> tvm_ffi.Module:
    """A file of this folder, and any text that follows it."""
    # An empty module says which machine the code is for.
    empty = tvm.get_global_func("codegen.LLVMModuleCreate")("llvm", "native")
    with tempfile.NamedTemporaryFile("w", suffix=".ll") as file:
        print(empty.inspect_source("ll"), Path(__file__).with_name(name).read_text(), more, file=file, flush=True)
        return tvm_ffi.load_module(file.name)
