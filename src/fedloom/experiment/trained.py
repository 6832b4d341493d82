"""A finished run's model, as an ordinary module."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor, nn

from fedloom.core.client import Client
from fedloom.core.steps import Decoder
from fedloom.core.streams import seeded
from fedloom.core.trees import Batch, unflatten
from fedloom.data.inputs import read_inputs
from fedloom.experiment import parts
from fedloom.results import files
from fedloom.results.folder import PERSONAL, WORK
from fedloom.results.result import CONFIG, Result
from fedloom.settings.errors import Refused
from fedloom.settings.files import overlay
from fedloom.settings.names import choose
from fedloom.settings.references import OBJECT, listed
from fedloom.settings.run import RunSettings
from fedloom.settings.schema import check


class Predictor(nn.Module):
    """The model of a method that predicts with more than the network: prototypes, say, or a second head."""

    def __init__(self, hooks: Client, tensors: Sequence[Tensor], outline: Any) -> None:
        super().__init__()
        self.hooks, self.outline, self.count = hooks, outline, len(tensors)
        self.layers = nn.ModuleList(part.module for part in vars(hooks).values() if hasattr(part, "module"))
        for index, tensor in enumerate(tensors):
            self.register_buffer(f"work{index}", tensor)

    def forward(self, x: Tensor) -> Tensor:
        work = unflatten([getattr(self, f"work{index}") for index in range(self.count)], self.outline)
        return self.hooks.predict(work.replace(training=False), Batch(x=x))


def load(
    folder: str | os.PathLike[str], client: int | str | None = None, *, trust_code: bool = False, **given: Any
) -> nn.Module:
    """The run's global model, or a client's personal one, in evaluation mode. It maps inputs to logits.

    `module.classes` names the logits, and `module.preprocess(paths)` turns image files into its input.
    A `model` or `algorithm` that was a Python object must be given again.
    """
    result = Result(Path(folder).expanduser())
    file, number = _model_file(result, client)
    values = overlay(result.config, given, result.path / CONFIG, trust_code)
    model, others, algorithm = values.pop("model"), values.pop("client_models", ""), values.pop("algorithm")
    others = listed(others) if isinstance(others, str) else others
    with files.reading(file), safetensors.safe_open(file, "pt") as saved:
        tensors, work = {key: saved.get_tensor(key) for key in saved.keys()}, saved.metadata().get(WORK)  # noqa: SIM118
    sources = [model, *others[number % len(others) :][:1]] if others and number is not None else [model]
    for setting, value in [("model", each) for each in sources] + [("algorithm", algorithm)] * bool(work):
        if isinstance(value, str) and value.startswith(OBJECT):
            raise Refused(
                f"The {setting} of this run was a Python object. Give it again: fedloom.load(folder, "
                f"{setting}=...)."
            )
    run, facts = check(RunSettings, values), result.summary
    decode = Decoder(facts["scaling"]["scale"], facts["scaling"]["shift"], torch.float32)
    sample = decode(torch.from_numpy(np.zeros((2, *facts["shape"]), facts["dtype"])))
    with seeded(run.seed):
        modules = [
            parts.Recipe(
                parts.find_model(each), sample, len(facts["classes"]), facts.get("vocabulary"), run
            )()
            for each in sources
        ]
    module = modules[-1]
    try:
        if work:
            found, nets = (
                parts.find_algorithm(algorithm),
                [parts.network(each, sample, run.head) for each in modules],
            )
            module.load_state_dict(
                {k: v for k, v in tensors.items() if k in module.state_dict()}, strict=False
            )
            names, outline = json.loads(work)
            hooks = found.client(nets[-1], found.resolve(run), nets[0])
            module = Predictor(hooks, [tensors[name] for name in names], outline)
        else:
            module.load_state_dict(tensors)
    except (RuntimeError, KeyError) as error:
        raise Refused(
            f"{file} does not fit the model: {error!s:.300}. Restore the code that the run used."
        ) from None
    vars(module).update(classes=facts["classes"], preprocess=Preprocess(facts, parts.dtype_of(modules[-1])))
    return module.eval()


class Preprocess:
    """Reads files as the run's own data was read."""

    def __init__(self, facts: dict[str, Any], dtype: torch.dtype) -> None:
        self.facts, self.decode = facts, Decoder(facts["scaling"]["scale"], facts["scaling"]["shift"], dtype)

    def __call__(self, *paths: Any) -> Tensor:
        paths = tuple(paths[0]) if len(paths) == 1 and isinstance(paths[0], list | tuple) else paths
        return torch.cat([self.batch(x) for _, x in read_inputs(paths, self.facts)])

    def batch(self, x: np.ndarray) -> Tensor:
        return self.decode(torch.from_numpy(np.array(x)))


def _model_file(result: Result, client: int | str | None) -> tuple[Path, int | None]:
    if client is None:
        if (result.path / "model.safetensors").is_file():
            return result.path / "model.safetensors", None
        if (result.path / PERSONAL).is_dir():
            raise Refused(f"{result.path} has no global model, only personal ones. Choose one with --client.")
        raise Refused(f"{result.path} has no model yet. Finish the run with: fedloom resume {result.path}")
    names = result.summary.get("client_names") or []
    if isinstance(client, str) and (client in names or not client.isdecimal()):
        client = names.index(client if client in names else choose("client", client, names))
    if not (file := result.path / PERSONAL / f"{int(client)}.safetensors").is_file():
        raise Refused(
            f"{result.path} has no personal model of client {client}. Choose another, or leave --client out."
        )
    return file, int(client)
