"""Calls on a real GPU: awkward shapes, views, streams and graphs."""

import threading

import by_hand
import numpy as np
import programs
import pytest
import scipy.sparse
import tvm
from programs import HOPPER, check_on_gpu

import tvm_dsm
from tvm_dsm.errors import ArgumentError, DeviceError

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def picked(program, **space):
    return tvm_dsm.tune(program.mod, HOPPER, max_trials=0, space=space).build()


def on_gpu(torch, arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


@pytest.mark.parametrize("placement", ["global", "register"])
@pytest.mark.parametrize("rows", [1, 7, 129])
def test_odd_shapes(rows, placement):
    program = programs.chain(rows, 200, 72, 40)
    check_on_gpu(program, picked(program, placement=placement))


@pytest.mark.parametrize("placement", ["global", "register"])
def test_the_tail_of_a_sum_is_not_lost(placement):
    kernel = picked(programs.chain(128, 64, 24, 64), placement=placement)
    ones = [np.ones(param.shape, "float16") for param in kernel.params[:-1]]
    assert (programs.run(kernel, ones, tvm.cuda()) == 1536).all()


def test_73_terms_split_over_two_ctas():
    program, sch = by_hand.with_reduce_scatter(k=73, depth=16)
    check_on_gpu(program, tvm_dsm.build(sch, HOPPER))


def test_rows_that_tma_cannot_address():
    program = programs.chain(64, 100, 100, 100)
    check_on_gpu(program, picked(program))


def test_views(torch):
    program = programs.chain(64, 128, 64, 64)
    kernel, arrays = picked(program), program.inputs()
    x, w1, w2 = on_gpu(torch, arrays)
    shifted = torch.empty(x.numel() + 1, dtype=x.dtype, device="cuda")[1:].view_as(x).copy_(x)
    wide = torch.zeros(64, 128, dtype=x.dtype, device="cuda")
    kernel(shifted, w1.t().contiguous().t(), torch.nn.Parameter(w2), wide[:, ::2])
    program.check(wide[:, ::2].detach().cpu(), arrays)
    assert not wide[:, 1::2].any()


def test_a_cluster_of_4_with_uneven_work_1000_times(torch):
    program, sch = by_hand.with_reduce_scatter(k=328, sharers=4)
    kernel, arrays = tvm_dsm.build(sch, HOPPER), program.inputs()
    tensors = on_gpu(torch, arrays)
    outs = torch.full((1000, 100, 136), torch.nan, dtype=torch.float16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for out in outs:
            kernel(*tensors, out)
    graph.replay()
    program.check(outs[0].cpu(), arrays)
    assert (outs == outs[0]).all()


def test_a_peer_with_no_share_never_overwrites_an_inbox_that_is_being_read(torch):
    program = programs.chain(128, 512, 416, 256)
    tiles = {"rows": 16, "hidden": 48, "cols": 16, "depth": 64, "col_steps": 2, "reducers": 3, "splits": 4}
    kernel, arrays = picked(program, placement="register", cluster=3, shared_kb=75, **tiles), program.inputs()
    tensors = on_gpu(torch, arrays)
    outs = torch.stack([kernel(*tensors) for _ in range(1000)])
    program.check(outs[0].cpu(), arrays)
    assert (outs == outs[0]).all()


@pytest.mark.parametrize("same_stream", [False, True])
def test_two_threads_at_once(torch, same_stream):
    program = programs.chain(128, 2048, 512, 512)
    kernel, results = picked(program, placement="global"), {}
    streams = [torch.cuda.Stream()] * 2 if same_stream else [torch.cuda.Stream(), torch.cuda.Stream()]

    def call(i):
        with torch.cuda.stream(streams[i]):
            tensors = on_gpu(torch, program.inputs(i))
            results[i] = torch.stack([kernel(*tensors) for _ in range(200)]).cpu()

    threads = [threading.Thread(target=call, args=(i,)) for i in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    for i in range(2):
        program.check(results[i][0], program.inputs(i))
        assert (results[i] == results[i][0]).all()


def test_two_streams_at_once(torch):
    program = programs.chain(128, 2048, 512, 512)
    kernel, streams = picked(program, placement="global"), [torch.cuda.Stream(), torch.cuda.Stream()]
    tensors, outs = [on_gpu(torch, program.inputs(i)) for i in range(2)], [[], []]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # so that the launches queue up, and then run side by side
    for _ in range(100):
        for i, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                outs[i].append(kernel(*tensors[i]))
    torch.cuda.synchronize()
    for i in range(2):
        program.check(outs[i][0].cpu(), program.inputs(i))
        assert (torch.stack(outs[i]) == outs[i][0]).all()


def test_each_call_sees_the_output_of_the_one_before(torch):
    program = programs.chain(128, 256, 128, 128, residual=True, bias=True)
    for placement in ("global", "register"):
        kernel = picked(program, placement=placement)
        x, *weights, _ = on_gpu(torch, program.inputs())
        steps, graph = [x], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(8):
                steps.append(kernel(steps[-1], *weights, steps[-1]))
        graph.replay()
        for before, after in zip(steps, steps[1:], strict=False):  # noqa: RUF007
            program.check(after.cpu(), [t.cpu().numpy() for t in (before, *weights, before)])


def test_cupy_on_its_own_stream():
    cupy = pytest.importorskip("cupy")
    program = programs.chain(64, 128, 64, 64)
    kernel, arrays = picked(program), program.inputs()
    with cupy.cuda.Stream(non_blocking=True):
        x, w1, w2 = map(cupy.asarray, arrays)
        program.check(kernel(X=x, W1=cupy.asfortranarray(w1), W2=w2).get(), arrays)


@pytest.mark.parametrize("late", ["cupy", "torch"])
@pytest.mark.parametrize("out", ["cupy", "torch"])
def test_arrays_of_two_libraries_on_two_streams(torch, late, out):
    cupy = pytest.importorskip("cupy")
    program = programs.chain(64, 128, 64, 64)
    kernel, arrays = picked(program, placement="global"), program.inputs()
    with cupy.cuda.Stream(non_blocking=True) as theirs, torch.cuda.stream(ours := torch.cuda.Stream()):
        x, (w1, w2) = cupy.asarray(arrays[0]), on_gpu(torch, arrays[1:])
        y = cupy.zeros((64, 64), "float16") if out == "cupy" else w1.new_zeros(64, 64)
        kernel(x, w1, w2, y)
        right_x, right_w1 = x.copy(), w1.clone()
        x.fill(0), w1.zero_(), torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(theirs.ptr) if late == "cupy" else ours):
            torch.cuda._sleep(200_000_000)
        x.data.copy_from_device_async(right_x.data, x.nbytes, theirs), w1.copy_(right_w1)
        kernel(x, w1, w2, y)
        program.check(y.get() if out == "cupy" else y.cpu(), arrays)


def test_a_capture_by_cupy_with_pytorchs_weights(torch):
    cupy = pytest.importorskip("cupy")
    program = programs.chain(64, 128, 64, 64)
    kernel, arrays = picked(program, placement="global"), program.inputs()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, weights = cupy.asarray(arrays[0]), on_gpu(torch, arrays[1:])
        y = kernel(x, *weights)
        stream.begin_capture()
        kernel(x, *weights, y)
        graph = stream.end_capture()
        torch.cuda.synchronize(), y.fill(0)
        graph.launch(stream)
        program.check(y.get(), arrays)


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_number_and_two_columns_of_one_matrix(name):
    a, host = scipy.sparse.random_array((40, 40), density=0.2, rng=0, format="csr"), np.arange(80.0).reshape(40, 2)
    mod = tvm_dsm.sparse.compute("y[i] = alpha * A[i,k] * x[k]", A=a, alpha=(), x=(40,))
    v = pytest.importorskip(name).asarray(host, **{"device": "cuda"} if name == "torch" else {})
    tvm_dsm.tune(mod, HOPPER, max_trials=0).build()(0.5, v[:, 0], v[:, 1])
    np.testing.assert_allclose(v[:, 1].tolist(), 0.5 * a @ host[:, 0])


def test_wrong_arrays_are_refused(torch):
    program = programs.chain(64, 64, 64, 64)
    kernel, arrays = picked(program), program.inputs()
    x, w1, w2 = on_gpu(torch, arrays)
    for args, message in [
        ((x[:32], w1, w2), "shape"),
        ((x.float(), w1, w2), "float16"),
        ((x.cpu(), w1, w2), "X is on cpu"),
        ((x, arrays[1], w2), "W1 is on cpu"),
        ((x, w1, w2, x), "overlaps X"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kernel(*args)


def test_a_kernel_for_another_gpu_is_refused():
    program = programs.softmax(4, 64)
    with pytest.raises(DeviceError, match=r"built for sm_80.*is sm_90"):
        check_on_gpu(program, tvm_dsm.tune(program.mod, "cuda -arch=sm_80").build())


def test_an_export_loads_and_runs(tmp_path):
    program = programs.chain(64, 128, 64, 64, dtype="bfloat16")
    kernel = picked(program, placement="global")
    kernel.export(tmp_path / "ffn.so")
    loaded = tvm_dsm.load(tmp_path / "ffn.so")
    assert (loaded.params, loaded.source) == (kernel.params, kernel.source)
    check_on_gpu(program, loaded)


def test_tuning_measures_and_remembers(tmp_path):
    program = programs.chain(7, 200, 72, 40, gate="packed", activation="silu", bias=True)
    result = tvm_dsm.tune(program.mod, HOPPER, max_trials=4, work_dir=tmp_path)
    assert (result.measured, result.trials, len(result.database)) == (True, 4, 4)
    assert all(float(record.run_secs[0]) < 1e-3 for record in result.database.get_all_tuning_records())
    again = tvm_dsm.tune(program.mod, HOPPER, work_dir=tmp_path, cache="only")
    assert (again.plan, again.time_us) == (result.plan, pytest.approx(result.time_us))
    check_on_gpu(program, again.build())
