"""Generates 64 greedy tokens from pretrained models through each door, and checks the logits of every step.

    python benchmarks/pretrained_generation.py [gpt2 smollm2] [--doors compile relax] [--dtype float16] [--jobs 4]

A step's error is relative to float32's logits for the same tokens, apart from a shift of them all, which changes no
probability. The mean and the largest of ours may each be 1.5 times those of PyTorch's own 16 bits. Without a GPU only
the relax door compiles anything.
"""

import argparse
import concurrent.futures
import copy
import itertools
import multiprocessing
import sys
from pathlib import Path

import torch
import transformers as hf
from pretrained_models import PRETRAINED, loaded, place_of
from verdicts import count_wrong

import tvm_dsm.torch

PROMPT, TOKENS = "A kernel that is limited by moving data", 64


def steps(model, step, prompt, forced=None):
    """The tokens and their logits. The prompt runs as it is, as under generate()."""
    cache = hf.StaticCache(model.config, prompt.shape[1] + TOKENS)
    logits, tokens = [model(prompt, past_key_values=cache).logits[:, -1]], []
    for at in range(TOKENS):
        tokens.append(logits[-1].argmax(-1, keepdim=True) if forced is None else forced[:, at : at + 1])
        if at + 1 < TOKENS:
            logits.append(step(input_ids=tokens[-1], past_key_values=cache).logits[:, -1])
    return torch.cat(tokens, 1), torch.cat(logits)


def through_compile(model, prompt, trials):
    options = {"max_trials": trials, "triton.cudagraphs": True}
    made = model.generate(
        prompt,
        min_new_tokens=TOKENS,
        max_new_tokens=TOKENS,
        do_sample=False,
        cache_implementation="static",
        compile_config=hf.CompileConfig(backend="tvm_dsm", mode=None, options=options),
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert any(each.replaced for each in tvm_dsm.torch.report()), "nothing was compiled"
    return made.sequences[:, -TOKENS:], torch.cat(made.logits)


def through_relax(model, prompt, trials):
    target, built = "cuda -arch=sm_90a" if prompt.is_cuda else "llvm", []

    def step(**inputs):
        if not built:
            built.append(tvm_dsm.tune(tvm_dsm.relax.from_torch(model, inputs), target, max_trials=trials).build())
        return built[0](**inputs)

    return steps(model, step, prompt)


DOORS = {"compile": through_compile, "relax": through_relax}


def check(name, door, options):
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    exact = loaded(name, options).eval().to("cuda" if torch.cuda.is_available() else "cpu")
    model = copy.deepcopy(exact).to(getattr(torch, options.dtype))
    tokenizer = hf.AutoTokenizer.from_pretrained(place_of(name, options))
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.to(model.device)
    tokens, logits = DOORS[door](model, prompt, options.trials)
    want = exact(torch.cat([prompt, tokens[:, :-1]], 1)).logits[0, -TOKENS:]
    ours, theirs = (
        (each.float() - want).std(1) / want.std(1) for each in (logits, steps(model, model, prompt, tokens)[1])
    )
    is_right = ours.mean() < 1.5 * theirs.mean() and ours.max() < 1.5 * theirs.max()
    words = f"mean {ours.mean():.1e} (PyTorch's {theirs.mean():.1e}), largest {ours.max():.1e} ({theirs.max():.1e})"
    return bool(is_right), f"{words}: {tokenizer.decode(tokens[0, :12])!r}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models = [name for name, (kind, _) in PRETRAINED.items() if kind == "AutoModelForCausalLM"]
    parser.add_argument("names", nargs="*", default=models, help=" ".join(models))
    parser.add_argument("--doors", nargs="+", default=list(DOORS), choices=DOORS)
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16"))
    parser.add_argument("--trials", type=int, default=0)
    parser.add_argument("--checkpoints", type=Path, help="a folder of gpt2/ and so on, in place of the hub")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, spawn, max_tasks_per_child=1) as pool:
        cases = itertools.product(options.names, options.doors)
        return count_wrong({pool.submit(check, *case, options): f"{' through '.join(case):25}" for case in cases})


if __name__ == "__main__":
    sys.exit(main())
