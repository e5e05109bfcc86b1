"""Policies: from a raw observation to an action in the environment's units.

Encoding, normalisation and bounds are inside, so training, evaluation and every export agree.
"""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from keel.control.actions import Actions
from keel.control.networks import Dense, Encoder, Memory, layers
from keel.control.spaces import Layout
from keel.errors import UserError, describe


@dataclass(frozen=True)
class Blueprint:
    """All of a policy but its weights."""

    observations: Layout
    actions: Layout
    form: str
    """`linear` or `squashed` for a network, by its last layer; or `oscillators`."""
    hidden: tuple[int, ...] = ()
    activation: str = "tanh"
    recurrent: int = 0
    normalize: bool = False

    def build(self, source: Layout | None = None) -> "Policy":
        """A policy that finds its observation within `source`'s, which may hold more."""
        return (Oscillators if self.form == "oscillators" else NetworkPolicy)(self, source or self.observations)


class Policy(nn.Module):
    """`act` takes and gives Gymnasium's values. Calling the module maps flat batches and memory to the same."""

    memory_size: int

    def __init__(self, blueprint: Blueprint, source: Layout) -> None:
        super().__init__()
        self.blueprint, self.source, self.actions = blueprint, source, Actions(blueprint.actions)
        self._memory: Tensor | None = None

    def decide(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The best action in the policy's units, and the next memory."""
        raise NotImplementedError

    def forward(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        action, memory = self.decide(observation, memory)
        return self.actions(action), memory

    def widened(self, wide: bool = True) -> Self:
        """A copy whose dense layers sum in fp64, or do not."""
        copy = deepcopy(self)
        for layer in copy.modules():
            if isinstance(layer, Dense):
                layer.wide = wide
        return copy

    def reset(self) -> None:
        """Forget the episode so far. A policy with memory needs this before each new one."""
        self._memory = None

    @torch.inference_mode()
    def act(self, observation: Any) -> Any:
        """The deterministic action for one observation, or the actions for a batch of them."""
        flat = self._flat(observation)
        rows = torch.from_numpy(flat).reshape(-1, self.source.size).to(self.actions.unit.device)
        if self._memory is None or not self.memory_size:
            self._memory = rows.new_zeros(len(rows), self.memory_size)
        if len(self._memory) != len(rows):
            raise UserError(
                f"the policy remembers a batch of {len(self._memory)}, not {len(rows)}. Call reset() first."
            )
        command, self._memory = self(rows, self._memory)
        return self.blueprint.actions.unflatten(command.cpu().numpy().reshape(*flat.shape[:-1], -1))

    def _flat(self, observation: Any) -> np.ndarray:
        layout = self.source
        try:
            shapes = [np.shape(part) for part in layout.parts(observation)]
            batch = shapes[0][: len(shapes[0]) - len(layout.fields[0].shape)]
            if shapes != [(*batch, *field.shape) for field in layout.fields]:
                raise ValueError(f"got shape {', '.join(map(str, shapes))}")
            layout.flatten(observation, flat := np.empty((*batch, layout.size), np.float32))
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"the policy takes {layout}, or a batch of them. {describe(error)}") from None
        if not (finite := np.isfinite(flat)).all():
            raise UserError(f"{layout.column_name(int(finite.argmin()) % layout.size)} is not a finite number.")
        return flat


class NetworkPolicy(Policy):
    def __init__(self, blueprint: Blueprint, source: Layout) -> None:
        super().__init__(blueprint, source)
        self.encoder = Encoder(blueprint.observations.located_in(source), blueprint.normalize)
        self.memory_size = blueprint.recurrent
        self.cell = Memory(self.encoder.size, self.memory_size) if self.memory_size else None
        sizes = [self.memory_size or self.encoder.size, *blueprint.hidden]
        self.trunk = layers(sizes[0], blueprint.hidden, blueprint.activation)
        self.head = Dense(sizes[-1], self.actions.outputs)

    def recall(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """What the head reads, and the next memory."""
        features = self.encoder(observation)
        if self.cell:
            features = memory = self.cell(features, memory)
        return self.trunk(features), memory

    def unrolled(self, observations: Tensor, memory: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """`recall` along sequences [batch, time, ...], forgetting wherever `first` is 1."""
        features, memories = self.encoder(observations), []
        if not self.cell:
            return self.trunk(features), features[..., :0]
        for step, keep in zip(features.unbind(1), (1 - first)[..., None].unbind(1), strict=True):
            memories.append(memory := self.cell(step, memory * keep))
        return self.trunk(stacked := torch.stack(memories, 1)), stacked

    def features(self, observation: Tensor) -> Tensor:
        """This and `outputs` are for a policy without memory."""
        return self.recall(observation, observation)[0]

    def outputs(self, observation: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.features(observation))
        return outputs

    def decide(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        features, memory = self.recall(observation, memory)
        outputs = self.head(features)
        return outputs.tanh() if self.blueprint.form == "squashed" else self.actions.best(outputs), memory


class Oscillators(Policy):
    """a = amplitude sin(phase + shift) + offset for each joint, whatever is observed (Raffin et al. 2024).

    A joint's phase advances at one rate while its sine is positive, the swing, and at another otherwise, the stance.
    """

    SLOWEST, FASTEST = 0.01, 0.25
    """Cycles per step."""

    def __init__(self, blueprint: Blueprint, source: Layout) -> None:
        super().__init__(blueprint, source)
        self.memory_size = joints = self.actions.reals
        self.genes: Tensor = nn.Buffer(torch.zeros(3 * joints + 2))
        """Each from -1 to 1: the amplitudes, offsets and shifts, and the two rates on a log scale."""

    def wave(self, genes: Tensor, phases: Tensor) -> tuple[Tensor, Tensor]:
        amplitude, offset, shift, swing, stance = genes.split([self.memory_size] * 3 + [1, 1], -1)
        sine = (phases + math.pi * shift).sin()
        pace = (torch.where(sine > 0, swing, stance) + 1) / 2
        phases = phases + math.tau * self.SLOWEST * (pace * math.log(self.FASTEST / self.SLOWEST)).exp()
        return (amplitude + 1) / 2 * sine + offset, torch.where(phases > math.pi, phases - math.tau, phases)

    def decide(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.wave(self.genes, memory)
