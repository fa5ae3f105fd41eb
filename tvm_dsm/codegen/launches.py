"""Gives each kernel a name that says what it computes, and takes dependent launch from those that never wait."""

import re
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..ir.loops import find
from ..runtime.binary import STARTS_EARLY

LAUNCH_PARAMS = "tirx.kernel_launch_params"
_LAUNCHES = "tvm_dsm.launches"
_LONGEST_NAME = 80


def named(launches: tirx.Stmt, name: str, *, waits: bool = True) -> tirx.Stmt:
    """Marks the launches in a host statement. `waits` says that their kernels wait for the launch before."""
    return tirx.AttrStmt(int(waits), _LAUNCHES, tvm.ir.StringImm(name), launches)


def with_named_kernels(mod: tvm.IRModule, default: str, suffix: str) -> tvm.IRModule:
    """For a module whose host and device code have been split. A kernel with no mark gets the `default` name."""
    kernels = {var.name_hint: func for var, func in mod.functions.items() if func.attrs.get("tirx.is_global_func")}
    ((symbol, host),) = (each for each in mod.functions.items() if each[0].name_hint not in kernels)
    wanted = dict.fromkeys(sorted(kernels, key=lambda name: (len(name), name)), (default, True))
    for mark in (each for each in find(host.body, tirx.AttrStmt) if each.attr_key == _LAUNCHES):
        launched = {str(text.value) for text in find(mark.body, tvm.ir.StringImm)} & kernels.keys()
        wanted |= dict.fromkeys(launched, (str(mark.value.value), bool(int(mark.node))))
    names: dict[str, str] = {}
    functions = {}
    for old, (name, waits) in wanted.items():
        stem = "dsm_" + "_".join(re.findall(r"[A-Za-z0-9]+", name))[:_LONGEST_NAME] + suffix
        names[old] = next(new for n in range(len(kernels)) if (new := stem + f"_{n + 1}" * bool(n)) not in functions)
        params = [each for each in kernels[old].attrs[LAUNCH_PARAMS] if waits or each != STARTS_EARLY]
        functions[names[old]] = kernels[old].with_attr({"global_symbol": names[old], LAUNCH_PARAMS: params})

    def renamed(text: Any) -> Any:
        return tvm.ir.StringImm(names[text.value]) if text.value in names else text

    def unmarked(attr: tirx.AttrStmt) -> tirx.Stmt:
        return attr.body if attr.attr_key == _LAUNCHES else attr

    def launch(call: Any) -> Any:
        if getattr(call.op, "name", "") != "tirx.call_ffi_kernel":
            return call
        return tvm.ir.Call(call.op, [renamed(call.args[0]), *call.args[1:]], call.attrs, ret_ty=call.ty)

    body = tvm_ffi.structural_map(host.body, [(tvm.ir.Call, launch), (tirx.AttrStmt, unmarked)])
    return tvm.IRModule({symbol.name_hint: host.with_body(body), **functions}, attrs=mod.attrs)
