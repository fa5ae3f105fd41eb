"""Runs a program and its gradients on any edges. It is planned and compiled for the first graph of each density."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...errors import ArgumentError
from ...ir.expressions import numpy_dtype
from ...runtime import driver
from ...runtime.arguments import sized
from ...runtime.signature import Param, Shape
from ...runtime.target import parse_target
from ...sparse.codegen.function import Recipe
from ...sparse.formats.pattern import Pattern
from ...sparse.logical import module_of
from ...sparse.notation.gradients import Path, derived
from ...sparse.notation.parser import parse
from ...sparse.notation.product import DTYPES, ENTRIES, whole_shape
from ...sparse.notation.program import Program, Statement
from ...sparse.workload import Workload
from ...tuner.programs import ProgramUnit
from ...tuner.settings import Settings
from .edges import AXES, Edges, architecture_of, on_device, space_of

_compiled: dict[Any, "_Compiled"] = {}
_compiling = threading.Lock()


def run_on(edges: Edges, text: str, inputs: dict[str, tuple[str, torch.Tensor]], **shapes: Shape) -> torch.Tensor:
    """The statements have their reductions spelled out, the pattern as A, and their result last.

    Each input comes with the name of its first axis. `shapes` has those of the statements' left sides.
    """
    tensors = [each for _, each in inputs.values()]
    dtype = functools.reduce(torch.promote_types, {each.dtype for each in tensors})
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ArgumentError(f"The features must be one of {', '.join(DTYPES)}, not {name}.")
    given = []
    for own, (axis, each) in inputs.items():
        (rows, *rest), wanted = each.shape, edges.sizes[axis]
        if rows != wanted or each.device != edges.device:
            raise ArgumentError(f"Expected {wanted} rows on {edges.device}, not {rows} on {each.device}.")
        given.append((own, (axis, *rest)))
    source = text, name, tuple(given), tuple(shapes.items())
    return _apply(edges, source, (), *(each if each.dtype == dtype else each.to(dtype) for each in tensors))[0]


def _apply(*args: Any) -> tuple[Any, ...]:
    return (_Transformed if torch._C._are_functorch_transforms_active() else _Differentiated).apply(*args)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Any, ...]:
        _Transformed.setup_context(ctx, args, None)
        return _Transformed.forward(*args)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        wanted = tuple(i for i, is_needed in enumerate(ctx.needs_input_grad[3:]) if is_needed)
        found = iter(_apply(ctx.edges, ctx.source, (*ctx.path, wanted), *ctx.saved_tensors, *gradients))
        return tuple(next(found) if is_needed else None for is_needed in ctx.needs_input_grad)


class _Transformed(_Differentiated):
    """In the form that `torch.func` needs, for which PyTorch takes longer at each call than a minibatch's kernels."""

    @staticmethod
    def forward(edges: Edges, source: tuple[Any, ...], path: Path, *inputs: Any) -> tuple[Any, ...]:
        return tuple(_run(edges, source, path, inputs))

    @staticmethod
    def setup_context(ctx: Any, args: Sequence[Any], results: Any) -> None:
        ctx.edges, ctx.source, ctx.path, *inputs = args
        ctx.save_for_backward(*inputs)


@functools.cache
def _program(text: str, dtype: str, inputs: Any, others: Any, path: Path) -> Program:
    program = Program("A", dtype, "apart", (1, 1), {"A": AXES})
    for name, shape in (*inputs, *others):
        program.shapes[name] = whole_shape(shape, AXES)
        program.entry_axes |= {name: 0} if shape[0] == ENTRIES else {}
    program.statements = [Statement(*parse(each, is_ours=True)) for each in text.splitlines()]
    program.params = [*((name, "input") for name, _ in inputs), (others[-1][0], "output")]
    return derived(program, path)


@functools.cache
def _outputs(source: tuple[Any, ...], path: Path) -> list[Param]:
    program = _program(*source, path)
    return list(map(program.param, program.named("output")))


def _run(edges: Edges, source: tuple[Any, ...], path: Path, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    shapes = [sized(each, edges.sizes) for each in _outputs(source, path)]
    if not edges.count or any(not each.numel() for each in inputs):
        return [inputs[0].new_zeros(shape) for shape in shapes]
    key = source, path, edges.device, (edges.count // edges.shape[0]).bit_length() // 3
    with on_device(edges.device):
        if not (compiled := _compiled.get(key)):
            with _compiling:
                compiled = _compiled[key] = _compiled.get(key) or _Compiled(_program(*source, path), edges)
        outputs = [inputs[0].new_empty(shape) for shape in shapes]
        compiled(edges, inputs, outputs)
    return outputs


class _Compiled:
    def __init__(self, program: Program, edges: Edges) -> None:
        on_gpu, rows = edges.device.type != "cpu", edges.sorted_by(0)
        pattern = Pattern(edges.shape, (rows.own.cpu().numpy(), rows.other.cpu().numpy()))
        target = parse_target(f"cuda -arch={architecture_of(edges.device)}" if on_gpu else "llvm")
        workload = Workload(
            program.with_sparse_shape(edges.shape), pattern, np.ones(edges.count, numpy_dtype(program.dtype))
        )
        settings = Settings.of({"max_trials": 0})
        unit = ProgramUnit.of(module_of(workload), target, settings, lambda product: space_of(product, on_gpu))
        kernel = unit.tune(settings).build()
        self._binary, self._main, self._is_first = kernel._generic, kernel._generic.module["main"], on_gpu
        self._steps = [(product, Recipe.from_json(own.recipe)) for product, own in kernel._steps.sparse]

    def __call__(self, edges: Edges, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        signature, sizes, values = self._binary.signature, edges.sizes, edges.values(outputs[0].dtype)
        hidden = [x for step in self._steps for x in (*edges.hidden(*step), values)]
        scratch = [outputs[0].new_empty(sized(x, sizes), dtype=getattr(torch, x.dtype)) for x in signature.scratch]
        with driver.first_launch if self._is_first else contextlib.nullcontext():
            self._main(*sizes.values(), *hidden, *map(self._passed, inputs), *outputs, *scratch)
        self._is_first = False

    def _passed(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_neg() or not tensor.is_contiguous() or tensor.data_ptr() % self._binary.signature.alignment:
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        return tensor.detach() if tensor.requires_grad else tensor
