"""TD3 (Fujimoto et al. 2018, arXiv 1802.09477). With one critic, no delay and no target noise it is DDPG."""

from functools import reduce

import torch
from torch import Tensor

from keel.control import recipe
from keel.control.exploration import Gaussian, Noise, OrnsteinUhlenbeck
from keel.control.learners.base import Bench
from keel.control.learners.off_policy import OffPolicy
from keel.control.networks import Critics
from keel.control.optimisers import Adam, Target
from keel.control.policy import NetworkPolicy


class TD3(OffPolicy):
    def __init__(self, stage: recipe.TD3, policy: NetworkPolicy, bench: Bench) -> None:
        super().__init__(stage, policy, bench)
        size, scale = policy.actions.reals, stage.exploration.scale or 0.1
        drifting = stage.exploration.name == "ou"
        self.noise: Noise = OrnsteinUhlenbeck(size, scale, self.collector.count) if drifting else Gaussian(size, scale)
        self.critics = Critics(bench.encoder(stage.normalize), size, stage.hidden, stage.activation, stage.critics)
        self.to(bench.device)
        self.actor_optimiser, self.critic_optimiser = Adam(policy), Adam(self.critics)
        self.target_policy = Target(policy, self.actor_optimiser)
        self.target = Target(self.critics, self.critic_optimiser)
        self._delay = stage.policy_delay
        self._learn_values = bench.programs.add(self.learn_values, self.planned)
        self._learn_policy = bench.programs.add(self.learn_policy, self.planned / self._delay)
        self.begin()

    def explore(self, observation: Tensor, first: Tensor) -> Tensor:
        action = self.policy.outputs(observation).tanh()
        return (action + self.noise.draw(observation, action, first)).clamp(-1, 1)

    def learn_values(self) -> dict[str, Tensor]:
        batch, dials = self.batch, self.dials
        with torch.no_grad():
            action = self.target_policy.network.outputs(batch.next_observation).tanh()
            noise = (dials.target_noise * torch.randn_like(action)).clamp(
                -dials.target_noise_clip, dials.target_noise_clip
            )
            value = reduce(torch.minimum, self.target.network(batch.next_observation, (action + noise).clamp(-1, 1)))
            target = batch.reward + batch.discount(dials.gamma) * value
        loss = reduce(torch.add, [(q - target).square().mean() for q in self.critics(batch.observation, batch.action)])
        self.critic_optimiser.descend(loss, dials.lr)
        return {"loss": loss}

    def learn_policy(self) -> dict[str, Tensor]:
        observation = self.batch.observation
        value = self.critics(observation, self.policy.outputs(observation).tanh())[0].mean()
        self.actor_optimiser.descend(-value, self.dials.lr)
        self.target.follow(self.dials.tau)
        self.target_policy.follow(self.dials.tau)
        return {"value": value}

    def update(self) -> None:
        self._learn_values()
        if (self.updated + 1) % self._delay == 0:
            self._learn_policy()
