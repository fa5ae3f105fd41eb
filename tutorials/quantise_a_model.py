"""Rounds a small language model's layers to 4 bits, and prints its perplexity and its speed before and after.

It needs torch and transformers, and downloads the model. Only on an H100 does generate() compile its steps, and so read
the 4-bit codes as they are. Elsewhere PyTorch decodes the weights at each step, which is slower.
"""

import pydoc_data.topics
import sys
import time

import torch
import transformers

import tvm_dsm.torch

NAME, GROUP, TOKENS = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 64
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.set_grad_enabled(False)


class FourBits(torch.nn.Module):
    """Plain PyTorch. The backend finds the codes and the scales in what `forward` computes."""

    def __init__(self, linear):
        super().__init__()
        groups = linear.weight.float().unflatten(1, (-1, GROUP))
        scales = (groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8).to(dtype)
        codes = (groups / scales).nan_to_num().round().clamp(-8, 7).int() + 8
        self.register_buffer("words", (codes.view(len(codes), -1, 8) << self.shifts()).sum(2, dtype=torch.int32))
        self.register_buffer("scales", scales)
        self.bias = linear.bias

    def shifts(self):
        return torch.arange(0, 32, 4, dtype=torch.int32, device=device)

    def forward(self, x):
        codes = (self.words[:, :, None] >> self.shifts() & 15) - 8
        return torch.nn.functional.linear(x, (codes.view(len(codes), -1, GROUP) * self.scales).flatten(1), self.bias)


model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)
text = transformers.AutoTokenizer.from_pretrained(NAME)(pydoc_data.topics.topics["execmodel"], return_tensors="pt")
ids, count = text.input_ids[:, :512].to(device), TOKENS if device == "cuda" else 2


def measure(label):
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "cache_implementation": "static"}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    for _ in range(2):  # the first tunes each distinct layer
        started = time.perf_counter()
        made = model.generate(ids[:, :8], compile_config=transformers.CompileConfig(backend="tvm_dsm"), **options)
        last = made.logits[-1].cpu()
    speed, perplexity = count / (time.perf_counter() - started), model(ids, labels=ids).loss.exp()
    print(
        f"{label}: {model.get_memory_footprint() >> 20} MiB, perplexity {perplexity:.1f}, {speed:.1f} tokens a second"
    )
    return last.float(), model(made.sequences[:, :-1]).logits[:, -1].float().cpu()


measure("As it was")
for name, module in list(model.base_model.named_modules()):
    if isinstance(module, torch.nn.Linear):
        model.base_model.set_submodule(name, FourBits(module))
got, want = measure("In 4 bits")
print(f"{tvm_dsm.torch.report()}\nRelative error: {torch.dist(got, want) / want.norm():.1e}")
assert torch.dist(got, want) < 2e-2 * want.norm()
