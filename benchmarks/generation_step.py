"""Times a step of text generation by Llama-1B with random weights, in a CUDA graph. It needs an H100 and transformers.

    python benchmarks/generation_step.py [--batch 1] [--bits 16 4] [--backends tvm_dsm inductor]

The cache has 1,024 places, of which a prompt fills 512. With 4 bits the layers are in the form of compressed-tensors,
in groups of 128, and the head stays in bfloat16.
"""

import argparse

import torch
import transformers

import tvm_dsm.torch
from tvm_dsm.pytorch.checkpoints.layouts import PackQuantized
from tvm_dsm.pytorch.checkpoints.modules import QuantisedLinear
from tvm_dsm.runtime.timing import replayed_us

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
CONFIG = transformers.LlamaConfig(**SIZES, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
ROOM, PROMPT, GROUP = 1024, 512, 128


def in_four_bits(model):
    for name, linear in list(model.base_model.named_modules()):
        if isinstance(linear, torch.nn.Linear):
            (n, k), groups = linear.weight.shape, linear.weight.float().unflatten(1, (-1, GROUP))
            scales = groups.abs().amax(2) / 7
            codes = ((groups / scales[..., None]).round().int() + 8).view(n, -1, 8)
            words = (codes << torch.arange(0, 32, 4, dtype=torch.int32)).sum(2, dtype=torch.int32)
            arrays = {"weight_packed": words, "weight_scale": scales.bfloat16()}
            layout = PackQuantized(4, GROUP, has_zeros=False, is_reordered=False)
            model.base_model.set_submodule(name, QuantisedLinear(n, k, layout, arrays, None))


def stepper(model, forward, prompt):
    cache = transformers.StaticCache(config=CONFIG, max_cache_len=ROOM)
    model(prompt[:, :-1], past_key_values=cache, logits_to_keep=1)
    token = prompt[:, -1:].clone()
    return lambda: forward(token, past_key_values=cache).logits.float()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--bits", type=int, nargs="+", choices=(16, 4), default=(16, 4))
    parser.add_argument("--backends", nargs="+", default=["tvm_dsm"])
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    for bits in options.bits:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
            prompt = torch.randint(CONFIG.vocab_size, (options.batch, PROMPT + 1))
            if bits == 4:
                in_four_bits(model)
        want = stepper(model, model.forward, prompt)()
        for backend in options.backends:
            step = stepper(model, torch.compile(model.forward, backend=backend, dynamic=False, fullgraph=True), prompt)
            error = torch.dist(step(), want) / want.norm()
            print(f"{bits} bits, {backend}: {replayed_us([step], 15):.0f} us, {error:.1e} from eager", flush=True)
    print(tvm_dsm.torch.report())


if __name__ == "__main__":
    main()
