"""Generates text with a pretrained model through the torch.compile backend, and prints its tokens a second.

It needs torch and transformers, and downloads the model. Without an H100, generate() compiles nothing.
"""

import sys
import time

import torch
import transformers

import tvm_dsm.torch

NAME, TOKENS = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct", 64
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.set_grad_enabled(False)

model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer("A kernel that is limited by moving data", return_tensors="pt").to(device)


def generate():
    return model.generate(
        **prompt,
        min_new_tokens=TOKENS,
        max_new_tokens=TOKENS,
        do_sample=False,
        cache_implementation="static",
        compile_config=transformers.CompileConfig(backend="tvm_dsm"),
        output_logits=True,
        return_dict_in_generate=True,
    )


generate()  # which tunes each distinct layer
started = time.perf_counter()
made = generate()
text = tokenizer.decode(made.sequences[0])
print(f"{text}\n\n{TOKENS / (time.perf_counter() - started):.0f} tokens a second\n{tvm_dsm.torch.report()}")

want = model.float()(made.sequences[:, :-1]).logits[0, -TOKENS:]
error = torch.dist(torch.cat(made.logits).float(), want) / want.norm()
print(f"Relative error: {error:.1e}")
assert error < 1e-2
