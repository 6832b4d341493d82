"""What PyTorch computes for a program, and how far float32's rounding can move that.

The reference is PyTorch in float64. PyTorch's own error in float32 is one sample of what rounding does, and
may be small by luck: a sum cancels, or a value falls on the same side of a ReLU's kink. So further samples
come from runs in float32 in which each operator's inputs and results are off by up to two units in the last
place. An element may differ from the reference by a few times the most that these runs do. Where they
disagree on whether it is finite, it is not judged.
"""

import math
import warnings

import numpy as np
import torch
from support.fuzzing.programs import STEPS, computing_in, converted
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedloom.compiler.cpu.kernels.attention import BLOCK
from fedloom.compiler.cpu.volumes import by_axis

SAMPLES = 240  # at most: they are drawn only while a difference is unexplained
FACTOR = 6
# These do not round.
COPIES = """
    clone copy _to_copy _unsafe_view cat stack constant_pad_nd where masked_fill fill zero neg abs sign sgn
    eq ne lt le gt ge isnan logical_and logical_or logical_not argmax slice_backward select_backward floor
    zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full scalar_tensor lift_fresh_copy
    empty empty_like new_empty flip roll tril sort max index index_select any threshold_backward
    bernoulli rand randint_like embedding repeat unsafe_split
""".split()  # noqa: SIM905
# Nor do these, but which of 0 and -0 they give is not defined.
CHOICES = """
    relu maximum minimum clamp clamp_min clamp_max hardtanh amax amin max_pool2d_with_indices
    max_pool2d_with_indices_backward max_pool3d_with_indices max_pool3d_with_indices_backward
    adaptive_max_pool2d adaptive_max_pool3d
""".split()  # noqa: SIM905
# These are exact on small whole numbers, so ties stay ties.
SUMS_AND_PRODUCTS = "add sub rsub mul sum mm bmm addmm mv dot convolution convolution_backward".split()  # noqa: SIM905
# These add up in an order of their own, so they may overflow on the way to a result that fits.
ACCUMULATING = """
    sum mean mm bmm addmm mv dot avg_pool2d _adaptive_avg_pool2d cumsum mse_loss linalg_vector_norm
    addcmul addcdiv avg_pool3d _adaptive_avg_pool3d _embedding_bag _embedding_bag_forward_only
    _embedding_bag_backward embedding_dense_backward
""".split()  # noqa: SIM905
# For these, PyTorch's own vector loop and scalar loop differ where the activation's input is NaN.
UNSURE_ON_NAN = [f"{name}_backward" for name in ("hardtanh", "elu", "hardswish", "hardsigmoid", "hardshrink")]
PRODUCTS = ("mm", "bmm", "addmm", "mv", "dot", "convolution")
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
LARGEST = 3e38
HUGE = 1e18  # its square is near float32's limit


def run(case, real, steps=STEPS):
    """The carry after the last step, and the results of each step."""
    with computing_in(real):
        step, carry, results = case.step(real), [converted(each, real) for each in case.carry.values()], []
        for index in range(steps):
            carry, result = step(carry, [converted(each[index], real) for each in case.feed.values()])
            carry = [each.clone(memory_format=torch.contiguous_format) for each in carry]
            results.append(result)
    return carry, results


def outputs(carry, results):
    return [*carry, *map(torch.stack, zip(*results, strict=True))]


def _padded_squares(x, padding):
    margins = [side for side in reversed(by_axis(padding, x.ndim - 2)) for _ in range(2)]
    return F.pad(x.double().square(), margins)


def _without_unseen_keys(name, args):
    """Causal attention may skip a later block of keys, where PyTorch multiplies a NaN by a weight of zero."""
    key, causal = (1, args[4:5]) if name == ATTENTION else (2, args[7:8])
    for place in (key, key + 1) if any(causal) else ():
        args[place] = args[place].clone()
        args[place][..., BLOCK:, :].nan_to_num_(0, 0, 0)


class OtherRounding(TorchDispatchMode):
    """Runs PyTorch's operators as another correct float32 implementation might."""

    def __init__(self, seed):
        super().__init__()
        self.numbers = np.random.default_rng(seed)
        # A run treats extreme values in one way throughout, or chooses anew for each operator.
        ways = ["kept", "spread", "skipped", "reordered"]
        self.ways = [*([way] for way in ways), ways, ways][seed % 6]

    def _noise(self, shape):
        return torch.tensor(self.numbers.random(shape, np.float32)) * 2 - 1

    def _moved(self, values, name):
        noise = self._noise(values.shape)
        if name in CHOICES:
            return torch.where(values == 0, noise * 0, values)
        moved = values * (1 + noise * 2**-22)
        moved = torch.where((values != 0) & (values.abs() < 2**-126), values + noise * 2**-148, moved)
        if name not in ("add", "sub", "mul", "div", "sqrt"):
            moved = torch.where(values == 0, noise * 0, moved)
        if name in SUMS_AND_PRODUCTS and (values == values.round()).float().mean() > 0.5:
            whole = (values == values.round()) & (values.abs() < 1024) & (values != 0)
            moved = torch.where(whole, values, moved)
        return moved

    def _extremes(self, values, name, position):
        """Where implementations differ on huge values, infinity and NaN, some runs take either side."""
        wild = ~(values.abs() < HUGE)
        if self.extremes == "spread" and name in ACCUMULATING:
            return values.masked_fill(wild & values.isfinite(), math.nan)
        if self.extremes == "spread" and any(part in name for part in ("norm", "var", "convolution")):
            return values.masked_fill(wild, math.nan)
        if self.extremes == "skipped" and any(part in name for part in ("norm", "var")):
            return values.masked_fill(wild & ~values.isnan(), 1)  # whether these give infinity or NaN differs
        # A convolution may leave out products with padding or a zero gradient.
        if self.extremes == "skipped" and name.startswith("convolution"):
            if name == "convolution" and position == 0:  # but a NaN in an image must reach the result
                wild &= ~values.isnan()
            if name == "convolution" and position == 2:  # and the bias counts as it is
                return values
            return torch.where(wild, 1e6 * self._noise(values.shape), values)
        return values

    def _input(self, tensor, name, position):
        """A moved copy with the same strides, since layouts decide what is a view and what dropout draws."""
        if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float32 or not tensor.numel():
            return tensor
        # The products with a broadcast value each round in their own way.
        if name in ("convolution", "mm", "bmm", "addmm") and 0 in tensor.stride():
            tensor = tensor.contiguous()
        span = 1 + sum(
            (side - 1) * stride for side, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        moved = self._extremes(self._moved(tensor.as_strided([span], [1]), name), name, position)
        return moved.as_strided(tensor.shape, tensor.stride())

    def _transform_error(self, result, x, weight, _, stride, padding, dilation, transposed, __, groups):
        """Winograd's transform adds up a window's pixels and a filter's taps before it multiplies them, so
        its rounding follows their sizes, not those of the single products."""
        if x.ndim >= 4 and {*stride, *dilation, groups} == {1} and not transposed:
            taps = weight.double().square().mean((2, 3), True).expand_as(weight)
            size = (F.conv2d if x.ndim == 4 else F.conv3d)(_padded_squares(x, padding), taps).sqrt()
            if x.ndim == 4 and 4 <= weight.shape[3] <= 7 and weight.shape[1] <= 32:
                # Two levels mix in the next pixel too.
                size = F.max_pool2d(F.pad(size, [0, 1, 0, 1]), 2, 1)
            self._round_with(result, size)

    def _gradient_error(self, result, grad, x, weight, _, stride, padding, dilation, transposed, *others):
        """So a tap's gradient follows the pixels up to two away from its own, along the first two sides."""
        if {*stride, *dilation, others[1]} != {1} or transposed or x.ndim < 4 or min(weight.shape[:2]) < 8:
            return
        squares = _padded_squares(x, padding)
        near = F.max_pool3d(squares.reshape(*squares.shape[:4], -1), (5, 5, 1), 1, (2, 2, 0)).view_as(squares)
        gradient = torch.nn.grad.conv2d_weight if x.ndim == 4 else torch.nn.grad.conv3d_weight
        size = gradient(near, weight.shape, grad.double().square()).sqrt()
        self._round_with(result, size)

    def _input_gradient_error(
        self, result, grad, x, weight, _, stride, padding, dilation, transposed, *others
    ):
        """The input's gradient is such a convolution, of the output's gradient."""
        if {*stride, *dilation, others[1]} == {1} and not transposed and x.ndim >= 4:
            taps = weight.double().square().mean((2, 3), True).expand_as(weight)
            spread = F.conv_transpose2d if x.ndim == 4 else F.conv_transpose3d
            self._round_with(result, spread(grad.double().square(), taps, padding=padding).sqrt())

    def _round_with(self, result, size):
        """Add the rounding of terms of this `size`, unless all results are small whole numbers."""
        exact = (result == result.round()) & (size < 1024)
        if self.extremes in ("spread", "reordered") and not exact.all():
            error = (size * self._noise(size.shape) * 2**-22).float()
            # Terms that overflow cancel to NaN, or leave an infinity.
            result += error.masked_fill((size >= LARGEST) & (self._noise(size.shape) > 0), math.nan)

    def _reorder(self, operator, args, result):
        """Where the sizes of a sum's terms add up past float32's limit, their order decides the result.

        So it does with an infinite term, which a convolution may or may not multiply with its padding.
        """
        sizes = [each.double().abs().clamp(max=1e100) if torch.is_tensor(each) else each for each in args]
        if operator.overloadpacket == torch.ops.aten.convolution:  # and a weight that is NaN
            sizes[1] = sizes[1].nan_to_num(1e100)
        outcomes = torch.tensor([math.inf, -math.inf, math.nan, 1e6, -1e6])
        shape = result.shape if self.numbers.random() < 0.5 else ()  # each sum in its own order, or all alike
        drawn = outcomes[torch.as_tensor(self.numbers.integers(len(outcomes), size=shape))]
        changed = (operator(*sizes) >= LARGEST) & (self._noise(shape) > -0.5)
        result.copy_(torch.where(changed, drawn, result))

    def _vary(self, name, args, results):
        """Change the results of single operators, in place, where correct kernels are known to differ."""
        first, spread = tree_leaves(results)[0], self.extremes == "spread"
        if name == "convolution":
            self._transform_error(first, *args)
            if args[6]:  # a transposed one is the input's gradient of a plain one
                self._input_gradient_error(first, args[0], first, *args[1:6], False, *args[7:])
        if name == "convolution_backward" and first is not None:
            self._input_gradient_error(first, *args)
        if name == "convolution_backward" and results[1] is not None:
            self._gradient_error(results[1], *args)
            if spread and any(args[5]) and not args[7]:  # only some of PyTorch's kernels skip the padding
                results[1][args[0].isnan().movedim(1, 0).flatten(1).any(1)] = math.nan
        if name.startswith("convolution") and spread and first is not None:
            weight = args[1 if name == "convolution" else 2]
            if weight.isnan().any():  # a kernel may multiply it with padding
                first.fill_(math.nan)
        if name == ATTENTION and spread:
            # It may take a row of scores that are NaN for a masked one. PyTorch's plain attention gives NaN.
            spoilt = (args[0] @ args[1].mT).isnan().any(-1)
            results[0][spoilt], results[1][spoilt] = math.nan, math.nan
        if name == "_log_softmax":  # the sum under its logarithm may be 1 and a few roundings
            first += self._noise(first.shape) * 2**-23
        if name == "remainder" and spread and first.is_floating_point():  # only its vector loop overflows
            first.masked_fill_(torch.as_tensor(args[0] / args[1]).isinf(), math.nan)
        if name == "elu" and spread and any(each != each for each in args[1:]):  # at 0 its two loops differ
            first.masked_fill_(args[0] == 0, math.nan)
        if name == "gelu":  # PyTorch has two kernels, and in each 1 + erf(x) cancels
            first += args[0].nan_to_num(0, 0, 0) * self._noise(first.shape) * 2**-23
        if name == "gelu_backward":  # and so does 1 - tanh(x)²
            size = args[0] * (1 + args[1].abs().clamp(max=6) ** 3)
            first += size.nan_to_num(0, 0, 0) * self._noise(first.shape) * 2**-23
        if name.endswith("norm") and self.extremes == "skipped":
            first.masked_fill_(first.abs() < 1e-6, 0)  # a value that equals the mean may give exactly 0
        if name == "var_mean" and self.extremes == "skipped":  # PyTorch's running mean misses an exact 0
            results[1].masked_fill_(results[1].abs() < 1e-6, 0)
        if name in UNSURE_ON_NAN and self.extremes != "kept":
            x = args[-1] if name == "elu_backward" else args[1]
            unsure = x.isnan() | any(isinstance(each, float) and math.isnan(each) for each in args)
            first.masked_fill_(unsure, math.nan if spread else 1)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__.rstrip("_"), kwargs or {}
        if name == "_efficientzerotensor":  # it has no memory, and crashes PyTorch 2.6 under a mode
            return torch.zeros(*args, **kwargs)
        if operator.is_view or name in COPIES:
            return operator(*args, **kwargs)
        self.extremes = self.numbers.choice(self.ways)
        written = int(operator._schema.is_mutable)
        moved = [self._input(each, name, position) for position, each in enumerate(args)][written:]
        if name.startswith(ATTENTION) and self.extremes == "skipped":
            _without_unseen_keys(name, moved)
        results = operator(*args[:written], *moved, **kwargs)
        if name == "native_batch_norm" and args[3] is not None:  # its schema does not say that it writes
            args[3].copy_(moved[3])
            args[4].copy_(moved[4])
        self._vary(name, moved, results)
        if name in PRODUCTS and self.extremes == "reordered" and results.is_floating_point() and not written:
            self._reorder(operator, moved, results)
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                result.copy_(self._moved(result, name))
        return results


def distance(values, exact):
    """Element by element. It is infinite where integers differ, or only one side is infinite or NaN."""
    same = (values == exact) | (values.isnan() & exact.isnan())
    if not exact.is_floating_point():
        return torch.where(same, 0.0, math.inf).double()
    return torch.where(same, 0, (values.double() - exact).abs().nan_to_num(math.inf, math.inf))


def _tolerance(spread, exact):
    if not exact.is_floating_point():
        return spread
    finite = spread[spread.isfinite()]
    typical = finite.median() if len(finite) else 0
    return FACTOR * spread + 2 * typical + 2**-23 * exact.abs().nan_to_num(0, 0) + 2**-126


def difference(case, found):
    """Describes the first of the outputs `found` that rounding does not explain; None if there is none."""
    exact, single = (outputs(*run(case, real)) for real in (torch.float64, torch.float32))
    for index, (mine, theirs) in enumerate(zip(found, single, strict=True)):
        if (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype):
            return f"output {index} is {mine.dtype} {mine.shape}, not {theirs.dtype} {theirs.shape}"
    errors, spreads = (list(map(distance, each, exact)) for each in (found, single))
    for sample in range(SAMPLES + 1):
        wrong = [e > _tolerance(s, x) for e, s, x in zip(errors, spreads, exact, strict=True)]
        if not any(each.any() for each in wrong):
            return None
        if sample < SAMPLES:
            # Without oneDNN an LSTM is many operators, each of which rounds.
            fused = sample % 5 != 4
            with (
                warnings.catch_warnings(action="ignore"),
                torch.backends.mkldnn.flags(fused),
                OtherRounding(sample),
            ):
                other = run(case, torch.float32)
            spreads = list(map(torch.maximum, spreads, map(distance, outputs(*other), exact)))
    index = next(index for index, each in enumerate(wrong) if each.any())
    at = tuple(wrong[index].nonzero()[0].tolist())
    return (
        f"output {index} (the carry counts first) is wrong in {int(wrong[index].sum())} of "
        f"{wrong[index].numel()} elements. At {list(at)} it is {found[index][at].item()}; PyTorch gives "
        f"{single[index][at].item()}, and {exact[index][at].item()} in float64; rounding explains "
        f"{spreads[index][at].item():.2g}"
    )
