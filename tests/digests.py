"""A pytest plugin that makes CI notice a change to a GPU kernel. docs/testing.md describes it."""

import contextlib
import hashlib
import importlib
import re
from pathlib import Path

import pytest

from tvm_dsm.runtime import device
from tvm_dsm.runtime.driver import HOPPER, can_run

FILE, NOT_RUN = Path(__file__).with_name("digests.txt"), "not-yet-run"
_BUILD = importlib.import_module("tvm.tirx.build")


class _Generated(BaseException):
    """Ends a test that has no GPU to go on with. Nothing that handles errors may catch it."""


def pytest_addoption(parser):
    parser.addoption("--mark-digests", action="store_true", help="mark the digests that differ as not yet run")
    parser.addoption("--record-digests", type=Path, metavar="PATH", help="on a GPU: write the updated digests there")


def pytest_configure(config):
    config.addinivalue_line("markers", "digest(builds=1, **cases): CI watches the code that this GPU test builds")
    config.pluginmanager.register(Digests(config))


def is_digested(item):
    mark = item.get_closest_marker("digest")
    return bool(mark) and all(item.callspec.params[k] in v for k, v in mark.kwargs.items() if k != "builds")


def _host_text(mod):
    """TensorIR as LLVM gets it, less the target, which names this machine."""
    return re.sub(r"T\.target\(\{.*?\}\)", "T.target()", mod.script())


class Digests:
    def __init__(self, config):
        self._config, self._found = config, {}
        lines = (line.rpartition(" ") for line in FILE.read_text().splitlines())
        self._stored = {name: digest for name, _, digest in lines}

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        if not is_digested(pyfuncitem):
            return (yield)
        builds, has_gpu = pyfuncitem.get_closest_marker("digest").kwargs.get("builds", 1), can_run(HOPPER)
        texts, codegen_build = {"cuda": [], "llvm": []}, _BUILD.codegen_build

        def watched(mod, target):
            kind = target.kind.name
            ends = not has_gpu and kind == "llvm" and len(texts["llvm"]) + 1 == builds
            module = None if ends else codegen_build(mod, target)
            if len(texts["llvm"]) < builds:
                texts[kind].append(module.inspect_source() if kind == "cuda" else _host_text(mod))
            if ends:
                raise _Generated
            return module

        code = pyfuncitem.funcargs["tmp_path"] / "generated.txt"
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(_Generated):
            patch.setattr(_BUILD, "codegen_build", watched)
            patch.setattr(device, "_described", lambda index: device.H100)  # the same plans on every Hopper
            if not has_gpu:
                patch.setattr("tvm_dsm.runtime.nvrtc.compile_with_log", lambda *_: (b"", ""))
            try:
                yield
            finally:
                code.write_text("\n".join(texts["cuda"] + texts["llvm"]))
        assert texts["cuda"] and len(texts["llvm"]) == builds, f"It is marked as building {builds} GPU kernels."
        digest = "/".join(hashlib.sha256("".join(each).encode()).hexdigest()[:12] for each in texts.values())
        pyfuncitem.user_properties.append(("digest", digest))
        if not has_gpu and not self._config.option.mark_digests:
            assert self._stored.get(pyfuncitem.nodeid) in (digest, NOT_RUN), (
                f"No GPU has run this code (CUDA/host {digest}, in {code}). If it is meant to change, "
                "run: pytest -m digest --mark-digests"
            )
        return True

    def pytest_runtest_logreport(self, report):
        """With xdist, every worker's reports come to the first process."""
        name, digest = report.nodeid, dict(report.user_properties).get("digest")
        if report.failed and name in self._stored:
            self._found[name] = NOT_RUN
        elif report.when == "call" and report.passed and digest:
            self._found[name] = digest
        else:
            return
        if self._config.option.record_digests and can_run(HOPPER) and not hasattr(self._config, "workerinput"):
            _write(self._config.option.record_digests, self._stored | self._found)  # at once, as a run may be killed

    def pytest_sessionfinish(self, session):
        option, entries = self._config.option, self._stored
        if hasattr(self._config, "workerinput"):
            return
        if option.mark_digests:
            is_whole = self._config.args_source.name != "ARGS" and not option.keyword and session.exitstatus == 0
            marked = {name: digest if digest == entries.get(name) else NOT_RUN for name, digest in self._found.items()}
            _write(FILE, marked if is_whole else entries | marked)


def _write(path, entries):
    path.write_text("".join(f"{name} {digest}\n" for name, digest in sorted(entries.items())))
