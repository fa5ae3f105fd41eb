"""Runs a GPU schedule's loops on one CPU thread."""

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..ir.loops import entry, private_copy
from . import marks


def as_serial(mod: tvm.IRModule) -> tvm.IRModule:
    """The scheduled module with every binding made serial, so that it builds for llvm.

    Its result checks the tiling, though not the exchanges between CTAs.
    """

    def unbind(loop: tirx.For) -> tirx.For:
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    def unmark(block: s_tir.SBlock) -> s_tir.SBlock:
        kept = {key: value for key, value in block.annotations.items() if not key.startswith(marks.PREFIX)}
        parts = (block.body, block.init, block.alloc_buffers, block.match_buffers)
        return s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, *parts, kept)

    func = entry(private_copy(mod))
    body = tvm_ffi.structural_map(func.body, [(tirx.For, unbind), (s_tir.SBlock, unmark)])
    return tvm.IRModule({"main": func.with_body(body)})
