"""A control policy's side of a run: the environment, and a policy for each stage."""

from pathlib import Path
from typing import Any

import torch

from keel.control import suitability
from keel.control.envs.world import World
from keel.control.evaluation import evaluate
from keel.control.networks import orthogonal
from keel.control.online import OnlineTrainer
from keel.control.policy import Policy
from keel.control.recipe import PPO, ControlRecipe, Online, Setup
from keel.control.saved import WEIGHTS_FILE, load_policy, save_policy
from keel.errors import UserError
from keel.run.compute import compute
from keel.run.devices import choose_device
from keel.run.fingerprints import fingerprint
from keel.run.progress import Progress
from keel.run.runner import Evaluation
from keel.run.seeds import derive


def device_for(setup: Setup, world: World) -> torch.device:
    """Where the environment's tensors are, or else the CPU, on which small networks are fastest."""
    return (world.trial.device or torch.device("cpu")) if setup.device == "auto" else choose_device(setup.device)


def policy_for(folder: Path, world: World) -> Policy:
    """A saved policy that acts in this world."""
    policy = load_policy(folder, world.spaces.observations)
    if policy.blueprint.actions != world.spaces.actions:
        raise UserError(f"{folder} gives {policy.blueprint.actions}, and the environment takes {world.spaces.actions}.")
    return policy


class ControlSession:
    """Implements the runner's `Session`."""

    packages = ("gymnasium",)

    def __init__(self, recipe: ControlRecipe, world: World, progress: Progress) -> None:
        self.recipe, self._world, self._progress = recipe, world, progress
        self._device = device_for(recipe, world)
        self._start = policy_for(Path(recipe.model), world) if recipe.model else None
        self._policies: dict[str, Policy] = {}
        self._teachers: dict[str, Policy] = {}
        self._continues: dict[str, Policy] = {}
        """The policy whose weights a stage starts from."""
        earlier = self._start
        for stage in recipe.stages:
            try:
                earlier = self._plan(stage, earlier)
            except UserError as error:
                raise UserError(f"stage {stage.name}: {error}") from None
            world.mode(stage)
            if stage.steps <= (warmup := getattr(stage, "warmup", 0)):
                progress.note(
                    f"Stage {stage.name} will learn nothing, as it ends within its `warmup` of {warmup} steps."
                )
        self._current = self._start or self._policies[recipe.stages[0].name]
        self._trainer: OnlineTrainer | None = None
        self._score: Evaluation | None = None

    def _plan(self, stage: Online, earlier: Policy | None) -> Policy:
        suitability.check(stage, self._world)
        blueprint, teacher = suitability.blueprint(stage, self._world.spaces), getattr(stage, "teacher", None)
        if teacher:
            if not (found := policy_for(teacher.folder, self._world) if teacher.folder else earlier):
                raise UserError("there is no policy before it to be its teacher. Name a run, as in teacher: runs/a.")
            if found.memory_size:
                raise UserError("its teacher has memory, which cannot follow shuffled samples. Train one without.")
            self._teachers[stage.name] = found
        if earlier and earlier.blueprint == blueprint:
            self._continues[stage.name] = earlier
        elif earlier and not teacher:
            raise UserError(
                f"it cannot go on with the policy before it: {suitability.differences(earlier.blueprint, blueprint)}. "
                "Make them agree, or distil the one into the other with method: teacher_student."
            )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive(self.recipe.seed, stage.name, "policy"))
            policy = self._policies[stage.name] = blueprint.build(self._world.spaces.observations)
            if isinstance(stage, PPO):
                orthogonal(policy, 0.01)
        return policy

    def fingerprints(self) -> dict[str, str]:
        teachers = {stage.name: getattr(stage, "teacher", None) for stage in self.recipe.stages}
        folders = {f"the teacher of {name}": teacher and teacher.folder for name, teacher in teachers.items()}
        folders["the starting policy"] = self.recipe.model and Path(self.recipe.model)
        spaces = self._world.spaces
        return {
            "the spaces": f"{spaces.observations}, {spaces.actions}",
            "the environment's first steps": self._world.fingerprint(),
            "the environments": str([self._world.count(stage.envs) for stage in self.recipe.stages]),
            **{what: fingerprint(folder / WEIGHTS_FILE) for what, folder in folders.items() if folder},
        }

    def records(self) -> dict[str, dict[str, Any]]:
        return {}

    def load(self) -> dict[str, Any]:
        for policy in [self._current, *self._policies.values(), *self._teachers.values()]:
            policy.to(self._device)
        return {"device": str(self._device), "vector": [self._world.mode(stage) for stage in self.recipe.stages]}

    def trainer(self, stage: Online) -> OnlineTrainer:
        self._current, self._score, before = self._policies[stage.name], None, self._trainer
        if earlier := self._continues.get(stage.name):
            self._current.load_state_dict(earlier.state_dict())
        self._trainer = OnlineTrainer(
            stage,
            self._world,
            self._current,
            seed=self.recipe.seed,
            progress=self._progress,
            teacher=self._teachers.get(stage.name),
            trained=earlier is not None,
            compile=self.recipe.compile,
            earlier_steps=before.env_steps if before else 0,
        )
        if earlier and before:
            self._trainer.learner.inherit(before.learner)
        return self._trainer

    async def evaluate(self, stage: Online | None, label: str) -> Evaluation:
        self._score = self._score or await compute(self.score)
        return self._score

    def score(self) -> Evaluation:
        return evaluate(self._current, self._world, self.recipe.eval, self._progress)

    def state(self) -> dict[str, Any]:
        """The current policy is in its trainer's state. An earlier stage's may be its teacher."""
        teachers = {name: teacher for name, teacher in self._teachers.items() if teacher is not self._current}
        return {name: {key: value.clone() for key, value in p.state_dict().items()} for name, p in teachers.items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, weights in state.items():
            self._teachers[name].load_state_dict(weights)

    def save(self, folder: Path) -> None:
        save_policy(self._current, folder)

    @property
    def policy(self) -> Policy:
        return self._current

    def overview(self) -> dict[str, Any]:
        """What `keel check` shows."""
        world, stages = self._world, {}
        world.trial.examine(self.recipe.env.time_limit)
        for stage in self.recipe.stages:
            trainer = OnlineTrainer(
                stage,
                world,
                policy := self._policies[stage.name],
                seed=0,
                progress=self._progress,
                teacher=self._teachers.get(stage.name),
            )
            trainer.close()
            stages[stage.name] = {
                "method": stage.method,
                "envs": world.count(stage.envs),
                "vector": world.mode(stage),
                "parameters": sum(weight.numel() for weight in policy.parameters()),
                "memory_needed": suitability.experience_bytes(stage, world),
            }
        return {
            "env": self.recipe.env.label,
            "observation": str(world.spaces.observations),
            "action": str(world.spaces.actions),
            "steps_per_second": world.count(1) / world.trial.step_seconds,
            "stages": stages,
            "doubts": [*world.trial.doubts.values()],
        }
