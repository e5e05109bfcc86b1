"""Between a policy's units and the environment's.

A policy's action lists the real elements first, each with its bounds at -1 and 1, and then the choices, each counted
from 0. The environment's, called a command, follows the layout of its space.
"""

import numpy as np
import torch
from torch import Tensor, nn

from keel.control.networks import OneHot, floats, joined
from keel.control.spaces import Layout


class Actions(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout, reals, choices = layout, layout.having("real"), layout.having("choice")
        self.reals = sum(field.size for field in reals)
        self.counts = [count for field in choices for count in field.counts]
        self.outputs = self.reals + sum(self.counts)
        low, high = (floats([field.bounds[side] for field in reals + choices]) for side in (0, 1))
        bounded = low.isfinite() & high.isfinite()
        # With one bound, 0 lies one unit inside it.
        centre = torch.where(bounded, low / 2 + high / 2, (low + 1).where(low.isfinite(), high - 1))
        centre, unit = centre.nan_to_num(0, 0, 0), torch.where(bounded, high / 2 - low / 2, 1)
        centre[self.reals :], unit[self.reals :] = low[self.reals :], 1
        self.centre: Tensor = nn.Buffer(centre, persistent=False)
        self.unit: Tensor = nn.Buffer(unit, persistent=False)
        self.low: Tensor = nn.Buffer(low.nan_to_num(), persistent=False)
        self.high: Tensor = nn.Buffer(high.nan_to_num(), persistent=False)
        self.one_hot = OneHot(self.counts, [0] * len(self.counts))
        self._places = Layout.packed(layout.role, reals + choices)

    def best(self, outputs: Tensor) -> Tensor:
        """The action for a network's outputs: the reals as they are, and each choice's highest score."""
        if not self.counts:
            return outputs
        reals, *scores = outputs.split([self.reals, *self.counts], -1)
        return joined([reals, *(score.argmax(-1, keepdim=True).float() for score in scores)])

    def clipped(self, action: Tensor) -> Tensor:
        """The action that has the same command, within bounds."""
        unit = self.unit.clamp(min=1e-30)
        return action.maximum((self.low - self.centre) / unit).minimum((self.high - self.centre) / unit)

    def forward(self, action: Tensor) -> Tensor:
        """The command, which is always within bounds."""
        scaled = (self.centre + self.unit * action).maximum(self.low).minimum(self.high)
        parts = []
        for field in self.layout.located_in(self._places):
            whole_numbers = field.kind == "real" and not np.issubdtype(field.dtype, np.floating)
            parts.append(scaled[..., field.columns].round() if whole_numbers else scaled[..., field.columns])
        return joined(parts)
