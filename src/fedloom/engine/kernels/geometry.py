"""The description of a convolution block and the shapes that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass

Pair = tuple[int, int]


@dataclass(frozen=True)
class Conv:
    """conv2d with zero padding, then ReLU if `relu`, then max-pooling if `pool`. Pairs are (height, width).

    `pool` is both the window and its stride. Rows and columns that fill no window are dropped.
    """

    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    relu: bool = False
    pool: Pair | None = None

    @property
    def window(self) -> Pair:
        return self.pool or (1, 1)

    def out_shape(self, x_shape: Sequence[int], weight_shape: Sequence[int]) -> tuple[int, int, int, int]:
        """The block's output, after pooling."""
        height, width = (
            ((size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1) // window
            for size, taps, stride, padding, dilation, window in zip(
                x_shape[2:],
                weight_shape[2:],
                self.stride,
                self.padding,
                self.dilation,
                self.window,
                strict=True,
            )
        )
        return x_shape[0], weight_shape[0], height, width


def channels_last(shape: Sequence[int]) -> tuple[int, int, int, int]:
    """The strides of an NCHW shape stored densely as NHWC."""
    _, channels, height, width = shape
    return height * width * channels, 1, width * channels, channels
