"""Runs TVM's code generator on a Program."""

import tvm
from tvm import tirx
from tvm.target import Target

from ..errors import BuildError, Error
from ..runtime.binary import Binary, compiling_for
from ..runtime.nvrtc import compile_cubin
from .host import Program


def generate(program: Program, target: Target, name: str = "main") -> Binary:
    """Needs no GPU. CUDA is compiled all the same, so that an error shows now."""
    architecture, func = program.signature.architecture, program.func.with_attr("global_symbol", name)
    try:
        with compiling_for(architecture), target:
            module = tirx.build(tvm.IRModule({name: func}), target, program.pipeline)
    except Error:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        raise BuildError(f"TVM could not generate code for the function: {error}") from error
    if architecture is None or not module.imports:
        return Binary(module, program.signature, module.inspect_source("ll"))
    source = module.imports[0].inspect_source()
    compile_cubin(source, architecture)
    return Binary(module, program.signature, source)
