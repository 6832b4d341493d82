"""Class prototypes, for the methods that exchange them.

A table is a record of `rows` (classes × width) and `present`, which is 1 for each class that has a row.
"""

import torch
from torch import Tensor

from fedloom.core.api import State

Table = State


def empty_table(classes: int, width: int, dtype: torch.dtype) -> Table:
    return Table(rows=torch.zeros(classes, width, dtype=dtype), present=torch.zeros(classes, dtype=dtype))


def class_sums(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The sum of the rows of `values` in each class."""
    return (labels == torch.arange(classes, device=labels.device)[:, None]).to(values.dtype) @ values


def merge(table: Table, sums: Tensor, counts: Tensor) -> Table:
    """Class means where `counts` has samples; the other classes keep their rows."""
    held = counts > 0
    rows = torch.where(held[:, None], sums / counts.clamp(min=1)[:, None], table.rows)
    return Table(rows=rows, present=torch.where(held, 1, table.present))


def pull(features: Tensor, labels: Tensor, table: Table) -> Tensor:
    """The mean squared distance per element to each sample's prototype; a class with no row adds 0."""
    return ((features - table.rows[labels]).square() * table.present[labels, None]).mean()
