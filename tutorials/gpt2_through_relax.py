"""Compiles pretrained GPT-2 through Relax, once for every length, and checks it against PyTorch.

It needs torch and transformers, and downloads the model. On an H100 the products are in float16.
"""

import sys

import torch
import transformers
import tvm
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

import tvm_dsm

NAME = sys.argv[1] if sys.argv[1:] else "openai-community/gpt2"
PROMPT, NEW_TOKENS = "The fastest way to move data is", 8


class Logits(torch.nn.Module):
    """TVM's importer needs the mask to be given, and no cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask, use_cache=False).logits


def with_mask(ids):
    length = ids.shape[1]
    return ids, torch.full((1, 1, length, length), -1e9, device=ids.device).triu(1)


def greedy(logits, ids):
    for _ in range(NEW_TOKENS):
        ids = torch.cat([ids, logits(*with_mask(ids))[:, -1:].argmax(-1)], 1)
    return ids


torch.set_grad_enabled(False)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
reference = Logits(transformers.AutoModelForCausalLM.from_pretrained(NAME)).eval()
ids = tokenizer(PROMPT, return_tensors="pt").input_ids

length = torch.export.Dim("length", max=1024)
exported = torch.export.export(reference, with_mask(ids), dynamic_shapes=({1: length}, {2: length, 3: length}))
mod = from_exported_program(exported)

on_h100 = tvm.cuda().exist and tvm.cuda().compute_version == "9.0"
if on_h100:  # the importer takes only float32 models, and the tensor-core plans only 16-bit operands
    mod = relax.transform.FoldConstant()(relax.transform.ToMixedPrecision(out_dtype="float32")(mod))
    ids, reference = ids.cuda(), reference.cuda()

result = tvm_dsm.tune(mod, "cuda -arch=sm_90a" if on_h100 else "llvm", max_trials=0)  # or give it a budget
print(result)
model = result.build()

got, want = model(*with_mask(ids)), reference(*with_mask(ids))
error = torch.dist(got.float(), want) / want.norm()
ours, theirs = (tokenizer.decode(greedy(each, ids)[0]) for each in (model, reference))
print(f"tvm_dsm: {ours!r}\nPyTorch: {theirs!r}\nRelative error of the logits: {error:.1e}")
assert error < (5e-3 if on_h100 else 1e-5) and ours == theirs
