"""The commands and their options. TVM is imported late, so that `--help` is quick and `doctor` works without it."""

import json
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import tvm_dsm

from ..errors import BuildError, DeviceError, Error, OptionError, TuningError
from . import file_options
from .doctor import examine

app = typer.Typer(help="Tunes chains and sparse products.", no_args_is_help=True, add_completion=False)
records = typer.Typer(help="Lists, merges and exports tuning records.", no_args_is_help=True)
app.add_typer(records, name="records")

Json = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
Trials = Annotated[int, typer.Option(help="The most candidates to measure.")]
Target = Annotated[str, typer.Option(help='"llvm", or a GPU such as "cuda -arch=sm_90a".')]
WorkDir = Annotated[Path | None, typer.Option(help="The folder for records, in place of the user's cache.")]
Compare = Annotated[bool, typer.Option("--compare", help="Also time the vendor's library, through PyTorch.")]
Export = Annotated[Path | None, typer.Option(help="Write the kernel to this file.")]
Standalone = Annotated[Path | None, typer.Option(help="Write a GPU kernel that needs only tvm-ffi to this file.")]
Report = Annotated[Path | None, typer.Option(help="Write a page with the plan's reasons to this file.")]
Rpc = Annotated[str | None, typer.Option(help="Measure on a tracker's servers, such as 127.0.0.1:9190/h100.")]
_EXIT_FAILED, _EXIT_MISTAKE = 1, 2


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser gives an option the next word, even where its value was forgotten and that word is an option."""
        typed = self.make_parser(ctx).parse_args(list(args))[0]
        for option in self.params:
            name, value = option.opts[0], typed.get(option.name)
            if name.startswith("-") and isinstance(value, str) and re.match(r"-(?!\d)", value):
                raise OptionError(f"{name} needs a value, and {value!r} looks like an option. Start a path with ./")
        return super().parse_args(ctx, args)


@app.command(cls=Command)
def chain(
    tokens: Annotated[str, typer.Argument(help='The rows, or "any" for a kernel that takes any number.')],
    width: int,
    hidden: int,
    out_width: int | None = None,
    activation: Annotated[str | None, typer.Option(help="By default relu, or none with --linear.")] = None,
    gated: Annotated[bool, typer.Option("--gated")] = False,
    linear: Annotated[bool, typer.Option("--linear", help="Only the first layer.")] = False,
    weights: Annotated[str | None, typer.Option(help="fp8, int8 or int4.")] = None,
    experts: Annotated[int | None, typer.Option(help="Make it a mixture of this many experts.")] = None,
    top: Annotated[int, typer.Option(help="The experts that a token takes.")] = 2,
    dtype: str = "float16",
    target: Target = "cuda",
    trials: Trials = 64,
    work_dir: WorkDir = None,
    rpc: Rpc = None,
    compare: Compare = False,
    export: Export = None,
    standalone: Standalone = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Tunes a feed-forward block."""
    from .vendors import chain_times

    if not (tokens == "any" or re.fullmatch(r"-?[0-9]{1,18}", tokens)):
        raise OptionError(f'TOKENS is a number or "any", not {tokens!r}.')
    if linear and (out_width, experts) != (None, None):
        raise OptionError("--linear is one layer from WIDTH to HIDDEN, and takes neither --out-width nor --experts.")
    if compare and (tokens == "any" or weights or experts):
        raise OptionError("--compare needs a number of tokens, and takes neither --weights nor --experts.")
    activation = activation or ("identity" if linear else "relu")
    form: Any = {"activation": activation, "gated": gated, "dtype": dtype, "weights": weights}
    form |= {} if linear else {"out_width": out_width, "experts": None if experts is None else (experts, top)}
    workload: Any = tvm_dsm.workloads.linear if linear else tvm_dsm.workloads.ffn
    mod = workload("tokens" if tokens == "any" else int(tokens), width, hidden, **form)
    result = tvm_dsm.tune(mod, target, max_trials=trials, work_dir=work_dir, rpc=rpc)
    race = (lambda kernel: chain_times(kernel, activation, gated)) if compare else None
    _finish(result, race, export, standalone, report, as_json)


@app.command(cls=Command)
def sparse(
    matrix: Path,
    width: Annotated[int, typer.Option(min=1, help="The dense operands' columns. 1 is SpMV.")] = 1,
    sampled: Annotated[bool, typer.Option("--sddmm", help="Dot products at the entries, in place of SpMM.")] = False,
    format: file_options.Format = None,
    member: file_options.Member = None,
    variable: file_options.Variable = None,
    header: file_options.Header = None,
    base: file_options.Base = None,
    columns: file_options.Columns = None,
    weight: file_options.Weight = None,
    no_weight: file_options.NoWeight = False,
    symmetric: file_options.Symmetric = None,
    shape: file_options.Shape = None,
    renumber: file_options.Renumber = False,
    dtype: str = "float32",
    target: Target = "llvm",
    trials: Trials = 64,
    work_dir: WorkDir = None,
    rpc: Rpc = None,
    compare: Compare = False,
    export: Export = None,
    standalone: Standalone = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Tunes a product with the matrix in a file."""
    from .vendors import sparse_times

    plain = {"format": format, "member": member, "variable": variable, "header": header, "base": base}
    a = file_options.load(matrix, columns, weight, no_weight, shape, symmetric=symmetric, renumber=renumber, **plain)
    text, dense = "C[i,j] = A[i,k] * B[k,j]", dict[str, Any](B=(a.shape[-1], width))
    if sampled:
        text, dense = "D[i,j] = A[i,j] * B[i,k] * C[j,k]", {"B": (a.shape[0], width), "C": (a.shape[-1], width)}
    elif width == 1:
        text, dense = "y[i] = A[i,k] * x[k]", {"x": (a.shape[-1],)}
    mod = tvm_dsm.sparse.compute(text, A=a, dtype=dtype, **dense)
    result = tvm_dsm.tune(mod, target, max_trials=trials, work_dir=work_dir, rpc=rpc)
    _finish(result, (lambda kernel: sparse_times(kernel, a)) if compare else None, export, standalone, report, as_json)


def _finish(
    result: Any, race: Callable[[Any], Any] | None, export: Any, alone: Any, report: Any, as_json: bool
) -> None:
    names = ("time_us", "measured", "floor_us", "trials", "fallback_reason", "conversion_us")
    facts, lines = {"plan": result.plan and str(result.plan)} | {n: getattr(result, n) for n in names}, [str(result)]
    kernel = result.build() if race or export or alone else None
    if kernel and export:
        kernel.export(export)
    if kernel and alone:
        kernel.export(alone, standalone=True)
    if report:
        result.report(report)
    if race:
        facts["comparison"] = found = race(kernel)
        lines.append(
            "Against {vendor}: {vendor_us:.1f} us to our {ours_us:.1f}, a ratio of {ratio:.2f}".format(**found)
        )
    _say(facts, lines, as_json)


@records.command("list", cls=Command)
def list_records(folder: Annotated[Path | None, typer.Argument()] = None, as_json: Json = False) -> None:
    """Each function and target in a folder, or in the user's cache."""
    from .stored import summaries

    found = summaries(folder)
    lines = [f"{x['function']} on {x['target']}: {x['trials']} trials, best {x['best_us']} us" for x in found]
    _say(found, lines or ["There are no records."], as_json)


@records.command(cls=Command)
def merge(into: Path, folders: list[Path], as_json: Json = False) -> None:
    """Adds to a folder the records of others, such as other machines'."""
    from .stored import merged

    added = merged(into, folders)
    _say({"added": added}, [f"Added {added} records."], as_json)


@records.command("export", cls=Command)
def export_records(into: Path, as_json: Json = False) -> None:
    """Gathers the user's cache into one folder, which is a work_dir and a stock MetaSchedule database."""
    from .stored import merged

    added = merged(into, [None])
    _say({"added": added}, [f"Added {added} records."], as_json)


@app.command(cls=Command)
def serve(
    tracker: Annotated[str, typer.Argument(help="The tracker and this kind of host's key: 127.0.0.1:9190/h100.")],
    host: Annotated[str, typer.Option(help="Whoever reaches this address can run any code here.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The first port to try.")] = 9091,
    as_json: Json = False,
) -> None:
    """Runs a TVM RPC server that builds and times candidates for other hosts."""
    from ..tuner.remote.address import Address
    from ..tuner.remote.serving import start_server

    server = start_server(Address.of(tracker), host, port)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        _say({"host": host, "port": server.port}, [f"Serving on {host}:{server.port}."], as_json)
        server.proc.join()
    finally:
        server.terminate()


@app.command(cls=Command)
def doctor(as_json: Json = False) -> None:
    """Checks the versions, the compilers and the GPU, and says how to mend each."""
    findings = examine()
    lines = [f"{x.state:8}{x.name}: {x.found}" + f"\n        {x.remedy}" * (x.state != "ok") for x in findings]
    _say([finding._asdict() for finding in findings], lines, as_json)
    if any(finding.state == "broken" for finding in findings):
        raise typer.Exit(_EXIT_FAILED)


def _say(facts: Any, lines: list[str], as_json: bool) -> None:
    print(json.dumps(facts, indent=1) if as_json else "\n".join(lines), flush=True)


def main() -> None:
    try:
        app(prog_name="tvm-dsm")
    except Error as error:
        print(f"tvm-dsm: {error}", file=sys.stderr)
        if "--json" in sys.argv:
            print(json.dumps({"error": str(error), "kind": type(error).__name__}))
        sys.exit(_EXIT_FAILED if isinstance(error, BuildError | DeviceError | TuningError) else _EXIT_MISTAKE)
