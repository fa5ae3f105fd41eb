"""Runs a GPU schedule's loops on one CPU thread."""

import tvm
import tvm_ffi
from tvm import tirx

from .nest import entry, private_copy


def as_serial(mod: tvm.IRModule) -> tvm.IRModule:
    """The scheduled module with every binding made serial, so that it builds for llvm.

    Its result checks the tiling, though not the exchanges between CTAs.
    """

    def unbind(loop: tirx.For) -> tirx.For:
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    func = entry(private_copy(mod))
    return tvm.IRModule({"main": func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, unbind)))})
