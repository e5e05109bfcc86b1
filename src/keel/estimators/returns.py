"""Returns and advantages along time, which is the first dimension."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """x[t] = terms[t] + discounts[t] x[t + 1], with 0 after the end. It doubles its reach in each pass."""
    sums, products, reach = terms.clone(), discounts.clone(), 1
    while reach < len(sums):
        sums[:-reach] += products[:-reach] * sums[reach:]
        products[:-reach] = products[:-reach] * products[reach:]
        reach *= 2
    return sums


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float | Tensor,
    lam: float | Tensor,
) -> Tensor:
    """Generalised advantages (Schulman et al. 2015, arXiv 1506.02438). The flags are 0 or 1.

    Termination stops the bootstrap, and either flag stops the sum.
    """
    errors = rewards + gamma * (1 - terminated) * next_values - values
    return discounted_sums(errors, gamma * lam * (1 - terminated) * (1 - truncated))
