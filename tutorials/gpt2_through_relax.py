"""Compiles pretrained GPT-2 through Relax, once for every length, and checks it against PyTorch.

It needs torch and transformers, and downloads the model. On an H100 the model is in float16.
"""

import sys

import torch
import transformers
import tvm

import tvm_dsm

NAME = sys.argv[1] if sys.argv[1:] else "openai-community/gpt2"
PROMPT, NEW_TOKENS = "The fastest way to move data is", 8

on_h100 = tvm.cuda().exist and tvm.cuda().compute_version == "9.0"
device, dtype = ("cuda", torch.float16) if on_h100 else ("cpu", torch.float32)

torch.set_grad_enabled(False)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
reference = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)
prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)


def greedy(model, ids):
    """The text, and the logits of its last token."""
    for _ in range(NEW_TOKENS):
        logits = model(ids, use_cache=False).logits[:, -1:]
        ids = torch.cat([ids, logits.argmax(-1)], 1)
    return tokenizer.decode(ids[0]), logits.float()


length = torch.export.Dim("length", max=1024)
mod = tvm_dsm.relax.from_torch(reference, {"input_ids": prompt, "use_cache": False}, {"input_ids": {1: length}})
result = tvm_dsm.tune(mod, "cuda -arch=sm_90a" if on_h100 else "llvm", max_trials=0)  # or give it a budget
print(result)

(ours, got), (theirs, want) = greedy(result.build(), prompt), greedy(reference, prompt)
error = torch.dist(got, want) / want.norm()
print(f"tvm_dsm: {ours!r}\nPyTorch: {theirs!r}\nRelative error of the logits: {error:.1e}")
assert error < (5e-3 if on_h100 else 1e-5) and ours == theirs
