"""`tune` for a Relax module: its tasks, their shares of the budget, and one executable."""

import itertools
from collections.abc import Sequence
from dataclasses import fields, replace

import tvm
from tvm import relax
from tvm.target import Target

from ..runtime.binary import Binary, describer
from ..runtime.target import gpu_architecture
from ..tuner.jobs import Job
from ..tuner.neighbours import among_neighbours
from ..tuner.result import Combined, Result
from ..tuner.settings import Settings
from ..tuner.units import Unit, tune_all
from .callees import Callee, find_callees, with_kernels, with_opaque_chains
from .compiling import compiled, legalized
from .fusing import fuse_chains
from .interface import INITIAL_STATE
from .model import Model, signature_of
from .outputs import without_checks
from .pruned import sparse_where_faster
from .remainder import ModelResult, StockPart, stock_parts
from .rewriting import bindings_of, op_name


def tune_model(mod: tvm.IRModule, target: Target, settings: Settings) -> Result:
    signature = signature_of(mod["main"], gpu_architecture(target))
    mod, state = _without_state(mod) if signature.recipe else (mod, [])
    mod = sparse_where_faster(
        without_checks(mod) if signature.architecture else mod, target, replace(settings, max_trials=0)
    )
    mod, callees = find_callees(legalized(with_opaque_chains(fuse_chains(mod)), target), target, settings)
    jobs, weights, calls, names = list[Job](), list[float](), list[int](), list[str]()
    for number, callee in enumerate(callees, 1):
        own, count = callee.unit.jobs, len(callee.bindings)
        jobs += own
        calls += [count] * len(own)
        # Whatever their times, each range of rows is as likely to be the one that is used.
        weights += [count * own[len(own) // 2].estimate_us() / len(own)] * len(own)
        names += [f"{number}. {count} x {callee.name}. {each}".strip() for each in callee.unit.names()]
    results = among_neighbours(jobs, tune_all(jobs, weights, settings), _order(mod, callees), settings)
    tasks = iter(results)
    by_callee = [list(itertools.islice(tasks, len(callee.unit.jobs))) for callee in callees]

    def build() -> Model:
        executable = compiled(with_kernels(mod, callees, by_callee), target)
        executable.mod.import_module(describer(signature, ""))
        return Model(Binary(executable.mod, signature, ""), [each.numpy() for each in state])

    def stock() -> list[StockPart]:
        middle = [(callee.bindings, own[len(own) // 2]) for callee, own in zip(callees, by_callee, strict=True)]
        reasons = {each.var: task.fallback_reason for bindings, task in middle for each in bindings}
        return stock_parts(mod, target, reasons, sum(len(bindings) * (task.time_us or 0) for bindings, task in middle))

    is_fixed = len(jobs) == len(callees)
    whole = Combined.of(dict(zip(names, results, strict=True)), target, build, calls if is_fixed else None)
    return ModelResult(**{each.name: getattr(whole, each.name) for each in fields(whole)}, _stock=stock)


def _order(mod: tvm.IRModule, callees: Sequence[Callee]) -> list[int | None]:
    """The job of each call in turn, or None for other kernels."""
    orders, first = dict[relax.Var, list[int | None]](), 0
    for callee in callees:
        own = callee.unit.order() if isinstance(callee.unit, Unit) else [None]
        orders |= {each.var: [None if i is None else first + i for i in own] for each in callee.bindings}
        first += len(callee.unit.jobs)
    calls = (each for each in bindings_of(mod) if each.var in orders or op_name(each.value).startswith("call_tir"))
    return [job for call in calls for job in orders.get(call.var, [None])]


def _without_state(mod: tvm.IRModule) -> tuple[tvm.IRModule, list[tvm.runtime.Tensor]]:
    """An imported module's first state, which the executable would otherwise hold for good."""
    if INITIAL_STATE not in mod:
        return mod, []
    first = relax.transform.CanonicalizeBindings()(tvm.IRModule({INITIAL_STATE: mod[INITIAL_STATE]}))[INITIAL_STATE]
    values = {each.var: each.value for block in first.body.blocks for each in block.bindings}
    constants = [values.get(each, each) for each in values.get(first.body.body, first.body.body).fields]
    rest = mod.clone()
    del rest[INITIAL_STATE]
    return rest, [each.value for each in constants]
