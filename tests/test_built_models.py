"""The built model: its state, the inputs that it writes, its exports, and the caller's CUDA graphs."""

import copy
import gc

import numpy as np
import pytest
import tvm
from programs import HOPPER
from tvm import relax
from tvm.relax import op

import tvm_dsm
from tvm_dsm.errors import ArgumentError
from tvm_dsm.relax.interface import ATTRIBUTE, INITIAL_STATE, Interface
from tvm_dsm.relax.machine import Captured, capturable_machine, capturing

torch = pytest.importorskip("torch")
from models import assert_close, tokens  # noqa: E402
from test_relax import TARGETS, function_of, imported, on, stack  # noqa: E402


def counter():
    """`count += 1; x += count; return {"last": last, "count": count}`, and then `last = x`. No x may be negative."""

    def body(builder, x, count, last):
        more = builder.emit(count + relax.const(1.0))
        refused = op.less(op.min(x), relax.const(0.0))
        return relax.Tuple([last, more, x + more, more, x, refused])

    mod = function_of(body, x=((4,), "float32"), count=((), "float32"), last=((4,), "float32"))
    result = ["dict", "builtins:dict", ["last", "count"], [["output", 0], ["output", 1]]]
    interface = Interface(["x"], [(("x",), ["parameter", 0])], 2, [0, 1, 2], ["x is negative."], [], result, [])
    mod["main"] = mod["main"].with_attr(ATTRIBUTE, interface.to_json())
    first = function_of(lambda _: relax.Tuple([relax.const(0.0), relax.const(np.zeros(4, np.float32))]))["main"]
    mod[INITIAL_STATE] = first.with_attr("global_symbol", INITIAL_STATE)
    return mod


@pytest.mark.parametrize("target", TARGETS)
def test_state_lives_on_and_inputs_are_written_through_copies_and_exports(target, tmp_path):
    result, whole = tvm_dsm.tune(counter(), target), on(target, torch.zeros(4, 2))
    model, x = result.build(), whole[:, 0]
    assert [param.name for param in model.params] == ["x"]
    assert [model(x=x)["count"].item() for _ in range(3)] == [1, 2, 3]
    assert whole.tolist() == [[6, 0]] * 4
    model.export(tmp_path / "model.so")
    for each in (copy.deepcopy(model), tvm_dsm.load(tmp_path / "model.so"), model):
        got = each(dense := x.contiguous())
        assert (got["count"].item(), got["last"].tolist(), dense.tolist()) == (4, [3] * 4, [10] * 4)
    assert result.build()(x)["count"].item() == 1


def test_a_refused_call_changes_nothing():
    model, x = tvm_dsm.tune(counter(), "llvm").build(), np.array([1, 1, -1, 1], np.float32)
    with pytest.raises(ArgumentError, match="x is negative"):
        model(x)
    with pytest.raises(ArgumentError, match="read-only"):
        model(np.broadcast_to(np.float32(1), (4,)))
    assert (x.tolist(), model(np.ones(4, np.float32))["count"]) == ([1, 1, -1, 1], 1)


def test_a_gpu_computes_no_checks():
    names = [part.name for part in tvm_dsm.tune(counter(), HOPPER).stock]
    assert any("add" in name for name in names)
    assert not any("min" in name for name in names)


def test_memory_that_a_capture_used_is_not_handed_out_again():
    """With TVM's pool for a CPU, and a function that has the form of one with CUDA graphs."""
    mod = function_of(lambda _, x: op.sum(op.nn.softmax(op.nn.softmax(x), 0), 1), x=((64, 64), "float32"))
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        executable = tvm.compile(mod, "llvm")
    assert "run_or_capture" in executable.as_text()
    main, x = capturable_machine(executable.mod, tvm.cpu())["main"], tvm.runtime.tensor(np.ones((64, 64), np.float32))
    addresses, graphs = set(), [Captured(), Captured()]
    for captured in (*graphs, *graphs):
        with capturing(captured):
            y = main(x)
        np.testing.assert_allclose(y.numpy(), 1)
        addresses.add(y.data_ptr())
        del y
    assert len(addresses) == 4
    assert len(graphs[0].planned) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("is_warm", [True, False])
def test_a_model_is_captured_in_the_callers_graph(is_warm):
    module, x = stack(), tokens(2, 50).cuda()
    model = tvm_dsm.tune(imported(module, tokens(2, 50), half=True), HOPPER, max_trials=0).build()
    if is_warm:
        model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(model(x).float() / 8)
    others = [model(x * 0) for _ in range(3)]
    wanted = others[0].clone()
    del model
    gc.collect()
    for scale in (2, -1):
        x.copy_(tokens(2, 50) * scale)
        graph.replay()
        assert_close(y, module.double()(module(x.cpu().double()) / 8), 1e-2)
    assert all(torch.equal(each, wanted) for each in others)


@pytest.mark.gpu
def test_each_replay_of_a_graph_advances_the_state():
    model, x = tvm_dsm.tune(counter(), HOPPER).build(), torch.zeros(4, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        count = model(x)["count"]
    for _ in range(3):
        graph.replay()
    assert (count.item(), x.tolist(), model(x)["count"].item()) == (3, [6] * 4, 4)
