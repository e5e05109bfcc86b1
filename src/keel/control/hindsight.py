"""Hindsight relabelling with the `future` strategy (Andrychowicz et al. 2017, arXiv 1707.01495)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keel.control.spaces import Layout
from keel.control.transitions import Spaces
from keel.errors import UserError, describe

# An episode that never ends is relabelled in pieces of this many steps.
LONGEST = 1000
# By how many the steps whose reward compute_reward gets wrong may outnumber those that it gets right.
MOST_DOUBT = 30


class Goals:
    """A goal environment's own rule for reward and termination, applied to flat goals."""

    def __init__(self, env: Any, observations: Layout) -> None:
        try:
            achieved, desired = observations.under("achieved_goal"), observations.under("desired_goal")
            self._reward = env.get_wrapper_attr("compute_reward")
        except (UserError, AttributeError):
            raise UserError(
                "`hindsight` needs a goal environment: a Dict observation with `achieved_goal` and `desired_goal`, "
                "and a method compute_reward(achieved_goal, desired_goal, info)."
            ) from None
        self.achieved, self.desired = (slice(f[0].start, f[-1].columns.stop) for f in (achieved, desired))
        self._layout = Layout.packed("goal", [replace(field, path=field.path[1:]) for field in achieved])
        self._ends = getattr(env.unwrapped, "compute_terminated", None)
        if self._layout.size != self.desired.stop - self.desired.start:
            raise UserError("`hindsight` needs `achieved_goal` and `desired_goal` to have the same shape.")
        try:
            self.judge(origin := np.zeros(self._layout.size, np.float32), origin, terminated=0)
        except Exception as error:
            raise UserError(
                "`hindsight` calls compute_reward with one goal (so reduce over axis=-1) and an empty `info`. "
                f"That failed: {describe(error)}"
            ) from None

    def judge(self, achieved: np.ndarray, desired: np.ndarray, terminated: float) -> tuple[float, float]:
        """The reward, and whether the episode ends, which stays as it was if the environment has no rule."""
        goals = self._layout.unflatten(achieved), self._layout.unflatten(desired)
        ends = self._ends(*goals, {}) if self._ends else terminated
        return np.asarray(self._reward(*goals, {})).item(), float(np.asarray(ends).item())


class Hindsight:
    """As an episode ends, it makes `copies` of each step, each with a goal that was reached then or later."""

    def __init__(self, goals: Goals, spaces: Spaces, copies: int, envs: int, generator: torch.Generator) -> None:
        self._goals, self._spaces, self._copies, self._generator = goals, spaces, copies, generator
        self._episodes: list[list[np.ndarray]] = [[] for _ in range(envs)]
        self._doubt = 0

    def __call__(self, rows: Tensor) -> list[Tensor]:
        latest, made = self._spaces.view(rows.cpu().numpy().copy()), []
        for env, episode in enumerate(self._episodes):
            if episode and (latest.first[env] or len(episode) == LONGEST):
                made.append(self._relabelled(np.stack(episode)))
                episode.clear()
            if latest.span[env]:
                self._audit(self._spaces.view(latest.rows[env]))
                episode.append(latest.rows[env])  # type: ignore[arg-type]
        return made

    def _audit(self, step: Any) -> None:
        """Relabelled rewards must be like real ones. A few may differ, by rounding or by a rare penalty."""
        seen, paid = step.next_observation, float(step.reward)
        computed = self._goals.judge(seen[self._goals.achieved], seen[self._goals.desired], 0)[0]
        if paid or computed:
            self._doubt = max(0, self._doubt + (-1 if math.isclose(paid, computed, rel_tol=0.01) else 1))
        if self._doubt > MOST_DOUBT:
            raise UserError(
                f"`hindsight` needs compute_reward to give the reward that a step pays, but it gives {computed:g} "
                f"where the step paid {paid:g}. Remove reward wrappers, and randomise nothing that it depends on."
            )

    def _relabelled(self, episode: np.ndarray) -> Tensor:
        steps, goals = np.arange(len(episode)).repeat(self._copies), self._goals
        chance = torch.rand(len(steps), generator=self._generator, device=self._generator.device).cpu().numpy()
        later = steps + (chance.astype(np.float64) * (len(episode) - steps)).astype(int)
        new: Any = self._spaces.view(episode[steps])
        reached: Any = self._spaces.view(episode).next_observation[later, goals.achieved]
        new.observation[:, goals.desired] = new.next_observation[:, goals.desired] = reached
        verdicts = map(goals.judge, new.next_observation[:, goals.achieved], reached, new.terminated)
        new.reward[:], new.terminated[:] = zip(*verdicts, strict=True)
        if not np.isfinite(new.reward).all():
            raise UserError("the environment's compute_reward returned a reward that is not finite.")
        return torch.from_numpy(new.rows)

    def state(self) -> list[Tensor]:
        return [torch.from_numpy(np.array(episode, np.float32)) for episode in self._episodes]

    def restore(self, state: list[Tensor]) -> None:
        self._episodes = [[*episode.numpy()] for episode in state]
