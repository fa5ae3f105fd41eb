"""Runs one lowered function inside another, as a stock schedule between our kernels."""

from collections.abc import Sequence

import tvm
from tvm import tirx
from tvm.target import Target

from ..ir.definitions import size_of
from ..ir.expressions import dtype_of
from ..ir.loops import Buffer, entry
from .emit import sequence
from .host import Host, Program
from .launches import named
from .stock import lower_stock

_LAST_PASSES = [
    f"tirx.{name}" for name in ("SplitHostDevice", "MakePackedAPI", "FP8StorageLegalize", "BF16StorageLegalize")
]


def before_linking(program: Program, target: Target) -> tirx.PrimFunc:
    """Lowered as far as our own statements are, so that its body can stand among them."""
    with target, tvm.transform.PassContext(disabled_pass=_LAST_PASSES):
        mod = tirx.transform.BindTarget(target)(tvm.IRModule({"main": program.func}))
        return entry(tirx.get_tir_pipeline(program.pipeline)[0](mod))


def launch_stock(host: Host, func: tirx.PrimFunc, arrays: Sequence[Buffer], target: Target) -> None:
    """Its kernels are ordinary launches: they know nothing of dependent launch, and may load before any wait."""
    lowered = before_linking(program := lower_stock(func, target), target)
    params = list(lowered.params)
    scratch = [host.scratch(str(each.name), size_of(each), dtype_of(each)) for each in params[len(arrays) :]]
    views = [tirx.DeclBuffer(param, data=array.data) for param, array in zip(params, [*arrays, *scratch], strict=True)]
    host.code.add(named(sequence([*views, lowered.body]), program.name, waits=False))
    host.has_waited = True
