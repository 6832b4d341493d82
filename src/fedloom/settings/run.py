"""Every setting of a run, with its default and its bounds. Flags, files and keywords share these names."""

from typing import Any, Literal

from pydantic import Field

from fedloom.settings.model import ModelSettings
from fedloom.settings.schema import Checked
from fedloom.settings.splitting import SplitSettings


class RunSettings(ModelSettings, SplitSettings):
    """The experiment: all that decides its result."""

    algorithm: str = Field("fedavg", description="A registered algorithm or file.py:Name.")
    set: dict[str, Any] = Field(default_factory=dict, description="The algorithm's own settings: name=value.")
    rounds: int = Field(10, ge=0, description="Number of rounds.")
    horizon: int | None = Field(None, ge=1, description="Rounds that schedules span; by default rounds.")
    join: float = Field(1.0, gt=0, le=1, description="Share of the clients selected in each round.")
    join_varies: bool = Field(False, description="Select anything from that share to all clients.")
    drop_rate: float = Field(0.0, ge=0, le=1, description="Chance that a selected client drops out.")
    new_clients: float = Field(0.0, ge=0, lt=1, description="Share of the clients held out of training.")
    new_from: int | None = Field(None, ge=1, description="Hold out the clients from this number on instead.")
    new_epochs: int | None = Field(
        None, ge=0, description="Epochs in which a new client adapts; by default epochs."
    )
    per_class: int | None = Field(None, ge=1, description="Training samples of a class that a client keeps.")
    patience: int | None = Field(
        None,
        ge=1,
        description="Stop after this many scores with no better validation accuracy, or else test accuracy.",
    )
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
    augment: Literal["none", "flip", "crop", "crop-flip"] = Field(
        "none", description="Random changes to training images: mirror them, shift them, or both."
    )
    finetune_epochs: int = Field(0, ge=0, description="Also score the global model after local fine-tuning.")
    finetune_every: int | None = Field(
        None, ge=1, description="Rounds between scores that need adapting; by default the last round only."
    )
    val: float = Field(0.0, ge=0, lt=1, description="Share of each client's training data held out.")
    eval_clients: int | None = Field(None, ge=1, description="Score a fixed sample of this many clients.")
    eval_every: int = Field(1, ge=1, description="Rounds between scores; the last round is always scored.")


class Execution(Checked):
    """Where and how a run is computed. No part of the experiment, so never read from a settings file."""

    workers: int | None = Field(
        None, ge=1, description="Clients trained at once; by default one per core, or 16 per GPU."
    )
    device: str = Field(
        "auto", description="auto (a GPU if any), cpu, cuda, cuda:1, cuda:0,1, cuda:all or mps."
    )
    tensorboard: bool = Field(
        False, description="Also write the scores for TensorBoard, into the run's folder."
    )
    engine: Literal["auto", "eager"] = Field("auto", description="eager runs plain PyTorch, step by step.")
