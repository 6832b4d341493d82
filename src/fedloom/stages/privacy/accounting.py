"""ε of the subsampled Gaussian mechanism, by Opacus's Rényi analysis, and the noise that meets a given ε."""

import bisect
import functools
import math
import warnings
from collections.abc import Mapping

import numpy as np

from fedloom.errors import Refused

ORDERS = (*range(2, 65), 128, 256, 512)
LEAST_NOISE, MOST_NOISE = 0.01, 1e5
SIZE_BITS = 32  # no client has 2³² batches
History = Mapping[tuple[float, float], int]  # (sampling rate, noise multiplier): steps


@functools.lru_cache(maxsize=1 << 16)
def divergences(rate: float, noise: float, orders: tuple[int, ...] = ORDERS) -> np.ndarray:
    """Return the Rényi divergence of one step at each of the `orders`."""
    from opacus.accountants.analysis import rdp

    return rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=list(orders))


def epsilon(history: History, delta: float, orders: tuple[int, ...] = ORDERS) -> float:
    """Return the ε at `delta` of all the steps in `history` together."""
    from opacus.accountants.analysis import rdp

    if not any(history.values()):
        return 0.0
    total = sum(steps * divergences(*kind, orders) for kind, steps in history.items() if steps)
    with warnings.catch_warnings():
        # Opacus warns if the best order is the first or the last. The bound holds anyway.
        warnings.simplefilter("ignore")
        return max(0.0, float(rdp.get_privacy_spent(orders=list(orders), rdp=total, delta=delta)[0]))


@functools.cache
def calibrate(target: float, rate: float, steps: int, delta: float) -> float:
    """Find the smallest noise multiplier, to a thousandth, at which `steps` spend at most ε = `target`."""
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        return math.log((_at_best_order({(rate, math.exp(log_noise)): steps}, delta) + 1e-12) / target)

    low, high = math.log(LEAST_NOISE), math.log(MOST_NOISE)
    if excess(high) > 0:
        raise Refused(f"No noise brings ε down to {target:g} at δ = {delta:g}. Raise dp_epsilon or dp_delta.")
    if excess(low) <= 0:
        return LEAST_NOISE
    return math.exp(brentq(excess, low, high, xtol=2e-4) + 4e-4)


def _at_best_order(history: History, delta: float) -> float:
    """`epsilon` from a few orders, as the bound falls and then rises with them. It is never too low."""

    @functools.cache
    def bound(index: int) -> float:
        return epsilon(history, delta, (ORDERS[index],))

    return bound(bisect.bisect(range(len(ORDERS) - 1), False, key=lambda i: bound(i) <= bound(i + 1)))


def epsilon_for_any_size(noise: float, epochs: int, delta: float) -> float:
    """A bound on the ε of DP-SGD that holds whatever a client's size, and so tells nothing of it.

    A client with 2ᵏ to 2ᵏ⁺¹ batches samples at a rate of at most 2⁻ᵏ, for at most 2ᵏ⁺¹ steps an epoch.
    """
    return max(epsilon({(2.0**-k, noise): 2 ** (k + 1) * epochs}, delta) for k in range(SIZE_BITS))
