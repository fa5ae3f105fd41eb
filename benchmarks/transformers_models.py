"""Prints the table of models in docs/performance.md. It needs an H100, PyTorch and transformers.

python benchmarks/transformers_models.py gpt2 llama-1b --tokens 16 128
python benchmarks/transformers_models.py gpt2 --tokens 128 --relax
"""

import argparse
import functools
import statistics
import time

import torch
import transformers

import tvm_dsm.torch
from tvm_dsm.runtime.timing import replayed_us


def decoder(kind, width, hidden, heads, shared_heads):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": 4}
    return functools.partial(kind, **sizes, num_attention_heads=heads, num_key_value_heads=shared_heads)


MODELS = {
    "gpt2": transformers.GPT2Config,
    "bert-base": transformers.BertConfig,
    "llama-1b": decoder(transformers.LlamaConfig, 2048, 8192, 32, 8),
    "qwen-1.5b": decoder(transformers.Qwen2Config, 1536, 8960, 12, 2),
}


class HiddenStates(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModel.from_config(MODELS[name](use_cache=False)).eval()

    def forward(self, ids):
        return self.model(ids).last_hidden_state


def error_of(got, want):
    return float(torch.dist(got.double(), want) / want.norm())


def through_compile(name, tokens):
    with torch.device("cuda"):
        model, ids = HiddenStates(name).bfloat16(), torch.randint(1000, (1, tokens))
    want, found = model.double()(ids), []
    for backend in ("inductor", "tvm_dsm"):
        torch.compiler.reset()
        call = functools.partial(torch.compile(model.bfloat16(), backend=backend, dynamic=False), ids)
        found.append((error_of(call(), want), replayed_us([call] * 3)))
    (their_error, theirs), (error, ours) = found
    print(f"| {name} | {tokens} | {theirs:.0f} | {ours:.0f} | {theirs / ours:.2f} | {their_error:.1e} | {error:.1e} |")
    print(tvm_dsm.torch.report(clear=True), flush=True)
    return theirs / ours


def through_relax(name, tokens, trials):
    """The time is the host's, for calls back to back."""
    model, ids = HiddenStates(name).bfloat16(), torch.randint(1000, (1, tokens))
    result = tvm_dsm.tune(tvm_dsm.relax.from_torch(model, (ids,)), "cuda -arch=sm_90a", max_trials=trials)
    built, times, ids = result.build(), [], ids.cuda()
    for _ in range(7):
        started = time.perf_counter()
        outputs = [built(ids) for _ in range(10)]
        torch.cuda.synchronize()
        times.append(1e5 * (time.perf_counter() - started))
    error = error_of(outputs[-1], model.cuda().double()(ids))
    print(f"{name}, {tokens} tokens: {statistics.median(times):.0f} us, of which ours {result.time_us:.0f}")
    print(f"Relative error {error:.1e}", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[16, 128])
    parser.add_argument("--relax", action="store_true")
    parser.add_argument("--trials", type=int, default=64, help="for Relax")
    options = parser.parse_args()
    cases = [(name, tokens) for name in options.models for tokens in options.tokens]
    if options.relax:
        for case in cases:
            through_relax(*case, options.trials)
    else:
        print(f"geometric mean {statistics.geometric_mean([through_compile(*case) for case in cases]):.2f}")


if __name__ == "__main__":
    main()
