"""Noise on real actions. Each kind gives the log of its deviation, and a draw to add to the mean."""

import math

import torch
from torch import Tensor, nn

from keel.control.networks import Dense

LOG_SQRT_TAU = math.log(math.tau) / 2


def normal_logprob(standardised: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * standardised.square() - log_std - LOG_SQRT_TAU).sum(-1)


class Noise(nn.Module):
    def log_std(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def draw(self, features: Tensor, mean: Tensor, first: Tensor) -> Tensor:
        """For a step of each environment. `first` is 1 where an episode begins."""
        return self.log_std(features).exp() * torch.randn_like(mean)


class Gaussian(Noise):
    """One deviation for each element, whatever the state."""

    def __init__(self, size: int, scale: float) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.full([size], math.log(scale)))

    def log_std(self, features: Tensor) -> Tensor:
        return self.log_scale


class StateGaussian(Noise):
    """A deviation that a layer reads from the policy's features."""

    def __init__(self, features: int, size: int, scale: float) -> None:
        super().__init__()
        self.layer, self._start = Dense(features, size), math.log(scale)

    def log_std(self, features: Tensor) -> Tensor:
        log_std: Tensor = self.layer(features) + self._start
        return log_std.clamp(-20, 2)


class StateDependent(Noise):
    """gSDE (Raffin et al. 2021, arXiv 2005.05719): features @ (sigma * e), with e kept for `resample` steps.

    So the noise changes smoothly with the state, and its variance is features^2 @ sigma^2.
    """

    def __init__(self, features: int, size: int, scale: float, envs: int, resample: int) -> None:
        super().__init__()
        self.log_sigma, self._resample = nn.Parameter(torch.full([features, size], math.log(scale))), resample
        self.held: Tensor = nn.Buffer(torch.zeros(envs, features, size))
        self.age: Tensor = nn.Buffer(torch.zeros(envs))

    def log_std(self, features: Tensor) -> Tensor:
        return (features.square() @ (2 * self.log_sigma).exp() + 1e-6).log() / 2

    def draw(self, features: Tensor, mean: Tensor, first: Tensor) -> Tensor:
        age = self.age * (1 - first)
        self.held.copy_(torch.randn_like(self.held).where((age == 0)[:, None, None], self.held))
        self.age.copy_((age + 1) % self._resample)
        return (features[..., None] * self.log_sigma.exp() * self.held).sum(-2)


class OrnsteinUhlenbeck(Noise):
    """x += -0.15 x + scale e, from 0 in each episode (Lillicrap et al. 2015, arXiv 1509.02971)."""

    def __init__(self, size: int, scale: float, envs: int) -> None:
        super().__init__()
        self._scale = scale
        self.drift: Tensor = nn.Buffer(torch.zeros(envs, size))

    def draw(self, features: Tensor, mean: Tensor, first: Tensor) -> Tensor:
        return self.drift.copy_(0.85 * self.drift * (1 - first)[:, None] + self._scale * torch.randn_like(mean))
