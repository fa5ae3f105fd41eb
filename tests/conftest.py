import pytest

from tvm_dsm.runtime.driver import can_run


def pytest_collection_modifyitems(items):
    if not can_run("sm_90a"):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_DSM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def fresh_dynamo():
    """Dynamo remembers earlier models: it would make their shapes dynamic, and at last stop compiling."""
    import torch

    from tvm_dsm.torch import report

    torch.compiler.reset()
    report(clear=True)
