"""Training only the head: the base's features are computed once, and stand in for the samples."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from loky import cpu_count
from torch import Tensor, nn

from fedloom.core.data import FederatedData
from fedloom.core.table import Table
from fedloom.data import decoded
from fedloom.experiment import parts, usercode
from fedloom.settings.errors import Refused
from fedloom.settings.run import RunSettings

VALUES = 2**20  # of the samples in one batch


class Top(nn.Module):
    """The head alone, under the name that it has in the whole model."""

    def __init__(self, path: str, head: nn.Module) -> None:
        super().__init__()
        self.name, _, rest = path.partition(".")
        self.add_module(self.name, Top(rest, head) if rest else head)

    def forward(self, features: Tensor) -> Tensor:
        return self.get_submodule(self.name)(features)


def freeze(module: nn.Module, data: FederatedData, run: RunSettings) -> tuple[nn.Module, FederatedData]:
    """The part that trains, and the data with features in place of its samples."""
    if run.augment != "none" or run.client_models:
        raise Refused(
            "freeze_base computes each sample's features once. Leave out augment and client_models."
        )
    table = Table(data, torch.device("cpu"), parts.dtype_of(module))
    sample = table.decode(table.x(np.zeros(2, np.int64)))
    path = parts.network(module, sample, run.head).head_path or ""
    net = parts.network(module, sample, path.rpartition(".")[0] if run.projection else path)
    if not net.head_path or not net.ends_in_head:
        raise Refused(
            "freeze_base needs a model whose head gives its logits, after a base. Name it with head."
        )

    def build(folder: Path) -> None:
        from rich.console import Console
        from rich.progress import track

        batches = np.array_split(
            np.arange(len(data.x)), -(-data.x.size // VALUES) if data.x[0].size < VALUES else len(data.x)
        )
        threads, features = torch.get_num_threads(), []
        torch.set_num_threads(cpu_count())
        try:
            with torch.no_grad():
                for rows in track(
                    batches, "Features", console=Console(stderr=True), disable=len(batches) < 10
                ):
                    features.append(net(net.initial, table.decode(table.x(rows))).features.numpy())
        finally:
            torch.set_num_threads(threads)
        np.save(folder / "x.npy", np.concatenate(features))

    digest = hashlib.sha256(np.ascontiguousarray(data.x).data)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not name.startswith(f"{net.head_path}."):
            digest.update(tensor.detach().contiguous().numpy().tobytes())
    recipe = [
        "features",
        digest.hexdigest(),
        data.x.shape,
        data.scale,
        data.shift,
        repr(module),
        net.head_path,
        usercode.digest(map(type, module.modules())),
    ]
    return Top(net.head_path, module.get_submodule(net.head_path)), replace(
        data, x=decoded.entry(recipe, build, decoded.mapped)
    )
