"""One kernel for a sparse chain, from each product's own row tiles."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx
from tvm.script import tirx as T
from tvm.target import Target

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import Code, equal, new_buffer, tiles_of
from tvm_dsm.codegen.host import DEPENDENT_LAUNCH, VECTOR_PIPELINE, Program
from tvm_dsm.errors import OptionError
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import params_in_words
from tvm_dsm.report.figures import text
from tvm_dsm.runtime.binary import Binary
from tvm_dsm.runtime.kernel import Kernel
from tvm_dsm.runtime.signature import Signature
from tvm_dsm.runtime.target import gpu_architecture

from ..codegen.function import Function
from ..codegen.row_tiles import ALONE, RowTile
from ..cpu.lowering import copied, strips_of
from ..formats.arrays import Packed
from ..formats.plan import parts
from ..gpu.lowering import strip_of
from ..kernel import constants, packed_for
from ..workload import Workload
from .chain import SparseChain, StripPlan, is_sparse_chain, read_strip_plan

_SERIAL = tirx.ForKind.SERIAL


class SparseChainLowering:
    needs_rule: str | None = "A sparse chain needs tvm_dsm.meta_schedule_rules.SparseFormats()"

    def owns(self, func: tirx.PrimFunc) -> bool:
        return is_sparse_chain(func)

    def in_words(self, func: tirx.PrimFunc) -> str:
        chain = SparseChain.of(func)
        return f"{chain.up.text}; {chain.down.text} of {params_in_words(func)}"

    def check(self, func: tirx.PrimFunc, architecture: str | None) -> None:
        SparseChain.of(func).check(read_strip_plan(func), architecture)

    def lower(self, func: tirx.PrimFunc, target: Target) -> Program:
        """It takes each product's hidden arguments, and then the caller's arrays."""
        chain, plan, architecture = SparseChain.of(func), read_strip_plan(func), gpu_architecture(target)
        chain.check(plan, architecture)
        host, names = Code(), ((chain.up, chain.up.output.name), (chain.down, chain.hidden))
        functions = [Function(product, plan.loops, architecture, host, held) for product, held in names]
        (_run_on_gpu if architecture else _run_on_cpu)(chain, plan, functions)
        own = [each.program({}).signature for each in functions]
        params = [*(x for each in functions for x in each.hidden), *(x for each in functions for x in each.buffers)]
        attrs = {"global_symbol": "main", **(DEPENDENT_LAUNCH if architecture else {})}
        recipe = json.dumps([each.to_json() for each in own])
        signature = replace(own[1], params=own[0].params + own[1].params, recipe=recipe)
        return Program(tirx.PrimFunc(params, host.body()).with_attr(attrs), VECTOR_PIPELINE, signature, "spmm spmm")

    def identity(self, func: tirx.PrimFunc) -> str:
        return repr((SparseChain.of(func).to_json(), read_strip_plan(func)))

    def kernel(self, built: Binary, mod: tvm.IRModule) -> Kernel:
        raise OptionError("A sparse chain is built with the rest of its program. Use tune(mod, target).build().")

    def sections(self, mod: tvm.IRModule, plan: Any, traffic: Any) -> Iterator[str]:
        yield text("p", f"The plan is {plan}. It reads {traffic}.")


def packed_steps(signature: Signature, workloads: Sequence[Workload]) -> Iterator[tuple[list[Any], Packed]]:
    """For each product, its hidden arguments and its packed matrix."""
    for own, workload in zip(map(Signature.from_json, json.loads(signature.recipe)), workloads, strict=True):
        packed = packed_for(own, workload.product, workload.pattern)
        yield constants(own, workload.pattern, packed, packed.values(workload.stored)), packed


def _run_on_cpu(chain: SparseChain, plan: StripPlan, functions: Sequence[Function]) -> None:
    code, threads, (part,) = functions[0].host, plan.loops.threads, parts(plan.loops, on_gpu=False)
    with code.loop_of(tirx.ForKind.PARALLEL, "thread", threads) as thread:
        code.add(tirx.AllocBuffer(held := new_buffer("held", [chain.up.row_count * plan.width], chain.up.dtype)))
        for strip in strips_of(functions[0]):
            with code.when(equal(strip.first // plan.width % threads, thread)), copied(functions[0], strip):
                for function in functions:
                    function.hold(held, strip.first, plan.width)
                    with code.loop_of(_SERIAL, "tile", function.number("0.tiles")) as tile:
                        (work := RowTile(function, code, part, 0, tile, strip)).reduce(ALONE)
                        work.finish()


def _run_on_gpu(chain: SparseChain, plan: StripPlan, functions: Sequence[Function]) -> None:
    loops, (part,) = plan.loops, parts(plan.loops, on_gpu=True)
    cta = Cta({"all": cast("int32", tiles_of(chain.up.width, plan.width))}, {}, loops.threads)
    held, at_once = cta.take_all(chain.up.row_count * plan.width, chain.up.dtype), loops.threads // loops.lanes
    cta.release_next_launch()
    cta.wait_for_previous_launch()
    strip = strip_of(loops, first := cta.in_grid["all"] * plan.width, cta.thread, 0)
    for function in functions:
        function.after_wait, own = cta.zero_after_wait(), cta.thread // loops.lanes
        function.hold(held, first, plan.width)
        with cta.loop_of(_SERIAL, "turn", tiles_of(function.number("0.tiles") - own, at_once)) as turn:
            (work := RowTile(function, cta, part, 0, cta.let("tile", turn * at_once + own), strip)).reduce(ALONE)
            work.finish(functools.partial(function.store_vector, cta))
        if function is functions[0]:
            cta.do(T.cuda.cta_sync())
    functions[0].host.add(cta.finish(1))
