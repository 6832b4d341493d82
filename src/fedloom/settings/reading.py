"""The settings that say which data to read, and how."""

from pydantic import Field

from fedloom.settings.schema import Checked


class ReadSettings(Checked):
    data: str = Field("fashion-mnist-sample", description="A catalogue name, a saved split or a data folder.")
