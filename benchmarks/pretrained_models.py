"""Checks Hugging Face models, as they are downloaded, through from_torch and tune with no trials, at batch 2.

    python benchmarks/pretrained_models.py [gpt2 vit ...] [--target "cuda -arch=sm_90a"] [--dtype bfloat16] [--jobs 8]

Errors are relative to PyTorch's float32 result. In 16 bits ours may be 1.5 times that of PyTorch's own 16 bits. In
float32, a language model must also give PyTorch's 20 greedy tokens with a dynamic cache and with a static one.
A local checkpoint with only a config.json gets random weights.
"""

import argparse
import concurrent.futures
import multiprocessing
import sys
import time
from pathlib import Path

import torch
import transformers as hf
from verdicts import count_wrong

import tvm_dsm

PROMPT, NEW_TOKENS = 8, 20
PRETRAINED = {
    "gpt2": ("AutoModelForCausalLM", "openai-community/gpt2"),
    "smollm2": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "distilbert": ("AutoModel", "distilbert/distilbert-base-uncased"),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "t5": ("T5EncoderModel", "google-t5/t5-small"),
    "whisper": ("AutoModel", "openai/whisper-tiny"),
    "resnet": ("AutoModelForImageClassification", "microsoft/resnet-50"),
}
SMALL = {
    "mistral": {"sliding_window": 64},
    "gemma": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}
SIZES = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}


def place_of(name, options):
    place = PRETRAINED[name][1]
    return options.checkpoints / place.split("/")[1] if options.checkpoints else place


def loaded(name, options):
    torch.manual_seed(0)
    if name in SMALL:
        config = hf.AutoConfig.for_model(name, num_attention_heads=4, num_key_value_heads=2, **SIZES, **SMALL[name])
        return hf.AutoModelForCausalLM.from_config(config)
    kind, place = getattr(hf, PRETRAINED[name][0]), place_of(name, options)
    if options.checkpoints and not any(place.glob("*.safetensors")):
        print(f"{name} has random weights, since {place} holds none.")
        model = getattr(kind, "from_config", kind)(hf.AutoConfig.from_pretrained(place)).float()
    else:
        model = kind.from_pretrained(place, dtype=torch.float32)
    return model.encoder if name == "whisper" else model


def inputs_of(name):
    if name in ("vit", "resnet"):
        return {"pixel_values": torch.randn(2, 3, 224, 224)}
    if name == "whisper":
        return {"input_features": torch.randn(2, 80, 3000)}
    mask = torch.ones(2, PROMPT, dtype=torch.int64)
    mask[1, 2:4] = 0
    return {"input_ids": torch.randint(1000, (2, PROMPT)), "attention_mask": mask}


def greedy(step, first, mask, cache):
    tokens = [first]
    while len(tokens) < NEW_TOKENS:
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        tokens.append(step(input_ids=tokens[-1], attention_mask=mask, past_key_values=cache).logits.argmax(-1))
    return torch.cat(tokens, 1)


def same_tokens(model, inputs, prefilled, built):
    """By cache. The dynamic one goes on from what the built model made of the prompt."""
    mask, found, past = inputs["attention_mask"], {}, torch.export.Dim("past", min=2, max=PROMPT + NEW_TOKENS - 2)
    first, theirs = prefilled.logits[:, -1:].argmax(-1), model(**inputs)
    wanted = greedy(model, theirs.logits[:, -1:].argmax(-1), mask, theirs.past_key_values)
    model(**inputs, past_key_values=(static := hf.StaticCache(model.config, PROMPT + NEW_TOKENS)))
    for label, cache, axes in (("dynamic", prefilled.past_key_values, {2: past}), ("static", static, None)):
        example = {"input_ids": first, "attention_mask": torch.cat([mask, mask[:, :1]], 1), "past_key_values": cache}
        step = built(
            model,
            example,
            {"attention_mask": {1: past + 1 if axes else torch.export.Dim.DYNAMIC}, "past_key_values": axes},
        )
        found[label] = greedy(step, first, mask, cache).equal(wanted)
    return found


def check(name, options):
    def built(module, example, axes=None):
        return tvm_dsm.tune(tvm_dsm.relax.from_torch(module, example, axes), options.target, max_trials=0).build()

    def error(result):
        return float(torch.dist(result[0].float(), exact) / exact.norm())

    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    device, dtype = "cuda" if "cuda" in options.target else "cpu", getattr(torch, options.dtype)
    model = loaded(name, options).eval().to(device)
    inputs = {key: x.to(device) for key, x in inputs_of(name).items()}
    exact, started = model(**inputs)[0], time.perf_counter()
    model = model.to(dtype)
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    ours, theirs = error(result := built(model, inputs)(**inputs)), error(model(**inputs))
    generates = dtype == torch.float32 and "past_key_values" in result and not options.no_tokens
    tokens = same_tokens(model, inputs, result, built) if generates else {}
    is_right = ours < max(1e-4, 1.5 * theirs) and all(tokens.values())
    words = "".join(
        f", {'the same' if same else 'OTHER'} tokens with a {label} cache" for label, same in tokens.items()
    )
    return is_right, f"error {ours:.1e} (PyTorch's {theirs:.1e}){words}, {time.perf_counter() - started:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*PRETRAINED, *SMALL], help=" ".join([*PRETRAINED, *SMALL]))
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--checkpoints", type=Path, help="a folder of gpt2/, t5-small/ and so on, in place of the hub")
    parser.add_argument("--no-tokens", action="store_true", help="leaves out the greedy tokens")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        return count_wrong({pool.submit(check, name, options): f"{name:11}" for name in options.names})


if __name__ == "__main__":
    sys.exit(main())
