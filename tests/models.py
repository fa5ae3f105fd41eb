"""Small PyTorch modules, in the ways that people spell a feed-forward block."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HIDDEN = 48, 160

SPELLINGS = {
    "Linear": lambda x, layer: layer(x),
    "mm": lambda x, layer: torch.mm(x.flatten(0, -2), layer.weight.t()).unflatten(0, x.shape[:-1]) + layer.bias,
    "addmm": lambda x, layer: torch.addmm(layer.bias, x.flatten(0, -2), layer.weight.T).view(*x.shape[:-1], -1),
    "@": lambda x, layer: x @ layer.weight.T + layer.bias,
}
ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_by_hand": lambda x: 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * torch.pow(x, 3.0)))),
}
BLOCKS = [
    *({"spelling": name} for name in SPELLINGS),
    *({"activation": name} for name in ACTIVATIONS),
    *({"activation": "silu", "gate": gate} for gate in ("apart", "packed")),
]


class Block(nn.Module):
    """`gate` is None, "apart" or "packed"."""

    def __init__(self, spelling="Linear", activation="relu", gate=None, shows_hidden=False):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(WIDTH, HIDDEN * (2 if gate == "packed" else 1))
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.product, self.activation = SPELLINGS[spelling], ACTIVATIONS[activation]
        self.gate, self.shows_hidden = gate, shows_hidden

    def forward(self, x):
        first = self.product(x, self.first)
        if self.gate == "packed":
            first, up = first.chunk(2, -1)
        hidden = self.activation(first)
        if self.gate:
            hidden = hidden * (up if self.gate == "packed" else self.product(x, self.up))
        y = x + self.product(hidden, self.down)
        return y * hidden.mean() if self.shows_hidden else y


class Attention(nn.Module):
    """Three projections of one input, and one of the result."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, 64, bias=False), nn.Linear(WIDTH, 32)
        self.out = nn.Linear(32, WIDTH)

    def forward(self, x):
        q, k, v = self.q(x), self.k(x), self.v(x)
        return self.out(torch.softmax(q @ k.transpose(-1, -2) / 8, -1) @ v)


def tokens(*batch):
    return torch.randn(*batch, WIDTH, generator=torch.Generator().manual_seed(1))


def assert_close(got, want, tolerance=1e-5):
    got, want = torch.as_tensor(got).detach().cpu().double(), want.detach().cpu().double()
    assert got.shape == want.shape
    assert torch.dist(got, want) <= tolerance * want.norm()


class Bottleneck(torch.nn.Module):
    """As in ResNet-50. With a stride, its shortcut is a convolution too."""

    def __init__(self, channels, width, stride=1):
        super().__init__()

        def normed(*sizes, **options):
            norm = torch.nn.BatchNorm2d(sizes[1])
            for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                vector.data.uniform_(0.5, 1.5)
            return torch.nn.Sequential(torch.nn.Conv2d(*sizes, bias=False, **options), norm)

        layers = [normed(channels, width, 1), normed(width, width, 3, stride=stride, padding=1)]
        self.path = torch.nn.Sequential(
            layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), normed(width, 4 * width, 1)
        )
        self.shortcut = normed(channels, 4 * width, 1, stride=stride) if stride > 1 else torch.nn.Identity()

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu()


class Odd(torch.nn.Module):
    """Filters that are not square, one with groups, and other work on an image's last axis."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Conv2d(8, 10, (3, 2), stride=(1, 2), padding=(2, 1), dilation=(2, 1))
        self.along_rows, self.grouped = torch.nn.Linear(6, 6), torch.nn.Conv2d(10, 10, 3, padding=1, groups=2)
        self.last, self.columns = torch.nn.Conv2d(10, 6, 1), torch.nn.Parameter(torch.rand(6))

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.last(self.grouped(self.along_rows(hidden) + hidden)) * self.columns


def image_model(kind):
    """With an input."""
    torch.manual_seed(0)
    module = Odd() if kind == "odd" else torch.nn.Sequential(Bottleneck(8, 8, 2), Bottleneck(32, 8))
    return module.eval(), torch.randn(2, 8, 6, 10)
