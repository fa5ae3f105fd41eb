"""An export takes seconds whatever its size, so the cases of a test share one module."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import tvm
from programs import HOPPER

import tvm_dsm
from tvm_dsm.relax import from_torch

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
nn, F, Dim = torch.nn, torch.nn.functional, torch.export.Dim

NAN, INF = float("nan"), float("inf")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def built(module, example, axes=None, device="cpu"):
    module = module if isinstance(module, nn.Module) else Calling(module)
    return tvm_dsm.tune(from_torch(module, example, axes), "llvm" if device == "cpu" else HOPPER, max_trials=0).build()


def assert_same(got, want, **tolerances):
    torch.testing.assert_close(got, want, equal_nan=True, **tolerances)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("device", DEVICES)
def test_what_tvms_importer_gets_wrong(device):
    def cases(x, i, j, pixels, zeros):
        return {
            "last": x[:, -1],
            "listed": x[[-1, 1]],
            "two indices": x[:, i, j],
            "indices apart": x[i, :, j],
            "range": torch.arange(4, device=x.device) / 4 + x[0, :, 0],
            "halves": i * 0.5,
            "pixels": pixels / 255,
            "alpha": torch.add(x, x.flip(0), alpha=3),
            "divisor": F.avg_pool2d(x, 2, divisor_override=1),
            "nearest": F.interpolate(x, 7),
            "bilinear": F.interpolate(x[None], (7, 7), mode="bilinear"),
            "softmax": zeros.softmax(0) * 32000,
            "mean": (zeros[:4096] + 1).mean(),
            "floor": (i // 2, i % 2, i.div(2, rounding_mode="trunc"), j // i),
            "running": (x > 0).cumsum(-1),
            "scattered": x.index_put((i,), x[:2], accumulate=True),
            "best": (zeros[:1000].float() + torch.arange(1000, device=x.device) % 999).topk(2),
        }

    inputs = noise(3, 4, 5), torch.tensor([-3, 2]), torch.tensor([4, -1]), torch.tensor([0, 128, 255]).byte()
    inputs = [x.to(device) for x in (*inputs, torch.zeros(32000).half())]
    assert_same(built(cases, inputs, device=device)(*inputs), cases(*inputs))


@pytest.mark.parametrize("device", DEVICES)
def test_nans_infinities_and_rounding_are_pytorchs(device):
    def cases(x, y, hidden, q):
        return {
            "relu": x.relu(),
            "clamp": (x.clamp(-1, 1), torch.minimum(x, y)),
            "compared": (x != x, x == x, ~(x < y), ~(x >= y), x.bool()),
            "cancelled": (x - x, x * 0, x / 0, (y + 1e10) - 1e10),
            "small": (y * 1e-9).tanh() * 1e9,
            "extremes": (x.max(0), x.argmin(), x[1:2].amax(), x.sort(stable=True), F.max_pool1d(x[None], 2)),
            "whole quotients": ((y * 41) / 41 == y, y // 0.1),
            "rounded": (y / 3 - (y / 3).bfloat16().float()) * 1000,
            "masked": F.scaled_dot_product_attention(q, q, q, hidden),
        }

    inputs = torch.tensor([1, -INF, NAN, INF, 0, -2]), torch.arange(1.0, 7), torch.ones(3, 3).tril(-1).bool()
    inputs = (*inputs, noise(1, 2, 3, 8))
    got = built(cases, inputs, device=device)(*(x.to(device) for x in inputs))
    assert_same(got, cases(*inputs), check_device=False)


def test_one_import_takes_every_extent_that_pytorch_allows():
    def cases(x, longer, twice):
        n = x.shape[1]
        both, steps = torch.cat([x, x[:, -1:]], 1) * longer, torch.arange(n)
        made = both.softmax(1), x.mean(1), x[:, -6::2], x.cumsum(1), x[:, steps.flip(0)], x.sort()[0], x / n**0.5
        return *made, twice.view(-1, 2).sum(1) + x, F.interpolate(x[None], scale_factor=2), F.pad(x, (1, 2)), n + 1

    def inputs(n):
        return noise(2, n), noise(n + 1), noise(2 * n)

    n = Dim("length", min=3, max=40)
    model = built(cases, inputs(5), ({1: n}, {0: n + 1}, {0: 2 * n}))
    for length in (3, 8, 40):
        assert_same(model(*inputs(length)), cases(*inputs(length)))
    for wrong in (inputs(2), inputs(41), (*inputs(5)[:2], noise(12))):
        with pytest.raises(tvm_dsm.Error, match="length"):
            model(*wrong)


def test_a_length_that_takes_another_branch_is_refused():
    model = built(lambda x: x[1:] if x.shape[0] > 1 else x, (noise(4),), ({0: Dim("length")},))
    assert_same(model(noise(2)), noise(2)[1:])
    with pytest.raises(tvm_dsm.Error, match="length >= 2"):
        model(noise(1))


def test_buffers_and_inputs_that_forward_changes_are_changed(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))
            self.register_buffer("previous", torch.zeros(1))
            self.table = nn.Embedding(10, 2)

        def forward(self, totals, ids, *, step):
            before, self.previous = self.previous, self.calls + step
            self.calls += step
            totals["all"][1:] += 1
            self.last = self.table(ids)  # which is never read
            return {"calls": self.calls.clone(), "before": before, "rest": (self.last, ids // ids, None)}

    module, ids = Counter(), torch.tensor([1, 9])
    model = built(module, {"totals": (totals := {"all": torch.zeros(2)}), "ids": ids, "step": 1})
    model.export(tmp_path / "counter.so")
    for call in (1, 2, 3):
        got = model(totals, ids, step=1)
        assert (got["calls"].item(), got["before"].item(), totals["all"].tolist()) == (call, call - 1, [0, call])
    assert_same(got["rest"], (module.table(ids), ids // ids, None))
    for bad, words in ((10**8, "embedding.*out of range"), (-1, "out of range"), (0, "divided by zero")):
        with pytest.raises(tvm_dsm.Error, match=words):
            model(totals, torch.tensor([1, bad]), step=1)
    with pytest.raises(tvm_dsm.Error, match="step was 1"):
        model(totals, ids, step=2)
    assert (module.calls.item(), totals["all"][1].item()) == (0, 3)
    assert tvm_dsm.load(tmp_path / "counter.so")(totals, ids, step=1)["calls"].item() == 1


class Stateful(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    "module, words",
    [
        (Calling(lambda x: x[x > 0]), r"aten\.index.* at .*test_from_torch\.py:\d+.*self.function"),
        (Calling(lambda x: x * x.sum().item()), "item.*depends on the values"),
        (Calling(lambda x: x + 1 if x.sum() > 0 else x), r"cannot trace the module at .*test_from_torch\.py"),
        (nn.Dropout(), "dropout.*eval"),
        (Stateful(), r"self\.calls.*buffer"),
    ],
)
def test_a_refusal_names_the_cause(module, words):
    with pytest.raises(tvm_dsm.Error, match=words):
        from_torch(module, (noise(4),))


def test_weights_are_held_once_and_keep_their_values():
    module = nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 512, bias=False))
    module[1].weight, ids = module[0].weight, torch.tensor([1, 2])
    address, want = module[0].weight.data_ptr(), module(ids)
    mod = from_torch(module, (ids,))
    operands = [arg for binding in mod["main"].body.blocks[0].bindings for arg in getattr(binding.value, "args", ())]
    assert {arg.value.data_ptr() for arg in operands if isinstance(arg, tvm.ir.GenericConst)} == {address}
    model = tvm_dsm.tune(mod, "llvm").build()
    nn.init.zeros_(module[0].weight)
    assert_same(model(ids), want, rtol=1e-5, atol=1e-4)


def decoder(kind, **sizes):
    torch.manual_seed(0)
    sizes |= {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16}
    config = hf.AutoConfig.for_model(kind, num_attention_heads=4, num_key_value_heads=2, **sizes)
    return hf.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_static", [False, True])
@torch.no_grad()
def test_a_cache_goes_on_from_call_to_call(is_static, device):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    module = (decoder("qwen3_moe", **experts) if is_static else decoder("mistral")).to(device)
    ours = hf.StaticCache(module.config, 8) if is_static else hf.DynamicCache(config=module.config)
    module((ids := torch.randint(96, (2, 6), device=device))[:, :3], past_key_values=ours)
    theirs, axes = copy.deepcopy(ours), None if is_static else {"past_key_values": {2: Dim.DYNAMIC}}
    model = built(module, {"input_ids": ids[:, :1], "past_key_values": ours}, axes, device)
    for token in ids[:, 3:].split(1, 1):
        got, want = model(token, past_key_values=ours), module(token, past_key_values=theirs)
        assert type(got) is type(want) and got.past_key_values is ours
        assert_same((got.logits, ours.layers[0].keys), (want.logits, theirs.layers[0].keys))


def test_a_16_bit_model_with_biases_gets_its_plans():
    module = decoder("llama", attention_bias=True, mlp_bias=True).bfloat16()
    result = tvm_dsm.tune(from_torch(module, (torch.zeros(2, 8, dtype=torch.int64),)), HOPPER, max_trials=0)
    assert {task.fallback_reason for task in result.tasks} == {None}
    assert "norm + stacked gemm" in str(result) and "gated gemm + gemm" in str(result)


def test_a_share_of_pytorchs_own_samples(tmp_path):
    pytest.importorskip("expecttest")  # importing the samples changes PyTorch's settings, so they get a process
    names = "div cumprod scatter_reduce baddbmm"
    script = Path(__file__).parents[1] / "benchmarks" / "torch_operators.py"
    options = ["--samples", "1", "--results", results := tmp_path / "results"]
    subprocess.run([sys.executable, script, *names.split(), *options], check=True)
    rows = results.read_text().splitlines()
    assert len(rows) > 15 and all('"right"' in row for row in rows)
