"""Pickling between this process and its own workers. Nothing that a user's file holds is read this way."""

import io
import mmap
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

MAPPED_BYTES = 1 << 20


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _mapped(path: str, dtype: np.dtype, offset: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.memmap(path, dtype, "r", offset, shape)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, folder: Path | None) -> None:
        super().__init__(file, protocol=5)
        self._folder, self._files = folder, 0

    def reducer_override(self, value: Any) -> Any:
        if self._folder is None:
            # PyTorch's own pickling is ten times slower, and sends all the storage behind a view.
            if type(value) is torch.Tensor and value.dtype != torch.bfloat16:
                return _tensor, (value.numpy(force=True),)
        elif isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.flags.c_contiguous:
            return _mapped, (value.filename, value.dtype, value.offset, value.shape)
        elif isinstance(value, np.ndarray) and value.nbytes > MAPPED_BYTES and not value.dtype.hasobject:
            self._files += 1
            path = self._folder / f"{self._files}.bin"
            value.tofile(path)
            return _mapped, (str(path), value.dtype, 0, value.shape)
        return super().reducer_override(value)


def pack(value: Any, folder: Path | None = None) -> bytes:
    """With a `folder`, large arrays stay in files that all workers map, instead of one copy each."""
    file = io.BytesIO()
    _Pickler(file, folder).dump(value)
    return file.getvalue()


unpack = cloudpickle.loads
