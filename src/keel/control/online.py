"""The `online` stage: a learner and its environments, as the runner's `Trainer`."""

import math
from contextlib import ExitStack
from typing import Any

import torch

from keel.control.collector import Collector
from keel.control.envs.copies import FAULTS
from keel.control.envs.parameters import Parameter
from keel.control.envs.world import World
from keel.control.learners.base import Bench, Learner
from keel.control.policy import Policy
from keel.control.programs.program import Programs
from keel.control.recipe import Online
from keel.errors import UserError
from keel.run.compute import compute
from keel.run.parts import load_reference
from keel.run.progress import Progress
from keel.run.seeds import derive

LEARNERS = {"ppo": "PPO", "sac": "SAC", "td3": "TD3", "dqn": "DQN", "open_loop": "OpenLoop"}


class OnlineTrainer:
    def __init__(
        self,
        stage: Online,
        world: World,
        policy: Policy,
        *,
        seed: int,
        progress: Progress,
        teacher: Policy | None = None,
        trained: bool = False,
        compile: bool | None = False,
        earlier_steps: int = 0,
    ) -> None:
        self._stage, self._progress, self._earlier = stage, progress, earlier_steps
        self._generator = torch.Generator(policy.actions.unit.device).manual_seed(derive(seed, stage.name, "noise"))
        self._values, self._begun = dict[str, float](), False
        # Hindsight asks the spare copy of the environment for rewards, so that follows the parameters too.
        shared = stage.parameters.keys() - set(FAULTS) if getattr(stage, "hindsight", 0) else ()
        self._goal_parameters = {name: Parameter(world.env, name) for name in shared}
        with ExitStack() as stack:
            for parameter in self._goal_parameters.values():
                stack.callback(parameter.set, parameter.nominal)
            batch = world.for_training(stage, derive(seed, stage.name, "episodes"))
            stack.callback(batch.close)
            self.collector, self.programs = Collector(batch, world.spaces), Programs(self._generator)
            bench = Bench(self.collector, self._generator, self.programs, world.env, teacher, trained)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive(seed, stage.name, "weights"))
                kind = load_reference(f"keel.control.learners.{stage.learner}:{LEARNERS[stage.learner]}")
                self.learner: Learner = kind(stage, policy, bench)
            stack.enter_context(self.programs.running(compile, progress))
            self._stack = stack.pop_all()

    @property
    def env_steps(self) -> int:
        """Of the whole run."""
        return self._earlier + self.collector.steps

    async def step(self, index: int) -> dict[str, Any]:
        return await compute(self.interval)

    def interval(self) -> dict[str, Any]:
        """Train up to the next multiple of `log_every`, or to the end of the rollout that holds it."""
        stage, collector, start = self._stage, self.collector, self.collector.steps
        if not self._begun:
            self._configure()
            collector.reset()
            self._begun = True
        end = min(stage.steps, (start // stage.log_every + 1) * stage.log_every)
        while collector.steps < end:
            if stage.parameters:
                self._configure()
            self.learner.advance()
        learning = self.programs.metrics() | self.learner.metrics()
        broken = [name for name, value in learning.items() if not math.isfinite(value)]
        if broken or not all(weight.isfinite().all() for weight in self.learner.parameters()):
            raise UserError(
                f"training diverged: after {collector.steps} steps, {broken[0] if broken else 'a weight'} is not "
                "finite. Lower `lr`, or scale the rewards down."
            )
        position = {"step": min(collector.steps, stage.steps), "env_steps": self.env_steps}
        return position | collector.metrics() | learning | {f"parameter/{k}": v for k, v in self._values.items()}

    def _configure(self) -> None:
        """Schedules move in hundredths of the stage."""
        progress = 100 * self.collector.steps // self._stage.steps / 100
        values = {name: schedule.at(progress) for name, schedule in self._stage.parameters.items()}
        if values != self._values:
            self.collector.batch.configure(values)
            self._values = values
        for name, parameter in self._goal_parameters.items():
            parameter.set(values[name])

    def state(self) -> dict[str, Any]:
        return {
            "learner": {name: value.clone() for name, value in self.learner.state_dict().items()},
            "experience": self.learner.experience(),
            "collector": self.collector.state(),
            "random": {"device": self._generator.device.type, "state": self._generator.get_state()},
            "values": self._values,
            "earlier_steps": self._earlier,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state["learner"])
        self.learner.restore_experience(state["experience"])
        self._values, self._earlier, self._begun = state["values"], state["earlier_steps"], True
        if restarted := self.collector.restore(state["collector"]):
            self._progress.note(f"{restarted} episodes start again, as the environment could not repeat them.")
        if state["random"]["device"] == self._generator.device.type:
            self._generator.set_state(state["random"]["state"])
        else:
            self._generator.manual_seed(derive(self._generator.initial_seed(), self.collector.steps))

    def close(self) -> None:
        self._stack.close()

    async def aclose(self) -> None:
        await compute(self.close)
