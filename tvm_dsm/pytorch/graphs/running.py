"""Runs a program and its gradients on any edges. It is planned and compiled for the first graph of each density."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...errors import ArgumentError, DeviceError
from ...ir.expressions import numpy_dtype
from ...runtime import driver
from ...runtime.arguments import sized
from ...runtime.signature import Param, Shape
from ...runtime.target import HOPPER, parse_target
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
from .edges import AXES, Edges, space_of

_compiled: dict[Any, "_Compiled"] = {}
_compiling = threading.Lock()


def run_on(edges: Edges, text: str, inputs: dict[str, tuple[str, torch.Tensor]], **shapes: Shape) -> torch.Tensor:
    """The statements have their reductions spelled out, the pattern as A, and their result last.

    Each input comes with the name of its first axis. `shapes` has those of the statements' left sides.
    """
    dtype = functools.reduce(torch.promote_types, (each.dtype for _, each in inputs.values()))
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ArgumentError(f"The features must be one of {', '.join(DTYPES)}, not {name}.")
    sizes = edges.sizes
    for axis, each in inputs.values():
        if len(each) != sizes[axis] or each.device != edges.device:
            raise ArgumentError(f"Expected {sizes[axis]} rows on {edges.device}, not {len(each)} on {each.device}.")
    given = tuple((own, (axis, *each.shape[1:])) for own, (axis, each) in inputs.items())
    source = text, name, given, tuple(shapes.items())
    return _Differentiated.apply(
        edges, source, (), *(each if each.dtype == dtype else each.to(dtype) for _, each in inputs.values())
    )[0]


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(edges: Edges, source: tuple[Any, ...], path: Path, *inputs: Any) -> tuple[Any, ...]:
        return tuple(_run(edges, source, path, inputs))

    @staticmethod
    def setup_context(ctx: Any, args: Sequence[Any], results: Any) -> None:
        ctx.edges, ctx.source, ctx.path, *inputs = args
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        wanted = tuple(i for i, is_needed in enumerate(ctx.needs_input_grad[3:]) if is_needed)
        found = iter(_Differentiated.apply(ctx.edges, ctx.source, (*ctx.path, wanted), *ctx.saved_tensors, *gradients))
        return tuple(next(found) if is_needed else None for is_needed in ctx.needs_input_grad)


# PyTorch would work this out at every call, which takes longer than a minibatch's kernels.
_Differentiated.forward.__signature__ = inspect.signature(_Differentiated.forward)  # type: ignore[attr-defined]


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
    with torch.cuda.device_of(inputs[0]):
        with _compiling:
            compiled = _compiled[key] = _compiled.get(key) or _Compiled(_program(*source, path), edges)
        outputs = [inputs[0].new_empty(shape) for shape in shapes]
        compiled(edges, inputs, outputs)
    return outputs


class _Compiled:
    def __init__(self, program: Program, edges: Edges) -> None:
        on_gpu, pattern = edges.device.type != "cpu", Pattern(edges.shape, tuple(x.cpu().numpy() for x in edges.ends))
        target = parse_target(f"cuda -arch={_architecture(edges.device)}" if on_gpu else "llvm")
        workload = Workload(
            program.with_sparse_shape(edges.shape), pattern, np.ones(edges.count, numpy_dtype(program.dtype))
        )
        settings = Settings.of({"max_trials": 0})
        unit = ProgramUnit.of(module_of(workload), target, settings, lambda product: space_of(product, on_gpu))
        kernel = unit.tune(settings).build()
        self._binary, self._main, self._is_first = kernel._generic, kernel._generic.module["main"], on_gpu
        self._steps = [(product, Recipe.from_json(own.recipe)) for product, own in kernel._steps.sparse]

    def __call__(self, edges: Edges, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        signature, sizes, values = self._binary.signature, edges.sizes, outputs[0].new_empty(edges.count + 1)
        hidden = [x for step in self._steps for x in (*edges.hidden(*step), values)]  # no step reads its values
        dense = (each.detach().resolve_neg().contiguous() for each in inputs)
        aligned = [each.clone() if each.data_ptr() % signature.alignment else each for each in dense]
        scratch = [outputs[0].new_empty(sized(x, sizes), dtype=getattr(torch, x.dtype)) for x in signature.scratch]
        with driver.first_launch if self._is_first else contextlib.nullcontext():
            self._main(*sizes.values(), *hidden, *aligned, *outputs, *scratch)
        self._is_first = False


def _architecture(device: torch.device) -> str:
    version = driver.compute_version(device.index) if device.type == "cuda" else None
    if not version or version < (8, 0):
        raise DeviceError(f"Sparse kernels run on a CPU, or on a GPU from sm_80 on, and not on {device}.")
    return HOPPER if version == (9, 0) else f"sm_{version[0]}{version[1]}"
