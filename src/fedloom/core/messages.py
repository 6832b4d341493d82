"""What crosses the wire: declared fields, their size, and their reduction on the way to the server."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from fedloom.core.trees import Message, Outline, Record, flatten, map_tensors, unflatten
from fedloom.core.weights import Weights
from fedloom.settings.errors import FedloomError

Inbox = Record


@dataclass(frozen=True)
class Field:
    """One field of an upload.

    `kind` is "update" for weights trained from the ones sent down, and "statistic" for all else.
    `reduce` says what the server gets: the mean "weighted" by training samples, the plain "mean", the "sum",
    the "max", or "each" client's own value in a dict by client. Buffers inside `Weights` follow their own
    rule unless kept apart: floats take the weighted mean, and counters the maximum.
    `encoding` is "bits" for a mask, which costs one bit per entry.
    """

    kind: Literal["update", "statistic"] = "update"
    reduce: Literal["weighted", "mean", "sum", "max", "each"] = "weighted"
    encoding: Literal["dense", "bits"] = "dense"


def size(message: Message, fields: Mapping[str, Field] | None = None) -> int:
    """Bytes on the wire. A plain number costs 8."""
    total = 0
    for name, value in vars(message).items():
        if fields is not None and name not in fields:
            raise FedloomError(
                f"The upload has the field {name!r}, which the client does not declare. "
                f'Add it to the class: uploads = Client.uploads | {{"{name}": Field("statistic")}}.'
            )
        bits = fields is not None and fields[name].encoding == "bits"
        total += 8 * isinstance(value, int | float)
        total += sum(-(-tensor.numel() // 8) if bits else tensor.nbytes for tensor in flatten(value)[0])
    return total


@dataclass
class Sum:
    """One field of one or more uploads, reduced so far."""

    outline: Outline
    rules: list[str]
    tensors: list[Tensor]
    samples: int
    count: int = 1

    @classmethod
    def of(cls, value: Any, reduce: str, samples: int) -> "Sum":
        if isinstance(value, int | float):
            value = torch.tensor(value, dtype=torch.float64)
        tensors, outline = flatten(value)
        rules = [reduce] * len(tensors)
        if isinstance(value, Weights):
            rules[len(value.params) :] = [
                "weighted" if buffer.is_floating_point() else "max" for buffer in value.buffers.values()
            ]
        scaled = [
            t * samples if rule == "weighted" else t.clone() for t, rule in zip(tensors, rules, strict=True)
        ]
        return cls(outline, rules, scaled, samples)

    def absorb(self, other: "Sum", name: str) -> None:
        if other.outline != self.outline or [t.shape for t in other.tensors] != [
            t.shape for t in self.tensors
        ]:
            raise FedloomError(
                f"Clients upload {name!r} in different shapes, so it cannot be reduced. "
                'Give it one shape, or declare it with reduce="each".'
            )
        for total, tensor, rule in zip(self.tensors, other.tensors, self.rules, strict=True):
            if rule == "max":
                torch.maximum(total, tensor, out=total)
            else:
                total += tensor
        self.samples += other.samples
        self.count += other.count

    def result(self) -> Any:
        divisors = {"weighted": self.samples, "mean": self.count}
        pairs = zip(self.tensors, self.rules, strict=True)
        return unflatten([t / divisors[rule] if rule in divisors else t for t, rule in pairs], self.outline)


@dataclass
class Totals:
    """Uploads folded together as they come, so that memory does not follow the size of the cohort."""

    fields: Mapping[str, Field]
    samples: dict[int, int] = field(default_factory=dict)
    sums: dict[str, Sum] = field(default_factory=dict)
    apart: dict[str, dict[int, Any]] = field(default_factory=dict)

    def add(self, client: int, samples: int, upload: Message) -> None:
        self.samples[client] = samples
        for name, value in vars(upload).items():
            if self.fields[name].reduce == "each":
                self.apart.setdefault(name, {})[client] = value
            else:
                self._fold(name, Sum.of(value, self.fields[name].reduce, samples))

    def merge(self, other: "Totals") -> None:
        self.samples |= other.samples
        for name, values in other.apart.items():
            self.apart.setdefault(name, {}).update(values)
        for name, part in other.sums.items():
            self._fold(name, part)

    def to_cpu(self) -> None:
        self.apart = map_tensors(Tensor.cpu, self.apart)
        for total in self.sums.values():
            total.tensors = [tensor.cpu() for tensor in total.tensors]

    def _fold(self, name: str, part: Sum) -> None:
        if self.sums.setdefault(name, part) is not part:
            self.sums[name].absorb(part, name)

    def inbox(self) -> Inbox:
        """Each field reduced, and `samples`: the training samples of each client heard from, in id order."""
        apart = {name: dict(sorted(values.items())) for name, values in self.apart.items()}
        sums = {name: total.result() for name, total in self.sums.items()}
        return Inbox(samples=dict(sorted(self.samples.items())), **sums, **apart)
