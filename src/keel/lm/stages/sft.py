"""The `sft` stage: supervised fine-tuning, as the learner's `likelihood` loss on given replies."""

from collections.abc import Sequence
from typing import Any

from keel.lm.learner.learner import Learner
from keel.lm.learner.loss import Loss, Term
from keel.lm.learner.weights import Weights
from keel.lm.recipe import SFT
from keel.lm.records import Batch, Episode, Group, Task, Turn
from keel.lm.slots import Objective
from keel.lm.stages.workbench import Workbench
from keel.lm.tasks.curricula import shuffled
from keel.run.compute import compute
from keel.run.seeds import derive


class SFTTrainer:
    def __init__(self, stage: SFT, tasks: Sequence[Task], bench: Workbench, weights: Weights) -> None:
        self._tasks, self._chat, self._seed = tasks, bench.card.chat, derive(bench.seed, stage.name)
        self._size = min(stage.prompts, len(tasks))
        self._loss = Loss([Term.of(Objective.model_validate("likelihood"))])
        self._learner = Learner(weights, stage, bench.budget)

    def _example(self, draw: int) -> Group:
        task = shuffled(self._tasks, draw, self._seed)
        assert task.target
        turn = Turn(
            self._chat.encode(task.messages), self._chat.encode_reply(task.messages, task.target), origin="injected"
        )
        return Group(task, [Episode([turn])], draw)

    async def step(self, index: int) -> dict[str, Any]:
        batch = Batch([self._example(draw) for draw in range(index * self._size, (index + 1) * self._size)])
        update = await compute(self._learner.update, batch, self._loss, index)
        trained = sum(episode.length for episode in batch.episodes)
        return {"tokens": 0, "mismatch": None, "trained_tokens": trained, "loss": update.loss} | {
            "grad_norm": update.grad_norm,
            "refused": int(update.refused),
        }

    def state(self) -> dict[str, Any]:
        return {"optimizer": self._learner.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._learner.restore(state["optimizer"])

    async def aclose(self) -> None:
        """There is nothing to close."""
