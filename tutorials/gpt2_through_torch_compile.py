"""Runs pretrained GPT-2 with the torch.compile backend, and prints what it replaced.

It needs torch and transformers, and downloads the model. Without an H100 every layer is left with PyTorch.
"""

import sys

import torch
import transformers

import tvm_dsm.torch

NAME = sys.argv[1] if sys.argv[1:] else "openai-community/gpt2"
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)

model = transformers.AutoModel.from_pretrained(NAME, use_cache=False).to(device).eval()
text = "A kernel that is limited by moving data gains little from faster arithmetic."
ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids.to(device)

with torch.no_grad():  # a graph that needs gradients stays with PyTorch
    want = model(ids).last_hidden_state
    compiled = torch.compile(model.to(dtype), backend="tvm_dsm", options={"max_trials": 8})
    got = compiled(ids).last_hidden_state

print(tvm_dsm.torch.report())
error = torch.dist(got.float(), want) / want.norm()
print(f"Relative error: {error:.1e}")
assert error < 5e-3
