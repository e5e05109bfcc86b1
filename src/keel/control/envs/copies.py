"""Copies of an ordinary environment, stepped one after another. Each episode has a seed of its own."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keel.control.envs import making
from keel.control.envs.batch import Outcome
from keel.control.envs.journal import Journal, replay
from keel.control.envs.parameters import Parameter
from keel.control.settings import Environment, Range
from keel.control.spaces import Layout
from keel.control.transitions import Spaces
from keel.errors import UserError, describe
from keel.run.seeds import derive

SEEDS = 2**31


@dataclass(frozen=True)
class Plan:
    """All that a process needs to make copies."""

    env: Environment
    spaces: Spaces
    seed: int = 0
    randomize: Mapping[str, Range] = field(default_factory=dict)
    privileged: Sequence[str] = ()
    offered: Mapping[str, Any] = field(default_factory=dict)


def real_columns(layout: Layout, excluded: Sequence[str] = ()) -> np.ndarray:
    fields = [field for field in layout.without(excluded).located_in(layout) if field.kind == "real"]
    return np.array([column for field in fields for column in range(layout.size)[field.columns]], int)


class Faults:
    """The parameters that keel adds to any environment. The first two concern real elements alone."""

    sensor_noise = 0.0
    """The deviation of noise on what is observed, in its own units."""
    action_gain = 1.0
    action_delay = 0.0
    """In steps, rounded. An episode's first action fills the wait."""

    def __init__(self, spaces: Spaces, privileged: Sequence[str]) -> None:
        self._sensors, self._motors = real_columns(spaces.observations, privileged), real_columns(spaces.actions)
        self._bounds = np.concatenate([field.bounds for field in spaces.actions.fields], 1)[:, self._motors]
        self.begin(0)

    def begin(self, seed: int) -> None:
        self.random, self._waiting = np.random.default_rng(derive(seed, "faults")), deque[np.ndarray]()

    def actuated(self, command: np.ndarray) -> np.ndarray:
        command = command.copy()
        command[self._motors] = (self.action_gain * command[self._motors]).clip(*self._bounds)
        self._waiting.append(command)
        return self._waiting.popleft() if len(self._waiting) > round(self.action_delay) else self._waiting[0]

    def sense(self, observation: np.ndarray) -> None:
        observation[self._sensors] += self.sensor_noise * self.random.standard_normal(len(self._sensors))


FAULTS = ("sensor_noise", "action_gain", "action_delay")


class Copy:
    def __init__(self, plan: Plan, index: int, outcome: np.ndarray) -> None:
        self.env, self._plan, self._index = making.make(plan.env, **plan.offered), plan, index
        self._row, self._outcome = outcome, Outcome.of(outcome)
        self._faults: Faults | None = None
        self._parameters: dict[str, Parameter] = {}
        self._values: dict[str, float] = {}
        self._episode, self._journal = 0, Journal(0, {}, None)
        self._age, self._limit = 0, plan.env.time_limit
        self._spreads = {name: spread for name, spread in plan.randomize.items() if self._has(name, spread)}

    def _parameter(self, name: str) -> Parameter:
        if name not in self._parameters:
            if name in FAULTS:
                self._faults = self._faults or Faults(self._plan.spaces, self._plan.privileged)
            self._parameters[name] = Parameter(self._faults if name in FAULTS else self.env, name)
        return self._parameters[name]

    def _has(self, name: str, spread: Range) -> bool:
        try:
            return bool(self._parameter(name))
        except UserError:
            if spread.optional:
                return False
            raise

    def configure(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._parameter(name).set(value)
        self._values = dict(values)
        self._journal.changed(values)

    def reset(self, seed: int | None = None) -> np.ndarray:
        if seed is None:
            seed, self._episode = derive(self._plan.seed, self._index, self._episode) % SEEDS, self._episode + 1
        self._vary(seed)
        first = self.env.reset(seed=seed)[0]
        self._vary(seed)  # again, in case the reset has put a value back
        self._age = 0
        self._observe(first, observation := self._outcome.observation)
        self._journal = Journal(seed, self._values, observation)
        return observation  # type: ignore[no-any-return]

    def _vary(self, seed: int) -> None:
        for name, value in self._values.items():
            self._parameters[name].set(value)
        for name, spread in self._spreads.items():
            self._parameters[name].draw(spread, np.random.default_rng(derive(seed, name)))
        if self._faults:
            self._faults.begin(seed)

    def _observe(self, observation: Any, into: np.ndarray) -> None:
        try:
            self._plan.spaces.observations.flatten(observation, into)
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(
                f"environment {self._index}, at step {self._age} of its episode, gave an observation that does not fit "
                f"{self._plan.spaces.observations}. {describe(error)}"
            ) from None
        if self._faults:
            self._faults.sense(into)

    def step(self, command: np.ndarray) -> np.ndarray:
        action = self._plan.spaces.actions.unflatten(self._faults.actuated(command) if self._faults else command)
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self._age += 1
        self._observe(observation, following := self._outcome.next_observation)
        reward = reward.item() if isinstance(reward, np.ndarray) else reward
        self._row[-4:] = reward, bool(terminated), bool(truncated) or self._age == self._limit, 1
        self._outcome.observation[:] = following
        self._journal.stepped(command, following)
        return following  # type: ignore[no-any-return]

    def advance(self, command: np.ndarray) -> None:
        self.step(command)
        if self._row[-3] or self._row[-2]:
            self.reset()

    def state(self) -> dict[str, Any]:
        return {"episode": self._episode, "values": self._values, "journal": self._journal.state()}

    def resume(self, state: dict[str, Any]) -> bool:
        self._episode = state["episode"]
        if not (continued := replay(state["journal"], self.configure, self.reset, self.step)):
            self.configure(state["values"])
            self.reset()
        return continued


class Copies:
    """A `Batch`."""

    device: Any = None
    gaps = False

    def __init__(self, plan: Plan, indices: range) -> None:
        self.count, self._plan = len(indices), plan
        self.outcome = Outcome.of(np.zeros((self.count, Outcome.width(plan.spaces.observations.size)), np.float32))
        self.copies = [Copy(plan, index, row) for index, row in zip(indices, self.outcome.rows, strict=True)]
        if len({id(getattr(copy.env, "unwrapped", copy.env)) for copy in self.copies}) < self.count:
            raise UserError(f"env: {plan.env.label} returns the same environment each time. Make a new one in it.")

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        for index, copy in enumerate(self.copies):
            copy.reset(None if seeds is None else seeds[index])

    def step(self, commands: Any, live: Any = None) -> None:
        for index, copy in enumerate(self.copies):
            if live is None:
                copy.advance(commands[index])
            elif live[index]:
                copy.step(commands[index])

    def configure(self, parameters: Mapping[str, float]) -> None:
        for copy in self.copies:
            copy.configure(parameters)

    def state(self) -> list[dict[str, Any]]:
        return [copy.state() for copy in self.copies]

    def resume(self, state: list[dict[str, Any]]) -> list[bool]:
        return [copy.resume(own) for copy, own in zip(self.copies, state, strict=True)]

    def close(self) -> None:
        """An environment that the recipe holds stays open, with its parameters as they were."""
        for copy in self.copies:
            if making.is_instance(self._plan.env):
                for parameter in copy._parameters.values():
                    parameter.set(parameter.nominal)
            elif hasattr(copy.env, "close"):
                copy.env.close()
