"""The `rl` stage. This is the whole loop; every method is a choice of the parts that it calls.

curriculum > rollout > reward > shaping > filter > annotate > advantage > compose > objective > update > publish
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from keel.errors import UserError
from keel.lm.engine.protocol import Engine
from keel.lm.learner import advantages
from keel.lm.learner.learner import Learner, Update
from keel.lm.learner.loss import Loss, Term
from keel.lm.learner.weights import Weights
from keel.lm.recipe import RL
from keel.lm.records import Group, Task
from keel.lm.rewards.scorer import Scorer
from keel.lm.rollout import archive
from keel.lm.rollout.policy import roll_out
from keel.lm.rollout.supply import Supply
from keel.lm.stages import metrics
from keel.lm.stages.workbench import Workbench
from keel.run.compute import compute
from keel.run.parts import Hooks
from keel.run.seeds import derive


class RLTrainer:
    def __init__(self, stage: RL, tasks: Sequence[Task], bench: Workbench, weights: Weights) -> None:
        assert stage.reward
        self._stage, self._bench, self._weights = stage, bench, weights
        curriculum, rollout = stage.curriculum.build(), stage.rollout.build()
        self._scorer = Scorer(stage.reward)
        self._shaping = [part.build() for part in stage.shaping]
        self._filters = [part.build() for part in stage.filter]
        self._annotators = [part.build() for part in stage.annotate]
        self._advantage, self._compose = stage.advantage.build(), stage.compose.build()
        self._loss = Loss([Term.of(part) for part in stage.terms], stage.reduction, stage.max_tokens)
        self._hooks = Hooks(
            [curriculum, rollout, *self._scorer.functions, *self._shaping, *self._filters, *self._annotators],
            [self._advantage, self._compose, *(term.function for term in self._loss.terms)],
        )

        self._needs = {need for part in stage.before_update for need in part.needs}
        wanted = self._needs | self._loss.needs
        self._reference = bench.network.snapshot() if "reference" in wanted else None
        others = {name: bench.companion(name, model) for name, model in stage.models.items() if name in wanted}
        others |= {"reference": self._reference} if self._reference else {}
        self._learner = Learner(weights, stage, bench.budget, stage.temperature, others)

        self._engine: Engine = stage.engine.build()(bench.engine_setup(overlapped=stage.staleness > 0))
        self._published: int | None = None
        seed = derive(bench.seed, stage.name)
        policy = bench.policy(self._engine, self._scorer, stage, seed)
        self._supply = Supply(
            tasks, lambda draw: curriculum(tasks, draw, seed), lambda task, draw: roll_out(rollout, task, policy, draw)
        )

    async def step(self, index: int) -> dict[str, Any]:
        await self._publish(index)
        self._scorer.step, ended = index, dict(self._supply.ledger.ended)
        sampled, groups = await self._collect(index)
        updates = await compute(self._learn, groups, index)
        for group in groups:
            self._supply.ledger.end(group.id, "trained")
        mismatch = await compute(metrics.mismatch, self._learner, sampled, updates, index)
        await self._publish(index + 1)

        self._hooks.observe(sampled)
        if self._bench.episodes:
            archive.write(self._bench.episodes / f"{self._stage.name}-{index + 1:06d}.parquet", sampled)
        outcomes = {key: count - ended[key] for key, count in self._supply.ledger.ended.items()}
        return metrics.of_step(sampled, updates, index) | {"mismatch": mismatch} | outcomes | self._hooks.metrics()

    async def _publish(self, version: int) -> None:
        if self._published != version:
            await self._engine.publish(self._weights.current, version)
            self._published = version

    async def _collect(self, index: int) -> tuple[list[Group], list[Group]]:
        """Every group sampled for this step, and the scored episodes of those that pass the filters."""
        stage, sampled, kept = self._stage, [], list[Group]()
        ahead = stage.prompts * min(stage.staleness, stage.steps - index - 1)
        for _ in range(1 + stage.refill):
            for group in await self._supply.take(stage.prompts - len(kept), ahead):
                sampled.append(group)
                scored = replace(group, episodes=[episode for episode in group.episodes if episode.reward is not None])
                if not scored.episodes:
                    self._supply.ledger.end(group.id, "failed")
                elif metrics.lag([scored], index) > stage.staleness:
                    self._supply.ledger.end(group.id, "stale")
                elif not self._passes(self._shaped(scored)):
                    self._supply.ledger.end(group.id, "filtered")
                else:
                    kept.append(scored)
            self._scorer.check()
            if len(kept) == stage.prompts:
                break
        ended = self._supply.ledger.ended
        never_scored = not kept and ended["failed"] == sum(ended.values())
        if never_scored and (ended["failed"] >= 32 or index + 1 == stage.steps):
            raise UserError(f"the reward returned None for every sample of {ended['failed']} prompts. Return a number.")
        return sampled, kept

    def _shaped(self, group: Group) -> Group:
        for shape in self._shaping:
            for episode, reward in zip(group.episodes, shape(group), strict=True):
                episode.reward = float(reward)
        return group

    def _passes(self, group: Group) -> bool:
        return all(keep(group) for keep in self._filters)

    def _learn(self, groups: list[Group], index: int) -> list[Update]:
        if not groups:
            return []
        self._learner.annotate([episode for group in groups for episode in group.episodes], self._needs)
        for annotate in self._annotators:
            annotate(groups)
        advantages.assign(groups, self._advantage(groups), self._stage.advantage.label)
        return [self._learner.update(batch, self._loss, index) for batch in self._compose(groups)]

    def state(self) -> dict[str, Any]:
        return {
            "optimizer": self._learner.state(),
            "supply": self._supply.state(),
            "parts": self._hooks.state(),
            "reference": self._reference and self._reference.trainable(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._learner.restore(state["optimizer"])
        self._supply.restore(state["supply"])
        self._hooks.restore(state["parts"])
        if self._reference:
            self._reference.assign(state["reference"])

    async def aclose(self) -> None:
        await self._supply.aclose()
        await self._engine.aclose()
        await self._scorer.aclose()
