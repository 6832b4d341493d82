"""Statements on sequences: recurrent layers, attention and embeddings; and the binary loss."""

import functools

import torch

WIDTHS = [1, 2, 3, 8, 16, 17, 33]


def _listed(items):
    return f"[{', '.join(map(str, items))}]"


def recurrent(kind, g):
    gates = {"lstm": 4, "gru": 3}.get(kind, 1)
    length, rows, inputs, width = g.randint(1, 5), g.choice([1, 2, 5, 27]), g.choice(WIDTHS), g.choice(WIDTHS)
    layers, directions, biased, batch_first = g.randint(1, 2), g.randint(1, 2), g.chance(0.7), g.chance(0.5)
    x = g.tensor([rows, length, inputs] if batch_first else [length, rows, inputs])
    first = [g.tensor([layers * directions, rows, width]) for _ in range(2 if kind == "lstm" else 1)]
    parameters = []
    for index in range(layers * directions):
        shapes = [[inputs if index < directions else directions * width], [width], *[[], []] * biased]
        parameters += [g.assign(f"{g.tensor([gates * width, *shape])} / 4") for shape in shapes]
    options = f"{biased}, {layers}, {g.choice([0, 0.3])}, True, {directions == 2}, {batch_first}"
    states = _listed(first) if kind == "lstm" else first[0]
    call = f"torch.{kind}({x}, {states}, {_listed(parameters)}, {options})"
    if g.chance(0.5):
        return g.assign(f"{call}[{g.choice([0, 0, 1, -1])}]")
    return g.assign(f"torch.cat([each.flatten() for each in {call}])")


def attention(g):
    """Sequences of more than 64 take several blocks."""
    batch, heads, width = g.randint(1, 2), g.randint(1, 3), g.choice(WIDTHS)
    queries, keys = (g.choice([1, 2, 9, 17, 64, 65, 130]) for _ in range(2))
    tensors = [g.tensor([batch, heads, length, width]) for length in (queries, keys, keys)]
    shape = g.choice([[queries, keys], [batch, 1, 1, keys], [batch, heads, queries, keys]])
    masks = [
        lambda: "None",
        lambda: "is_causal=True",
        lambda: f"{g.tensor(shape, torch.bool)}",
        lambda: f"{g.tensor(shape)}.detach()",
    ]
    options = f"{g.choice(masks)()}, dropout_p={g.choice([0, 0, 0, 0.2])}, scale={g.choice([None, 0.3])}"
    return g.assign(f"F.scaled_dot_product_attention(*{_listed(tensors)}, {options})")


def phrases(g):
    """A convolution of sequences, and max-pooling over a few positions or over all."""
    inputs, outputs, length = g.choice(WIDTHS), g.choice([*WIDTHS, 70]), g.choice([5, 12, 70, 200, 270])
    x, weight = g.tensor([g.randint(1, 3), inputs, length]), g.tensor([outputs, inputs, g.randint(1, 4)])
    found = g.assign(f"F.conv1d({x}, {weight}, {g.tensor([outputs])}){g.choice(['', '.relu()'])}")
    return g.assign(f"F.max_pool1d({found}, {g.choice([2, *found.shape[2:] * 2])})")


def biased_product(g):
    batch, rows, depth, columns = (g.choice(WIDTHS) for _ in range(4))
    bias = g.tensor(g.choice([[rows, columns], [batch, 1, columns]]))
    left, right = g.tensor([batch, rows, depth]), g.tensor([batch, depth, columns])
    return g.assign(f"torch.baddbmm({bias}, {left}, {right}, beta={g.choice([1, 1, 0])})")


def wide_product(g):
    """A matrix with rows 2 KB apart, which is packed."""
    sizes = [g.randint(64, 110), g.choice([13, 64, 129, 300]), g.choice([13, 70, 330])]
    wide = f"{g.input([sizes[1], 512])}[:, {g.randint(0, 3)} : {g.choice([sizes[0] + 3, 512])}]"
    other = g.input([sizes[2], sizes[1]])
    return g.assign(g.choice([f"{other} @ {wide}", f"{wide}.T @ {other}.T.contiguous()"]))


def sparse_product(g):
    """A layer after a ReLU, whose zeros its products pass over."""
    rows, hidden = g.choice([8, 10, 33, 80, 144]), g.choice([9, 64, 80, 130, 528])
    inputs, outputs = (g.choice([70, 128, 144, 300]) for _ in range(2))
    x = g.assign(f"F.linear({g.tensor([rows, inputs])}, {g.tensor([hidden, inputs])}).relu()")
    return g.assign(f"F.linear({x}, {g.tensor([outputs, hidden])})")


def _lookup(g, rank):
    """Tokens, a table that is most often carried, and the padding's row."""
    shape = [g.choice([1, 2, 9, 30]), g.choice([*WIDTHS, 70])]
    table = g.input(shape, role="carry") if g.chance(0.7) else g.tensor(shape)
    padding = g.choice([None, 0, -1])
    return f"{g.tensor(g.shape(rank), torch.int64)} % {shape[0]}, {table}, padding_idx={padding}"


def embedding(g):
    return g.assign(f"F.embedding({_lookup(g, g.randint(0, 2))}, scale_grad_by_freq={g.chance(0.1)})")


def embedding_bag(g):
    return g.assign(f"F.embedding_bag({_lookup(g, 2)}, mode={g.choice(['sum', 'mean'])!r})")


def binary_loss(g):
    x = g.tensor(g.shape(2))
    weight, positive = (f"{g.tensor(x.shape[1:])}.detach()" if g.chance(0.3) else None for _ in range(2))
    options = f"{weight}, reduction={g.choice(['mean', 'sum', 'none'])!r}, pos_weight={positive}"
    return g.assign(f"F.binary_cross_entropy_with_logits({x}, {g.tensor(x.shape)}.sigmoid(), {options})")


STATEMENTS = [
    *(functools.partial(recurrent, kind) for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")),
    *[attention, embedding] * 2,
    biased_product,
    phrases,
    wide_product,
    sparse_product,
    embedding_bag,
    binary_loss,
]
