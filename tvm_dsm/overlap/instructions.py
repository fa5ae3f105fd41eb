"""The few instructions that signals need, for a GPU and for a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ..codegen.emit import Code, new_buffer, sequence, u32
from ..ir.expressions import cast
from ..ir.loops import Buffer, Expr

# TensorIR has no atomics for a CPU.
_ATOMICS = """
define linkonce_odr i32 @signal_load(ptr %cell) alwaysinline {
  %value = load atomic i32, ptr %cell acquire, align 4
  ret i32 %value
}
define linkonce_odr i32 @signal_store(ptr %cell, i32 %value) alwaysinline {
  store atomic i32 %value, ptr %cell release, align 4
  ret i32 0
}
define linkonce_odr i32 @signal_add(ptr %cell, i32 %value) alwaysinline {
  %before = atomicrmw add ptr %cell, i32 %value acq_rel
  ret i32 %before
}
"""
_MONOTONIC = 1  # Linux's number for that clock
_GPU_PAUSE_NS, _CPU_PAUSE_US = 40, 50


def pointer(address: Expr, dtype: str = "void") -> Expr:
    return tirx.reinterpret(tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"), cast("uint64", address))


def array_at(code: Code, address: Expr, dtype: str) -> Buffer:
    """A flat view of memory that is aligned for vectors. The compiler assumes nothing of who else writes it."""
    array = new_buffer("shared_array", [2**31 - 1], dtype, data_alignment=16)
    code.add(tirx.DeclBuffer(array, data=code.let("start", pointer(address, dtype))))
    return array


class Instructions:
    """A load acquires, and a store or an addition releases."""

    def __init__(self, code: Code, on_gpu: bool, scope: str = "sys") -> None:
        self._code, self._on_gpu, self._scope = code, on_gpu, scope

    @contextmanager
    def available(self) -> Iterator[None]:
        with self._code.scope() as body:
            yield
        whole, source = sequence(body), tvm.ir.StringImm(_ATOMICS)
        self._code.add(whole if self._on_gpu else tirx.AttrStmt(0, "pragma_import_llvm", source, whole))

    def load(self, address: Expr) -> Expr:
        value = self._code.registers("signal", 1, "uint32")
        if self._on_gpu:
            self._code.ptx(f"ld.acquire.{self._scope}.global.u32", value[0], pointer(address))
        else:
            self._code.store(value, 0, tirx.call_extern("uint32", "signal_load", pointer(address)))
        return value[0]

    def store(self, address: Expr, value: Expr | int) -> None:
        if self._on_gpu:
            self._code.ptx(f"st.release.{self._scope}.global.u32", pointer(address), u32(value))
        else:
            self._code.do(tirx.call_extern("uint32", "signal_store", pointer(address), u32(value)))

    def add_one(self, address: Expr) -> None:
        if self._on_gpu:
            self._code.ptx(f"red.release.{self._scope}.global.add.u32", pointer(address), u32(1))
        else:
            self._code.do(tirx.call_extern("uint32", "signal_add", pointer(address), u32(1)))

    def count(self, cell: Expr) -> Expr:
        """Adds one at a pointer, and gives what was there."""
        before = self._code.registers("before", 1, "uint32")
        if self._on_gpu:
            self._code.ptx(f"atom.acq_rel.{self._scope}.global.add.u32", before[0], cell, u32(1))
        else:
            self._code.store(before, 0, tirx.call_extern("uint32", "signal_add", cell, u32(1)))
        return before[0]

    def nanoseconds(self) -> Expr:
        time = self._code.registers("time", 2, "int64")
        if self._on_gpu:
            self._code.store(time, 0, T.cuda.mov_sreg(64, "globaltimer"))
        else:
            self._code.do(tirx.call_extern("int32", "clock_gettime", _MONOTONIC, T.address_of(time[0])))
            self._code.store(time, 0, time[0] * 10**9 + time[1])
        return time[0]

    def pause(self) -> None:
        on_cpu = tirx.call_extern("int32", "usleep", _CPU_PAUSE_US)
        self._code.do(T.cuda.nano_sleep(_GPU_PAUSE_NS) if self._on_gpu else on_cpu)
