"""The settings that say which network to train."""

from pydantic import Field

from fedloom.settings.schema import Checked


class ModelSettings(Checked):
    model: str = Field("cnn", description="A built-in model or file.py:Name.")
    client_models: str | None = Field(
        None, description="Models that the clients take in turn, such as cnn,dnn."
    )
    head: str | None = Field(
        None, description="Submodule that is the head; by default the last linear layer."
    )
