"""Seeded programs of several statements, each with its meaning on a list of edges in PyTorch."""

import random
from dataclasses import replace

import numpy as np
import scipy.sparse
import torch
import tvm
from sparse_sampling import Sample
from torch.nn import functional

import tvm_dsm
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.sparse.logical import is_sparse_function
from tvm_dsm.tuner.programs import ProgramUnit
from tvm_dsm.tuner.settings import Settings

ACTIVATIONS = {
    **{name: getattr(functional, name) for name in ("relu", "gelu", "silu", "sigmoid", "tanh", "leaky_relu")},
    "abs": torch.abs,
    "": lambda x: x,
}


class Program:
    """Its arrays are of the nodes [n, heads, width], or of the edges [edges, heads]. Edges repeat, in any order."""

    def __init__(self, seed, dtype=None):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = dtype or self.rng.choice(["float32", "float32", "float64", "float16"])
        self.n, self.heads, self.width = (
            self.rng.randint(9, 70),
            self.rng.choice([1, 2, 4]),
            self.rng.choice([5, 8, 32]),
        )
        self.rows, self.cols = torch.tensor(
            (self.n * self.numbers.random((2, 5 * self.n + 1)) ** [[3], [1]]).astype(int)
        )
        self.values, self.inputs, self.lines, self.results = self._random(len(self.rows)), {}, [], {}
        self.width_name = "width" if self.rng.random() < 0.2 else self.width
        self.nodes, self.edges, self.used = [self._input(self.n, self.heads, self.width)], [], set()
        kinds = [self.gathered, self.layer, self.scores, self.attended, self.attended, self.extreme, self.scaled]
        for _ in range(self.rng.randint(2, 4)):
            self.rng.choice(kinds)()
        if not any("A[" in line for _, line in self.lines):
            self.gathered()
        made = [name for name, _ in self.lines]
        self.outputs = [name for name in made if name not in self.used or self.rng.random() < 0.15]
        self.text = self.rng.choice(["\n", "; "]).join(
            "let " * (name not in self.outputs) + x for name, x in self.lines
        )

    def _random(self, *shape, scale=1.0):
        rounded = (scale * self.numbers.standard_normal(shape)).astype(numpy_dtype(self.dtype))
        return torch.tensor(rounded.astype(float)).requires_grad_()

    def _input(self, *shape, scale=1.0):
        self.inputs[name := f"X{len(self.inputs)}"] = self._random(*shape, scale=scale)
        return name, self.inputs[name]

    def _take(self, pool):
        self.used.add((found := self.rng.choice(pool + pool[-1:] * 2))[0])
        return found

    def _add(self, pool, indices, text, value):
        self.lines.append((name := f"T{len(self.lines)}", f"{name}[{indices}] = {text}"))
        pool.append((name, value))
        self.results[name] = value

    def _reduced(self, terms, how="sum", by=None):
        by = (self.rows if by is None else by).view(-1, *[1] * (terms.ndim - 1)).expand_as(terms)
        return terms.new_zeros(self.n, *terms.shape[1:]).scatter_reduce(0, by, terms, how, include_self=False)

    def gathered(self):
        (x, v), (name, f), a = (
            self._take(self.nodes),
            self.rng.choice([*ACTIVATIONS.items()]),
            self.values[:, None, None],
        )
        if self.rng.random() < 0.5:
            self._add(self.nodes, "i,h,j", f"{name}(A[i,k] * {x}[k,h,j] / 3)", f(self._reduced(a * v[self.cols]) / 3))
        else:
            value = self._reduced(a * v[self.rows], by=self.cols) / 3 + f(v)
            self._add(self.nodes, "i,h,j", f"A[k,i] * {x}[k,h,j] / 3 + {name}({x}[i,h,j])", value)

    def layer(self):
        (x, v), (w, u) = self._take(self.nodes), self._input(self.width, self.width, scale=0.1)
        value = torch.tanh(self._reduced(self.values[:, None, None] * v[self.cols]) @ u)
        self._add(self.nodes, "i,h,j", f"tanh(A[i,k] * {x}[k,h,f] * {w}[f,j])", value)

    def scores(self):
        if self.rng.random() < 0.3:
            (x, v), (y, u) = self._input(self.n, self.heads), self._input(len(self.rows), self.heads)
            value = self.values[:, None] * functional.leaky_relu(v[self.rows] + v[self.cols], 0.2) + u
            self._add(self.edges, "i,k,h", f"A[i,k] * leaky_relu({x}[i,h] + {x}[k,h], 0.2) + {y}[i,k,h]", value)
        else:
            (q, u), (k, v) = self._take(self.nodes), self._take(self.nodes)
            value = self.values[:, None] * (u[self.rows] * v[self.cols]).sum(2) / 9
            self._add(self.edges, "i,k,h", f"A[i,k] * {q}[i,h,d] * {k}[k,h,d] / 9", value)

    def _edge_array(self):
        if not self.edges or self.rng.random() < 0.5:
            self.scores()
        return self._take(self.edges)

    def attended(self):
        (s, u), (x, v) = self._edge_array(), self._take(self.nodes)
        index, by = self.rng.choice([("k", self.rows)] * 3 + [("i", self.cols)])
        text, weights = f"softmax({s}[i,k,h], {index})", u.exp() / self._reduced(u.exp(), by=by)[by]
        if self.rng.random() < 0.5:
            self._add(self.edges, "i,k,h", text, weights)
            self.used.add(name := self.edges[-1][0])
            text = f"{name}[i,k,h]"
        self._add(self.nodes, "i,h,j", f"{text} * {x}[k,h,j]", self._reduced(weights[..., None] * v[self.cols]))

    def extreme(self):
        (s, u), (x, v), how = self._edge_array(), self._take(self.nodes), self.rng.choice(["max", "min"])
        value = self._reduced(u[..., None] * v[self.cols], f"a{how}") + 2 * (self._reduced(u * 0 + 1) == 0)[..., None]
        text = f"{how}({s}[i,k,h] * {x}[k,h,j], empty=2) / (1 + sum(abs({s}[i,k,h])))"
        self._add(self.nodes, "i,h,j", text, value / (1 + self._reduced(u.abs()))[..., None])

    def scaled(self):
        (x, v), (y, u) = self._take(self.nodes), self._take(self.nodes)
        text = f"max({x}[i,h,j], 0.5) / sqrt(1 + {y}[m,g,e] * {y}[m,g,e] / 999)"
        self._add(self.nodes, "i,h,j", text, v.clamp(min=0.5) / (1 + u.square().sum() / 999).sqrt())

    def module(self):
        a = scipy.sparse.coo_array((self.values.detach().numpy(), (self.rows, self.cols)), (self.n, self.n))
        shapes = {
            name: (*x.shape[:2], self.width_name)
            if x.ndim == 3
            else (self.width_name,) * 2
            if x.shape == (self.width,) * 2
            else x.shape
            for name, x in self.inputs.items()
            if f"{name}[" in self.text
        }
        return tvm_dsm.sparse.compute(self.text, A=a, dtype=self.dtype, entry_order="given", **shapes)


def with_random_plans(mod, target, seed, placement="global"):
    settings = Settings.of({"max_trials": 0})
    unit = ProgramUnit.of(mod, parse_target(target), replace(settings, space={"placement": placement}))
    results = [
        result
        for own in unit.units
        for result in (
            [Sample(own.mod, target, [], None).with_random_plan(seed)]
            if is_sparse_function(own.mod["main"])
            else [job.tune(settings) for job in own.jobs]
        )
    ]
    return unit.kernel(results)


def check(kernel, target, inputs, expected, tolerance):
    device = tvm.cpu() if target == "llvm" else tvm.cuda()
    arrays = [x.detach().numpy().astype(p.dtype) for x, p in zip(inputs, kernel.params, strict=False)]
    arrays += [np.full(x.shape, np.nan, kernel.params[-1].dtype) for x in expected]
    kernel(*(tensors := [tvm.runtime.tensor(each, device) for each in arrays]))
    for got, want in zip(tensors[len(inputs) :], expected, strict=True):
        assert np.linalg.norm(got.numpy() - want.detach().numpy()) <= tolerance * (want.norm().item() + 0.1)
