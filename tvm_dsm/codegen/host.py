"""The function that the caller sees: its arrays, its hidden scratch, and its launches."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ..errors import ResourceError
from ..ir.expressions import cast, dtype_of
from ..ir.graph import MAX_ELEMENTS, Graph, shape_of
from ..ir.loops import Buffer, Expr, contains
from ..ir.operands import Matrix
from ..runtime.binary import COOPERATES, STARTS_EARLY
from ..runtime.signature import Param, Shape, Signature
from ..runtime.target import HOPPER
from .cta import Cta
from .emit import Code, new_buffer

_LAUNCH = "tirx.kernel_launch_params"
DEPENDENT_LAUNCH = {_LAUNCH: [STARTS_EARLY]}

_ALIGNMENT = 16  # bytes, for TMA and vector stores
_SWIZZLE_MODES = {32: 1, 64: 2, 128: 3}
_PROMOTE_TO_128_BYTES = 2


@dataclass(frozen=True)
class Program:
    """A function that is ready for one of TVM's lowering pipelines."""

    func: tirx.PrimFunc
    pipeline: str
    signature: Signature


class Host:
    def __init__(self, graph: Graph, shapes: Sequence[Shape] | None = None) -> None:
        """`shapes` replace those of the parameters, and may name extents that are known only at the call."""
        self.code = Code()
        self.cooperates = False
        """Whether the driver must run all CTAs of a launch at once. TVM applies it to each launch of a function."""
        self.originals = graph.params
        """The buffers that stand for the parameters in the function that is being lowered."""
        self._params = [
            Param(str(param.name), shape, dtype_of(param), "output" if contains(graph.outputs, param) else "input")
            for param, shape in zip(graph.params, shapes or map(shape_of, graph.params), strict=True)
        ]
        self._scratch: list[Param] = []
        self._buffers: list[Buffer] = []
        self._extents: dict[str, Expr] = {}
        self.arrays: list[Buffer] = []
        """A flat view of each parameter, and then of each scratch array."""
        for param in self._params:
            self._declare(param.shape or (), param.dtype)

    def elements(self, shape: Shape) -> Expr:
        return math.prod(map(self._extent, shape))

    def array_of(self, original: Buffer) -> Buffer:
        return next(array for array, param in zip(self.arrays, self.originals, strict=False) if param.same_as(original))

    def scratch(self, name: str, elements: int, dtype: str) -> int:
        if elements > MAX_ELEMENTS:
            raise ResourceError(f"The plan needs {elements} elements for its {name}, and the limit is 2**31 - 1.")
        self._scratch.append(Param(name, (elements,), dtype))
        self._declare((elements,), dtype)
        return len(self.arrays) - 1

    def tensor_map(self, matrix: Matrix, box: Sequence[int], transposed: bool) -> Expr:
        return tensor_map(self.code, self.arrays[matrix.buffer], matrix, box, transposed)

    @contextmanager
    def launch(self, grid: dict[str, Expr], cluster: dict[str, int], threads: int, per_sm: int = 1) -> Iterator[Cta]:
        """One kernel. Both dicts give named axes, the fastest last; `grid` counts clusters."""
        cta = Cta(grid, cluster, threads)
        yield cta
        self.code.add(cta.finish(per_sm))

    def program(self, *, starts_early: bool = True) -> Program:
        flags = [STARTS_EARLY] * starts_early + [COOPERATES] * self.cooperates
        attrs = {"global_symbol": "main", **({_LAUNCH: flags} if flags else {})}
        func = tirx.PrimFunc(self._buffers, self.code.body()).with_attr(attrs)
        return Program(func, PIPELINE, Signature(tuple(self._params), tuple(self._scratch), HOPPER, _ALIGNMENT))

    def _extent(self, extent: int | str) -> Expr:
        if isinstance(extent, int):
            return extent
        return self._extents.setdefault(extent, tvm.ir.Var(f"extent{len(self._extents)}", "int64"))

    def _declare(self, shape: Shape, dtype: str) -> None:
        name = f"array{len(self.arrays)}"  # never the user's name, which need not be an identifier
        buffer = new_buffer(name, list(map(self._extent, shape)), dtype, data_alignment=_ALIGNMENT)
        flat = new_buffer(f"{name}_flat", [self.elements(shape)], dtype, data_alignment=_ALIGNMENT)
        self.code.add(tirx.DeclBuffer(flat, data=buffer.data))
        self._buffers.append(buffer)
        self.arrays.append(flat)


def tensor_map(code: Code, array: Buffer, matrix: Matrix, box: Sequence[int], transposed: bool) -> Expr:
    """A TMA descriptor. `box` is innermost first; what it covers outside the matrix reads as zero."""
    extents = (matrix.live_rows, matrix.cols) if transposed else (matrix.cols, matrix.live_rows)
    stride = cast("int64", 2 * (matrix.col_stride if transposed else matrix.row_stride))
    descriptor = code.let("map", T.tvm_stack_alloca("tensormap", 1))
    start = tirx.handle_add_byte_offset(array.data, 2 * cast("int64", matrix.start))
    encode = tirx.call_packed(
        "runtime.cuTensorMapEncodeTiled",
        *(descriptor, dtype_of(array), 2, start, *extents, stride, *box, 1, 1),
        *(0, _SWIZZLE_MODES[2 * box[0]], _PROMOTE_TO_128_BYTES, 0),
    )
    code.do(encode)
    return descriptor


def register_pipeline(name: str, first_passes: Callable[[], list[Any]]) -> str:
    """These passes, and then TIRx's own last ones: our statements are already at their level."""

    def pipeline() -> tuple:
        _, finalize_host, finalize_device = tirx.get_tir_pipeline("tirx")
        passes = [
            *first_passes(),
            tirx.transform.AnnotateEntryFunc(),
            tirx.transform.SplitHostDevice(),
            tirx.transform.MakePackedAPI(),
            tirx.transform.BF16StorageLegalize(),  # for the host, where LLVM has no such type
        ]
        return tvm.transform.Sequential(passes), finalize_host, finalize_device

    tirx.register_tir_pipeline(name, pipeline)
    return name


# NVRTC does the unrolling.
PIPELINE = register_pipeline("tvm_dsm", lambda: [tirx.transform.StmtSimplify(), tirx.transform.FlattenBuffer()])


def _vector_passes() -> list[Any]:
    return [
        tirx.transform.FlattenBuffer(),
        tirx.transform.BF16ComputeLegalize(),
        tirx.transform.VectorizeLoop(True),
        *([] if tvm.target.Target.current().kind.name == "cuda" else [tirx.transform.UnrollLoop()]),
        tirx.transform.StmtSimplify(),
    ]


VECTOR_PIPELINE = register_pipeline("tvm_dsm.vectors", _vector_passes)
"""For code with vectorised loops, on either device."""
