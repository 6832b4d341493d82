import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.checks import tensor

from fedloom import FedloomError, Field, Message, Weights
from fedloom.core.messages import Totals, size
from fedloom.core.trees import Record, flatten, unflatten


def weights(a, mean=0.0, count=0):
    return Weights({"a": tensor([a])}, {"mean": tensor([mean]), "count": torch.tensor(count)})


def test_arithmetic_leaves_buffers_and_missing_parameters_alone():
    both = Weights({"a": tensor([3.0]), "b": tensor([4.0])}, {"mean": tensor([7.0])})
    stepped = both - 0.5 * weights(2.0, mean=100.0)
    assert [each.item() for each in stepped.values()] == [2, 4, 7]
    assert both.norm() == 5
    assert both.clip(1).flat().tolist() == pytest.approx([0.6, 0.8])


def test_buffers_are_averaged_by_samples_whatever_rule_the_parameters_follow():
    totals = Totals({"weights": Field("update", "mean")})
    totals.add(0, 10, Message(weights=weights(0.0, mean=0.0, count=1)))
    totals.add(1, 30, Message(weights=weights(4.0, mean=4.0, count=3)))
    merged = totals.inbox().weights
    assert (merged["a"].item(), merged["mean"].item(), merged["count"].item()) == (2, 3, 3)
    assert merged["count"].dtype == torch.int64


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(1, 9)), min_size=1, max_size=8), st.integers(0, 8))
def test_reductions_do_not_depend_on_the_division_into_tasks(uploads, cut):
    fields = {rule: Field("statistic", rule) for rule in ("weighted", "mean", "sum", "max", "each")}
    first, second = Totals(fields), Totals(fields)
    for client, (value, samples) in enumerate(uploads):
        (second if client < cut else first).add(client, samples, Message(**dict.fromkeys(fields, value)))
    first.merge(second)
    inbox, values = first.inbox(), [value for value, _ in uploads]
    assert inbox.weighted.item() == pytest.approx(sum(v * n for v, n in uploads) / sum(n for _, n in uploads))
    assert (inbox.mean.item(), inbox.sum, inbox.max) == (
        pytest.approx(sum(values) / len(values)),
        sum(values),
        max(values),
    )
    assert list(inbox.each.items()) == list(enumerate(values))


def test_an_undeclared_field_is_an_error_that_shows_the_declaration():
    with pytest.raises(FedloomError, match=r'"extra": Field'):
        size(Message(extra=1.0), {})


def test_bytes():
    message = Message(weights=torch.zeros(10), mask=torch.zeros(17, dtype=torch.bool), steps=3)
    fields = {"weights": Field(), "mask": Field(encoding="bits"), "steps": Field()}
    assert size(message, fields) == 40 + 3 + 8


def test_a_tree_survives_json():
    tree = Record(w=weights(1.0), table={3: [tensor([2.0]), None], "x": (1, "text", 0.5)})
    tensors, outline = flatten(tree)
    assert flatten(unflatten(tensors, json.loads(json.dumps(outline))))[1] == outline
