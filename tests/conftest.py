import faulthandler
import gc
import os
import sys
import tempfile

import pytest

from tvm_dsm.runtime import driver

pytest_plugins = ["digests"]
_HUNG_SECONDS = 400


def pytest_configure(config):
    if not hasattr(config, "workerinput") and config.getoption("numprocesses", None):
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):  # xdist's workers already fill the cores
            os.environ.setdefault(name, "1")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of PyTorch and transformers


def pytest_collection_modifyitems(items):
    from digests import is_digested

    if driver.can_run(driver.HOPPER):
        items.sort(key=lambda item: "seed" in item.fixturenames)  # the sampled plans are quick, and fill the end
        return
    for item in items:
        if item.get_closest_marker("gpu") and not is_digested(item):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """An xdist worker whose kernel hangs or faults is replaced, so that it fails only the test that is to blame."""
    if not (hasattr(item.config, "workerinput") and item.get_closest_marker("gpu") and driver.can_run(driver.HOPPER)):
        return (yield)
    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True, file=sys.__stderr__)
    done = yield
    status = driver.api().cuCtxSynchronize()[0]
    faulthandler.cancel_dump_traceback_later()
    if 700 <= status < 720:  # the errors that end a context
        os._exit(1)
    return done


@pytest.fixture(scope="session", autouse=True)
def private_gpu_lock(tmp_path_factory):
    """Tunings take turns through a file in the temporary folder. Tests need no exact times, and must not queue."""
    tmp_path_factory.getbasetemp()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        yield


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_DSM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def no_torch(tmp_path_factory, monkeypatch):
    """New processes find no PyTorch, as for a user who has none. TVM then imports in half the time."""
    (folder := tmp_path_factory.mktemp("no_torch")).joinpath("torch.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def fresh_dynamo():
    """Dynamo remembers earlier models: it would make their shapes dynamic, and at last stop compiling."""
    import torch

    from tvm_dsm.torch import report

    torch.compiler.reset()
    report(clear=True)
