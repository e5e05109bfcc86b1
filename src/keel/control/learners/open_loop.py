"""Open-loop oscillators, tuned by CMA-ES: a baseline that reads no sensor (Raffin et al. 2024, arXiv 2310.05808)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from cmaes import CMA
from torch import Tensor

from keel.control import recipe
from keel.control.envs.copies import SEEDS
from keel.control.learners.base import Bench, Learner
from keel.control.policy import Oscillators
from keel.run.seeds import derive


class OpenLoop(Learner):
    policy: Oscillators

    def __init__(self, stage: recipe.OpenLoop, policy: Oscillators, bench: Bench) -> None:
        super().__init__(stage, policy, bench)
        count, genes = self.collector.count, policy.genes.cpu().double().numpy()
        self._seed, self._horizon = bench.generator.initial_seed() % SEEDS, stage.horizon
        self._search = CMA(genes, stage.sigma, seed=self._seed, population_size=count)
        self._history: list[list[float]] = []
        self._population = policy.genes.new_zeros(count, len(genes))
        self._phases = policy.genes.new_zeros(count, policy.memory_size)
        self._act = self.acting(self.explore, stage.steps)

    def explore(self, observation: Tensor, first: Tensor) -> Tensor:
        action, phases = self.policy.wave(self._population, self._phases * (1 - first)[:, None])
        self._phases.copy_(phases)
        return action

    def advance(self) -> None:
        """One generation, whose members all start from the same seed."""
        seeds = [derive(self._seed, len(self._history)) % SEEDS] * self.collector.count
        self._generation(lambda: self.collector.play(self._act, seeds, self._horizon)[0])
        self.policy.genes.copy_(torch.from_numpy(self._search.mean).clamp(-1, 1))

    def _generation(self, score: Callable[[], list[float]]) -> None:
        members = np.stack([self._search.ask() for _ in self._population])
        self._population.copy_(torch.from_numpy(members).clamp(-1, 1))
        self._history.append(returns := score())
        # A member outside the bounds plays as the nearest one inside, and is ranked lower.
        excess = np.square(members - members.clip(-1, 1)).mean(1) * (np.std(returns) + 1e-9)
        self._search.tell([*zip(members, excess - returns, strict=True)])

    def experience(self) -> dict[str, Any]:
        return {"history": self._history}

    def restore_experience(self, state: dict[str, Any]) -> None:
        """The search is a function of its seed and of the returns that it was told."""
        for returns in state["history"]:
            self._generation(returns.copy)
