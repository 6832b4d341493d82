"""Which factors of a product are about half zeros, so that a kernel may pass over those."""

import operator
from typing import Any

import torch
from torch.fx import Node

from fedloom.compiler.cpu.rewrite import pool

aten = torch.ops.aten
_KEEPING_ZEROS = (aten.t.default, aten.permute.default, aten.view.default, aten._unsafe_view.default)


def half_zeros(node: Any) -> bool:
    """Whether `node` is a ReLU's output or gradient, perhaps rearranged, or scaled once as by dropout."""
    if not isinstance(node, Node):
        return False
    if node.target == aten.relu.default:
        return not _is_pooled(node.args[0])  # most maxima are positive
    if node.target in _KEEPING_ZEROS:
        return half_zeros(node.args[0])
    if node.target == aten.mul.Tensor:
        return any(half_zeros(each) for each in node.args if getattr(each, "target", None) != node.target)
    return node.target == aten.threshold_backward.default


def _is_pooled(node: Any) -> bool:
    return node.target is operator.getitem and node.args[0].target is pool
