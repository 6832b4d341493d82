"""Count how many samples of each class every client holds, and divide or move such counts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import xxhash

# NumPy promises that this generator's streams never change, so a seed gives one split in every version.
Random = np.random.RandomState


@dataclass(frozen=True)
class ClassCounts:
    """A sparse clients × classes table of sample counts, since a dense one could be too large.

    It has one entry for each client and class that the client holds, sorted by class.
    """

    client: np.ndarray
    label: np.ndarray
    count: np.ndarray
    clients: int

    @classmethod
    def of(cls, owners: np.ndarray, labels: np.ndarray, clients: int) -> Self:
        """Count the samples, given each one's client and label."""
        cells, count = np.unique(labels * clients + owners, return_counts=True)
        return cls(cells % clients, cells // clients, count, clients)

    @property
    def sizes(self) -> np.ndarray:
        """Each client's number of samples."""
        return np.bincount(self.client, self.count, self.clients).astype(np.int64)

    def by_class(self) -> Iterator[tuple[int, slice]]:
        """Yield each class, and the slice of its entries."""
        labels, starts = np.unique(self.label, return_index=True)
        for label, start, stop in zip(labels, starts, [*starts[1:], len(self.label)], strict=True):
            yield label, slice(start, stop)

    def assign(self, labels: np.ndarray, rng: Random) -> np.ndarray:
        """Assign samples to clients at random so that they meet the counts. Returns each sample's client."""
        owners = np.empty(len(labels), np.int64)
        owners[shuffled_groups(labels, rng)] = np.repeat(self.client, self.count)
        return owners

    def topped_up(self, minimum: int, keep: int) -> Self:
        """Bring as many clients as possible to `minimum`, from the largest, with no change of classes.

        A client keeps `keep` samples of each of its classes. The move is a maximum flow from clients to
        classes and back, because a sample may have to be passed on through clients that have none to spare.
        """
        counts = self
        for largest_only in (True, False):
            sizes = counts.sizes
            if sizes.min() < minimum:
                spare = excess(sizes, minimum) if largest_only else np.maximum(sizes - minimum, 0)
                counts = counts._moved(spare, np.maximum(minimum - sizes, 0), keep)
        return counts

    def _moved(self, spare: np.ndarray, lacking: np.ndarray, keep: int) -> Self:
        from scipy.sparse import csr_matrix
        from scipy.sparse.csgraph import maximum_flow

        everyone = np.arange(self.clients)  # the graph's nodes are the clients, then the classes
        label = self.clients + self.label
        source, sink = label.max() + 1, label.max() + 2
        edges = [
            np.broadcast_arrays(source, everyone, spare),
            np.broadcast_arrays(self.client, label, self.count - keep),
            np.broadcast_arrays(label, self.client, lacking.sum()),
            np.broadcast_arrays(everyone, sink, lacking),
        ]
        tail, head, capacity = np.concatenate(edges, axis=1).astype(np.int32)
        graph = csr_matrix((capacity, (tail, head)), shape=(sink + 1, sink + 1))
        given_up = maximum_flow(graph, source, sink).flow[self.client, label]
        return replace(self, count=self.count - np.asarray(given_up).ravel())


def shuffled_groups(groups: np.ndarray, rng: Random) -> np.ndarray:
    """The indices that sort `groups`, in random order within each group."""
    order = rng.permutation(len(groups))
    return order[np.argsort(groups[order], kind="stable")]


def ranks(groups: np.ndarray, rng: Random) -> np.ndarray:
    """Number the members of each group from 0, at random."""
    return _ranks_by(groups, shuffled_groups(groups, rng))


def separate_ranks(groups: np.ndarray, rng: Random, names: Sequence[object] | None) -> np.ndarray:
    """Like `ranks`, but a group's numbers depend only on its size, its name and `rng`, not on other groups.

    Without `names`, groups of one size all get the same numbers.
    """
    places = _ranks_by(groups, np.argsort(groups, kind="stable"))
    count = places.max(initial=0) + 1
    if names is None:
        keys = rng.random_sample(count)[places]
    else:  # an odd factor scrambles the order of random words, as the product wraps around
        digests = [xxhash.xxh3_64_intdigest(ascii(str(name)).encode()) for name in names]
        factors = np.array(digests, np.uint64) | 1
        keys = rng.randint(2**64, size=count, dtype=np.uint64)[places] * factors[groups]
    return _ranks_by(groups, np.lexsort((keys, groups)))


def _ranks_by(groups: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Number the members of each group from 0 as they come in `order`, which sorts the groups."""
    sizes = np.bincount(groups)
    rank = np.empty(len(groups), np.int64)
    rank[order] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return rank


def apportion(total: int, weights: np.ndarray, rng: Random) -> np.ndarray:
    """Divide `total` into whole numbers in proportion to `weights`.

    The largest remainders round up, and ties fall at random.
    """
    exact = weights * (total / weights.sum())
    counts = exact.astype(np.int64)
    if left := total - counts.sum():
        fractions = exact - counts
        threshold = np.partition(fractions, -left)[-left]
        above = fractions > threshold
        tied = np.flatnonzero(fractions == threshold)
        counts += above
        counts[rng.permutation(tied)[: left - above.sum()]] += 1
    return counts


def excess(sizes: np.ndarray, minimum: int) -> np.ndarray:
    """How many samples each client gives up so that all can reach `minimum`.

    The largest are cut to one level.
    """
    needed = np.maximum(minimum - sizes, 0).sum()
    level, too_high = minimum, int(sizes.max()) + 1
    while too_high - level > 1:
        middle = (level + too_high) // 2
        if np.maximum(sizes - middle, 0).sum() >= needed:
            level = middle
        else:
            too_high = middle
    given = np.maximum(sizes - level - 1, 0)
    given[np.flatnonzero(sizes > level)[: needed - given.sum()]] += 1
    return given
