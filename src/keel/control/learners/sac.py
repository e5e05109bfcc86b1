"""Soft actor-critic, with a tuned temperature (Haarnoja et al. 2018, arXiv 1812.05905)."""

import math
from functools import reduce

import torch
from torch import Tensor, nn

from keel.control import recipe
from keel.control.exploration import Noise, StateDependent, StateGaussian, normal_logprob
from keel.control.learners.base import Bench
from keel.control.learners.off_policy import OffPolicy
from keel.control.networks import Critics
from keel.control.optimisers import Adam, Target
from keel.control.policy import NetworkPolicy


class SAC(OffPolicy):
    def __init__(self, stage: recipe.SAC, policy: NetworkPolicy, bench: Bench) -> None:
        super().__init__(stage, policy, bench)
        size, features, noise = policy.actions.reals, policy.head.in_features, stage.exploration
        self.noise: Noise = (
            StateDependent(features, size, noise.scale or 0.05, self.collector.count, noise.resample)
            if noise.name == "gsde"
            else StateGaussian(features, size, noise.scale or 1)
        )
        self.critics = Critics(bench.encoder(stage.normalize), size, stage.hidden, stage.activation, stage.critics)
        self.temperature = nn.ParameterDict({"log": nn.Parameter(torch.tensor(math.log(stage.temperature)))})
        self.temperature.requires_grad_(stage.tune_temperature)
        self.to(bench.device)
        self.actor_optimiser, self.critic_optimiser = Adam(policy, self.noise, self.temperature), Adam(self.critics)
        self.target = Target(self.critics, self.critic_optimiser)
        self._target_entropy = -size if stage.target_entropy is None else stage.target_entropy
        self._learn = bench.programs.add(self.learn, self.planned)
        self.begin()

    def explore(self, observation: Tensor, first: Tensor) -> Tensor:
        features = self.policy.features(observation)
        mean: Tensor = self.policy.head(features)
        return (mean + self.noise.draw(features, mean, first)).tanh()

    def sample(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """A differentiable action tanh(u), and its log-density, for which log(1 - tanh(u)^2) is kept stable."""
        features = self.policy.features(observation)
        mean, log_std = self.policy.head(features), self.noise.log_std(features)
        noise = torch.randn_like(mean)
        u = mean + log_std.exp() * noise
        squeeze = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))
        return u.tanh(), normal_logprob(noise, log_std) - squeeze.sum(-1)

    def learn(self) -> dict[str, Tensor]:
        batch, dials = self.batch, self.dials
        temperature = self.temperature["log"].detach().exp()
        with torch.no_grad():
            action, logprob = self.sample(batch.next_observation)
            value = reduce(torch.minimum, self.target.network(batch.next_observation, action)) - temperature * logprob
            target = batch.reward + batch.discount(dials.gamma) * value
        errors = [(q - target).square().mean() for q in self.critics(batch.observation, batch.action)]
        critic_loss = reduce(torch.add, errors) / 2
        self.critic_optimiser.descend(critic_loss, dials.lr)

        action, logprob = self.sample(batch.observation)
        value, entropy = reduce(torch.minimum, self.critics(batch.observation, action)).mean(), -logprob.mean()
        temperature_loss = self.temperature["log"] * (entropy.detach() - self._target_entropy)
        self.actor_optimiser.descend(temperature_loss - value - temperature * entropy, dials.lr)
        self.target.follow(dials.tau)
        return {"loss": critic_loss, "value": value, "entropy": entropy, "temperature": temperature}

    def update(self) -> None:
        self._learn()
