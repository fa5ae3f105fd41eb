"""Runs the Python examples of each page in turn. A page's function gives the names that they use, and checks them."""

import gzip
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import programs
import pytest
import scipy.io
import scipy.sparse
import tvm
from programs import HOPPER
from tvm import relax

import tvm_dsm
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.ir import row_states, transforms
from tvm_dsm.runtime.driver import can_run
from tvm_dsm.runtime.target import parse_target

torch = pytest.importorskip("torch")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DEVICE, TARGET = ("cuda", HOPPER) if can_run("sm_90a") else ("cpu", "llvm")
A = scipy.sparse.random_array((40, 40), density=0.1, rng=0, dtype=np.float32)
B = np.random.default_rng(0).random((40, 256), np.float32)


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


def run(page, names, changes=(), only=slice(None)):
    """From a file, as TVMScript reads its source. Sizes may be changed, and each run has few trials."""
    text = "\n".join(examples(next(each for each in PAGES if each.stem == page))[only])
    for old, new in {HOPPER: TARGET, **dict(changes)}.items():
        text = text.replace(old, new)
    Path("example.py").write_text(text)
    names = {"tvm": tvm, "tvm_dsm": tvm_dsm, "torch": torch, **names}
    return SimpleNamespace(**runpy.run_path("example.py", names, "__main__"))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scipy.io.mmwrite("cora.mtx", A)
    tune = tvm_dsm.tune
    monkeypatch.setattr(tvm_dsm, "tune", lambda *args, **options: tune(*args, **{"max_trials": 2, **options}))


def block(tokens=8, width=16, hidden=32):
    torch.manual_seed(0)
    shapes = {"x": (tokens, width), "w1": (hidden, width), "w2": (width, hidden), "y": (tokens, width)}
    return {name: (torch.randn(shape) / shape[1] ** 0.5).half().to(DEVICE) for name, shape in shapes.items()}


def check_block(names):
    wanted = (names.x.double() @ names.w1.double().T).relu() @ names.w2.double().T
    assert (names.y - wanted).norm() < 1e-2 * wanted.norm()


def small_kernel():
    return tvm_dsm.tune(tvm_dsm.workloads.ffn(8, 16, 32), TARGET).build()


def test_every_page_with_an_example_has_a_test_and_every_link_a_target():
    for page in PAGES:
        assert not examples(page) or f"test_{page.stem.lower().replace('-', '_')}" in globals()
        for name, heading in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists()
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_readme():
    names = block() | {"b": B, "model": torch.nn.Linear(4, 4)}
    found = run("README", names, {"tokens=128, width=768, hidden=3072": "8, 16, 32"})
    check_block(found)
    np.testing.assert_allclose(found.c, A @ B, rtol=1e-5)


def test_api():
    found = run("api", block() | {"kernel": small_kernel()})
    check_block(found)
    assert tvm_dsm.load("ffn.so").params == found.kernel.params


@pytest.mark.gpu
def test_deployment():
    small_kernel().export("ffn.so", standalone=True)
    check_block(run("deployment", block()))


def test_from_torch():
    hf = pytest.importorskip("transformers")
    language_model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=16, n_head=2)).eval()
    ids, x, module = torch.tensor([[5, 3, 8, 1]]), torch.randn(4, 8), torch.nn.Linear(8, 8)
    names = {"module": module, "x": x, "language_model": language_model, "prompt": ids[:, :3], "token": ids[:, 3:]}
    with torch.no_grad():
        found = run("from-torch", names, {HOPPER: "llvm"})
        torch.testing.assert_close((found.y, found.logits), (module(x), language_model(ids).logits[:, 3:]))


def test_models():
    x, module = torch.randn(4, 8), torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8))
    names = {name: getattr(tvm_dsm.relax, name) for name in ("UseSparseWeights", "FuseChains", "ApplyDatabase")}
    names |= {"module": module, "example_inputs": (x,), "x": x}
    builder, b = relax.BlockBuilder(), relax.Var("b", relax.TensorType((40, 64), "float32"))
    with builder.function("main", [b]):
        found = run("models", names | {"target": "llvm", "builder": builder, "a": A, "b": b}, {HOPPER: "llvm"})
        builder.emit_func_output(found.c)
    torch.testing.assert_close(found.y, module(x))
    own = relax.VirtualMachine(found.executable, tvm.cpu())["main"](tvm.runtime.tensor(x.numpy()))[0]
    torch.testing.assert_close(torch.from_dlpack(own), module(x))
    np.testing.assert_allclose(tvm_dsm.tune(builder.get(), "llvm").build()(B[:, :64]), A @ B[:, :64], rtol=1e-5)


def test_overlap():
    from tvm.script import tirx

    from tvm_dsm import overlap

    x, w = torch.rand(16, 16).half(), torch.rand(16, 16).half() / 16
    names = {"overlap": overlap, "T": tirx, "x": x, "w_gate": w, "w_up": w, "w_down": w}
    changes = {'"gloo"': '"gloo", store=torch.distributed.HashStore(), rank=0, world_size=1'}
    changes |= {
        'f"cuda:{local_rank}"': '"cpu"',
        "8192": "16",
        "4096": "16",
        "14336": "16",
        "True)": "True, max_trials=0)",
    }
    try:
        found = run("overlap", names, changes, slice(1))
        hidden = x.double() @ w.double().T
        torch.testing.assert_close(found.y, (torch.nn.functional.silu(hidden) * hidden @ w.double().T).half())
        workspace = overlap.Workspace(found.ranks, dict.fromkeys(("mine", "theirs"), (16, 16, "float16")), channels=4)
        q, sizes = x.view(2, 16, 8), {"32": "2", "kv_heads=8": "kv_heads=2", "128": "8", "e-5": "e-5, max_trials=0"}
        names |= {"ranks": found.ranks, "q": q, "k": q, "v": q, "w_out": w, "residual": x[1:2], "gain": x[2]}
        found = run("overlap", names, changes | sizes, slice(1, 3))
        attended = torch.nn.functional.scaled_dot_product_attention(*[q.double()] * 3, is_causal=True)
        torch.testing.assert_close((found.attended, found.summed), (attended.half(), x[1:2] + x[:1] @ w.T))
        names |= {"workspace": workspace, "mapping": overlap.AffineMapping(16, 4)}
        send = tvm_dsm.build(tvm.IRModule({"main": run("overlap", names, only=slice(3, 4)).send}), "llvm")
        workspace.begin()
        workspace["mine"].copy_(x)
        send(workspace.table)
        assert workspace["theirs"].equal(x)
    finally:
        torch.distributed.destroy_process_group()


def test_solvers():
    a, b = scipy.sparse.csr_array(A @ A.T + scipy.sparse.eye_array(40)), np.ones(40)
    found = run("solvers", {"a": a, "b": b}, {"max_trials=16": "max_trials=0"})
    np.testing.assert_allclose(a @ found.x, b, atol=1e-3)
    np.testing.assert_allclose(found.coarse.toarray(), 2 * a.toarray()[::2, ::2])


def test_functions():
    found = run("functions", {}, {HOPPER: HOPPER, "256": "64"})
    assert [task.fallback_reason for task in found.result.tasks] == [None] * 2


def test_attention():
    assert "H in registers" in str(run("attention", {}, {HOPPER: HOPPER, "4096": "256"}).result)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_architecture(device, monkeypatch):
    monkeypatch.setattr(row_states, "ROW_STATES", [*row_states.ROW_STATES])
    monkeypatch.setattr(transforms, "TRANSFORMS", [*transforms.TRANSFORMS])
    before = run("architecture", {}, only=slice(1))
    assert "not a sum" in read_stages(before.func).stages[0].reason
    result = run("architecture", {}, {HOPPER: HOPPER}).result
    with tvm_dsm.measuring(before.func, HOPPER) as (builder, _):
        (built,) = builder.build(
            [tvm.s_tir.meta_schedule.builder.BuilderInput(result.schedule.mod, parse_target(HOPPER))]
        )
    assert not built.error_msg
    kernel = result.build()
    assert set(re.findall(r"\bdsm_\w+", kernel.source)) == {"dsm_row_reduction_gemm_16x512x256"}
    assert "ld.global.v4" in kernel.source
    if device == "gpu":
        x, w = 100 * torch.randn(16, 1024, device="cuda").half(), torch.randn(256, 512, device="cuda").half()
        wanted = x[:, ::2].double().log_softmax(1).half().double() @ w.double().T
        assert (kernel(x, w) - wanted).norm() < 1e-3 * wanted.norm()


def test_primitives():
    sch = tvm.s_tir.Schedule(programs.softmax(4, 8192).mod)
    run("primitives", vars(tvm_dsm.schedule) | {"sch": sch})
    assert "st.async" in tvm_dsm.build(sch, HOPPER).source


def test_pytorch():
    model = torch.nn.Linear(16, 16).half().to(DEVICE)
    import test_transformers as tiny

    names = {
        "transformers": tiny.hf,
        "language_model": tiny.made("llama", DEVICE),
        "prompt": tiny.padded_prompt(1, 4, DEVICE)[0],
    }
    names |= {"a": torch.eye(8, device=DEVICE).to_sparse(), "gnn": torch.nn.Identity()}
    check_block(run("pytorch", block() | names | {"kernel": small_kernel(), "model": model}, only=slice(3)))
    found = run("pytorch", block() | names, only=slice(3, None))
    assert torch.equal(found.y, found.x)


def test_sparse_programs():
    ones = np.ones((40, 4, 16), np.float32)
    found = run("sparse-programs", {"a": A, "q": ones, "k": ones, "v": ones})
    np.testing.assert_allclose(found.y[:, 0, 0], A.sum(1) > 0, rtol=1e-6)


def test_quantisation(capsys):
    run("quantisation", {}, {HOPPER: HOPPER})
    assert "grouped quantised gated gemm" in capsys.readouterr().out


def test_search():
    mods = [tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=a, x=(40,)) for a in (A, A.T)]
    tvm_dsm.tune(mods[0], "llvm", work_dir="records")
    run("search", {"mods": mods[:1], "other": mods[1], "target": "llvm"}).model.load("model.zip")
    assert tvm_dsm.tune(mods[1], "llvm", cache="only").measured


def test_sparse_files():
    Path("1138_bus.mtx.gz").write_bytes(gzip.compress(Path("cora.mtx").read_bytes()))
    Path("edges.csv").write_text("1,2\n3,1\n")
    found = run("sparse-files", {})
    assert (found.matrix.nnz, found.graph.shape) == (A.nnz, (3, 3))


def test_sparse():
    np.testing.assert_allclose(run("sparse", {"b": B, "c": np.empty_like(B)}).c, A @ B, rtol=1e-5)
