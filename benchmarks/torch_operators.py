"""Runs PyTorch's own OpInfo samples through from_torch and tune, and compares the results with PyTorch's.

    python benchmarks/torch_operators.py [add sum ...] [--samples 8] [--jobs 2] [--results operators.jsonl]

It needs expecttest. A run goes on from what its results file holds. The exit code is 1 if any sample is wrong.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import multiprocessing.connection
import random
import re
import sys
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import tvm_dsm
from tvm_dsm.relax.importing.refusal import ConversionError

DTYPES = ("float32", "int64", "bfloat16")
BATCH = 48  # samples
EVERYDAY = {
    "arithmetic": r"""__r(add|sub|mul|div|mod|pow)__ abs add addcdiv addcmul a?(sin|cos|tan)h? atan2 bitwise_\w+ ceil
        clamp\w* div eq erf exp exp2 expm1 floor floor_divide fmod frac ge gt is(finite|inf|nan|close) le lerp log log10
        log1p log2 logaddexp logical_\w+ lt maximum minimum mul nan_to_num ne neg pow reciprocal remainder round rsqrt
        rsub sigmoid sign sqrt square sub true_divide trunc where masked_fill [cs]?elu gelu glu hard\w+ leaky_relu
        logsigmoid mish prelu relu6? silu softplus""",
    "reductions": r"""all any amax amin aminmax argmax argmin argsort count_nonzero cumprod cumsum logsumexp max mean
        min nansum prod sort std std_mean sum topk var var_mean norm linalg\.vector_norm""",
    "indexing": r"""__getitem__ cat chunk diagonal embedding expand flatten flip gather index_select narrow one_hot pad
        permute repeat reshape roll select slice split split_with_sizes squeeze stack take take_along_dim tile transpose
        tril triu unbind unfold unsqueeze view""",
    "scatter": r"index_(add|copy|fill|put) scatter scatter_add scatter_reduce (select|slice|diagonal|masked)_scatter",
    "products": r"addmm addmv baddbmm bilinear bmm dot einsum linear matmul mm mv outer tensordot scaled_dot\w+",
    "norms": r"(batch|group|instance|layer|rms)_norm normalize softmax log_softmax",
    "convolutions": r"conv(_transpose)?[123]d",
    "pooling": r"(adaptive_)?(avg|max)_pool[123]d",
    "resizing": r"interpolate upsample_\w+ pixel_(un)?shuffle",
}


def kind_of(name):
    short = name.removeprefix("nn.functional.")
    return next((kind for kind, names in EVERYDAY.items() if re.fullmatch("|".join(names.split()), short)), "other")


class Sample:
    """All of its tensors are inputs, so that nothing is computed at import."""

    def __init__(self, op, dtype, sample):
        self.op, self.dtype, self.text = op, dtype, re.sub(r"\s+", " ", sample.summary())[:300]
        self.leaves, self.spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [each.detach().contiguous() for each in self.leaves if torch.is_tensor(each)]
        self.wanted = self(tree_map_only(torch.Tensor, torch.clone, self.tensors))

    def __call__(self, tensors):
        given = iter(tensors)
        x, args, kwargs = tree_unflatten([next(given) if torch.is_tensor(v) else v for v in self.leaves], self.spec)
        result = self.op(x, *args, **kwargs)
        if self.op.name == "topk":  # it leaves open which of equal values it takes, and perhaps their order
            dim = args[1] if len(args) > 1 else -1
            result = result[0].sort(dim)[0], x.gather(dim, result[1]).sort(dim)[0]
        if self.op.name in ("sort", "argsort") and not kwargs.get("stable"):  # equal values may come in any order
            dim, order = args[0] if args else kwargs.get("dim", -1), tree_leaves(result)[-1]
            result = *tree_leaves(result)[:-1], x.gather(dim, order), order.sort(dim)[0]
        return tree_leaves(result)[: 1 if self.op.name in ("kthvalue", "median") else None]  # and so do these

    def matches(self, got):
        """In bfloat16 it may also be PyTorch's float32 result, or nearer to that: fused operators round less often."""
        exact = self.wanted
        if any(each.dtype == torch.bfloat16 for each in self.tensors):
            with contextlib.suppress(RuntimeError):
                exact = self([x.float() if x.dtype == torch.bfloat16 else x.clone() for x in self.tensors])
        return len(got) == len(self.wanted) and all(map(self._is_close, got, self.wanted, exact))

    def _is_close(self, got, wanted, exact):
        if not torch.is_tensor(wanted):
            return got == wanted
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return False
        if "empty" in self.op.name or not wanted.numel():
            return True
        if not wanted.is_floating_point():
            return bool(((got == wanted) | (got == exact)).all())
        is_coarse = any(each.dtype in (torch.bfloat16, torch.float16) for each in (wanted, *self.tensors))
        rtol, typical = 2e-2 if is_coarse else 2e-5, wanted.double().nan_to_num(0, 0, 0).abs().median().item()
        close = [got.double().isclose(x.double(), rtol, rtol * max(typical, 0.1), True) for x in (wanted, exact)]
        is_closer = (got.double() - exact.double()).abs() <= (wanted.double() - exact.double()).abs()
        return bool((close[0] | close[1] | is_closer).all())


class Together(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, inputs):
        return [sample(tensors) for sample, tensors in zip(self.samples, inputs, strict=True)]


def samples_of(op, dtype, most, seed=0):
    """Those that PyTorch itself can run."""
    torch.manual_seed(seed)
    found, samples = [], []
    if op.supports_dtype(getattr(torch, dtype), "cpu"):
        found += op.sample_inputs_func(op, "cpu", getattr(torch, dtype), False)
    random.Random(f"{seed} {dtype}").shuffle(found)
    for each in found:
        with contextlib.suppress(Exception):
            samples += [Sample(op, dtype, each)] if len(samples) < most else []
    return samples


def verdicts(samples):
    """For each sample: right, wrong, refused by the import, or failed with another error. They share one module."""
    inputs = [[x.clone() for x in sample.tensors] for sample in samples]
    try:
        mod = tvm_dsm.relax.from_torch(Together(samples), (inputs,))
        pairs = zip(samples, tvm_dsm.tune(mod, "llvm", max_trials=0).build()(inputs), strict=True)
    except Exception as error:
        verdict, ops = "refused" if isinstance(error, ConversionError) else "failed", [each.op for each in samples]
        # To save time, the samples of a rare operator are refused together.
        if len(samples) == 1 or (verdict == "refused" and ops[0] is ops[-1] and kind_of(ops[0].name) == "other"):
            return [(verdict, f"{samples[0].text} {type(error).__name__}: {str(error)[:600]}")] * len(samples)
        cuts = [i for i in range(1, len(ops)) if ops[i] is not ops[i - 1]] or range(1, len(ops))
        return verdicts(samples[: (middle := cuts[len(cuts) // 2])]) + verdicts(samples[middle:])
    return [("right", "") if sample.matches(got) else ("wrong", sample.text) for sample, got in pairs]


def batches(ops, options):
    """An export has a high fixed cost, so operators that are seldom refused share one."""
    batch = []
    for op in ops:
        if batch and (len(batch) >= BATCH or kind_of(op.name) == "other"):
            yield batch
            batch = []
        batch += [each for dtype in options.dtypes for each in samples_of(op, dtype, options.samples, options.seed)]
    yield from [batch] * bool(batch)


def sweep(ops, options):
    """Each batch has a process of its own, so that a crash is one more verdict."""

    def record(batch, found):
        rows = ([x.op.name, x.op.variant_test_name, x.dtype, *each] for x, each in zip(batch, found, strict=True))
        with options.results.open("a") as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows))

    def reap():
        for sentinel in multiprocessing.connection.wait(running):
            process, batch = running.pop(sentinel)
            process.join()
            if process.exitcode:
                record(batch, [("failed", f"exit code {process.exitcode}")] * len(batch))

    tvm_dsm.tune(tvm_dsm.relax.from_torch(torch.nn.Softmax(0), torch.ones(2)), "llvm").build()  # the imports, once
    running, forking = {}, multiprocessing.get_context("fork")
    for batch in batches(ops, options):
        while len(running) >= options.jobs:
            reap()
        (process := forking.Process(target=lambda own: record(own, verdicts(own)), args=(batch,))).start()
        running[process.sentinel] = process, batch
    while running:
        reap()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="operators, a kind of them such as pooling, or everyday; else all")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="the most for each operator and type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path("operators.jsonl"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    options.results.touch()

    def rows():
        return [json.loads(line) for line in options.results.read_text().splitlines()]

    done = {(name, variant) for name, variant, *_ in rows()}
    names = {*options.names, *(EVERYDAY if "everyday" in options.names else ())}
    ops = [op for op in op_db if not names or {op.name, kind_of(op.name)} & names]
    ops = [op for op in ops if (op.name, op.variant_test_name) not in done]
    sweep(sorted(ops, key=lambda op: kind_of(op.name) == "other"), options)
    counts = {kind: collections.Counter() for kind in (*EVERYDAY, "other")}
    for name, variant, dtype, verdict, detail in rows():
        counts[kind_of(name)][verdict] += 1
        if verdict in ("wrong", "failed"):
            print(verdict, name, variant, dtype, detail)
    for kind, count in counts.items():
        print(f"{kind:13}", *(f"{count[each]:6} {each}" for each in ("right", "wrong", "refused", "failed")))
    return any(count["wrong"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
