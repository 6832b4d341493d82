"""The product, convolution and pooling kernels against PyTorch, over random shapes."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import agree, compiled, with_gradients
from torch.nn import functional as F

from fedloom.compiler.cpu.kernels import nested, sparse
from fedloom.compiler.cpu.kernels.jit import host_target

pytestmark = pytest.mark.usefixtures("any_cpu")
sizes = st.sampled_from([1, 2, 3, 5, 8, 10, 16, 17, 31, 50, 64, 100, 130])
channels = st.sampled_from([1, 2, 3, 6, 16, 20, 33])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def test_switching_vector_units_off_narrows_the_vectors(any_cpu):
    assert host_target().lanes <= {"": 16, "avx512": 8}.get(any_cpu, 4)


@settings(max_examples=12)
@given(sizes, sizes, sizes, st.booleans(), st.booleans())
def test_matrix_products_in_every_layout(rows, depth, columns, turn_a, turn_b):
    a = normal(depth, rows) if turn_a else normal(rows, depth)
    b = normal(columns, depth, seed=1) if turn_b else normal(depth, columns, seed=1)
    agree(with_gradients(lambda a, b: (a.T if turn_a else a) @ (b.T if turn_b else b)), a, b)


@st.composite
def blocks(draw, pooled):
    taps, stride, padding, dilation = (
        draw(pairs(1, 5)),
        draw(pairs(1, 2)),
        draw(pairs(0, 2)),
        draw(pairs(1, 2)),
    )
    window = draw(pairs(1, 3)) if pooled else (1, 1)
    sides = [
        max(1, (count - 1) * gap + 1 + (size - 1) * step - 2 * margin) + draw(st.integers(0, 9))
        for count, gap, size, step, margin in zip(taps, dilation, window, stride, padding, strict=True)
    ]
    inputs, outputs, order = (
        draw(channels),
        draw(channels),
        draw(st.sampled_from(["before", "after", "none"])),
    )

    def block(x, weight, *bias):
        x = F.conv2d(x, weight, bias[0] if bias else None, stride, padding, dilation)
        x = x.relu() if order == "before" else x
        x = F.max_pool2d(x, window) if pooled else x
        return x.relu() if order == "after" else x

    tensors = [normal(draw(st.integers(1, 5)), inputs, *sides), normal(outputs, inputs, *taps, seed=1)]
    return block, tensors + [normal(outputs)] * draw(st.booleans())


@settings(max_examples=12)
@given(blocks(pooled=False))
@pytest.mark.slow
def test_convolutions(case):
    agree(with_gradients(case[0]), *case[1])


@settings(max_examples=15)
@given(blocks(pooled=True))
@pytest.mark.slow
def test_pooled_convolutions_with_ties(case):
    """Small whole numbers are exact in float32, so windows tie often, and the same winner must be chosen."""
    block, tensors = case
    program = agree(with_gradients(block), *(tensor.round() for tensor in tensors), tolerance=0)
    assert "winners" in [operation.name for operation in program.operations]


@settings(max_examples=8)
@given(pairs(2, 6), pairs(1, 4), st.integers(24, 40), st.integers(30, 70), st.booleans(), st.booleans())
@pytest.mark.slow
def test_convolutions_by_blocks_with_ties_and_nan(taps, cells, inputs, outputs, pooled, nan):
    """Wide layers with stride 1 take Winograd's transform."""

    def block(x, weight):
        x = F.conv2d(x, weight, padding=(1, 0))
        return F.max_pool2d(x, 2) if pooled else x

    x = normal(9, inputs, 2 * cells[0] + taps[0] + 3, 2 * cells[1] + taps[1] + 5).round()
    x[0, 0, 2, 3] = math.nan if nan else 0
    function = block if nan else with_gradients(block)
    program = agree(function, x, normal(outputs, inputs, *taps).round(), tolerance=0)
    if min(taps) >= 3 and 4 not in taps and "prepare" not in [each.name for each in program.operations]:
        assert pooled and nested_terms(program)  # two levels of it prepare their filters inside the product


def test_blocks_round_no_worse_than_pytorch_and_keep_a_flat_image_flat():
    x, weight = normal(10, 32, 12, 12).relu(), normal(64, 32, 5, 5)
    x[0] = x[0, :, :1, :1].clone()
    (result,), program = compiled(F.conv2d, x, weight)
    exact = F.conv2d(x.double(), weight.double())
    assert "prepare" in [operation.name for operation in program.operations]
    assert (result - exact)[1:].norm() <= 1.25 * (F.conv2d(x, weight) - exact)[1:].norm()
    assert (result[0] == result[0, :, :1, :1]).all()


def pooled_convolution(x, weight):
    return F.max_pool2d(F.conv2d(x, weight), 2)


def nested_terms(program):
    """The terms of the transformed filters along each axis, which are 11 for five taps with two levels."""
    prepared = [each.outputs()[0].shape[:-2] for each in program.operations if each.name == "prepare"]
    images, filters = next(each for each in program.operations if each.name == "product").inputs()[:2]
    assert len(images.shape) == len(filters.shape) == 4  # other kernels take patches
    return prepared or [tuple(map(nested.count, filters.shape[:2]))]


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "sides", "terms"),
    [
        (1, 19, (5, 5), (9, 18), (5, 11)),
        (3, 8, (2, 4), (7, 11), (2, 9)),
        (9, 20, (5, 6), (18, 14), (11, 12)),
    ],
)
def test_two_levels_of_the_transform_with_ties_and_nan(inputs, outputs, taps, sides, terms):
    """An odd number of windows makes the last tiles overlap."""
    x, weight = normal(9, inputs, *sides).round(), normal(outputs, inputs, *taps).round()
    assert nested_terms(agree(with_gradients(pooled_convolution), x, weight, tolerance=0)) == [terms]
    x[0, 0, 5, 5] = x[1, 0, 2, -2] = math.nan
    agree(pooled_convolution, x, weight, tolerance=0)


@pytest.mark.parametrize(("inputs", "terms"), [(1, (5, 11)), (32, (11, 11))])
def test_two_levels_round_about_as_pytorch_does_and_keep_ties_in_a_flat_image(inputs, terms):
    x, weight = normal(10, inputs, 12, 12).relu(), normal(32, inputs, 5, 5)
    x[0] = 0.3 + x[0, :, :1, :1]
    (result,), program = compiled(pooled_convolution, x, weight)
    exact = pooled_convolution(x.double(), weight.double())
    assert nested_terms(program) == [terms]
    assert (result - exact)[1:].norm() <= 1.75 * (pooled_convolution(x, weight) - exact)[1:].norm()
    assert (result[0] == result[0, :, :1, :1]).all()


def test_winners_of_more_channels_than_a_word_has_bits():
    x, weight = normal(2, 5, 5, 7).round(), normal(150, 5, 2, 2).round()
    agree(with_gradients(pooled_convolution), x, weight, tolerance=0)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(10, 523, 300), (1, 2100, 70), (70, 1100, 128)])
def test_products_with_a_matrix_that_outgrows_the_caches(rows, depth, columns):
    """Few rows stream along the matrix, and many repack it in panels."""
    a, b = normal(rows, depth).round(), normal(depth, columns, seed=1).round()
    agree(lambda a, b, turned: (a @ b + 1, a @ turned.T + 1), a, b, b.T.contiguous(), tolerance=0)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(13, 70, 256), (330, 300, 150)])
def test_packed_products_with_ragged_blocks(rows, depth, columns):
    a, b = normal(rows, depth).round(), normal(depth, columns, seed=1).round()
    agree(lambda a, b, turned: (a @ b + 1, turned.T @ b + 1), a, b, a.T.contiguous(), tolerance=0)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "form"),
    [
        (141, 10, 600, lambda a, b: a.T.contiguous().relu().T @ b),  # a weight's gradient on a small batch
        (10, 530, 300, lambda a, b: a.relu() @ b),  # the input's
        (150, 150, 270, lambda a, b: a.relu() @ b.T.contiguous().T),
        (144, 70, 128, lambda a, b: b.T @ a.T.contiguous().relu()),
    ],
)
def test_the_zeros_of_a_relu_are_skipped_unless_they_meet_an_infinity(rows, depth, columns, form):
    a, b = normal(rows, depth).round(), normal(depth, columns, seed=1).round()
    a[0], a[1], a[2, -1], b[3, 5] = -1, 1, math.nan, math.inf
    with mock.patch.object(sparse, "multiply", wraps=sparse.multiply) as multiply:
        agree(lambda a, b: (form(a, b) + 1,), a, b, tolerance=0)
    assert multiply.called


@pytest.mark.parametrize(
    ("images", "inputs", "outputs", "side", "stride"),
    [(7, 5, 33, 21, 2), (4, 20, 130, 9, 2), (3, 100, 256, 10, 1)],
    ids=["long sum", "unfolded", "wide"],
)
def test_gradients_of_filters_that_are_summed_in_blocks(images, inputs, outputs, side, stride):
    x, weight = normal(images, inputs, side, side).round(), normal(outputs, inputs, 3, 3).round()
    agree(with_gradients(lambda x, weight: F.conv2d(x, weight, None, stride, 1)), x, weight, tolerance=0)


def test_a_transposed_copy_with_ragged_edges():
    agree(lambda x: (x.mT,), normal(2, 33, 50), tolerance=0)


@settings(max_examples=6)
@given(blocks(pooled=True), st.integers(0, 10**6))
@pytest.mark.slow
def test_nan_passes_through_a_pooled_convolution(case, place):
    block, (x, *rest) = case
    x.view(-1)[place % x.numel()] = math.nan
    agree(block, x, *rest)


@pytest.mark.parametrize("relu", [False, True])
def test_pooling_alone_with_ties_and_nan(relu):
    x = normal(3, 20, 7, 9).round()
    x[0, 0, 0, :2], x[1, 3, 2, 2], x[2, 5, :2, :2] = math.nan, math.inf, -math.inf
    agree(with_gradients(lambda x: F.max_pool2d(x.relu() if relu else x, 2)), x, tolerance=0)


def test_a_nan_winner_reaches_the_gradient_of_the_weight():
    x = normal(2, 3, 8, 8)
    x[0, 0, 3, 3] = math.nan
    block = with_gradients(lambda w, x: F.max_pool2d(F.conv2d(x, w).relu(), 2), 1)
    (_, gradient), _ = compiled(block, normal(4, 3, 3, 3), x)
    assert gradient.isnan().any()


@pytest.mark.parametrize("read_twice", [False, True])
def test_a_learning_rate_moves_into_the_product_unless_the_gradient_is_read_again(read_twice):
    def update(weight, grad, x, lr):
        gradient = (x.T @ grad).T
        return weight - lr * gradient, gradient.sum() if read_twice else lr

    tensors = normal(40, 50).round(), normal(3, 40).round(), normal(3, 50).round(), torch.tensor(0.25)
    program = agree(update, *tensors, tolerance=0)
    scaled = [each for each in program.operations if math.prod(each.outputs()[0].shape) == 3 * 40]
    assert len(scaled) == (0 if read_twice else 1)
