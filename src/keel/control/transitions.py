"""The one format of experience: a row of floats for each transition, with views of its columns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keel.control.spaces import Layout


class Transitions(NamedTuple):
    """Views of `rows`, which may have any leading dimensions."""

    rows: Tensor
    observation: Tensor
    next_observation: Tensor
    """What the action led to, even where the environment has been reset since."""
    action: Tensor
    """In the policy's units: see `Actions`."""
    first: Tensor
    """1 where the row does not continue the one before it."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    span: Tensor
    """How many environment steps the row covers. 0 is a gap, in which the environment only reset."""

    def discount(self, gamma: Tensor) -> Tensor:
        """The weight of the next observation's value."""
        return gamma**self.span * (1 - self.terminated)


@dataclass(frozen=True)
class Spaces:
    observations: Layout
    actions: Layout

    @property
    def width(self) -> int:
        return 2 * self.observations.size + self.actions.size + 5

    def view(self, rows: Any) -> Transitions:
        """Of a tensor, or of a numpy array."""
        size = self.observations.size
        scalars = (rows[..., column] for column in range(-5, 0))
        return Transitions(rows, rows[..., :size], rows[..., size : 2 * size], rows[..., 2 * size : -5], *scalars)

    def zeros(self, *shape: int, device: torch.device) -> Transitions:
        return self.view(torch.zeros(*shape, self.width, device=device))
