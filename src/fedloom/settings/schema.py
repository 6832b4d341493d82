"""Every setting of a run, with its default and its bounds. Flags, files and keywords share these names."""

from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedloom.settings.errors import Refused
from fedloom.settings.names import choose

MAX_CLIENTS = 1_000_000
MAX_SEED = 2**32 - 1


class Checked(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class SplitSettings(Checked):
    """How the data is dealt to clients."""

    data: str = Field("fashion-mnist-sample", description="A catalogue name, a saved split or a data folder.")
    split: Literal["iid", "pathological", "dirichlet", "pfllib-pat"] = Field(
        "dirichlet", description="How samples are dealt to clients."
    )
    clients: int = Field(20, ge=1, le=MAX_CLIENTS, description="Number of clients.")
    alpha: float = Field(0.5, gt=0, description="Dirichlet concentration; smaller is more skewed.")
    classes_per_client: int = Field(2, ge=1, description="Classes that each client holds (pathological).")
    balanced: bool = Field(True, description="Give the holders of a class equal shares (pathological).")
    min_samples: int | None = Field(
        None, ge=1, description="Fewest samples of a client; by default 10, or half the average if less."
    )
    pooled: bool = Field(False, description="Pool training and test data, then hold out 25% per client.")
    split_seed: int | None = Field(None, ge=0, le=MAX_SEED, description="Seed of the split; by default seed.")
    seed: int = Field(0, ge=0, le=MAX_SEED, description="Seed of every random draw.")


class RunSettings(SplitSettings):
    """The experiment: all that decides its result."""

    model: str = Field("cnn", description="A built-in model or file.py:Name.")
    head: str | None = Field(
        None, description="Submodule that is the head; by default the last linear layer."
    )
    algorithm: str = Field("fedavg", description="A registered algorithm or file.py:Name.")
    set: dict[str, Any] = Field(default_factory=dict, description="The algorithm's own settings: name=value.")
    rounds: int = Field(10, ge=0, description="Number of rounds.")
    horizon: int | None = Field(None, ge=1, description="Rounds that schedules span; by default rounds.")
    join: float = Field(1.0, gt=0, le=1, description="Share of the clients selected in each round.")
    drop_rate: float = Field(0.0, ge=0, le=1, description="Chance that a selected client drops out.")
    epochs: int = Field(1, ge=1, description="Local epochs per round.")
    batch_size: int = Field(10, ge=1, description="Samples per local step.")
    lr: float = Field(0.005, gt=0, description="Local learning rate.")
    optimizer: Literal["sgd", "adam"] = Field("sgd", description="Local optimiser, reset every round.")
    momentum: float = Field(0.0, ge=0, lt=1, description="Momentum of SGD.")
    weight_decay: float = Field(0.0, ge=0, description="L2 penalty added to the gradient.")
    lr_schedule: Literal["constant", "exponential", "cosine"] = Field(
        "constant", description="How the learning rate falls from round to round."
    )
    lr_decay: float = Field(0.99, gt=0, le=1, description="Factor per round of the exponential schedule.")
    eval_every: int = Field(1, ge=1, description="Rounds between scores; the last round is always scored.")


class Execution(Checked):
    """Where and how a run is computed. No part of the experiment, so never read from a settings file."""

    workers: int | None = Field(None, ge=1, description="Clients trained at once; by default one per core.")
    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps; auto takes CUDA if present.")
    engine: Literal["auto", "eager"] = Field("auto", description="eager runs plain PyTorch, step by step.")


Schema = TypeVar("Schema", bound=BaseModel)


def check(schema: type[Schema], values: Mapping[str, Any], kind: str = "setting") -> Schema:
    """Validate `values`, forgiving the spelling of names and choices, or refuse with every cause."""
    fields = schema.model_fields
    named = {choose(kind, name, fields): value for name, value in values.items()}
    for name, value in named.items():
        if get_origin(fields[name].annotation) is Literal and isinstance(value, str):
            named[name] = choose(name, value, get_args(fields[name].annotation))
    try:
        return schema(**named)
    except ValidationError as error:
        causes = (f"{each['loc'][0]} = {each['input']!r}: {each['msg'].lower()}" for each in error.errors())
        raise Refused(f"Bad {kind}: {'; '.join(causes)}.") from None
