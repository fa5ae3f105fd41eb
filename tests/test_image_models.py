"""NCHW convolutions through Relax and torch.compile."""

import pytest
from programs import HOPPER
from tvm import relax

import tvm_dsm

torch = pytest.importorskip("torch")
from models import assert_close, image_model  # noqa: E402
from test_relax import function_of, imported, layers, on  # noqa: E402
from test_torch import rewritten_on_cpu  # noqa: E402

TARGETS = ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)]
pytestmark = pytest.mark.usefixtures("fresh_dynamo")
FOUND = {
    "bottlenecks": ["gemm", "gemm", "implicit gemm", *["implicit gemm + gemm"] * 2],
    "odd": ["gemm", "gemm", "implicit gemm"],
}


def kinds(names):
    return sorted(name.partition(",")[0] for name in names)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", FOUND)
@torch.no_grad()
def test_through_relax(kind, target):
    module, x = image_model(kind)
    mod = imported(module, x, half=True)
    assert kinds(name.removeprefix("elementwise + ") for name in layers(mod)) == FOUND[kind]
    assert_close(tvm_dsm.tune(mod, target, max_trials=0).build()(on(target, x)).cpu(), module(x), 3e-3)


def test_each_layer_of_a_bottleneck_gets_a_plan_that_compiles():
    result = tvm_dsm.tune(imported(*image_model("bottlenecks"), half=True), HOPPER, max_trials=0)
    assert [task.fallback_reason for task in result.tasks] == [None] * 5
    assert result.build().params[0].shape == (2, 8, 6, 10)


def test_channels_last_in_relax_with_padding_on_one_side():
    def body(builder, x, w):
        return relax.op.nn.conv2d(x, w, padding=(0, 1, 2, 0), data_layout="NHWC", kernel_layout="OHWI")

    mod = function_of(body, x=((1, 5, 6, 4), "float16"), w=((7, 3, 3, 4), "float16"))
    x, w = torch.randn(1, 4, 5, 6).half(), torch.randn(7, 4, 3, 3).half()
    wanted = torch.conv2d(torch.nn.functional.pad(x.double(), (1, 0, 0, 2)), w.double())
    assert kinds(layers(mod)) == ["implicit gemm"]
    got = tvm_dsm.tune(mod, "llvm").build()(x.permute(0, 2, 3, 1), w.permute(0, 2, 3, 1))
    assert_close(got.permute(0, 3, 1, 2), wanted, 1e-3)


@pytest.mark.parametrize("kind", FOUND)
@torch.no_grad()
def test_through_the_backends_rewriting(kind):
    (module, x), served = image_model(kind), []
    wanted = module(x)
    assert_close(rewritten_on_cpu(module.half(), served)(x.half()), wanted, 3e-3)
    assert len(served) == len(FOUND[kind])


class Strided(torch.nn.Module):
    """With dynamic shapes, the width after its stride is an expression that Dynamo only guards to be 5."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(5, 5), torch.nn.Linear(10, 5)

    def forward(self, x, y):
        halved = x[:, ::2].relu()
        return self.first(halved), self.second(y) * halved.sum(0)


@torch.no_grad()
def test_a_width_that_is_an_expression_stays_with_pytorch():
    module, served, x, y = Strided(), [], torch.randn(3, 9), torch.randn(4, 10)
    for got, wanted in zip(
        rewritten_on_cpu(module, served, whole=False, dynamic=True)(x, y), module(x, y), strict=True
    ):
        assert_close(got, wanted)
    assert served == ["product that gives float32 [any, 5]"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FOUND)
@torch.no_grad()
def test_through_torch_compile(kind):
    module, x = image_model(kind)
    wanted, module = module(x), module.half().cuda().to(memory_format=torch.channels_last)
    assert_close(
        torch.compile(module, backend="tvm_dsm", options={"max_trials": 2})(x.half().cuda()).cpu(), wanted, 3e-3
    )
    assert all(each.time_us for each in tvm_dsm.torch.report())
