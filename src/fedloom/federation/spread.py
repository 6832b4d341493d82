"""Data that is spread over real sites, as one of its machines knows it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedloom.core.data import FederatedData, Partition
from fedloom.data.partition.holdout import SEPARATE, Draw
from fedloom.federation.link import digest_of
from fedloom.federation.study import DATA

PARTS = ("train", "val", "test")


class SpreadData(FederatedData):
    """A site's own samples, or at the server none, with the sizes of all. See `FederatedData.held_by`."""

    def counts(self, partition: Partition) -> np.ndarray:
        """One column of sizes, since a site does not tell how many samples of each class it has."""
        return partition.sizes[:, None]

    def test_fingerprint(self) -> str:
        """All that is known of the test samples, so that only runs of one federation are ranked together."""
        return digest_of([self.client_names, self.test.sizes.tolist(), self.classes, self.recipe])


def agreed_draw(agreed: Mapping[str, Any]) -> Draw:
    """How the sites draw their hold-outs. A stored plan that does not say has them drawn by place."""
    return Draw.BY_NAME if agreed.get(SEPARATE) == Draw.BY_NAME.value else Draw.BY_PLACE


def spread(
    plan: Mapping[str, Any], sites: Sequence[str], own: FederatedData | None = None, client: int | None = None
) -> SpreadData:
    """The data of a `plan`, in which only the rows of `client` can be read. They are those of `own`."""
    agreed, sizes = plan["agreed"], plan["sizes"]
    if own is None:
        targets = agreed["targets"] and np.zeros((0, *agreed["targets"]["shape"]), agreed["targets"]["dtype"])
        dtype = "float32" if agreed["columns"] else agreed["dtype"]
        nothing = Partition.of([[]])
        x, y = np.zeros((0, *plan["shape"]), dtype), np.zeros(0, np.int64)
        own = FederatedData(x, y, tuple(agreed["classes"]), nothing, nothing, targets=targets)

    def partition(part: str) -> Partition:
        rows = [np.full(each[part], len(own.x)) for each in sizes]
        if client is not None and getattr(own, part):
            rows[client] = getattr(own, part).rows
        return Partition.of(rows)

    recipe = {
        "clients": len(sites),
        "held_out": True,
        SEPARATE: agreed_draw(agreed).value,
        "split_seed": plan["seed"],
    }
    groups = None
    if any(each["groups"] is not None for each in sizes):
        groups = np.arange(len(own.x)) if own.groups is None else own.groups
        recipe["groups"] = [each["train"] if each["groups"] is None else each["groups"] for each in sizes]
    data = replace(
        own,
        train=partition("train"),
        val=partition("val") if any(each["val"] for each in sizes) else None,
        test=partition("test"),
        new=np.array(plan["new"]) if plan["new"] else None,
        groups=groups,
        name=DATA,
        client_names=tuple(sites),
        dealt=False,
        recipe=recipe,
        preprocessing=dict(plan["preprocessing"]),
        notes=(),
    )
    return SpreadData(**{name: getattr(data, name) for name in data.__dataclass_fields__})
