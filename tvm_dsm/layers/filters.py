"""A convolution as a product: the patches of an image whose rows are pixels and whose columns are channels."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import te, tirx

from ..ir.expressions import unflatten
from ..ir.loops import Expr

Pair = tuple[int, int]


@dataclass(frozen=True)
class Filter:
    """Each pair is a height and a width."""

    size: Pair
    stride: Pair
    dilation: Pair
    padding: Pair
    """Before the image. The output's size says how much comes after it."""
    image: Pair
    output: Pair

    @property
    def is_pointwise(self) -> bool:
        return self.size == self.stride == (1, 1) and self.image == self.output

    def patches(self, x: te.Tensor) -> Callable[[Expr, Expr], Expr]:
        """By output pixel and term. The terms go through the filter's rows, its columns, and then the channels."""

        def element(row: Expr, term: Expr) -> Expr:
            pixel, *at = unflatten(row, (1, *self.output))
            *taps, channel = unflatten(term, (*self.size, int(x.shape[1])))
            inside = []
            for i in range(2):
                place = at[i] * self.stride[i] + taps[i] * self.dilation[i] - self.padding[i]
                inside += [place >= 0, place < self.image[i]]
                pixel = pixel * self.image[i] + place
            return tirx.if_then_else(tirx.all(*inside), x[pixel, channel], tirx.const(0, x.dtype))

        return x if self.is_pointwise else element
