"""Quantised Hugging Face checkpoints, and experts. compressed-tensors packs its own; the others follow their specs."""

import copy
import json

import numpy as np
import pytest
from programs import HOPPER
from test_quantised import AWQ_ORDER, packed
from test_transformers import check_steps, hf, kinds, no_contest, on_cpu, torch  # noqa: F401

import tvm_dsm
from tvm_dsm.errors import FormatError

storage = pytest.importorskip("safetensors.torch")
from models import assert_close  # noqa: E402

from tvm_dsm.torch import from_pretrained, report  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

SIZES = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
EXPERTS = {
    "llama": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


def in_4_bits(w, group, order=None):
    """Codes, and for each group its zero points and scales, and then the weights that they stand for."""
    groups = torch.arange(w.shape[1]) // group if order is None else order
    scales = (w.abs().max() / 7 * (0.5 + torch.rand(len(w), w.shape[1] // group))).half()
    zeros = torch.randint(6, 11, scales.shape)
    codes = ((w / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, 15)
    return codes.numpy(), zeros.numpy(), scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(w, config):
    order = torch.arange(w.shape[1]) // 32
    order = order[torch.randperm(len(order))] if config["desc_act"] else order
    codes, zeros, scales, exact = in_4_bits(w, 32, order)
    arrays = {"qweight": packed(codes.T, 0), "qzeros": packed(zeros.T - ("checkpoint_format" not in config))}
    return arrays | {"scales": scales.T, "g_idx": order.int()}, exact


def awq(w, config):
    codes, zeros, scales, exact = in_4_bits(w, 64)
    return {
        "qweight": packed(codes.T, -1, AWQ_ORDER),
        "qzeros": packed(zeros.T, -1, AWQ_ORDER),
        "scales": scales.T,
    }, exact


def fp8(w, config):
    rows, cols = config.get("weight_block_size", w.shape)
    scales = w.abs().max() / 400 * (1 + torch.rand(-(-len(w) // rows), -(-w.shape[1] // cols)))
    whole = scales.repeat_interleave(rows, 0).repeat_interleave(cols, 1)[: len(w), : w.shape[1]]
    codes = (w / whole).to(torch.float8_e4m3fn)
    own = {"weight_scale_inv": scales} if "weight_block_size" in config else {"weight_scale": scales[0, 0]}
    return {"weight": codes, "input_scale": torch.tensor(1.0), **own}, codes.float() * whole


def compressed(w, config):
    library = pytest.importorskip("compressed_tensors")
    scheme = library.quantization.QuantizationScheme(**config["config_groups"]["group_0"])
    own, kind = scheme.weights, library.compressors.BaseCompressor.get_value_from_registry(config["format"])
    largest = 400 if own.type == "float" else 2 ** (own.num_bits - 1)
    scales = (w.abs().max() / largest * (1 + torch.rand(len(w), w.shape[1] // (own.group_size or w.shape[1])))).half()
    zeros = {} if own.symmetric else {"weight_zero_point": torch.randint(-2, 3, scales.shape, dtype=torch.int8)}
    arrays = kind.compress({"weight": w, "weight_scale": scales, **zeros}, scheme)
    return arrays, kind.decompress(arrays | {"weight_scale": scales.float()}, scheme)["weight"]


def scheme(form, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return compressed, {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}
KINDS = {
    "gptq": (gptq, GPTQ),
    "gptq_v2 reordered": (gptq, GPTQ | {"desc_act": True, "checkpoint_format": "gptq_v2"}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}),
    "fp8 blocks": (fp8, {"quant_method": "fp8", "weight_block_size": [96, 64]}),
    "fp8": (fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "w4": scheme("pack-quantized", num_bits=4, strategy="group", group_size=32),
    "w4 with zeros": scheme("pack-quantized", num_bits=4, strategy="group", group_size=64, symmetric=False),
    "w8": scheme("pack-quantized", num_bits=8, strategy="channel"),
    "int8": scheme("int-quantized", num_bits=8, strategy="channel"),
    "fp8 rows": scheme("float-quantized", num_bits=8, strategy="channel", type="float"),
}


def saved(folder, name, kind, change=lambda arrays, config: None):
    """It gives the model with the decoded weights."""
    torch.manual_seed(0)
    sizes = SIZES | EXPERTS[name] | {"vocab_size": 80, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
    config = hf.AutoConfig.for_model(name, initializer_range=0.1, **sizes)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
    path, (quantise, scheme) = folder / "model.safetensors", copy.deepcopy(KINDS[kind])
    exact = {key: each.clone() for key, each in storage.load_file(path).items()}
    arrays = dict(exact)
    for key in [each for each in exact if each.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        own, decoded = quantise(arrays.pop(key).float(), scheme)
        arrays |= {key.removesuffix("weight") + end: torch.as_tensor(each).contiguous() for end, each in own.items()}
        exact[key] = decoded.half().contiguous()
    storage.save_file(exact, path)
    model = copy.deepcopy(hf.AutoModelForCausalLM.from_pretrained(folder))
    change(arrays, scheme)
    storage.save_file(arrays, path)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": scheme}))
    return model


MODELS = [*(("llama", each) for each in KINDS), ("mixtral", "awq"), ("olmoe", "w4"), ("qwen3_moe", "fp8 blocks")]
COMPILED = [MODELS[i] for i in (1, 6, 10, 12)]


@pytest.mark.parametrize(("name", "kind"), MODELS)
@torch.no_grad()
def test_a_checkpoint_keeps_its_bytes_and_gives_the_decoded_models_logits(name, kind, tmp_path, caplog):
    exact, ids = saved(tmp_path, name, kind), torch.arange(14).view(2, 7)
    model = from_pretrained(tmp_path)
    assert "UNEXPECTED" not in caplog.text and "MISSING" not in caplog.text
    assert model.get_memory_footprint() < 0.7 * exact.get_memory_footprint()
    assert_close(model(ids).logits, exact(ids).logits, 2e-3)


@pytest.mark.parametrize(("name", "kind"), COMPILED)
@torch.no_grad()
def test_a_step_reads_the_codes_in_our_layers(name, kind, tmp_path):
    exact, model, replaced = saved(tmp_path, name, kind), from_pretrained(tmp_path), []
    check_steps(model, on_cpu(model.forward, replaced), 2, 16, False, twin=exact)
    found = kinds(replaced[:-1])
    gated = "norm + quantised gated gemm + quantised gemm"
    assert (gated if name == "llama" else "grouped quantised gated gemm + grouped quantised gemm") in found
    assert "quantised stacked gemm" in found[0] and (name != "llama" or replaced[-1] == 1)


@pytest.mark.parametrize("name", ["mixtral", "olmoe", "qwen3_moe"])
@torch.no_grad()
def test_transformers_own_experts_get_the_grouped_gemm(name, tmp_path):
    model, replaced = saved(tmp_path, name, "fp8"), []
    model.set_experts_implementation("batched_mm")
    check_steps(model, on_cpu(model.forward, replaced), 2, 16, False)
    assert "grouped gated gemm + grouped gemm" in kinds(replaced[:-1])


@pytest.mark.parametrize(("name", "kind"), [MODELS[5], MODELS[12]])
@torch.no_grad()
def test_through_relax_too(name, kind, tmp_path):
    exact, inputs = saved(tmp_path, name, kind), {"input_ids": torch.arange(6).view(2, 3), "use_cache": False}
    mod = tvm_dsm.relax.from_torch(from_pretrained(tmp_path), inputs)
    assert_close(tvm_dsm.tune(mod, "llvm").build()(**inputs).logits, exact.float()(**inputs).logits, 6e-3)
    text = str(tvm_dsm.tune(mod, HOPPER, max_trials=0))
    assert ("norm + quantised gated" if name == "llama" else "grouped quantised gated") in text


@torch.no_grad()
def test_scaled_mm_gets_the_fp8_tensor_cores():
    w, scales = torch.randn(48, 64).to(torch.float8_e4m3fn), torch.rand(1, 48)

    def layer(x, product=torch._scaled_mm):
        own = x.float().abs().amax(1, keepdim=True) / 512  # so that some are beyond the type's range
        return product((x / own).to(w.dtype), w.T, own, scales, out_dtype=torch.float16)

    x, replaced = torch.randn(5, 64).half(), []
    want = layer(x, lambda x, w, a, b, **_: (x.double() * a) @ (w.double() * b))
    np.testing.assert_allclose(on_cpu(layer, replaced)(x), want, rtol=2e-3, atol=2e-3)
    assert kinds(replaced[:-1])[-1] == "fp8 gemm"


def with_array(key, array):
    return lambda arrays, config: arrays.update({f"model.{key}": array})


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("gptq", lambda _, config: config.update(bits=3), "bits is 3"),
        ("gptq", lambda _, config: config.update(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        ("gptq", lambda _, config: config.update(group_size=64), "no layout of 128 -> 128"),
        ("gptq", with_array("layers.0.mlp.up_proj.g_idx", torch.arange(128).int()), "a group that does not exist"),
        ("awq", lambda _, config: config.update(version="gemv"), "version is 'gemv'"),
        ("awq", with_array("layers.0.mlp.act_fn.scales", torch.ones(64)), "act_fn is quantised"),
        ("fp8", lambda _, config: config.update(quant_method="bitsandbytes"), "quant_method is 'bitsandbytes'"),
        ("fp8", with_array("layers.0.mlp.up_proj.weight_global_scale", torch.ones(1)), "weight_global_scale"),
        ("fp8", with_array("embed_tokens.weight_scale", torch.ones(1)), "embed_tokens is quantised"),
        ("w4", lambda _, config: config.update(format="nvfp4-pack-quantized"), "format is 'nvfp4-pack-quantized'"),
        ("w4", lambda _, config: config.update(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
    ],
)
def test_another_layout_is_refused_by_name(kind, change, message, tmp_path):
    saved(tmp_path, "llama", kind, change)
    with pytest.raises(FormatError, match=message):
        from_pretrained(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kind"), MODELS)
@torch.no_grad()
def test_steps_of_generation_on_the_gpu(name, kind, tmp_path, no_contest):  # noqa: F811
    exact, model = saved(tmp_path, name, kind), from_pretrained(tmp_path).cuda()
    forward = torch.compile(model.forward, backend="tvm_dsm", fullgraph=True, options={"max_trials": 0})
    check_steps(model, forward, 2, 137, False, "cuda", exact)
    assert any("quantised gated" in each.layer and each.replaced for each in report()), str(report())
