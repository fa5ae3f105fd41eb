"""Runs TVM's code generator on a Program."""

import functools

import tvm
from tvm import tirx
from tvm.target import Target

from ..errors import BuildError, Error
from ..ir.loops import entry
from ..runtime.binary import Binary, compiling_for
from ..runtime.nvrtc import compile_cubin
from .host import Program
from .launches import with_named_kernels

_NAME, _SUFFIX = "tvm_dsm.name", "tvm_dsm.suffix"


def generate(program: Program, target: Target, name: str = "main", suffix: str = "") -> Binary:
    """Needs no GPU. CUDA is compiled all the same, so that an error shows now.

    Functions that are linked into one library each need a `suffix` for the names of their kernels.
    """
    architecture, func = program.signature.architecture, program.func.with_attr("global_symbol", name)
    func = func.with_attr({_NAME: program.name, _SUFFIX: suffix})
    try:
        with compiling_for(architecture), target:
            pipeline = _naming_kernels(program.pipeline) if architecture else program.pipeline
            module = tirx.build(tvm.IRModule({name: func}), target, pipeline)
    except Error:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        raise BuildError(f"TVM could not generate code for the function: {error}") from error
    if architecture is None or not module.imports:
        return Binary(module, program.signature, module.inspect_source("ll"))
    source = module.imports[0].inspect_source()
    compile_cubin(source, architecture)
    return Binary(module, program.signature, source)


@functools.cache
def _naming_kernels(base: str) -> str:
    def pipeline() -> tuple:
        lower, *finalize = tirx.get_tir_pipeline(base)

        def run(mod: tvm.IRModule) -> tvm.IRModule:
            attrs = entry(mod).attrs
            return with_named_kernels(lower(mod), str(attrs[_NAME]), str(attrs[_SUFFIX]))

        return run, *finalize

    tirx.register_tir_pipeline(name := f"{base}.named", pipeline)
    return name
