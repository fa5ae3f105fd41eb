"""A kernel that is called with PyTorch's tensors. Each call is repeated, as the second takes the fast path."""

import pytest
import tvm

import tvm_dsm
from tvm_dsm.errors import ArgumentError

torch = pytest.importorskip("torch")
from models import assert_close  # noqa: E402


@pytest.fixture(scope="module")
def kernel():
    return tvm_dsm.tune(tvm_dsm.workloads.linear(16, 16, 16, dtype="float32"), "llvm").build()


@pytest.fixture
def tensors():
    return [torch.randn(16, 16) for _ in range(3)]


def test_a_repeated_call_still_refuses_and_copies_what_it_must(kernel, tensors):
    x, w, y = tensors
    for array in (x, x.T, torch.randn(257)[1:].view(16, 16), torch._neg_view(x), torch.nn.Parameter(x)):
        assert_close(kernel(array, w, y), array @ w.T)
    for wrong in ((x, w, x), (x[:8], w, y), (x.double(), w, y)):
        with pytest.raises(ArgumentError):
            kernel(*wrong)
    tensors = [tvm.runtime.tensor(each.detach().numpy()) for each in (x, w, y)]
    assert_close(kernel(*tensors).numpy(), x @ w.T)


@pytest.mark.parametrize("strided", [False, True])
def test_pytorch_sees_that_an_output_has_changed(kernel, tensors, strided):
    (x, w, y), scale = tensors, torch.ones(16, requires_grad=True)
    y = y.T if strided else y
    for _ in range(2):
        loss = (y * scale).sum()
        kernel(x, w, y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert (x._version, w._version) == (0, 0)


@pytest.mark.parametrize("out", ["allocated", "given", "a row of a stack"])
def test_a_gradient_is_refused_only_when_it_is_asked_for(kernel, tensors, out):
    (x, w, y), stack = tensors, torch.zeros(2, 16, 16)
    w = torch.nn.Parameter(w)
    for row in stack:
        got = kernel(x, w, *{"allocated": [], "given": [y]}.get(out, [row]))
        assert_close(got, x @ w.T)
        with pytest.raises(ArgumentError, match=r"no gradient.*custom_op.*no_grad"):
            ((stack if got is row else got).sum() + w.sum()).backward()
    with torch.no_grad():
        assert not kernel(x, w).requires_grad
    with torch.inference_mode():
        assert_close(kernel(x, w, kernel(x, w)), x @ w.T)


def test_a_reused_output_keeps_no_history(kernel, tensors):
    x, w, y = tensors
    for _ in range(3):
        kernel(x, torch.nn.Parameter(w), y)
    assert y.grad_fn.next_functions[0][0] is None
    node = kernel(x, w := torch.nn.Parameter(w), y).grad_fn
    assert node.next_functions[1][0].variable is w
    assert kernel(x, w, y).grad_fn is node
    assert not kernel(x, w.detach(), y).requires_grad


def test_no_gradient_reaches_what_an_output_held_before(kernel, tensors):
    x, w, y = tensors
    kernel(x, w, y)
    with pytest.raises(ArgumentError, match="no gradient"):
        kernel(x, w, 2 * y.requires_grad_()).sum().backward()
    with pytest.raises(ArgumentError, match="leaf"):
        kernel(x, w, y)


def test_a_tangent_is_never_dropped(kernel, tensors):
    x, w, y = tensors
    kernel(x, w, y)
    with torch.autograd.forward_ad.dual_level():
        assert_close(kernel(x, w, y), x @ w.T)
        with pytest.raises(ArgumentError, match="tangent"):
            kernel(torch.autograd.forward_ad.make_dual(x, x), w, y)
    for transform in (torch.func.vmap, torch.func.grad):
        with pytest.raises(ArgumentError, match="custom_op"):
            transform(lambda x: kernel(x, w, y).sum())(x)
