"""Statements with a geometry: products, convolutions, pooling, normalisation and losses."""

import functools
import math

import torch
from support.fuzzing.operators import fill

CHANNELS = [1, 1, 2, 3, 4, 5, 8, 16, 17, 33]


def _pair(g, low, high):
    return (g.randint(low, high),) * 2 if g.chance(0.5) else (g.randint(low, high), g.randint(low, high))


def _floats(g, shape):
    """An earlier result of the same rank, so that layers follow each other; or a tensor of this shape."""
    fitting = [x for x in g.variables if len(x.shape) == len(shape) and x.dtype == torch.float32]
    fitting = [x for x in fitting if all(x.shape)]
    return fitting[-1] if fitting and g.chance(0.5) else g.tensor(shape)


def _images(g, rank=4):
    sides = [g.randint(1, 14) for _ in range(rank - 2)]
    return _floats(g, [g.randint(1, 4), g.choice(CHANNELS), *sides])


def _optional(g, shape):
    return g.tensor(shape) if g.chance(0.7) else None


def product(g, sizes=None):
    choices = g.sizes if g.square else [1, 2, 3, 7, 10, 16, 17, 33, 50, 100, 300]
    rows, depth, columns = sizes or [g.choice(choices) for _ in range(3)]
    left = g.tensor([rows, depth]) if sizes else _floats(g, [rows, depth])
    rows, depth = left.shape
    forms = [
        lambda: f"{left} @ {g.tensor([depth, columns])}",
        lambda: f"F.linear({left}, {g.tensor([columns, depth])}, {_optional(g, [columns])})",
        lambda: f"{left} @ {g.tensor([depth])}",
        lambda: f"{left}[0] @ {g.tensor([depth])}",
        lambda: f"{left}[:200] @ {left}[:300].T",
        lambda: (
            f"torch.addmm({g.tensor(g.choice([[], [rows, 1], [rows, columns]]))}, {left}, "
            f"{g.tensor([depth, columns])}, beta={g.choice([1, 1, 0, 2])}, alpha={g.choice([1, 1, -1])})"
        ),
    ]
    return g.assign(g.choice(forms)())


def rounded_product(g):
    """Of values that fit in bfloat16, and large enough for the CPU's instruction for those."""
    inputs, outputs = g.choice([2, 7, 16, 34]), g.choice([32, 35, 128])
    function, *shapes = g.choice(
        [
            ("F.linear({}, {})", [g.randint(30, 50), inputs], [outputs, inputs]),
            ("{}.T @ {}", [inputs, g.randint(30, 50)], [inputs, outputs]),
            ("F.conv2d({}, {}, None, 2, 1)", [2, inputs, 9, 8], [outputs, inputs, *_pair(g, 1, 3)]),
        ]
    )
    # That instruction takes a subnormal number for zero.
    rounded = (f"F.hardshrink({g.tensor(shape)}, 1e-15).bfloat16().to(real)" for shape in shapes)
    return g.assign(function.format(*rounded))


def batched_product(g, shape=None):
    left = g.tensor(shape) if shape else _floats(g, [g.randint(1, 4), g.randint(1, 30), g.randint(1, 70)])
    batch, _, depth = left.shape
    return g.assign(f"{left} @ {g.tensor([g.choice([batch, batch, 1]), depth, g.randint(1, 20)])}")


def attention(g):
    shape = [g.randint(1, 2), g.randint(1, 3), g.randint(1, 9), g.choice([1, 4, 17])]
    arguments = ", ".join(str(g.tensor(shape)) for _ in range(3))
    return g.assign(f"F.scaled_dot_product_attention({arguments}, dropout_p={g.choice([0, 0.2])})")


def convolution(g, x=None, kind="dense"):
    x = x or _images(g)
    inputs, outputs = x.shape[1], g.choice(CHANNELS)
    groups = {"depthwise": inputs, "grouped": math.gcd(inputs, g.choice([2, 4, 33, 40]))}.get(kind, 1)
    outputs = inputs * g.choice([1, 1, 1, 2]) if kind == "depthwise" else outputs * groups
    taps = _pair(g, 1, g.choice([3, 3, 5, 8]))
    stride, dilation = _pair(g, 1, g.choice([1, 2, 4])), _pair(g, 1, g.choice([1, 1, 3]))
    weight = g.tensor([outputs, inputs // groups, *taps])
    options = f"{stride}, {_pair(g, 0, 3)}, {dilation}, {groups}"
    return g.assign(f"F.conv2d({x}, {weight}, {_optional(g, [outputs])}, {options})")


def wide_convolution(g):
    """Layers of this width take Winograd's transform."""
    taps, inputs, outputs = _pair(g, 1, 7), g.randint(16, 40), g.randint(24, 70)
    padding = _pair(g, 0, 1)
    sides = [
        g.choice([4, 6, 8, 9, 10, 13]) + count - 1 - 2 * pad for count, pad in zip(taps, padding, strict=True)
    ]
    x, weight = g.tensor([g.randint(2, 6), inputs, *sides]), g.tensor([outputs, inputs, *taps])
    return g.assign(f"F.conv2d({x}, {weight}, {_optional(g, [outputs])}, 1, {padding})")


def pooled_long_filters(g):
    """Long filters before a pooling of 2×2 take two levels of Winograd's transform."""
    taps, inputs, outputs = _pair(g, 4, 7), g.choice([1, 3, 9, 32]), g.choice([3, 17, 33])
    sides = [g.choice([4, 5, 8, 14]) + count - 1 for count in taps]
    x, weight = g.tensor([g.randint(1, 5), inputs, *sides]), g.tensor([outputs, inputs, *taps])
    return g.assign(f"F.max_pool2d(F.conv2d({x}, {weight}, {_optional(g, [outputs])}), 2)")


def grouped_convolution(g):
    return convolution(
        g, g.tensor([g.randint(1, 3), g.choice([4, 6, 8, 32, 33]), *_pair(g, 1, 9)]), "grouped"
    )


def transposed_convolution(g):
    x, stride = _images(g), _pair(g, 1, 3)
    groups = g.choice([1, 1, x.shape[1], math.gcd(x.shape[1], 4)])
    outputs = g.choice([1, g.choice(CHANNELS[:8])])
    weight = g.tensor([x.shape[1], outputs, *_pair(g, 1, g.choice([3, 4, 8]))])
    extra = [g.randrange(step + g.chance(0.1)) for step in stride]
    options = f"{stride}, {_pair(g, 0, 2)}, {extra}, {groups}, {_pair(g, 1, g.choice([1, 1, 2]))}"
    return g.assign(f"F.conv_transpose2d({x}, {weight}, {_optional(g, [outputs * groups])}, {options})")


def tiny_convolution(g):
    """Wide layers skip the taps that see only the padding of such images. Their weights fill whole blocks."""
    inputs, outputs = (g.choice([64, 64, 67, 80, 130]) for _ in range(2))
    x, transposed = g.tensor([g.randint(1, 7), inputs, *_pair(g, 1, 4)]), g.chance(0.2)
    weight = g.tensor([*[outputs, inputs][:: -1 if transposed else 1], *g.choice([(3, 3), (3, 3), (2, 3)])])
    options = f"{_pair(g, 1, 2)}, {_pair(g, 1, g.choice([1, 2]))}, dilation={g.choice([1, 1, 2])}"
    return g.assign(
        f"F.conv{'_transpose' * transposed}2d({x}, {weight}, {_optional(g, [outputs])}, {options})"
    )


def other_convolution(g):
    """Of sequences or volumes, or transposed."""
    rank, transposed = g.choice([(1, False), (1, False), (1, True), (2, True), (3, False)])
    x = _images(g, rank + 2) if rank < 3 else g.tensor([2, 2, 3, 4, 5])
    groups = g.choice([1, 1, x.shape[1]])
    outputs = g.choice(CHANNELS) if groups == 1 else groups
    channels = [x.shape[1], outputs // groups] if transposed else [outputs, x.shape[1] // groups]
    weight = g.tensor([*channels, *[g.randint(1, 3)] * rank])
    options = f"{g.randint(1, 2)}, {g.randint(0, 2)}, dilation={g.randint(1, 2)}, groups={groups}"
    name = f"F.conv{'_transpose' * transposed}{rank}d"
    return g.assign(f"{name}({x}, {weight}, {_optional(g, [outputs])}, {options})")


def volume_convolution(g):
    """Of volumes, with the sizes at which their slices take Winograd's transform too."""
    x = _images(g, 5) if g.chance(0.7) else g.tensor([2, 16, g.randint(1, 4), 10, g.randint(9, 10)])
    outputs, taps = g.choice(CHANNELS), [g.choice([1, 2, 3, 3]) for _ in range(3)]
    stride, dilation = ([g.choice([1, 1, 1, 1, 2]) for _ in range(3)] for _ in range(2))
    options = f"{stride}, {[g.choice([0, 1, 1, 2]) for _ in range(3)]}, {dilation}"
    weight = g.tensor([outputs, x.shape[1], *taps])
    return g.assign(f"F.conv3d({x}, {weight}, {_optional(g, [outputs])}, {options})")


def transposed_volume_convolution(g):
    x = g.tensor([g.randint(1, 2), g.choice(CHANNELS[:8]), *(g.randint(1, 5) for _ in range(3))])
    outputs, (taps, stride) = g.choice(CHANNELS[:8]), ([g.randint(1, 3) for _ in range(3)] for _ in range(2))
    padding, extra = [g.randint(0, 1) for _ in taps], [g.randrange(step) for step in stride]
    options = f"{stride}, {padding}, {extra}, dilation={g.choice([1, 1, 2])}"
    weight = g.tensor([x.shape[1], outputs, *taps])
    return g.assign(f"F.conv_transpose3d({x}, {weight}, {_optional(g, [outputs])}, {options})")


def wide_volume_convolution(g):
    """Layers of this width take Winograd's transform line by line."""
    inputs, outputs, taps = (
        g.choice([8, 9, 16, 20]),
        g.choice([8, 11, 16, 33]),
        [3, 3, g.choice([1, 3, 3, 4])],
    )
    x = g.tensor([g.randint(1, 2), inputs, g.randint(4, 7), g.randint(4, 7), g.choice([1, 3, 6, 13, 70])])
    weight, padding = g.tensor([outputs, inputs, *taps]), [g.choice([0, 1, 1, 2]) for _ in taps]
    return g.assign(f"F.conv3d({x}, {weight}, {_optional(g, [outputs])}, 1, {padding})")


def upsampling(g):
    """A transposed convolution whose blocks do not overlap."""
    rank = g.choice([1, 2, 2, 3])
    x, outputs, block = _images(g, rank + 2), g.choice(CHANNELS[:8]), [g.randint(1, 3) for _ in range(rank)]
    weight = g.tensor([x.shape[1], outputs, *block])
    return g.assign(f"F.conv_transpose{rank}d({x}, {weight}, {_optional(g, [outputs])}, {block})")


def volume_pooling(g):
    x = g.assign(f"{volume_convolution(g)}.relu()") if g.chance(0.4) else _images(g, 5)
    options = g.choice([""] * 5 + [", ceil_mode=True", ", 1"])
    return g.assign(f"F.max_pool3d({x}, {[g.randint(1, min(3, side)) for side in x.shape[2:]]}{options})")


def long_filter_gradient(g):
    """So many blocks of Winograd's transform that their sum is cut into runs."""
    x, weight = (
        g.tensor([g.randint(2, 5), 16, g.randint(60, 90), 70]),
        g.tensor([g.choice([16, 24]), 16, 3, 3]),
    )
    return g.assign(f"F.conv2d({x}, {weight}, None, 1, 1)")


def strided_filter_gradient(g):
    """A sum over so many pixels that it is cut into runs, or for so many filters that it is packed."""
    x = g.tensor([g.randint(2, 6), g.choice([3, 8, 17]), g.randint(20, 50), g.randint(20, 74)])
    weight = g.tensor([g.choice([8, 20, 33, 130]), x.shape[1], *_pair(g, 1, 3)])
    return g.assign(f"F.conv2d({x}, {weight}, None, 2, {g.randint(0, 1)})")


def very_wide_convolution(g):
    """Its transformed filters outgrow the cache."""
    x = g.tensor([g.randint(1, 5), g.choice([100, 128, 256]), g.choice([4, 6, 10]), g.choice([4, 9, 12])])
    return g.assign(f"F.conv2d({x}, {g.tensor([g.choice([99, 256]), x.shape[1], 3, 3])}, None, 1, 1)")


def max_pooling(g, x=None):
    x, window = x or _images(g), _pair(g, 1, g.choice([2, 2, 3, 4, 9]))
    options = g.choice([""] * 6 + [", ceil_mode=True", ", 2", ", padding=1", ", dilation=2", f", {window}"])
    if g.chance(0.1):
        return g.assign(f"F.max_pool2d({x}, {window}{options}, return_indices=True)[{g.randint(0, 1)}]")
    return g.assign(f"F.max_pool2d({x}, {window}{options})")


def pooled(layer, g):
    """A convolution and max-pooling, which the compiler joins, with a ReLU before or after."""
    x, relu = layer(g), g.choice(["before", "after", "none"])
    x = g.assign(f"{x}.relu()") if relu == "before" else x
    x = g.assign(f"F.max_pool2d({x}, 2)") if g.chance(0.4) else max_pooling(g, x)
    return g.assign(f"{x}.relu()") if relu == "after" else x


def per_sample(g):
    """Under `vmap`, as DP-SGD runs a model."""
    x, outputs = _images(g), g.choice(CHANNELS)
    weight = g.tensor([outputs, x.shape[1], *_pair(g, 1, 3)])
    block = f"F.max_pool2d(F.conv2d(row[None], {weight}, {_optional(g, [outputs])}).relu(), 2)[0]"
    return g.assign(f"torch.vmap(lambda row: {block})({x})")


def average_pooling(g):
    options = ["", "", "", ", ceil_mode=True", ", 1", ", padding=1", ", divisor_override=3"]
    return g.assign(f"F.avg_pool2d({_images(g)}, {_pair(g, 1, 4)}{g.choice(options)})")


def sliding_pooling(kind, rank, g):
    """Windows that overlap, leave gaps, or reach past the edge."""
    x = _images(g, rank + 2) if g.chance(0.8) else g.tensor([2, g.choice([64, 70]), *[5] * rank])
    window = [g.randint(1, min(side + 1, g.choice([3, 5, 14]))) for side in x.shape[2:]]
    options = f"{[g.randint(1, 3) for _ in window]}, {[g.randint(0, side // 2) for side in window]}"
    options += f", ceil_mode={g.chance(0.4)}" + f", count_include_pad={g.chance(0.5)}" * (kind == "avg")
    return g.assign(f"F.{kind}_pool{rank}d({x}, {window}, {options})")


def uneven_pooling(kind, rank, g):
    """Adaptive, to any size."""
    return g.assign(f"F.adaptive_{kind}_pool{rank}d({_images(g, rank + 2)}, {[g.randint(1, 6)] * rank})")


def adaptive_pooling(g):
    x = _images(g)
    size = [g.choice([n for n in range(1, side + 1) if side % n == 0] + [3]) for side in x.shape[2:]]
    return g.assign(f"F.adaptive_avg_pool2d({x}, {size})")


def batch_norm(g, x=None):
    x = x or _images(g, g.randint(2, 4))
    channels, training = [x.shape[1]], g.chance(0.7)
    # PyTorch's own gradient reads the weight as if it were contiguous.
    weight = _optional(g, channels)
    affine = f"{weight and f'{weight}.contiguous()'}, {_optional(g, channels)}"
    if training and g.chance(0.3):
        forms = ["F.batch_norm({}, None, None, {}, True)", "F.instance_norm({}, None, None, {})"]
        forms.append("aten._native_batch_norm_legit({}, {}, True, 0.1, 1e-5)[0]")
        return g.assign(g.choice(forms).format(x, affine))
    mean = g.assign(f"{g.tensor(channels)}.detach().clone()")
    variance = g.assign(f"{g.tensor(channels)}.detach().abs() + 0.5")
    options = f"{g.choice([0.1, 1.0])}, 1e-5"
    forms = [f"F.batch_norm({x}, {mean}, {variance}, {affine}, {training}, {options})"] * 3
    arguments = f"{x}, {affine}, {mean}, {variance}"
    forms.append(f"aten._native_batch_norm_legit_no_training({arguments}, {options})[0]")
    forms.append(f"aten._native_batch_norm_legit_functional({arguments}, {training}, {options})[0]")
    out = g.assign(g.choice(forms))
    return g.assign(f"torch.cat([{out}.flatten(), {mean}, {variance}])") if g.chance(0.5) else out


def layer_norm(g, x=None):
    x = x or _images(g, g.randint(2, 4))
    shape = x.shape[g.randrange(len(x.shape)) :]
    return g.assign(f"F.layer_norm({x}, {shape}, {_optional(g, shape)}, {_optional(g, shape)})")


def group_norm(g, x=None):
    x = x or _images(g, g.randint(2, 5))
    channels = x.shape[1]
    groups = g.choice([n for n in range(1, channels + 1) if channels % n == 0])
    return g.assign(f"F.group_norm({x}, {groups}, {_optional(g, [channels])}, {_optional(g, [channels])})")


def prelu(g):
    x = _images(g, g.randint(2, 4))
    return g.assign(f"F.prelu({x}, {g.tensor([g.choice([1, x.shape[1]])])})")


def cross_entropy(g, x=None):
    x = x or _images(g, g.choice([2, 2, 2, 3]))
    rows, classes, *rest = x.shape
    labels = f"{g.tensor([rows, *rest], torch.int64)} % {classes}"
    weight = f"{g.tensor([classes])}.detach().abs()" if g.chance(0.4) else None
    options = f"ignore_index={g.choice([-100, 0, 1])}, reduction={g.choice(['mean', 'sum', 'none'])!r}"
    name, more = g.choice(
        [("cross_entropy", ""), ("cross_entropy", ", label_smoothing=0.1"), ("nll_loss", "")]
    )
    return g.assign(f"F.{name}({x}, {labels}, {weight}, {options}{more})")


def embedding(g):
    rows, indices = g.randint(1, 9), g.tensor(g.shape(2)[:1], torch.int64)
    return g.assign(f"F.embedding({indices} % {rows}, {g.tensor([rows, g.choice(CHANNELS)])})")


def _large_images(g):
    channels, side = g.choice([1, 3, 5, 8, 17]), g.randint(60, 200)
    return g.tensor([max(1, 600_000 // (channels * side * side)), channels, side, side + g.randint(0, 3)])


def long_reduction(g):
    length, kept = g.randint(20_000, 300_000), g.choice([1, 2, 3, 5])
    x = _large_images(g) if g.chance(0.4) else g.tensor(g.choice([[length, kept], [kept, length]]))
    templates = ["{x}.sum()", "{x}.sum({axes})", "{x}.mean({axes})", "torch.var_mean({x}, {axes})[0]"]
    templates += ["{x}.norm()", "{x}.softmax({axis})", "{x}.log_softmax({axis})", "{x} * {y}"]
    return g.assign(fill(g, g.choice([*templates, "{x}.argmax({axis})", "F.mse_loss({x}, {same})"]), x))


def long_product(g):
    if g.chance(0.2):
        return batched_product(g, [2, g.randint(1, 5), g.randint(3000, 30_000)])
    sizes = [g.randint(1, 20), g.randint(2000, 60_000), g.randint(1, 20)]
    return product(g, sizes if g.chance(0.7) else [sizes[1], sizes[0], sizes[2]])


depthwise = functools.partial(convolution, kind="depthwise")
POOLINGS = [
    functools.partial(statement, kind, rank)
    for statement in (sliding_pooling, uneven_pooling)
    for kind in ("max", "avg")
    for rank in (1, 2, 3)
]
STATEMENTS = [
    *[product, convolution, functools.partial(pooled, convolution), batch_norm] * 3,
    *[depthwise, wide_convolution, functools.partial(pooled, wide_convolution), other_convolution] * 2,
    *[max_pooling, average_pooling, adaptive_pooling, layer_norm, group_norm, cross_entropy] * 2,
    *[grouped_convolution, transposed_convolution, tiny_convolution] * 2,
    *POOLINGS,
    pooled_long_filters,
    functools.partial(pooled, depthwise),
    functools.partial(pooled, _images),
    volume_convolution,
    wide_volume_convolution,
    transposed_volume_convolution,
    volume_pooling,
    upsampling,
    batched_product,
    rounded_product,
    per_sample,
    attention,
    prelu,
    embedding,
]
SQUARE = [
    product,
    lambda g: g.assign(fill(g, "{x} + {same}.permute({order})", g.subject())),
    lambda g: g.assign(fill(g, "{x}.permute({order}) * {y}", g.subject())),
    lambda g: g.assign(fill(g, "{x} @ {same}.mT", g.subject())),
    lambda g: g.assign(fill(g, "{x}.flatten() - {same}.permute({order}).flatten()", g.subject())),
    lambda g: g.assign(fill(g, "{x}.select({axis}, -1) + {x}", g.subject())),
]
LARGE = [
    *[long_reduction, long_product] * 3,
    long_filter_gradient,
    strided_filter_gradient,
    very_wide_convolution,
    lambda g: g.choice([batch_norm, layer_norm, group_norm])(g, _large_images(g)),
    lambda g: g.choice([convolution, depthwise])(g, _large_images(g)),
    lambda g: pooled(lambda g: convolution(g, _large_images(g)), g),
    lambda g: cross_entropy(g, g.tensor(g.choice([[50_000, 5], [5, 50_000]]))),
]
