"""The layers that policies and critics share."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from keel.control.spaces import Field, image_axes

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU}
IMAGE_FEATURES = 256


class Dense(nn.Linear):
    """Starts with weights of variance 1 / inputs and no bias (LeCun et al. 1998)."""

    wide = False
    """Whether it sums in fp64, so that the order of the terms hardly matters."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.wide:
            return super().forward(input)
        return nn.functional.linear(input.double(), self.weight.double(), self.bias.double()).to(input.dtype)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.in_features**-0.5)
        nn.init.zeros_(self.bias)


def layers(inputs: int, hidden: Sequence[int], activation: str, outputs: int | None = None) -> nn.Sequential:
    """Hidden layers, and a linear one after them if there are `outputs`."""
    sizes = [inputs, *hidden]
    stack = [layer for pair in pairwise(sizes) for layer in (Dense(*pair), ACTIVATIONS[activation]())]
    return nn.Sequential(*stack, *([Dense(sizes[-1], outputs)] if outputs else []))


def orthogonal(module: nn.Module, last_gain: float) -> None:
    """The usual start for policy gradients (Engstrom et al. 2020, arXiv 2005.12729)."""
    weighted = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer in weighted:
        nn.init.orthogonal_(layer.weight, last_gain if layer is weighted[-1] else 2**0.5)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def joined(parts: Sequence[Tensor]) -> Tensor:
    parts = [part for part in parts if part.shape[-1]] or parts[:1]
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)


def floats(values: Sequence[np.ndarray]) -> Tensor:
    return torch.tensor(np.concatenate([[], *values]), dtype=torch.float32)


class Moments(nn.Module):
    """The running mean and deviation of each column (Chan et al. 1979). Calling it standardises, within 10."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.totals: Tensor = nn.Buffer(torch.zeros(3, size, dtype=torch.float64))
        """The count, the mean, and the sum of squared deviations."""
        self.mean: Tensor = nn.Buffer(torch.zeros(size))
        self.scale: Tensor = nn.Buffer(torch.ones(size))

    def observe(self, rows: Tensor) -> None:
        if not len(rows):
            return
        (count, mean, squares), (variance, centre) = self.totals, torch.var_mean(rows.double(), 0, correction=0)
        total, shift = count + len(rows), centre - mean
        squares += len(rows) * (variance + shift**2 * count / total)
        mean += shift * len(rows) / total
        count += len(rows)
        self.mean.copy_(mean)
        self.scale.copy_((squares / total + 1e-8).rsqrt().where(total > 1, 1))

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) * self.scale).clamp(-10, 10)


class OneHot(nn.Module):
    """For each element of a choice. It compares, where torch's `one_hot` would index, so any value is safe."""

    def __init__(self, counts: Sequence[int], lows: Sequence[float]) -> None:
        super().__init__()
        self.counts = list(counts)
        values = [low + np.arange(count) for count, low in zip(counts, lows, strict=True)]
        self.values: Tensor = nn.Buffer(floats(values), persistent=False)

    def forward(self, choices: Tensor) -> Tensor:
        if len(set(self.counts)) == 1:
            return (choices[..., None] == self.values.view(len(self.counts), -1)).flatten(-2).to(choices.dtype)
        pairs = enumerate(self.values.split(self.counts))
        return torch.cat([(choices[..., index : index + 1] == values).to(choices.dtype) for index, values in pairs], -1)


class Vision(nn.Module):
    """The convolutions of Mnih et al. 2015, or smaller ones for images under 36 pixels."""

    def __init__(self, field: Field) -> None:
        super().__init__()
        self.field, axes = field, image_axes(field.shape)
        self.sides = [field.shape[axis] for axis in axes]
        self.order = [0, *(1 + axis for axis in range(len(field.shape)) if axis not in axes), *(1 + a for a in axes)]
        self.channels = field.size // (self.sides[0] * self.sides[1])
        shapes = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if min(self.sides) >= 36 else [(16, 3, 2), (32, 3, 2)]
        stack, channels, sides = list[nn.Module](), self.channels, self.sides
        for width, kernel, stride in shapes:
            stack += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU()]
            channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        features = nn.Linear(channels * sides[0] * sides[1], IMAGE_FEATURES)
        self.layers = nn.Sequential(*stack, nn.Flatten(), features, nn.ReLU())

    def forward(self, observation: Tensor) -> Tensor:
        low, high = min(self.field.low), max(self.field.high)
        pixels = ((observation[..., self.field.columns] - low) / (high - low)).reshape(-1, *self.field.shape)
        features: Tensor = self.layers(pixels.permute(self.order).reshape(-1, self.channels, *self.sides))
        return features.reshape(*observation.shape[:-1], IMAGE_FEATURES)


class Encoder(nn.Module):
    """From a flat observation to features: reals standardised, choices one-hot, and images convolved."""

    def __init__(self, fields: Sequence[Field], normalize: bool) -> None:
        super().__init__()
        self.reals, self.choices, images = ([f for f in fields if f.kind == k] for k in ("real", "choice", "image"))
        self.normalize = normalize
        self.moments = Moments(sum(field.size for field in self.reals))
        counts = [count for field in self.choices for count in field.counts]
        self.one_hot = OneHot(counts, [low for field in self.choices for low in field.bounds[0]])
        self.images = nn.ModuleList(Vision(field) for field in images)
        self.size = len(self.moments.mean) + sum(counts) + IMAGE_FEATURES * len(images)

    def observe(self, observations: Tensor) -> None:
        """Only this changes the statistics."""
        if self.reals:
            self.moments.observe(joined([observations[..., field.columns] for field in self.reals]))

    def forward(self, observation: Tensor) -> Tensor:
        parts = []
        if self.reals:
            reals = joined([observation[..., field.columns] for field in self.reals])
            parts.append(self.moments(reals) if self.normalize else reals)
        if self.choices:
            parts.append(self.one_hot(joined([observation[..., field.columns] for field in self.choices])))
        return joined([*parts, *(vision(observation) for vision in self.images)])


class Memory(nn.Module):
    """A gated recurrent unit (Cho et al. 2014), in the plain operations that every export has."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self.reads, self.recalls = size, nn.Linear(inputs, 3 * size), nn.Linear(size, 3 * size)

    def forward(self, features: Tensor, memory: Tensor) -> Tensor:
        read, recalled = self.reads(features).split(self.size, -1), self.recalls(memory).split(self.size, -1)
        reset, keep = torch.sigmoid(read[0] + recalled[0]), torch.sigmoid(read[1] + recalled[1])
        fresh: Tensor = (read[2] + reset * recalled[2]).tanh()
        return fresh + keep * (memory - fresh)


class Critics(nn.Module):
    """Independent estimates of one value, of an observation and `extra` further inputs."""

    def __init__(self, encoder: Encoder, extra: int, hidden: Sequence[int], activation: str, count: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.members = nn.ModuleList(layers(encoder.size + extra, hidden, activation, 1) for _ in range(count))

    def forward(self, observation: Tensor, extra: Tensor) -> list[Tensor]:
        inputs = joined([self.encoder(observation), extra])
        return [member(inputs).squeeze(-1) for member in self.members]
