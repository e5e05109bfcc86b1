"""A language model's side of a run: its tasks, its weights, and the stages that train it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from keel.errors import UserError
from keel.lm.learner.weights import Weights
from keel.lm.model import hardware
from keel.lm.model.budget import Budget
from keel.lm.model.files import ModelCard
from keel.lm.model.network import Blueprint, Network
from keel.lm.recipe import RL, SFT, LanguageRecipe, Setup, Training
from keel.lm.rewards.scorer import Function
from keel.lm.saved import save_model
from keel.lm.slots import Reward
from keel.lm.stages.evaluation import evaluate
from keel.lm.stages.rl import RLTrainer
from keel.lm.stages.sft import SFTTrainer
from keel.lm.stages.workbench import Workbench
from keel.lm.tasks.sets import Demands, TaskSets
from keel.lm.tasks.splits import digest
from keel.run.compute import drive
from keel.run.devices import choose_device
from keel.run.progress import Progress
from keel.run.runner import Evaluation, Trainer
from keel.run.seeds import derive

TRAINERS: dict[str, Any] = {SFT.kind: SFTTrainer, RL.kind: RLTrainer}
NARROW = 576


def demands(rewards: Sequence[Reward] | None, max_tokens: int) -> Demands:
    functions = {reward.label: Function(reward) for reward in rewards or ()}
    required = {column: label for label, function in functions.items() for column in function.required}
    return Demands(
        required, tuple(column for function in functions.values() for column in function.columns), max_tokens
    )


class Examination:
    """A model and its held-out tasks. Nothing here reads the weights until it is asked for a score."""

    def __init__(self, setup: Setup, progress: Progress) -> None:
        self.setup, self.progress = setup, progress
        self.card = ModelCard.read(setup.model, setup.thinking)
        self.sets = TaskSets(
            setup, self.card.chat, self.card.context, demands(setup.eval.reward, setup.eval.max_tokens)
        )
        device = choose_device(setup.device)
        precision = hardware.choose_precision(setup.precision, device)
        self.blueprint = Blueprint(setup.model, str(device), precision, setup.lora, derive(setup.seed, "lora"))
        self.memory = hardware.memory_bytes(device)
        self.parameters = self.card.count_parameters()
        itemsize = hardware.PRECISIONS[precision].itemsize
        self.budget = Budget.plan(
            self.card.text,
            self.parameters,
            full=not setup.lora,
            itemsize=itemsize,
            device=device.type,
            total=self.memory,
            limits=setup.memory,
        )

    def bench(self, network: Network, episodes: Path | None = None) -> Workbench:
        if network.obstacle:
            self.progress.note(f"This model takes the slower plain path, because {network.obstacle}.")
        return Workbench(self.card, network, self.budget, self.setup.seed, self.progress, episodes)

    def compare_with_training(self, trained: Mapping[str, Sequence[str]]) -> None:
        """Check the held-out tasks against the questions that each stage of the model's run drew from."""
        tasks = self.sets.held_out.tasks
        for stage, questions in ((stage, set(questions)) for stage, questions in trained.items()):
            if not self.setup.data.eval and any(task.question in questions for task in tasks):
                raise UserError(
                    "`data.train` or its split has changed since the run, so that rows it trained on would now be "
                    "held out. Undo the change, or give held-out tasks with data.eval=FILE."
                )
            self.sets.report_overlap(stage, questions, "eval", tasks)

    def score(self) -> Evaluation:
        """Evaluate the model as it is."""
        bench = self.bench(Network(self.blueprint))
        return drive(evaluate(self.sets.held_out.tasks, self.setup.eval, bench, "eval"))


class LanguageSession(Examination):
    """Implements the runner's `Session`."""

    packages = ("transformers",)

    def __init__(self, recipe: LanguageRecipe, progress: Progress, episodes: Path | None = None) -> None:
        super().__init__(recipe, progress)
        self._episodes = episodes
        self._latest: Evaluation | None = None
        self.training, self.held_out, stages = {}, {}, []
        validation = self.sets.validation(recipe.data)
        for stage in recipe.stages:
            asked = demands(stage.reward, stage.max_tokens) if isinstance(stage, RL) else Demands({})
            found = self.sets.training(stage, asked)
            own = stage.data.eval and stage.data.eval != recipe.data.eval
            held_out = self.sets.evaluation(stage.data) if own else self.sets.held_out
            questions = {task.question for task in found.tasks}
            self.sets.report_overlap(stage.name, questions, "eval", held_out.tasks)
            self.sets.report_overlap(stage.name, questions, "validation", validation)
            self.training[stage.name], self.held_out[stage.name] = found.tasks, held_out.tasks
            stages.append(stage.model_copy(update={"data": found.data, "lr": self._rate(stage)}))
        self.recipe = recipe.model_copy(update={"stages": stages, "data": self.sets.held_out.data})
        for note in dict.fromkeys(self.sets.notes):
            progress.note(note)

    def _rate(self, stage: Training) -> float:
        """The best rate falls in proportion to width (Yang et al. 2022, arXiv 2203.03466). LoRA takes ten times it."""
        scaled = stage.base_lr * min(1, NARROW / self.card.text.hidden_size) * (10 if self.setup.lora else 1)
        return float(f"{scaled:.2g}") if stage.lr is None else stage.lr

    def fingerprints(self) -> dict[str, str]:
        return {
            "the model's weights": self.card.fingerprint(),
            "the held-out tasks": digest(self.sets.held_out.tasks),
            **{f"the tasks of {name}": digest([*tasks, *self.held_out[name]]) for name, tasks in self.training.items()},
        }

    def load(self) -> dict[str, Any]:
        self.weights = Weights(self.blueprint)
        self._bench = self.bench(self.weights.network, self._episodes)
        return {
            "device": self.blueprint.device,
            "precision": self.blueprint.precision,
            "path": "plain" if self.weights.network.obstacle else "fast",
            "micro_batch_tokens": self.budget.micro_batch_tokens(1),
            "cache_tokens": self._bench.engine_setup().cache_tokens,
        }

    def trainer(self, stage: Training) -> Trainer:
        self._latest = None
        trainer: Trainer = TRAINERS[stage.kind](stage, self.training[stage.name], self._bench, self.weights)
        return trainer

    async def evaluate(self, stage: Training | None, label: str) -> Evaluation | None:
        tasks = self.held_out[stage.name] if stage else self.sets.held_out.tasks
        if tasks and (self._latest is None or self._latest.tasks != digest(tasks)):
            self._latest = await evaluate(tasks, self.recipe.eval, self._bench, label)
        return self._latest if tasks else None

    def state(self) -> dict[str, Any]:
        return {"weights": self.weights.masters}

    def restore(self, state: dict[str, Any]) -> None:
        self.weights.restore(state["weights"])

    def save(self, folder: Path) -> None:
        self.weights.network.unpack()
        save_model(folder, self.recipe, self.card, self.weights.masters)

    def records(self) -> dict[str, dict[str, Any]]:
        questions = {name: sorted({task.question for task in tasks}) for name, tasks in self.training.items()}
        return {"trained.json": {"questions": questions}}

    def overview(self) -> dict[str, Any]:
        """What `keel check` shows."""
        tasks = self.training[self.recipe.stages[0].name]
        answer = max(getattr(stage, "max_tokens", 0) for stage in self.recipe.stages)
        widest = max(
            (task for tasks in self.training.values() for task in tasks), key=lambda task: len(str(task.messages))
        )
        return {
            "model": self.recipe.model,
            "parameters": self.parameters,
            "device": self.blueprint.device,
            "precision": self.blueprint.precision,
            "memory_needed": self.budget.peak_bytes(len(self.card.chat.encode(widest.messages)) + answer),
            "memory": self.memory,
            "stages": {name: len(tasks) for name, tasks in self.training.items()},
            "eval": len(self.sets.held_out.tasks),
            "prompt": self.card.chat.render(tasks[0].messages),
            "answer": tasks[0].answer,
            "tasks": list(
                {(task.id, str(task.messages)): task for tasks in self.training.values() for task in tasks}.values()
            ),
        }
