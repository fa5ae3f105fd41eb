"""The steps of a program as one function, of each sparse step's hidden arguments and then the caller's arrays."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import tvm
from tvm import tirx
from tvm.target import Target

from tvm_dsm.codegen import host
from tvm_dsm.codegen.emit import Code, new_buffer, sequence
from tvm_dsm.codegen.launches import LAUNCH_PARAMS, named
from tvm_dsm.codegen.splicing import before_linking
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr
from tvm_dsm.runtime.binary import STARTS_EARLY
from tvm_dsm.runtime.signature import Param, Signature
from tvm_dsm.runtime.target import HOPPER, cores_of, gpu_architecture

from .codegen.dots import Dots
from .composite import Composite
from .composite_kernel import RECIPE
from .cpu.vector_runs import lower_vector_run_for_cpu
from .formats.plan import SparsePlan
from .functions import EXTENT_PREFIX, is_fixed
from .gpu.vector_runs import lower_vector_run_for_gpu
from .lowering import lower_plan
from .notation.complex_parts import REAL_TYPES
from .notation.product import ENTRIES
from .notation.program import Program, Statement
from .notation.steps import Step
from .notation.vector_runs import VectorRun, is_on_vectors, with_vector_runs
from .program_kernel import Steps

_WITH_RUNS = (HOPPER, None)
# TVM tells LLVM that two steps' views of one array are two arrays.
_FENCE = """
define linkonce_odr void @between_steps() alwaysinline {
  fence syncscope("singlethread") seq_cst
  ret void
}
"""


def link(
    program: Program, steps: Sequence[Step], lowered: Mapping[Step, SparsePlan | host.Program], target: Target
) -> host.Program:
    """`lowered` has a plan for each sparse step, and a function for each dense one that `has_own_kernel`.

    The first hidden arguments are the sparse operand's extents and its number of entries.
    """
    architecture, calls, sparse = gpu_architecture(target), [], []
    threads = (each.threads for each in lowered.values() if isinstance(each, SparsePlan))
    cores = None if architecture else max(1, cores_of(target), *threads)
    waiting: list[Step | VectorRun] = (
        with_vector_runs(program, steps, cores) if architecture in _WITH_RUNS else [*steps]
    )
    while waiting:
        if isinstance(step := waiting.pop(0), VectorRun):
            run = lower_vector_run_for_cpu(program, step, cores) if cores else lower_vector_run_for_gpu(program, step)
            calls.append((run, step.arrays))
        elif isinstance(own := lowered[step], host.Program):
            calls.append((own, step.arrays))
        elif step.product:
            dots = _dots_after(program, step, own, waiting)
            function = lower_plan(step.product, own, architecture, dots)
            calls.append((function, step.arrays + (dots.arrays if dots else ())))
            sparse.append((step.product, function.signature))
    recipe = Steps(sparse, len(sparse) < len(steps), any(is_fixed(program, step) for step in steps)).to_recipe()
    arrays = {name: program.param(name) for _, names in calls for name in names}
    params = [program.param(name) for name, _ in program.params]
    return _in_turn(calls, [*program.sizes, ENTRIES], params, arrays, target, recipe)


def has_own_kernel(program: Program, statement: Statement, architecture: str | None) -> bool:
    return architecture not in _WITH_RUNS or not is_on_vectors(program, statement)


def _dots_after(program: Program, step: Step, plan: SparsePlan, waiting: list[Step | VectorRun]) -> Dots | None:
    """It takes the next run from those that wait, if the product's own kernel can do it."""
    run, output = waiting[0] if waiting else None, step.arrays[-1]
    if not (isinstance(run, VectorRun) and step.product and step.product.reduction and step.product.row_indices):
        return None
    is_only_sums = run.statements == run.sums and not run.totals and program.shapes[output] == (run.extent,)
    return Dots(program, waiting.pop(0), output) if is_only_sums and plan.cluster == 1 else None  # type: ignore[arg-type]


def link_parts(
    composite: Composite, calls: Sequence[tuple[host.Program, Sequence[str]]], target: Target
) -> host.Program:
    """The sparse operands' values come after the hidden arguments, and are not in the signature."""
    bound = [Param(name, each.shape, each.dtype.name) for name, each in composite.operands.bound().items()]
    arrays = {each.name: each for each in composite.intermediates}
    linked = _in_turn(calls, [], [*bound, *composite.params], arrays, target, RECIPE)
    is_complex = composite.operands.dtype in REAL_TYPES
    params = tuple(replace(x, name=x.name.removesuffix("_pairs" * is_complex)) for x in composite.params)
    return replace(linked, signature=replace(linked.signature, params=params))


def _in_turn(
    calls: Sequence[tuple[host.Program, Sequence[str]]],
    numbers: Sequence[str],
    params: Sequence[Param],
    intermediates: Mapping[str, Param],
    target: Target,
    recipe: str,
) -> host.Program:
    """It takes the named `numbers`, each call's hidden arguments, and then `params`."""
    code, architecture, scratch = Code(), gpu_architecture(target), list[tuple[Param, Buffer]]()
    extent = functools.cache(lambda name: tvm.ir.Var(f"size{extent.cache_info().currsize}", "int64"))
    hidden, alignment = list(map(extent, numbers)), max(own.signature.alignment for own, _ in calls)

    def declared(param: Param) -> Buffer:
        shape = [extent(each) if isinstance(each, str) else cast("int64", each) for each in param.shape or ()]
        return new_buffer("array", shape, param.dtype, data_alignment=alignment)

    def temporary(param: Param) -> Buffer:
        scratch.append((param, declared(param)))
        return scratch[-1][1]

    arrays = {each.name: declared(each) for each in params}
    given = list(arrays.values())
    for own, names in calls:
        arrays |= {name: temporary(intermediates[name]) for name in dict.fromkeys(names) if name not in arrays}
        mine = [arrays[name] for name in names] + [temporary(_with_our_names(x)) for x in own.signature.scratch]
        func = before_linking(own, target)
        hidden += list(func.params)[: -len(mine)]
        body = sequence([*_views(list(func.params)[-len(mine) :], mine, hidden), func.body])
        if not architecture:
            fence = tirx.Evaluate(tirx.call_extern("void", "between_steps"))
            code.add(tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_FENCE), sequence([body, fence])))
        elif own.pipeline == host.PIPELINE:
            code.add(body)
        else:
            code.add(named(body, own.name, waits=STARTS_EARLY in own.func.attrs.get(LAUNCH_PARAMS, ())))
    allocations = [] if architecture else [tirx.AllocBuffer(each) for _, each in scratch]
    scratch *= bool(architecture)
    func = tirx.PrimFunc([*hidden, *given, *(each for _, each in scratch)], sequence([*allocations, code.body()]))
    starts_early = any(STARTS_EARLY in own.func.attrs.get(LAUNCH_PARAMS, ()) for own, _ in calls)
    signature = Signature(tuple(params), tuple(each for each, _ in scratch), architecture, alignment, recipe)
    return host.Program(func.with_attr(host.DEPENDENT_LAUNCH if starts_early else {}), host.PIPELINE, signature)


def _with_our_names(param: Param) -> Param:
    shape = (each.removeprefix(EXTENT_PREFIX) if isinstance(each, str) else each for each in param.shape or ())
    return replace(param, shape=tuple(shape))


def _views(params: Sequence[Buffer], arrays: Sequence[Buffer], known: Sequence[Expr]) -> list[tirx.Stmt]:
    pairs = (
        pair for param, array in zip(params, arrays, strict=True) for pair in zip(param.shape, array.shape, strict=True)
    )
    extents = {own: ours for own, ours in pairs if isinstance(own, tvm.ir.Var) and own not in set(known)}
    bound = [tirx.Bind(own, cast(str(own.ty.dtype), ours)) for own, ours in extents.items()]
    return [*bound, *(tirx.DeclBuffer(param, data=array.data) for param, array in zip(params, arrays, strict=True))]
