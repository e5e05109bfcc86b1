"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2015, arXiv 1509.06461).

The policy's outputs are the values of the actions. The error is squared: Huber's loss all but ignores a rare failure,
so that a good policy forgets what to avoid.
"""

import torch
from torch import Tensor

from keel.control import recipe
from keel.control.learners.base import Bench
from keel.control.learners.off_policy import OffPolicy
from keel.control.optimisers import Adam, Target
from keel.control.policy import NetworkPolicy


class DQN(OffPolicy):
    def __init__(self, stage: recipe.DQN, policy: NetworkPolicy, bench: Bench) -> None:
        super().__init__(stage, policy, bench)
        self.optimiser = Adam(policy)
        self.target = Target(policy, self.optimiser)
        self._double, self._target_every = stage.double, stage.target_every
        self._learn = bench.programs.add(self.learn, self.planned)
        self.begin()

    def explore(self, observation: Tensor, first: Tensor) -> Tensor:
        values = self.policy.outputs(observation)
        wandering = torch.rand_like(values[:, :1]) < self.dials.epsilon
        return self.policy.actions.best(torch.rand_like(values).where(wandering, values))

    def learn(self) -> dict[str, Tensor]:
        batch, dials = self.batch, self.dials
        with torch.no_grad():
            values = self.target.network.outputs(batch.next_observation)
            best = (self.policy.outputs(batch.next_observation) if self._double else values).argmax(-1, keepdim=True)
            target = batch.reward + batch.discount(dials.gamma) * values.gather(-1, best).squeeze(-1)
        value = (self.policy.outputs(batch.observation) * self.policy.actions.one_hot(batch.action)).sum(-1)
        loss = (value - target).square().mean() / 2
        self.optimiser.descend(loss, dials.lr, dials.max_grad_norm)
        return {"loss": loss, "value": value.mean(), "epsilon": dials.epsilon}

    def update(self) -> None:
        self._learn()

    def advance(self) -> None:
        before = self.collector.steps // self._target_every
        super().advance()
        if self.collector.steps // self._target_every > before:
            self.target.follow(1.0)
