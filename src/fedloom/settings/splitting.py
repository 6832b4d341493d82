"""The settings that say how data is dealt to clients."""

from typing import Literal

from pydantic import Field

from fedloom.settings.reading import ReadSettings

MAX_CLIENTS = 1_000_000
MAX_SEED = 2**32 - 1


class SplitSettings(ReadSettings):
    """How the data is dealt to clients."""

    split: Literal["iid", "pathological", "dirichlet", "pfllib-pat"] = Field(
        "dirichlet", description="How samples are dealt to clients."
    )
    clients: int = Field(20, ge=1, le=MAX_CLIENTS, description="Number of clients.")
    alpha: float = Field(0.5, gt=0, description="Dirichlet concentration; smaller is more skewed.")
    classes_per_client: int = Field(2, ge=1, description="Classes per client (pathological, pfllib-pat).")
    balanced: bool = Field(True, description="Equal shares of a class (pathological, pfllib-pat).")
    min_samples: int | None = Field(
        None, ge=1, description="Fewest samples of a client; by default 10, or half the average if less."
    )
    pooled: bool = Field(False, description="Pool training and test data, then hold out 25% per client.")
    split_seed: int | None = Field(
        None, ge=0, le=MAX_SEED, description="Seed of the split; by default seed, or 1 for pfllib-pat."
    )
    seed: int = Field(0, ge=0, le=MAX_SEED, description="Seed of every random draw.")
