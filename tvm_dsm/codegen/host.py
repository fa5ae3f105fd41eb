"""The function that the caller sees: its arrays, its hidden scratch, and its launches."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T

from ..errors import ResourceError
from ..ir.definitions import shape_of
from ..ir.expressions import HALVES, bytes_of, cast, dtype_of, flat_index
from ..ir.graph import MAX_ELEMENTS
from ..ir.loops import Buffer, Expr, contains
from ..ir.operands import Matrix
from ..runtime.binary import COOPERATES, STARTS_EARLY
from ..runtime.signature import Param, Shape, Signature
from ..runtime.target import HOPPER, gpu_architecture
from .cta import Cta
from .divisions import flatten_buffers
from .emit import Code, new_buffer, widened
from .launches import LAUNCH_PARAMS, named

DEPENDENT_LAUNCH = {LAUNCH_PARAMS: [STARTS_EARLY]}

_ALIGNMENT = 16  # bytes, for TMA and vector stores
_SWIZZLE_MODES = {32: 1, 64: 2, 128: 3}
_PROMOTE_TO_128_BYTES = 2


@dataclass(frozen=True)
class Program:
    """A function that is ready for one of TVM's lowering pipelines."""

    func: tirx.PrimFunc
    pipeline: str
    signature: Signature
    name: str = "kernel"
    """What its kernels compute, where their launches do not say."""
    has_waited: bool = True
    """Whether the next launch starts only when all before the call have ended."""


def params_of(
    arrays: Sequence[Buffer], outputs: Sequence[Buffer], shapes: Sequence[Shape] = (), updated: Sequence[Buffer] = ()
) -> list[Param]:
    """`shapes` replace those of the arrays, and may name extents that are known only at the call."""
    roles: dict[Buffer, Any] = dict.fromkeys(outputs, "output") | dict.fromkeys(updated, "inout")
    return [
        Param(str(array.name), shape, dtype_of(array), roles.get(array, "input"))
        for array, shape in zip(arrays, shapes or map(shape_of, arrays), strict=True)
    ]


class Host:
    def __init__(self, params: Sequence[Param], alignment: int = _ALIGNMENT) -> None:
        self.code, self._alignment = Code(), alignment
        self.cooperates = False
        """Whether the driver must run all CTAs of a launch at once. TVM applies it to each launch of a function."""
        self.has_waited = False
        """Whether the last launch waits for all before it, before it lets the next one start."""
        self.settled: list[Buffer] = []
        """The inputs that no launch before the call can still be writing."""
        self._params, self._scratch = tuple(params), list[Param]()
        self._buffers: list[Buffer] = []
        self._extents: dict[str, Expr] = {}
        self._bound: dict[Buffer, Buffer] = {}
        self.arrays = [self._declare(param.shape or (), param.dtype) for param in params]
        """A flat view of each parameter."""
        self._inputs = [array for array, param in zip(self.arrays, params, strict=True) if param.role == "input"]

    def elements(self, shape: Shape) -> Expr:
        return math.prod(map(self._extent, shape))

    def bind(self, originals: Sequence[Buffer], arrays: Sequence[Buffer]) -> None:
        """Says which array each buffer of the function that is being lowered stands for."""
        self._bound |= zip(originals, arrays, strict=True)

    def array_of(self, buffer: Buffer) -> Buffer:
        return self._bound.get(buffer, buffer)

    def element(self, load: Expr, zero: Expr) -> Expr:
        """What a load of the function reads, with `Cta.zero_after_wait` added to its index."""
        return self.array_of(load.source)[cast("int32", flat_index(load.source, load.indices)) + zero]

    def is_settled(self, buffer: Buffer) -> bool:
        """Whether the next launch may read it before it waits, as no launch that is still running can write it."""
        return contains(self._inputs if self.has_waited else self.settled, self.array_of(buffer))

    def scratch(self, name: str, elements: int, dtype: str) -> Buffer:
        if elements > MAX_ELEMENTS:
            raise ResourceError(f"The plan needs {elements} elements for its {name}, and the limit is 2**31 - 1.")
        self._scratch.append(Param(name, (elements,), dtype))
        return self._declare((elements,), dtype)

    def view(self, array: Buffer, start: Expr) -> Buffer:
        """The array from this element on."""
        view = new_buffer(f"{array.name}_rest", array.shape, dtype_of(array), data_alignment=self._alignment)
        address = tirx.handle_add_byte_offset(array.data, cast("int64", start) * bytes_of(dtype_of(array)))
        self.code.add(tirx.DeclBuffer(view, data=tvm.ir.Call(address.op, address.args, ret_ty=array.data.ty)))
        return view

    def tensor_map(self, matrix: Matrix, box: Sequence[int], transposed: bool) -> Expr:
        return tensor_map(self.code, self.array_of(matrix.buffer), matrix, box, transposed)

    @contextmanager
    def launch(
        self, name: str, grid: dict[str, Expr], cluster: dict[str, int], threads: int, per_sm: int = 1
    ) -> Iterator[Cta]:
        """One kernel. Both dicts give named axes, the fastest last; `grid` counts clusters."""
        cta = Cta(grid, cluster, threads)
        yield cta
        self.code.add(named(cta.finish(per_sm), name))
        self.has_waited = not cta.releases_early

    def program(self, *, starts_early: bool = True) -> Program:
        flags = [STARTS_EARLY] * starts_early + [COOPERATES] * self.cooperates
        attrs = {"global_symbol": "main", **({LAUNCH_PARAMS: flags} if flags else {})}
        func = tirx.PrimFunc(self._buffers, self.code.body()).with_attr(attrs)
        signature = Signature(self._params, tuple(self._scratch), HOPPER, self._alignment)
        return Program(func, PIPELINE, signature, has_waited=self.has_waited)

    def program_for_cpu(self) -> Program:
        func = tirx.PrimFunc(self._buffers, self.code.body()).with_attr("global_symbol", "main")
        return Program(func, VECTOR_PIPELINE, Signature(self._params, (), None, self._alignment))

    def _extent(self, extent: int | str) -> Expr:
        if isinstance(extent, int):
            return extent
        return self._extents.setdefault(extent, tvm.ir.Var(f"extent{len(self._extents)}", "int64"))

    def _declare(self, shape: Shape, dtype: str) -> Buffer:
        name = f"array{len(self._buffers)}"  # never the user's name, which need not be an identifier
        buffer = new_buffer(name, list(map(self._extent, shape)), dtype, data_alignment=self._alignment)
        flat = new_buffer(f"{name}_flat", [self.elements(shape)], dtype, data_alignment=self._alignment)
        self.code.add(tirx.DeclBuffer(flat, data=buffer.data), at=len(self._buffers))
        self._buffers.append(buffer)
        return flat


def tensor_map(code: Code, array: Buffer, matrix: Matrix, box: Sequence[int], transposed: bool) -> Expr:
    """A TMA descriptor. `box` is innermost first; what it covers outside the matrix reads as zero."""
    batch = [(extent, stride) for extent, stride in reversed(matrix.batch) if stride]
    extents = [matrix.live_rows, matrix.cols] if transposed else [matrix.cols, matrix.live_rows]
    if pages := matrix.pages:
        extents[1], batch = pages.lines, [*batch, (pages.count, pages.stride)]
    extents += [extent for extent, _ in batch]
    strides = [matrix.col_stride if transposed else matrix.row_stride, *(stride for _, stride in batch)]
    descriptor = code.let("map", T.tvm_stack_alloca("tensormap", 1))
    start = tirx.handle_add_byte_offset(array.data, 2 * cast("int64", matrix.start))
    encode = tirx.call_packed(
        "runtime.cuTensorMapEncodeTiled",
        *(
            descriptor,
            dtype_of(array) if dtype_of(array) in HALVES else "uint16",
            len(extents),
            start,
            *extents,
            *(cast("int64", 2 * each) for each in strides),
        ),
        *(*box, *[1] * len(batch), *[1] * len(extents)),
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
            tirx.transform.FP8StorageLegalize(),
            tirx.transform.BF16StorageLegalize(),  # for the host, where LLVM has no such types
        ]
        return tvm.transform.Sequential(passes), finalize_host, finalize_device

    tirx.register_tir_pipeline(name, pipeline)
    return name


# NVRTC does the unrolling.
PIPELINE = register_pipeline("tvm_dsm", lambda: [tirx.transform.StmtSimplify(), flatten_buffers()])


def _with_named_bfloat16s(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    """For a device that lacks the type, TVM skips values that have a name, and converts their bits as integers."""

    def convert(op: Expr) -> Expr:
        return cast(dtype_of(op), widened(op.value)) if dtype_of(op.value) == "bfloat16" else op

    def bind(op: tirx.Bind) -> tirx.Bind:
        return tirx.Bind(op.var, tvm_ffi.structural_map(op.value, (tirx.Cast, convert)))

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.Bind, bind)))


def _vector_passes() -> list[Any]:
    lacks_bfloat16 = gpu_architecture(tvm.target.Target.current()) in (None, "sm_75")
    return [
        flatten_buffers(),
        *[tirx.transform.prim_func_pass(_with_named_bfloat16s, opt_level=0)] * lacks_bfloat16,
        tirx.transform.BF16ComputeLegalize(),
        tirx.transform.VectorizeLoop(True),
        *([] if tvm.target.Target.current().kind.name == "cuda" else [tirx.transform.UnrollLoop()]),
        tirx.transform.StmtSimplify(),
    ]


VECTOR_PIPELINE = register_pipeline("tvm_dsm.vectors", _vector_passes)
"""For code with vectorised loops, on either device."""
