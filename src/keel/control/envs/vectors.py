"""A vector environment in any of Gymnasium's autoreset modes, whether it works in numpy or in torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from keel.control.envs.batch import Outcome
from keel.control.envs.copies import SEEDS
from keel.control.envs.journal import Journal, replay
from keel.control.envs.parameters import Parameter
from keel.control.transitions import Spaces
from keel.errors import UserError
from keel.run.seeds import derive


def autoreset_mode(env: Any) -> AutoresetMode:
    try:
        return AutoresetMode(env.metadata["autoreset_mode"])
    except (AttributeError, KeyError, ValueError):
        raise UserError(
            "env: a vector environment must say when it resets, since a wrong guess would train on steps that never "
            "happened. Set metadata['autoreset_mode'] to one of gymnasium.vector.AutoresetMode."
        ) from None


class Vector:
    """A `Batch`."""

    def __init__(self, env: Any, spaces: Spaces, device: torch.device | None, seed: int, owned: bool) -> None:
        self._env, self._spaces, self._seed, self._owned = env, spaces, seed, owned
        self.count, self.device, self._mode = int(env.num_envs), device, autoreset_mode(env)
        self.gaps = self._mode is AutoresetMode.NEXT_STEP
        rows = torch.zeros(self.count, Outcome.width(spaces.observations.size), device=device)
        self.outcome = Outcome.of(rows if device else rows.numpy())
        self._recorded = rows.numpy()[:, : spaces.observations.size] if rows.is_cpu else None
        self._ended = self.outcome.span > 0
        self._parameters: dict[str, Parameter] = {}
        self._values: dict[str, float] = {}
        self._resets, self._journal = 0, Journal(0, {}, None)

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        self._resets += seeds is None
        self._begin(derive(self._seed, self._resets) % SEEDS if seeds is None else seeds[0])

    def _begin(self, seed: int) -> Any:
        self._spaces.observations.flatten(self._env.reset(seed=seed)[0], self.outcome.observation)
        self._ended[:] = False
        self._journal = Journal(seed, self._values, self._recorded)
        return self._recorded

    def step(self, commands: Any, live: Any = None) -> None:
        out, layout = self.outcome, self._spaces.observations
        observation, reward, terminated, truncated, info = self._env.step(self._spaces.actions.unflatten(commands))
        layout.flatten(observation, out.observation)
        out.next_observation[:] = out.observation
        out.reward[:], out.terminated[:], out.truncated[:], out.span[:] = reward, terminated, truncated, 1
        if self.gaps and self._ended.any():
            out.reward[self._ended], out.terminated[self._ended] = 0, 0
            out.truncated[self._ended], out.span[self._ended] = 1, 0
        self._ended = (out.terminated + out.truncated) * out.span > 0
        if not self.gaps and self._ended.any():
            if self._mode is AutoresetMode.SAME_STEP:
                self._final_observations(info.get("final_obs"))
            else:
                layout.flatten(self._env.reset(options={"reset_mask": self._ended})[0], out.observation)
        if self._recorded is not None:
            self._journal.stepped(commands.numpy() if self.device else commands, self._recorded)

    def _final_observations(self, final: Any) -> None:
        out, layout = self.outcome, self._spaces.observations
        if final is None:
            if (out.truncated > out.terminated).any():
                raise UserError(
                    "env: an episode was truncated and reset in the same step, without info['final_obs']. "
                    "Its value cannot be estimated without that observation. Put it there, for the whole batch."
                )
        elif isinstance(final, np.ndarray) and final.dtype == object:
            for index in np.flatnonzero(self._ended):
                layout.flatten(final[index], out.next_observation[index])
        else:
            layout.flatten(final, out.next_observation)
            out.next_observation[~self._ended] = out.observation[~self._ended]

    def configure(self, parameters: Mapping[str, float]) -> None:
        if parameters and hasattr(getattr(self._env, "unwrapped", self._env), "env_fns"):
            raise UserError("`parameters` cannot reach inside this vector environment. Return a single one instead.")
        for name, value in parameters.items():
            if name not in self._parameters:
                self._parameters[name] = Parameter(self._env, name)
            self._parameters[name].set(value)
        self._values = dict(parameters)
        self._journal.changed(parameters)

    def state(self) -> dict[str, Any]:
        return {"resets": self._resets, "values": self._values, "journal": self._journal.state()}

    def resume(self, state: dict[str, Any]) -> list[bool]:
        def step(commands: np.ndarray) -> Any:
            commands = commands.reshape(self.count, -1)
            self.step(torch.from_numpy(commands) if self.device else commands)
            return self._recorded

        self._resets, journal = state["resets"], None if self._recorded is None else state["journal"]
        if not (continued := replay(journal, self.configure, self._begin, step)):
            self.configure(state["values"])
            self.reset()
        return [continued] * self.count

    def close(self) -> None:
        for parameter in self._parameters.values():
            parameter.set(parameter.nominal)
        if self._owned:
            self._env.close()
