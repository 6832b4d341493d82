"""The server's half of the stages: from the uploads that were accepted to the algorithm's inbox."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np
import torch

from fedloom.core.context import Context
from fedloom.core.messages import Field, Inbox, Totals
from fedloom.core.streams import stream
from fedloom.core.trees import Message, map_tensors
from fedloom.core.weights import Weights
from fedloom.settings.run import RunSettings
from fedloom.stages import masking, robust, words
from fedloom.stages.guarantees import Central
from fedloom.stages.outbound import is_update, summed_fields


def threshold(run: RunSettings, cohort: int) -> int:
    return run.secure_threshold or 2 * cohort // 3 + 1


def most_samples(run: RunSettings, sizes: np.ndarray) -> int:
    return run.secure_samples or 2 ** math.ceil(math.log2(sizes.max()))


def may_give_up(run: RunSettings) -> bool:
    return run.keeps_uploads_apart


def overhead(run: RunSettings, cohort: int, survives: bool) -> tuple[int, int]:
    """A client's bytes up and down for keys and shares."""
    return masking.traffic(cohort, survives) if run.secure_aggregation else (0, 0)


def inbox(
    totals: Totals,
    declared: Mapping[str, Field],
    sent: Callable[[], Weights],
    central: Central | None,
    ctx: Context,
) -> Inbox | None:
    """None if the round is given up. `sent` gives the weights that the updates count from."""
    run = ctx.run
    if run.secure_aggregation:
        if (summed := _secure_sum(totals, summed_fields(run, declared), ctx)) is None:
            return None
        totals = summed
    if central:
        start = sent()
        total = totals.inbox().weights.flat() if totals.samples else start.zeros().flat()
        noise = torch.from_numpy(ctx.secret("central noise").standard_normal(len(total))).to(total.dtype)
        mean = (total + central.deviation * noise) / central.denominator
        return Inbox(weights=start + start.params.unflat(mean), samples={})
    if not totals.samples:
        return None
    found = totals.inbox()
    if run.aggregator != "mean":
        updates = list(found.weights.values())
        if not robust.enough(run, len(updates)):
            return None
        buffers = map_tensors(_middle, *(update.buffers for update in updates))
        combined = robust.combine(run, torch.stack([update.flat() for update in updates]))
        found = found.replace(weights=updates[0].unflat(combined) | buffers)
    elif not (run.secure_aggregation and is_update(declared)):
        return found
    return found.replace(weights=found.weights + sent())


def _middle(*buffers: torch.Tensor) -> torch.Tensor:
    return robust.median(torch.stack(buffers).view(len(buffers), -1)).view_as(buffers[0])


def _secure_sum(totals: Totals, fields: Mapping[str, Field], ctx: Context) -> Totals | None:
    """A client whose upload is missing has dropped out after dealing its shares, which is the hardest
    case."""
    run, cohort, most = ctx.run, len(ctx.selected), most_samples(ctx.run, ctx.sizes)
    needed = threshold(run, cohort)
    if not (3 <= cohort <= words.MOST_CLIENTS and cohort < 2 * needed <= 2 * len(totals.samples)):
        return None
    numbers = {client: number for number, client in enumerate(ctx.selected, 1)}
    vectors, clamped = {}, 0
    for client, samples in totals.samples.items():
        upload = Message(**{name: totals.apart[name].pop(client) for name in fields if name in totals.apart})
        rng = stream(run.seed, ctx.round, client, "rounding")
        vectors[numbers[client]], outside = words.encode(upload, fields, samples, most, rng)
        clamped += outside
    ctx.log(clamped=clamped / sum(map(len, vectors.values())))
    if run.secure_masks:
        last_steps = {number: 4 if number in vectors else 2 for number in numbers.values()}
        total = masking.masked_sum(vectors, last_steps, needed, ctx.round)
    else:
        total = functools.reduce(np.add, vectors.values())
    return words.decode(total, upload, fields, list(totals.samples), most)
