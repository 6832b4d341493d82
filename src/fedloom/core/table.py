"""Fetches rows of the data as tensors on the device that trains."""

import numpy as np
import torch
from torch import Tensor

from fedloom.core.data import FederatedData
from fedloom.core.steps import Decoder


class Table:
    def __init__(self, data: FederatedData, device: torch.device, dtype: torch.dtype) -> None:
        self.data, self.device = data, device
        self.sizes = data.train.sizes
        self.decode = Decoder(data.scale, data.shift, dtype)
        self._x = np.asarray(data.x)  # a plain view: indexing a memmap costs more

    def x(self, rows: np.ndarray) -> Tensor:
        """Samples as they are stored; the axes of `rows` lead."""
        return self.place(self._x.take(rows, axis=0))

    def y(self, rows: np.ndarray) -> Tensor:
        return self.place(self.data.y[rows])

    def place(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
