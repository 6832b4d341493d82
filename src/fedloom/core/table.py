"""Fetches rows of the data as tensors on the device that trains."""

import numpy as np
import torch
from torch import Tensor

from fedloom.core.data import FederatedData
from fedloom.core.steps import Decoder

USUAL_CLIENTS, USUAL_SHARE = 20, 0.005


class Table:
    def __init__(self, data: FederatedData, device: torch.device, dtype: torch.dtype) -> None:
        self.data, self.device = data, device
        self.sizes = data.sizes
        self.decode = Decoder(data.scale, data.shift, dtype)
        self._x = np.asarray(data.x)  # a plain view: indexing a memmap costs more
        self._usual: dict[int, set[int]] = {}

    def usual_sizes(self, batch_size: int) -> set[int]:
        """The batch size, and the sizes of last batches that make up a fair share of all steps."""
        if batch_size not in self._usual:
            sizes, clients = np.unique(self.sizes % batch_size, return_counts=True)
            common = clients >= max(USUAL_CLIENTS, USUAL_SHARE * np.ceil(self.sizes / batch_size).sum())
            self._usual[batch_size] = {batch_size, *sizes[common].tolist()}
        return self._usual[batch_size]

    def x(self, rows: np.ndarray) -> Tensor:
        """Samples as they are stored; the axes of `rows` lead."""
        return self.place(self._x.take(rows, axis=0))

    def y(self, rows: np.ndarray) -> Tensor:
        return self.place(self.data.y[rows])

    def place(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
