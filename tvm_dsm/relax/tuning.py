"""`tune` for a Relax module: its tasks, their shares of the budget, and one executable."""

import itertools
from dataclasses import replace

import tvm
from tvm import relax, tirx
from tvm.relax.backend import cpu_generic, cuda
from tvm.target import Target

from ..codegen.stock import has_threads, stock_schedule, with_plain_names
from ..errors import BuildError, Error
from ..ir.loops import entry
from ..runtime.binary import Binary, compiling_for, describer
from ..runtime.target import gpu_architecture
from ..tuner.jobs import Job
from ..tuner.result import Combined, Result
from ..tuner.settings import Settings
from ..tuner.units import tune_all
from .callees import find_callees, with_kernels
from .fusing import fuse_chains
from .model import Model, signature_of
from .pruned import sparse_where_faster


def tune_model(mod: tvm.IRModule, target: Target, settings: Settings) -> Result:
    fused = fuse_chains(sparse_where_faster(mod, target, replace(settings, max_trials=0)))
    fused, callees = find_callees(fused, target, settings)
    jobs, weights, calls, names = list[Job](), list[float](), list[int](), list[str]()
    for number, callee in enumerate(callees, 1):
        own, count = callee.unit.jobs, len(callee.bindings)
        jobs += own
        calls += [count] * len(own)
        # Whatever their times, each range of rows is as likely to be the one that is used.
        weights += [count * own[len(own) // 2].estimate_us() / len(own)] * len(own)
        names += [f"{number}. {count} x {callee.name}. {each}".strip() for each in callee.unit.ranges()]
    results = tune_all(jobs, weights, settings)

    def build() -> Model:
        tasks = iter(results)
        by_callee = [list(itertools.islice(tasks, len(callee.unit.jobs))) for callee in callees]
        executable = _compiled(with_kernels(fused, callees, by_callee), target)
        signature = signature_of(mod["main"], gpu_architecture(target))
        executable.mod.import_module(describer(signature, ""))
        return Model(Binary(executable.mod, signature, ""))

    is_fixed = len(jobs) == len(callees)
    return Combined.of(dict(zip(names, results, strict=True)), target, build, calls if is_fixed else None)


def _compiled(mod: tvm.IRModule, target: Target) -> relax.VMExecutable:
    """TVM's own pipeline for the target, with our choice of stock schedules, and CUDA graphs on a GPU."""
    passes, architecture = relax.transform, gpu_architecture(target)
    fusion = [passes.LegalizeOps(), passes.AnnotateTIROpPattern(), passes.FoldConstant(), passes.FuseOps()]
    stock = cuda.pipeline if architecture else cpu_generic.pipeline
    dispatch = stock.library_dispatch_passes(target)
    lowering = stock.dataflow_lower_passes(target) + stock.finalize_passes(target)
    try:
        with target, tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": bool(architecture)}):
            mod = tvm.transform.Sequential([*dispatch, *fusion, passes.FuseTIR(), passes.DeadCodeElimination()])(mod)
            for var, func in list(mod.functions.items()):
                if isinstance(func, tirx.PrimFunc) and not func.attrs.get("tirx.is_scheduled"):
                    mod[var] = _scheduled(func, target)
            with compiling_for(architecture):
                return relax.build(mod, target, relax_pipeline=tvm.transform.Sequential(lowering))
    except Error:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        raise BuildError(f"TVM could not compile the model: {error}") from error


def _scheduled(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    mod = stock_schedule(tvm.IRModule({"main": func}), target).mod
    if gpu_architecture(target) and not has_threads(entry(mod)):
        mod = tvm.s_tir.transform.DefaultGPUSchedule()(mod)
    return with_plain_names(entry(mod)).with_attr("tirx.is_scheduled", True)
