"""A recipe's environment: its spaces, and batches of it for training and for evaluation."""

from typing import Any
from zlib import crc32

import numpy as np

from keel.control.envs import making
from keel.control.envs.batch import Batch
from keel.control.envs.copies import Copies, Plan
from keel.control.envs.processes import Processes
from keel.control.envs.trial import Trial, spaces_of
from keel.control.envs.vectors import Vector
from keel.control.recipe import Online
from keel.control.settings import Environment
from keel.errors import UserError
from keel.run.devices import cores

# Seconds for a step, beyond which the messages between processes cost less than they save.
SLOW = 5e-4


class World:
    """A vector environment is made once and serves throughout, as some simulators allow only one in a process."""

    def __init__(self, settings: Environment, count: int) -> None:
        self.settings = settings
        self.env: Any = making.make(settings, num_envs=count)
        self.vector = making.is_vector(self.env)
        self.spaces = spaces_of(self.env, settings)
        self.trial = Trial(self.env, self.spaces)
        self._seen = np.concatenate(self.trial.play(5), None)

    def fingerprint(self) -> str:
        """Of how an environment from Python behaves, since its name says little."""
        if isinstance(self.settings.name, str):
            return ""
        repeats = np.array_equal(self._seen, np.concatenate(Trial(self.env, self.spaces).play(5), None))
        values = " ".join(f"{value:.4g}" for value in self._seen[-10_000:])
        return f"{crc32(values.encode()):08x}" if repeats else "not repeatable"

    def count(self, wanted: int) -> int:
        """How many environments a batch will have."""
        return int(self.env.num_envs) if self.vector else 1 if making.is_instance(self.settings) else wanted

    def mode(self, stage: Online) -> str:
        """How a stage's environments are stepped."""
        if self.vector:
            if stage.randomize:
                raise UserError(
                    f"{stage.name}.randomize: a vector environment resets its own copies, so it must randomise them."
                )
            return "tensor" if self.trial.device else "vector"
        native = making.has_native_vector(self.env, self.settings) and not (stage.randomize or stage.parameters)
        if stage.vector == "native" and not native:
            raise UserError(
                f"{stage.name}.vector: `native` needs a registered vector version, and no `randomize` or `parameters`."
            )
        if stage.vector != "auto":
            return stage.vector
        return "native" if native and stage.envs > 1 else self._by_speed(self.count(stage.envs))

    def _by_speed(self, count: int) -> str:
        """Timing may decide this, because both give the same results."""
        return "subprocess" if self.trial.step_seconds > SLOW and min(count, cores()) > 1 else "loop"

    def plan(self, stage: Online, seed: int) -> Plan:
        return Plan(self.settings, self.spaces, seed, stage.randomize, getattr(stage, "privileged", ()))

    def for_training(self, stage: Online, seed: int) -> Batch:
        if (mode := self.mode(stage)) == "native":
            return Vector(making.make_native_vector(self.settings, stage.envs), self.spaces, None, seed, owned=True)
        return self._batch(self.plan(stage, seed), self.count(stage.envs), mode)

    def for_evaluation(self, wanted: int) -> Batch:
        return self._batch(Plan(self.settings, self.spaces), self.count(wanted), self._by_speed(self.count(wanted)))

    def _batch(self, plan: Plan, count: int, mode: str) -> Batch:
        if self.vector:
            return Vector(self.env, self.spaces, self.trial.device, plan.seed, owned=False)
        return Processes(plan, count, cores()) if mode == "subprocess" else Copies(plan, range(count))

    def close(self) -> None:
        if not making.is_instance(self.settings) and hasattr(self.env, "close"):
            self.env.close()
