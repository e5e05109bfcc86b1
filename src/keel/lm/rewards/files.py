"""Applying rewards to the completions in a file."""

import asyncio
from contextlib import aclosing
from pathlib import Path
from typing import Any

from keel import tables
from keel.lm.recipe import Rewards
from keel.lm.records import Episode, Task, Turn
from keel.lm.rewards.scorer import Function, Scorer
from keel.run.compute import drive
from keel.run.settings import Settings

WAVE = 256


class Scoring(Settings):
    reward: Rewards


def score_file(path: Path, scoring: Scoring) -> list[dict[str, Any]]:
    """Each row, with its `reward` (None: unscored) and, where a reward failed, its `error`."""
    functions = {reward.label: Function(reward) for reward in scoring.reward}
    table = tables.read(path, ["completion", "prompt", "answer", *(c for f in functions.values() for c in f.columns)])
    table.require("completion", "`keel score`")
    for label, function in functions.items():
        for column in function.required:
            table.require(column, f"the reward {label}")
    episodes = [Episode([Turn([], [], text=tables.as_text(row["completion"]))]) for row in table.rows]

    async def score() -> None:
        async with aclosing(Scorer(scoring.reward)) as scorer:
            for start in range(0, len(episodes), WAVE):
                wave = range(start, min(start + WAVE, len(episodes)))
                tasks = [Task(table.place(i), [], {"prompt": "", "answer": None} | table.rows[i]) for i in wave]
                await asyncio.gather(*(scorer.score(task, [episodes[i]]) for task, i in zip(tasks, wave, strict=True)))
                scorer.check()

    drive(score())
    return [
        row | {"reward": episode.reward} | ({"error": episode.error} if episode.error else {})
        for row, episode in zip(table.rows, episodes, strict=True)
    ]
