"""A convolution fused with ReLU and max-pooling: the forward pass and both gradients.

Arrays have PyTorch's logical shapes, NCHW and OIHW, and need no alignment, though 64 bytes is fastest.

    x                        any strides; `channels_last(shape)` may save a copy
    out, grad_out, grad_x    `channels_last(shape)`; `out` and `grad_out` have `conv.out_shape(...)`
    weight, grad_weight      `conv_weight_strides(...)`
    bias, grad_bias          [O], stride 1
    winners                  bytes (`kind=I8`) with the shape and strides of `out`

`winners` is opaque: it says where each maximum came from and whether ReLU let it through. The gradients need
it if the block has ReLU or pooling; otherwise, and for a forward pass alone, pass None. Every output is
overwritten in full, never added to, and may overlap no input.
"""

from collections.abc import Sequence

from fedloom.engine.kernels.emit import Array, Kernel, Target
from fedloom.engine.kernels.geometry import Conv, channels_last

__all__ = [
    "Conv",
    "channels_last",
    "conv_forward",
    "conv_input_gradient",
    "conv_prepare",
    "conv_prepared_size",
    "conv_weight_gradient",
    "conv_weight_strides",
    "supports",
]


def supports(conv: Conv, x_shape: Sequence[int], weight_shape: Sequence[int]) -> bool:
    """Whether the emitters below take this block. If not, leave it to ATen."""
    return conv.groups == 1 and min(conv.out_shape(x_shape, weight_shape)) > 0


def conv_weight_strides(weight_shape: Sequence[int], target: Target) -> tuple[int, int, int, int]:
    """The strides that a weight and its gradient must have: dense, and the same for every block and input."""
    return channels_last(weight_shape)


def conv_prepared_size(
    conv: Conv, x_shape: Sequence[int], weight_shape: Sequence[int], target: Target
) -> int:
    """How many float32 values `conv_prepare` writes."""
    raise NotImplementedError


def conv_prepare(k: Kernel, conv: Conv, x_shape: Sequence[int], weight: Array, prepared: Array) -> None:
    """Emit the part of the forward pass that depends on the weight alone, for callers that reuse a weight.

    `prepared` is flat, of `conv_prepared_size` values, and serves every batch size.
    """
    raise NotImplementedError


def conv_forward(
    k: Kernel,
    conv: Conv,
    x: Array,
    weight: Array,
    bias: Array | None,
    out: Array,
    winners: Array | None,
    prepared: Array | None = None,
) -> None:
    """Emit the block. With `prepared`, from `conv_prepare` on this weight, that work is not repeated."""
    raise NotImplementedError


def conv_weight_gradient(
    k: Kernel,
    conv: Conv,
    x: Array,
    grad_out: Array,
    winners: Array | None,
    grad_weight: Array,
    grad_bias: Array | None,
) -> None:
    """Emit the gradients of weight and bias. `grad_out` is that of the block's output, not yet masked."""
    raise NotImplementedError


def conv_input_gradient(
    k: Kernel, conv: Conv, weight: Array, grad_out: Array, winners: Array | None, grad_x: Array
) -> None:
    """Emit the gradient of `x`. `grad_out` is that of the block's output, not yet masked."""
    raise NotImplementedError
