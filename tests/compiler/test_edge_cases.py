"""Programs at the edges of the compiler's rules, and its limits."""

import contextlib
import math

import pytest
import torch
from support.compiling import agree, compiled, with_gradients
from torch.nn import functional as F

from fedloom.compiler.cpu.program import Program
from fedloom.compiler.cpu.values import Unsupported
from fedloom.compiler.recording import Unrecordable


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("channels", [1, 32], ids=["direct", "Winograd"])
def test_a_bias_that_makes_a_window_tie_sends_the_gradient_to_its_first_place(channels):
    def pooled(x, weight, bias):
        return F.max_pool2d(F.conv2d(x, weight, bias), 2)

    tensors = normal(4, channels, 10, 10), normal(32, channels, 3, 3), torch.full([32], 1e12)
    (_, found), _ = compiled(with_gradients(pooled, 1), *tensors)
    torch.testing.assert_close(found, with_gradients(pooled, 1)(*tensors)[1][0], rtol=0, atol=1e-3)


def test_a_scaled_addend_does_not_overflow_on_the_way_to_a_sum_that_fits():
    def function(x, y):
        return torch.add(x, y, alpha=2), torch.sub(-x, y, alpha=2)

    agree(function, torch.full([20], -3e38), torch.full([20], 2e38))
    agree(lambda x: (torch.add(x, -2e38, alpha=2),), torch.tensor([3e38, math.inf]))


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_spoils_the_loss_and_is_never_skipped(label):
    labels = torch.tensor([0, label, -100, 2])
    (loss, grad), _ = compiled(with_gradients(F.cross_entropy, 1), normal(4, 3), labels)
    assert loss.isnan()
    assert grad.isnan().all(1).tolist() == [False, True, False, False]


def test_a_grouped_convolution_whose_padding_is_wider_than_its_filter():
    def function(x, weight):
        return F.conv2d(x, weight, torch.zeros(18, dtype=x.dtype), 3, (1, 2), 2, 9)

    agree(with_gradients(function), normal(67, 9, 5, 1), normal(18, 1, 3, 1), native=False)


def test_a_draw_in_the_shape_of_an_expanded_tensor_is_left_to_pytorch():
    with pytest.raises(Unsupported, match="expanded"):
        compiled(lambda x: (torch.rand_like(x.expand(4, 3, 2)),), normal(4, 3, 1))


def test_floats_become_bytes_through_int64(any_cpu):
    x = torch.tensor([0, 1.9, 127, 128, 200.5, 255, 256, 300, -1, -3.7, 70_000, 2.0**40] * 3)
    (result, folded), _ = compiled(lambda x: (x.byte(), torch.full_like(x, 200.0).byte()), x)
    assert result.tolist() == [int(each) % 256 for each in x.tolist()]
    assert folded.tolist() == [200] * len(x)


def test_a_float_that_fits_no_integer_spoils_nothing_else():
    def function(x):
        return torch.full_like(x, math.nan).long() * 0 + x.long()

    assert compiled(function, torch.arange(5.0))[0][0].tolist() == [0, 1, 2, 3, 4]


def test_python_numbers_take_the_type_of_the_tensor():
    def function(mask, pixels):
        filled = (torch.full_like(mask, value) for value in (0.5, 2, -1, 0))
        return *filled, mask.masked_fill(~mask, 2), torch.add(~mask, mask, alpha=False), pixels * 300 + -1

    agree(function, torch.tensor([True, False]), torch.tensor([1, 200], dtype=torch.uint8))


def test_integers_are_compared_in_the_default_float_type():
    torch.set_default_dtype(torch.float64)
    try:
        (result,), _ = compiled(lambda x: x > 2.0**24, torch.tensor([2**24, 2**24 + 1]))
    finally:
        torch.set_default_dtype(torch.float32)
    assert result.tolist() == [False, True]


def test_bytes_are_compared_with_other_integers_as_pytorch_compares_them():
    def function(pixels, limit):
        return pixels <= -1, pixels == 300, pixels > 255, pixels < limit

    agree(function, torch.tensor([0, 44, 255], dtype=torch.uint8), torch.tensor(300), native=False)


def test_a_threshold_is_not_rounded_to_the_type_of_its_gradient():
    def function(grad, x):
        return (torch.ops.aten.threshold_backward(grad, x, 0.25).float(),)

    with contextlib.suppress(Unsupported):  # PyTorch's recording may give it another type than PyTorch does
        agree(function, torch.tensor([1, 2]), torch.tensor([0.1, 0.5]), native=False)


def test_equal_values_are_normalised_to_exactly_zero():
    x = (10 * normal(50, 1)).repeat(1, 14)
    results, _ = compiled(lambda x: (F.layer_norm(x, [14]), torch.var_mean(x, 1)[0]), x)
    assert not any(each.any() for each in results)


def test_a_number_beyond_float32():
    x = normal(3)
    assert torch.equal(compiled(lambda x: torch.xlogy(x, 1e39), x)[0][0], torch.xlogy(x, 1e39))


def test_the_norm_of_a_single_value_does_not_overflow():
    agree(lambda x: (x.norm(dim=1), x[0].norm(), x[1, 0].norm()), torch.tensor([[-3e30], [2.0]]))


def test_padding_that_crops_everything():
    agree(with_gradients(lambda x: F.pad(x, (-1, 3, 1, 0), value=7.0)), normal(4, 5, 1))


def test_an_empty_result_passes_to_pytorch():
    agree(
        lambda x: torch.cat([x[:0].t().reshape(0, 3) * 2, x]) + x.diagonal(3).sum(),
        normal(2, 3),
        native=False,
    )


def test_pooling_an_empty_batch():
    agree(lambda x: F.max_pool2d(x[:0], 2).sum() + x, normal(1, 2, 4, 4), native=False)


def test_a_captured_constant_passes_to_pytorch():
    table = normal(3, 4)
    agree(lambda x: torch.atan2(table.to(x.dtype), x), normal(4), native=False)


def test_views_of_complex_numbers():
    def function(x):
        rotated = torch.view_as_complex(x) * torch.view_as_complex(x * 2).conj()
        return torch.view_as_real(rotated.conj() * 2j) + torch.fft.rfft(x).imag

    with contextlib.suppress(Unrecordable):  # such a step may run eagerly, but must not be miscompiled
        agree(with_gradients(function), normal(3, 4, 2), native=False)


def test_a_chain_of_elementwise_operators_deeper_than_pythons_stack():
    def function(x):
        for _ in range(1001):
            x = -x
        return x

    agree(function, normal(5))


def test_an_operator_that_gives_another_type_than_it_declares():
    @torch.library.custom_op("fedloom_tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halve.register_fake(torch.empty_like)
    with pytest.raises(Unsupported, match="another shape or type"):
        compiled(halve, torch.arange(3))


def test_pytorchs_own_checks_still_run():
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(torch.linalg.cholesky, -torch.eye(2))


SPARSE, GENERATOR = torch.eye(3).to_sparse(), torch.Generator()
LIMITS = {
    "layout in memory": lambda x: x.as_strided((2, 2), (1, 1)),
    "sparse": lambda x: torch.mm(SPARSE, x),
    "depends on the data": lambda x: x[x > 0].sum(),
    "Python number": lambda x: x * (x > 0).sum().item(),
    "[Gg]enerator": lambda x: torch.bernoulli(x, 0.5, generator=GENERATOR),
    "not contiguous": lambda x: torch.bernoulli(x.T, 0.5),
    "more than 1000 tensors": lambda x: torch.cat([x] * 1001),
    "float16": lambda x: x.half().t().flatten(),
}


@pytest.mark.parametrize("reason", LIMITS)
def test_a_limit_gives_its_reason(reason):
    """Some versions of PyTorch fail to record the step, before the compiler sees it."""
    with pytest.raises((Unsupported, Unrecordable)) as raised:
        compiled(LIMITS[reason], normal(3, 3))
    assert raised.type is Unrecordable or raised.match(reason)


def test_an_operator_that_is_left_to_pytorch_sees_no_more_memory_than_its_tensors(monkeypatch):
    """`slice_scatter` copies its input's whole storage, which must not be that of all the step's tensors."""
    sizes, tensor = [], Program._tensor

    def noted(program, view):
        sizes.append((made := tensor(program, view)).untyped_storage().nbytes())
        return made

    monkeypatch.setattr(Program, "_tensor", noted)
    agree(lambda x: x.exp().slice_scatter(x[:1], 0, 1, 2), torch.ones(3, 4), native=False)
    assert max(sizes) == 3 * 4 * 4
