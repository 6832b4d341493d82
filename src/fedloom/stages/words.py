"""An upload as 32-bit words that can be summed under masks, and that sum as the server's inbox.

The parameters of an update take a word each. Buffers and statistics have no known range, so they take three.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.core.messages import Field, Sum, Totals
from fedloom.core.trees import Message, flatten
from fedloom.stages.compression import round_randomly

BITS = 21  # of a word; the rest is room for the sum
MOST_CLIENTS = 2 ** (31 - BITS) - 1
RANGE = 8.0
SCALE = 2**BITS / RANGE
WIDE_SCALE, WIDE_RANGE = 2.0**20, 2.0**32


def _narrow(name: str, value: Any, fields: Mapping[str, Field]) -> int:
    """How many of a field's tensors, from the first, take a word per entry."""
    return len(value.params) if name == "weights" and fields[name].kind == "update" else 0


def _sums(upload: Message, fields: Mapping[str, Field], samples: int) -> list[tuple[str, Sum, int]]:
    return [
        (name, Sum.of(value, fields[name].reduce, samples), _narrow(name, value, fields))
        for name, value in vars(upload).items()
    ]


def count(upload: Message, fields: Mapping[str, Field]) -> int:
    words = 1
    for name, value in vars(upload).items():
        sizes = [1] if isinstance(value, int | float) else [each.numel() for each in flatten(value)[0]]
        words += 3 * sum(sizes) - 2 * sum(sizes[: _narrow(name, value, fields)])
    return words


def encode(
    upload: Message, fields: Mapping[str, Field], samples: int, most: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """The words, of which the last is `samples`, and how many entries lay outside the range."""
    parts, clamped = [], 0
    for _, total, narrow in _sums(upload, fields, samples):
        for index, (tensor, rule) in enumerate(zip(total.tensors, total.rules, strict=True)):
            if index < narrow:
                values = tensor.flatten() / (most if rule == "weighted" else 1)
                clamped += int((values.abs() > RANGE).sum())
                parts.append(round_randomly(values.clamp(-RANGE, RANGE) * SCALE, rng).int())
            else:
                values = tensor.flatten().double()
                clamped += int((values.abs() > WIDE_RANGE).sum())
                whole = (values.clamp(-WIDE_RANGE, WIDE_RANGE) * WIDE_SCALE).round().long()
                parts += [
                    each.int() for each in (whole % 2**BITS, (whole >> BITS) % 2**BITS, whole >> 2 * BITS)
                ]
    return torch.cat([*parts, torch.tensor([samples], dtype=torch.int32)]).numpy().view(np.uint32), clamped


def decode(
    words: np.ndarray, like: Message, fields: Mapping[str, Field], clients: list[int], most: int
) -> Totals:
    """The totals of `clients`, whose uploads have the shapes of `like`. A counter becomes their mean."""
    numbers, start = torch.from_numpy(words.view(np.int32)), 0

    def take(shaped: Tensor) -> Tensor:
        nonlocal start
        start += shaped.numel()
        return numbers[start - shaped.numel() : start].view(shaped.shape).long()

    samples, sums = int(numbers[-1]), {}
    for name, total, narrow in _sums(like, fields, 1):
        tensors = []
        for index, (tensor, rule) in enumerate(zip(total.tensors, total.rules, strict=True)):
            if index < narrow:
                value = take(tensor).double() * ((most if rule == "weighted" else 1) / SCALE)
            else:
                value = (
                    take(tensor) + (take(tensor) << BITS) + (take(tensor) << 2 * BITS)
                ).double() / WIDE_SCALE
            value = value / len(clients) if rule == "max" else value
            tensors.append((value if tensor.is_floating_point() else value.round()).to(tensor.dtype))
        sums[name] = Sum(total.outline, total.rules, tensors, samples, len(clients))
    return Totals(fields, dict.fromkeys(clients, samples // len(clients)), sums)
