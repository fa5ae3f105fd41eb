"""Whole Hugging Face models as runs of layers, through both doors."""

import copy
import functools

import pytest

import tvm_dsm

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
from models import assert_close  # noqa: E402
from programs import HOPPER  # noqa: E402
from torch._inductor.compile_fx import compile_fx, compile_fx_inner  # noqa: E402
from torch._inductor.utils import run_and_get_code  # noqa: E402

from tvm_dsm.pytorch.comparison import compare  # noqa: E402
from tvm_dsm.pytorch.rewriting import replace_layers  # noqa: E402
from tvm_dsm.runtime.kernel import Kernel  # noqa: E402
from tvm_dsm.torch import report  # noqa: E402
from tvm_dsm.tuner import neighbours  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 80}
DECODER = {"num_key_value_heads": 2, "head_dim": 32}
CONFIGS = {"llama": DECODER, "qwen2": DECODER, "qwen3": DECODER, "gpt2": {"n_inner": 96}, "bert": {}}


def made(name, device="cpu"):
    torch.manual_seed(0)
    sizes = {key: value for key, value in SIZES.items() if name != "gpt2" or key != "intermediate_size"}
    ends = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    config = hf.AutoConfig.for_model(name, initializer_range=0.1, **sizes, **ends, **CONFIGS[name])
    kind = hf.AutoModel if name == "bert" else hf.AutoModelForCausalLM
    return kind.from_config(config, dtype=torch.float16).eval().to(device)


def on_cpu(function, replaced, inductor=False):
    """The backend's rewriting, with CPU kernels for the layers."""

    def inner(graph, examples, **how):
        tuned = functools.cache(functools.partial(tvm_dsm.tune, target="llvm"))
        replaced.extend(replace_layers(graph, lambda layers: {each.func: tuned(each.func) for each in layers}))
        replaced.append(sum("tvm_dsm._layers" in str((node.target, node.args[:1])) for node in graph.graph.nodes))
        if inductor:
            return compile_fx_inner(graph, examples, **how)
        torch._inductor.fx_passes.post_grad.view_to_reshape(graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    compiled = torch.compile(function, backend=functools.partial(compile_fx, inner_compile=inner), dynamic=False)
    return torch._functorch.config.patch(enable_autograd_cache=False)(compiled)


def kinds(layers):
    return [str(each).split(",")[0] for each in layers]


def padded_prompt(batch, length, device="cpu"):
    ids = torch.randint(1, 80, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    return ids, mask


def check_steps(model, forward, batch, room, padded, device="cpu", twin=None):
    """The logits of three steps and the cache that they leave, against float32's."""
    ids, mask = padded_prompt(batch, 9, device)
    exact, caches = (
        copy.deepcopy(twin or model).float().to(device),
        [hf.StaticCache(model.config, room) for _ in range(2)],
    )
    more = {"attention_mask": torch.nn.functional.pad(mask, (0, room - 9), value=1)} if padded else {}
    for each, cache in zip((model, exact), caches, strict=True):
        each(ids[:, :6], past_key_values=cache, **more)
    for token in ids[:, 6:].T[:, :, None].contiguous():
        got, want = (
            each(token, past_key_values=c, **more).logits for each, c in zip((forward, exact), caches, strict=True)
        )
        assert_close(got, want, 6e-3)
    for ours, theirs in zip(caches[0].layers, caches[1].layers, strict=True):
        assert_close(ours.keys[:, :, 3:], theirs.keys[:, :, 3:], 6e-3)
        assert_close(ours.values[:, :, 3:], theirs.values[:, :, 3:], 6e-3)
        assert ours.get_seq_length() == 9


@pytest.mark.parametrize(("name", "batch", "padded"), [("llama", 1, False), ("qwen3", 3, True), ("gpt2", 2, False)])
@torch.no_grad()
def test_a_step_of_generation_is_one_run_with_three_parts_for_each_layer(name, batch, padded):
    model, replaced = made(name), []
    check_steps(model, on_cpu(model.forward, replaced), batch, 137, padded)
    *layers, runs = replaced
    first = {"llama": "stacked gemm rotary", "qwen3": "stacked gemm headnorm rotary", "gpt2": "gemm"}[name]
    mlp = "norm + gemm + gemm" if name == "gpt2" else "norm + gated gemm + gemm"
    layer = [f"norm + {first} scatter", "batched gemm + softmax + batched gemm", "gemm", mlp]
    assert (runs, kinds(layers)) == (1, ["row reduction"] * padded + 2 * layer + ["norm + gemm"])
    assert len({each.func for each in layers}) == 5 + padded


@torch.no_grad()
def test_inductor_updates_the_cache_in_place_and_stops_when_it_is_full():
    model = made("llama")
    forward = on_cpu(model.forward, [], inductor=True)
    _, (code,) = run_and_get_code(check_steps, model, forward, 2, 9, False)
    assert not [line for line in code.splitlines() if "empty_strided" in line and "9, 32)" in line]
    assert code.count("tvm_dsm._raise_counts.default(") == 1
    cache = hf.StaticCache(model.config, 9)
    model(torch.ones(2, 9, dtype=torch.int64), past_key_values=cache)
    with pytest.raises(RuntimeError, match="index out of bounds"):
        forward(torch.ones(2, 1, dtype=torch.int64), past_key_values=cache)


@torch.no_grad()
def test_inductor_gives_a_run_dense_arrays(monkeypatch):
    """It would leave the rotary tables transposed, and each call would then copy them."""
    model, ids, given, call = made("llama").model, padded_prompt(1, 16)[0], [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *arrays: given.extend(arrays) or call(kernel, *arrays))
    got = on_cpu(model.forward, [], inductor=True)(ids, use_cache=False)[0]
    assert given and all(each.is_contiguous() for each in given)
    assert_close(got, model.float()(ids, use_cache=False)[0], 6e-3)


@torch.no_grad()
def test_a_mask_that_is_broadcast_along_the_keys_is_made_dense(monkeypatch):
    def attend(q, seen):
        return torch.nn.functional.scaled_dot_product_attention(q, q, q, attn_mask=seen.expand(1, 1, 8, 8))

    graphs, inputs = [], (torch.randn(1, 2, 8, 32), torch.arange(8)[:, None] != 3)
    monkeypatch.setattr("tvm_dsm.pytorch.backend.compile_fx", lambda module, *_, **__: graphs.append(module) or module)
    assert torch.compile(attend, backend="tvm_dsm")(*inputs).equal(attend(*inputs))
    assert ".contiguous()" in graphs[0].code


@pytest.mark.parametrize("name", ["qwen2", "gpt2", "bert"])
@torch.no_grad()
def test_a_padded_forward_pass_is_one_run(name):
    model, (ids, mask), replaced = made(name), padded_prompt(2, 7), []
    options = {"attention_mask": mask, "use_cache": False}
    got, want = on_cpu(model.forward, replaced)(ids, **options)[0], copy.deepcopy(model).float()(ids, **options)[0]
    assert got.isfinite().all()
    assert_close(got[:, 3:], want[:, 3:], 6e-3)
    assert (replaced[-1], sum("softmax" in each for each in kinds(replaced[:-1]))) == (1, 2)


@torch.no_grad()
def test_through_relax_a_layer_writes_its_cache_in_place():
    model, cache = made("llama"), hf.StaticCache(made("llama").config, 16)
    model(padded_prompt(2, 4)[0], past_key_values=cache)
    mod = tvm_dsm.relax.from_torch(model, {"input_ids": torch.ones(2, 1, dtype=torch.int64), "past_key_values": cache})
    result = tvm_dsm.tune(mod, HOPPER, max_trials=0)
    assert "2 x norm + stacked gemm rotary scatter" in str(result) and "scatter_elements" not in str(result)
    assert "scatter_elements" in str(tvm_dsm.tune(mod, "llvm", max_trials=0))  # where an index is checked first


@pytest.fixture
def no_contest(monkeypatch):
    """At these sizes, and beside other tests, times say nothing."""
    monkeypatch.setattr("tvm_dsm.pytorch.backend.compare", lambda *args: (compare(*args), (1.0, 2.0))[1])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "batch", "padded"), [("llama", 1, False), ("qwen3", 3, True), ("gpt2", 2, True)])
@torch.no_grad()
def test_steps_of_generation_on_the_gpu(name, batch, padded, no_contest):
    model = made(name, "cuda")
    forward = torch.compile(model.forward, backend="tvm_dsm", fullgraph=True, options={"max_trials": 0})
    check_steps(model, forward, batch, 137, padded, "cuda")
    assert all(each.replaced for each in report()), str(report())
    assert [each.count for each in report() if "scatter" in each.layer or "softmax" in each.layer] == [2, 2], str(
        report()
    )


def through_relax(model, **options):
    """It is imported and tuned at its first call."""
    built = []

    def forward(token, **named):
        if not built:
            mod = tvm_dsm.relax.from_torch(model, {"input_ids": token, **named})
            built.append(tvm_dsm.tune(mod, HOPPER, **options).build())
        return built[0](input_ids=token, **named)

    return forward


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "batch", "padded"), [("llama", 1, False), ("qwen3", 3, True), ("gpt2", 2, True)])
@torch.no_grad()
def test_steps_of_generation_through_relax_on_the_gpu(name, batch, padded):
    model = made(name, "cuda")
    check_steps(model, through_relax(model, max_trials=0), batch, 137, padded, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("door", ["compile", "relax"])
@torch.no_grad()
def test_layers_are_timed_between_their_neighbours(door, no_contest, monkeypatch, tmp_path):
    model, seen, timed = made("llama", "cuda"), [], neighbours._timed
    monkeypatch.setattr(neighbours, "_CLOSE", 100)
    monkeypatch.setattr(neighbours, "_timed", lambda *args: (seen.append((args[2], found := timed(*args))), found)[1])
    if door == "compile":
        forward = torch.compile(model.forward, backend="tvm_dsm", options={"max_trials": 2, "work_dir": tmp_path})
    else:
        forward = through_relax(model, max_trials=16, work_dir=tmp_path)
    check_steps(model, forward, 1, 137, False, "cuda")
    ((order, outcome),) = seen
    *layers, head = (each for each in order if each is not None and (order.count(each) > 1 or each == order[-1]))
    assert layers == 2 * layers[:4] and head not in layers
    assert [saved_us >= 0 for _, saved_us in outcome] == [True] * len(set(order) - {None})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen2", "bert"])
@torch.no_grad()
def test_a_padded_forward_pass_on_the_gpu(name, no_contest):
    model, (ids, mask) = made(name, "cuda"), padded_prompt(2, 150, "cuda")
    options = {"attention_mask": mask, "use_cache": False}
    got = torch.compile(model, backend="tvm_dsm", options={"max_trials": 0})(ids, **options)[0]
    assert got.isfinite().all()
    assert_close(got[:, 3:], copy.deepcopy(model).float()(ids, **options)[0][:, 3:], 6e-3)
    assert [each.count for each in report() if "softmax" in each.layer and each.replaced] == [2]


@pytest.mark.gpu
@torch.no_grad()
def test_generate_with_a_left_padded_batch(no_contest, monkeypatch):
    monkeypatch.setattr("tvm_dsm.pytorch.backend._TRIALS", 0)
    model, (ids, mask) = made("llama", "cuda"), padded_prompt(2, 130, "cuda")
    how = {"cache_implementation": "static", "compile_config": hf.CompileConfig(backend="tvm_dsm")}
    out = model.generate(
        ids, attention_mask=mask, max_new_tokens=8, output_logits=True, return_dict_in_generate=True, **how
    )
    mask = torch.nn.functional.pad(mask, (0, 7), value=1)
    want = model.float()(out.sequences[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0)).logits
    assert_close(torch.stack(out.logits, 1), want[:, -8:], 6e-3)
    assert any("scatter" in each.layer and each.replaced for each in report())
