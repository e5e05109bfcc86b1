"""Scoring the policy on held-out tasks."""

from collections.abc import Sequence
from contextlib import aclosing

from keel.lm.engine.placements import local
from keel.lm.recipe import Eval
from keel.lm.records import Group, Task
from keel.lm.rewards.scorer import Scorer
from keel.lm.rollout import archive
from keel.lm.rollout.policy import roll_out
from keel.lm.rollout.supply import Supply
from keel.lm.stages import metrics
from keel.lm.stages.workbench import Workbench
from keel.lm.tasks.splits import digest
from keel.run.runner import Evaluation
from keel.run.seeds import derive

# Tasks are started a wave at a time, which bounds memory and keeps batches independent of timing.
WAVE = 512


async def evaluate(tasks: Sequence[Task], settings: Eval, bench: Workbench, label: str) -> Evaluation:
    """A task's score is the mean over its scored samples."""
    assert settings.reward
    rollout, groups = settings.rollout.build(), list[Group]()
    async with aclosing(local(bench.engine_setup())) as engine, aclosing(Scorer(settings.reward)) as scorer:
        policy = bench.policy(engine, scorer, settings, derive(bench.seed, "eval"))
        with bench.progress.counting("eval", len(tasks)) as advance:

            async def attempt(task: Task, draw: int) -> Group:
                group = await roll_out(rollout, task, policy, draw)
                advance()
                return group

            async with aclosing(Supply(tasks, tasks.__getitem__, attempt)) as supply:
                for start in range(0, len(tasks), WAVE):
                    groups += await supply.take(min(WAVE, len(tasks) - start))
                    scorer.check()
    if bench.episodes:
        archive.write(bench.episodes / f"eval.{label}.parquet", groups)
    episodes = [episode for group in groups for episode in group.episodes]
    scores = {group.id: metrics.mean(episode.score for episode in group.episodes) for group in groups}
    return Evaluation(digest(tasks), [scores.get(draw) for draw in range(len(tasks))], metrics.of_episodes(episodes))
