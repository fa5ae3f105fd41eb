"""Whole models through Relax."""

import numpy as np
import pytest
import scipy.sparse
import tvm
from programs import HOPPER, chain
from tvm import relax
from tvm.script import relax as R

import tvm_dsm
from tvm_dsm.dense.varying import read_varying
from tvm_dsm.errors import ArgumentError, CacheMissError, OptionError
from tvm_dsm.relax import ApplyDatabase, FuseChains, UseSparseWeights, call_sparse
from tvm_dsm.relax.fusing import LAYER

torch = pytest.importorskip("torch")
from models import BLOCKS, WIDTH, Attention, Block, assert_close, tokens  # noqa: E402
from tvm.relax.frontend.torch import from_exported_program  # noqa: E402

TARGETS = ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)]


def imported(module, x, *, varies=False, half=False, **options):
    shapes = ({1: torch.export.Dim("length", max=9999)},) if varies else None
    with torch.no_grad():
        mod = from_exported_program(torch.export.export(module.eval(), (x,), dynamic_shapes=shapes), **options)
    return relax.transform.FoldConstant()(relax.transform.ToMixedPrecision("float32")(mod)) if half else mod


def layers(mod):
    return sorted(str(func.attrs[LAYER]) for func in FuseChains()(mod).functions.values() if LAYER in func.attrs)


def on(target, x):
    return x if target == "llvm" else x.cuda()


def function_of(body, **shapes):
    builder = relax.BlockBuilder()
    params = [relax.Var(name, relax.TensorType(*ty)) for name, ty in shapes.items()]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(builder, *params))
        builder.emit_func_output(result)
    return builder.get()


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_each_spelling_of_a_block_is_one_chain_with_the_same_result(block):
    module, x = Block(**block), tokens(2, 5)
    mod = imported(module, x, half=True)
    assert layers(mod) == [
        f"elementwise + {'gated ' * ('gate' in block)}gemm + gemm, 10 rows of 48 -> 160 -> 48, float16"
    ]
    assert "relax.add" not in {str(getattr(op, "name", op)) for op in called(FuseChains()(mod))}
    assert_close(tvm_dsm.tune(mod, "llvm").build()(x), module(x), 3e-3)


def called(mod):
    return [each.value.op for each in mod["main"].body.blocks[0].bindings if isinstance(each.value, relax.Call)]


def test_operators_that_are_not_decomposed_are_matched():
    mod = imported(Block(activation="silu", gate="apart"), tokens(2, 5), half=True, run_ep_decomposition=False)
    assert layers(mod) == ["elementwise + gated gemm + gemm, 10 rows of 48 -> 160 -> 48, float16"]


def test_a_hidden_layer_with_another_user_is_not_fused_away():
    module, x = Block(shows_hidden=True), tokens(2, 5)
    mod = imported(module, x)
    assert layers(mod) == [f"product that gives float32 [10, {width}]" for width in (160, 48)]
    assert_close(tvm_dsm.tune(mod, "llvm").build()(x), module(x))


def test_an_operand_that_is_broadcast_over_some_rows_stays_outside():
    types = {"x": ((2, 3, 8), "float32"), "w": ((8, 8), "float32"), "p": ((3, 8), "float32")}
    mod = function_of(lambda _, x, w, p: R.nn.relu(R.matmul(x, w) + p), **types)
    x, w, p = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape, _ in types.values())
    np.testing.assert_allclose(tvm_dsm.tune(mod, "llvm").build()(x, w, p), np.maximum(x @ w + p, 0), atol=1e-5)


@pytest.mark.parametrize("gated", [False, True])
def test_a_slice_of_a_product_takes_only_those_weights(gated):
    def body(builder, x, w):
        product = builder.emit(R.matmul(x, w))
        first, second = (R.strided_slice(product, [1], [start], [start + 8]) for start in (5, 16))
        return R.nn.relu(first) * second if gated else R.nn.relu(first)

    mod = function_of(body, x=((4, 16), "float16"), w=((16, 32), "float16"))
    assert layers(mod) == [f"{'gated ' * gated}gemm, 4 rows of 16 -> 8, float16"]
    assert all(task.plan for task in tvm_dsm.tune(mod, HOPPER, max_trials=0).tasks)


def test_projections_of_one_input_run_as_one_product():
    module, x = Attention(), tokens(2, 5)
    mod = imported(module, x, half=True)
    assert [name.split(",")[0] for name in layers(mod)] == [
        "batched gemm + softmax + batched gemm",
        "elementwise + stacked gemm",
        "gemm",
    ]
    assert_close(tvm_dsm.tune(mod, "llvm").build()(x), module(x), 3e-3)


def test_a_matrix_that_is_copied_for_each_batch_is_a_linear_layer():
    def body(_, x, w):
        return R.matmul(x, R.reshape(R.broadcast_to(R.permute_dims(w), (2, 16, 24)), (2, 16, 24)))

    mod = function_of(body, x=((2, 5, 16), "float32"), w=((24, 16), "float32"))
    x, w = torch.randn(2, 5, 16), torch.randn(24, 16)
    assert layers(mod) == ["product that gives float32 [2, 5, 24]"]
    assert_close(tvm_dsm.tune(mod, "llvm").build()(x, w), x @ w.T)


def test_a_bfloat16_llama_mlp_is_one_gated_chain():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(hidden_size=WIDTH, intermediate_size=160, num_attention_heads=2)
    mod = tvm_dsm.relax.from_torch(llama.LlamaMLP(config).bfloat16(), (tokens(2, 5).bfloat16(),))
    assert layers(mod) == ["gated gemm + gemm, 10 rows of 48 -> 160 -> 48, bfloat16"]


def test_each_linear_layer_of_distilbert_is_found_at_batch_2():
    hf = pytest.importorskip("transformers")
    config = hf.DistilBertConfig(vocab_size=9, n_layers=1, dim=WIDTH, hidden_dim=160, n_heads=2)
    mod = tvm_dsm.relax.from_torch(hf.DistilBertModel(config).half().eval(), (torch.ones(2, 5, dtype=torch.int64),))
    assert sorted({name.split(",")[0] for name in layers(mod)}) == [
        "batched gemm + softmax + batched gemm",
        "gemm",
        "gemm + gemm",
        "norm",
        "stacked gemm",
    ]


def test_the_result_lists_each_product_that_is_left_to_a_stock_kernel(tmp_path):
    def body(builder, x, w, counts):
        y = builder.emit(R.matmul(x, w))
        return relax.Tuple([R.matmul(counts, counts), R.cumsum(y, 0)])

    mod = function_of(body, x=((900, 512), "float32"), w=((512, 512), "float32"), counts=((4, 4), "int32"))
    result = tvm_dsm.tune(mod, HOPPER, max_trials=0)
    large, small = (part for part in result.stock if part.has_product)
    assert (large.name, large.reason) == ("product that gives float32 [900, 512]", result.tasks[0].fallback_reason)
    assert large is result.stock[0]
    result.report(tmp_path / "model.html")
    assert (tmp_path / "model.html").read_text().count("us, estimated") == len(result.stock)
    assert small.name == "matmul, giving int32 [4, 4]"
    assert sum(part.share for part in result.stock) == pytest.approx(1)
    assert all(str(part) in str(result) for part in (large, small))


@pytest.mark.parametrize("target", TARGETS)
def test_a_maximum_in_a_layer_keeps_a_nan(target):
    body = lambda _, x, w: R.maximum(R.matmul(x, w), R.const(1, "float16"))  # noqa: E731
    model = tvm_dsm.tune(
        function_of(body, x=((2, 16), "float16"), w=((16, 16), "float16")), target, max_trials=0
    ).build()
    x = torch.tensor([[torch.nan] * 16, [0] * 16]).half()
    assert model(on(target, x), on(target, torch.ones(16, 16).half())).nan_to_num(7).tolist() == [[7] * 16, [1] * 16]


def stack():
    return torch.nn.Sequential(Block(), Attention(), Block(activation="silu", gate="packed"), Block(), Block())


def test_equal_layers_are_one_task_and_the_model_compiles_for_hopper():
    result = tvm_dsm.tune(mod := imported(stack().append(Block()), tokens(2, 5), half=True), HOPPER, max_trials=0)
    assert len(result.tasks) == len(layers(mod)) < 9
    assert all(task.plan for task in result.tasks)
    assert "2 x gemm + gemm" in str(result)
    assert result.build().executable.as_text().count("call  tvm_dsm_") >= 5


def test_the_budget_is_shared_by_weight_and_a_cache_miss_is_an_error(tmp_path):
    a = scipy.sparse.random_array((400, 400), density=0.05, rng=0, dtype=np.float32)
    wide, narrow = (tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=a, B=(400, n)) for n in (256, 8))

    def body(builder, x, y):
        return relax.Tuple([call_sparse(wide, builder.emit(call_sparse(wide, x))), call_sparse(narrow, y)])

    mod = function_of(body, x=((400, 256), "float32"), y=((400, 8), "float32"))
    with pytest.raises(CacheMissError):
        tvm_dsm.tune(mod, "llvm", cache="only")
    result = tvm_dsm.tune(mod, "llvm", max_trials=6)
    assert result.trials == 6 == len(result.database.get_all_tuning_records())
    assert result.tasks[0].trials > result.tasks[1].trials


@pytest.mark.parametrize("target", TARGETS)
def test_a_length_that_varies_builds_once(target):
    module = torch.nn.Sequential(Block(), Block(activation="silu", gate="apart"))
    model = tvm_dsm.tune(imported(module, tokens(1, 5), varies=True, half=True), target, max_trials=0).build()
    for length in (1, 17, 100, 0, 2100, 17):
        x = tokens(1, length)
        assert_close(model(on(target, x)), module(x), 3e-3)


def test_norms_and_stacks_get_plans_for_rows_that_vary():
    module = torch.nn.Sequential(torch.nn.RMSNorm(WIDTH), Attention(), torch.nn.LayerNorm(WIDTH)).half()
    mod = tvm_dsm.relax.from_torch(module, (tokens(1, 5).half(),), ({1: torch.export.Dim("length", max=999)},))
    assert [name.split(" rows")[0] for name in layers(mod)] == ["gemm, any", "norm + stacked gemm, any", "norm, any"]
    assert all(read_varying(func).rows for func in FuseChains()(mod).functions.values() if LAYER in func.attrs)
    model = tvm_dsm.tune(mod, "llvm -opt-level=0").build()
    for length in (3, 40):
        assert_close(model(x := tokens(1, length).half()), module(x), 5e-3)


@pytest.mark.gpu
def test_a_model_is_right_on_each_call_and_stream():
    module = stack()
    model = tvm_dsm.tune(imported(module, tokens(2, 50), half=True), HOPPER, max_trials=0).build()
    inputs, outputs = [tokens(2, 50).cuda() * scale for scale in (1, 2, -1, 0.5)], []
    torch.cuda.synchronize()
    for i, x in enumerate(inputs):
        with torch.cuda.stream(torch.cuda.Stream() if i > 1 else None):
            outputs.append(model(x))
    torch.cuda.synchronize()
    for x, y in zip(inputs, outputs, strict=True):
        assert_close(y, module.double()(x.cpu().double()), 3e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_the_passes_serve_a_pipeline_of_ones_own_from_a_database(target, tmp_path):
    a = scipy.sparse.random_array((40, 40), density=0.2, rng=0, dtype=np.float32)
    product = tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=a, B=(40, 64), dtype="float16")

    def body(builder, x, w):
        return call_sparse(product, builder.emit(R.nn.relu(R.matmul(x, w, out_dtype="float32")).astype("float16")))

    mod = function_of(body, x=((40, 32), "float16"), w=((32, 64), "float16"))
    result = tvm_dsm.tune(mod, target, max_trials=4, work_dir=tmp_path)
    x, w = (np.random.default_rng(0).standard_normal(shape).astype(np.float16) for shape in ((40, 32), (32, 64)))
    device, texts = tvm.cpu() if target == "llvm" else tvm.cuda(), set()
    for database in (result.database, tmp_path):
        applied = tvm.transform.Sequential([FuseChains(), ApplyDatabase(target, database)])(mod)
        texts.add(applied["main"].script())
        vm = relax.VirtualMachine(tvm.compile(applied, result.target), device)
        y = vm["main"](tvm.runtime.tensor(x, device), tvm.runtime.tensor(w, device)).numpy()
        assert_close(y, torch.tensor(a @ np.maximum(x.astype(float) @ w, 0)), 2e-3)
    assert len(texts) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_a_sparse_program_is_one_call_with_a_task_for_each_step(target):
    a = scipy.sparse.random_array((40, 40), density=0.2, rng=0, dtype=np.float32)
    text = "Y[i,o] = relu(A[i,k] * X[k,f] * W[f,o]); d[i] = A[i,k]"
    first, second = (tvm_dsm.sparse.compute(text, A=each, X=(40, 8), W=(8, 8)) for each in (a, 2 * a))

    def body(builder, x, w):
        return call_sparse(second, builder.emit(builder.emit(call_sparse(first, x, w))[0]), w)

    result = tvm_dsm.tune(function_of(body, x=((40, 8), "float32"), w=((8, 8), "float32")), target, max_trials=0)
    x, w, dense = torch.randn(40, 8), torch.randn(8, 8), torch.tensor(a.toarray())
    y, d = result.build()(on(target, x), on(target, w))
    assert len(result.tasks) == 3
    assert_close(y, (2 * dense @ (dense @ x @ w).relu() @ w).relu(), 1e-5)
    assert_close(d, 2 * dense.sum(1), 1e-5)


def test_a_tensorir_chain_in_a_module_is_a_task():
    func = chain(16, 64, 32, 32).mod["main"].without_attr("global_symbol")

    def body(builder, *params):
        return relax.call_tir(builder.add_func(func, "mine"), params, relax.TensorType((16, 32), "float16"))

    mod = function_of(body, x=((16, 32), "float16"), w1=((64, 32), "float16"), w2=((32, 64), "float16"))
    (task,) = tvm_dsm.tune(mod, HOPPER, max_trials=0).tasks
    assert task.plan


@pytest.mark.parametrize(("density", "rows", "turns"), [(0.002, 64, True), (0.002, 1, True), (0.9, 64, False)])
def test_pruned_weights_become_a_sparse_product_where_that_is_faster(density, rows, turns):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((1024, 2048), np.float32) * (rng.random((1024, 2048)) < density)
    mod = function_of(lambda _, x: R.matmul(x, R.permute_dims(relax.const(w))), x=((1, rows, 2048), "float32"))
    assert ("sparse_product" in UseSparseWeights("llvm")(mod).script()) == turns
    x = rng.standard_normal((1, rows, 2048), np.float32)
    assert_close(tvm_dsm.tune(mod, "llvm", max_trials=0).build()(x), torch.tensor(x.astype(float) @ w.T))


def test_mistakes_get_clear_errors():
    model = tvm_dsm.tune(imported(Block(), tokens(2, 5)), "llvm").build()
    with pytest.raises(ArgumentError, match=r"must have the shape \(2, 5, 48\)"):
        model(tokens(2, 6))
    product = tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=scipy.sparse.eye_array(WIDTH), x=(WIDTH,))
    with pytest.raises(ArgumentError, match="x must be"):
        call_sparse(product, relax.Var("x", relax.TensorType((3,), "float64")))
    with pytest.raises(OptionError, match="not an option"):
        ApplyDatabase("llvm", trials=3)


def test_an_operator_that_the_importer_lacks_is_named():
    class Odd(torch.nn.Module):
        def forward(self, x):
            return torch.special.i0e(x)

    with pytest.raises(Exception, match="i0e"):
        imported(Odd(), tokens(2, 5))
