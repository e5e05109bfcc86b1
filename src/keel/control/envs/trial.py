"""Tries an environment with random actions, and names what is wrong with it."""

import inspect
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import numpy as np
import torch

from keel.control.envs.making import is_vector, layers_of
from keel.control.envs.vectors import autoreset_mode
from keel.control.settings import Environment
from keel.control.spaces import UNBOUNDED, Layout
from keel.control.transitions import Spaces
from keel.errors import UserError, describe

OLD_GYM = "That is the old Gym's interface. Gymnasium's migration guide shows the change."


def spaces_of(env: Any, settings: Environment) -> Spaces:
    names = {role: f"{'single_' * is_vector(env)}{role}_space" for role in ("observation", "action")}
    for name in names.values():
        if getattr(env, name, None) is None:
            raise UserError(f"env: {settings.label} has no {name}. Set it in __init__, from gymnasium.spaces.")
    for layer in layers_of(env) + layers_of(next(iter(getattr(layers_of(env)[-1], "envs", ())), None)):
        if hasattr(layer, "obs_rms") or hasattr(layer, "return_rms"):
            raise UserError(
                f"env: remove the wrapper {type(layer).__name__}. Its statistics would be missing from the saved "
                "policy, or would rescale the scores. keel normalises inside the policy and the learner."
            )
    observations, actions = (Layout.of(getattr(env, name), role) for role, name in names.items())
    if settings.action_bounds:
        actions = Layout.packed(actions.role, [_bounded(part, *settings.action_bounds) for part in actions.fields])
    return Spaces(observations, actions)


def _bounded(part: Any, least: float, most: float) -> Any:
    if part.kind != "real":
        return part
    low, high = np.maximum(part.bounds[0], least), np.minimum(part.bounds[1], most)
    if (low > high).any():
        raise UserError(f"env.action_bounds: {least:g} to {most:g} lies outside the environment's own bounds.")
    return replace(part, low=tuple(low.clip(-UNBOUNDED).tolist()), high=tuple(high.clip(max=UNBOUNDED).tolist()))


@dataclass
class Trial:
    """Raises at what would break a run, and keeps `doubts` about what may only harm it."""

    env: Any
    spaces: Spaces
    device: torch.device | None = None
    seconds: list[float] = field(default_factory=list)
    doubts: dict[str, str] = field(default_factory=dict)
    episodes: int = 0

    def __post_init__(self) -> None:
        self._batch = (int(self.env.num_envs),) if is_vector(self.env) else ()
        if self._batch:
            autoreset_mode(self.env)

    @property
    def step_seconds(self) -> float:
        return median(self.seconds)

    def play(self, steps: int, seconds: float = np.inf) -> list[np.ndarray]:
        """The observations and rewards, up to the end of the first episode of a vector environment."""
        random, seen, end = np.random.default_rng(0), [self._reset(0)], time.monotonic() + seconds
        for step in range(1, steps + 1):
            action, start = self._action(random), time.perf_counter()
            result = self.env.step(action)
            self.seconds.append(time.perf_counter() - start)
            if not isinstance(result, tuple) or len(result) != 5:
                old = OLD_GYM if isinstance(result, tuple) and len(result) == 4 else ""
                raise UserError(f"env: step() must return (observation, reward, terminated, truncated, info). {old}")
            seen.append(self._observation(result[0], f"at step {step}"))
            names = ("reward", "terminated", "truncated")
            reward, *flags = (self._scalars(value, name, step) for name, value in zip(names, result[1:], strict=False))
            seen[-1] = np.append(seen[-1], reward)
            if np.any(flags):
                self.episodes += 1
                if self._batch:
                    break
                seen.append(self._reset(self.episodes))
            if time.monotonic() > end:
                break
        return seen

    def examine(self, time_limit: int | None) -> None:
        """The longer trial of `keel check`."""
        seen = self.play(2000, seconds=3)
        if not (self.episodes or time_limit):
            self.doubts["end"] = f"No episode ended in {len(seen) - 1} steps. If none ever does, set env.time_limit."
        self.episodes = 0
        if not all(map(np.array_equal, seen, self.play(20, seconds=1))):
            self.doubts["seed"] = (
                "The same seed and actions gave different observations, so runs will not repeat and a resumed one "
                "starts new episodes. Call super().reset(seed=seed), and draw from self.np_random."
            )

    def _reset(self, seed: int) -> np.ndarray:
        try:
            inspect.signature(self.env.reset).bind(seed=seed)
        except TypeError:
            raise UserError(f"env: reset() must take `seed`, as in reset(self, *, seed=None). {OLD_GYM}") from None
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UserError(f"env: reset() must return (observation, info), where info is a dict. {OLD_GYM}")
        return self._observation(result[0], "after reset()")

    def _action(self, random: np.random.Generator) -> Any:
        columns = []
        for part in self.spaces.actions.fields:
            low, high = part.bounds
            if part.kind == "choice":
                columns.append(random.integers(low, high + 1, (*self._batch, part.size)))
            else:
                with np.errstate(invalid="ignore"):
                    centre, reach = np.nan_to_num([(low + high) / 2, (high - low) / 2], posinf=1, neginf=-1)
                columns.append((centre + reach * random.uniform(-1, 1, (*self._batch, part.size))).clip(low, high))
        flat = np.concatenate(columns, -1, dtype=np.float32, casting="unsafe")
        return self.spaces.actions.unflatten(torch.from_numpy(flat).to(self.device) if self.device else flat)

    def _observation(self, observation: Any, when: str) -> np.ndarray:
        layout = self.spaces.observations
        try:
            parts = layout.parts(observation)
        except (LookupError, TypeError) as error:
            raise UserError(f"env: {when}, the observation does not fit {layout}. {describe(error)}") from None
        if self._batch and isinstance(parts[0], torch.Tensor):
            self.device = parts[0].device
        flat = []
        for part, value in zip(layout.fields, parts, strict=True):
            array = _numbers(value, f"{when}, {layout.label(part)}")
            shape = (*self._batch, *part.shape)
            if array.shape != shape and (array.size != 1 or np.prod(shape) != 1):
                raise UserError(f"env: {when}, {layout.label(part)} has shape {array.shape}, and its space {shape}.")
            flat.append(array := array.reshape(-1, part.size))
            low, high = part.bounds
            outside = (array < low - 1e-6 * abs(low)) | (array > high + 1e-6 * abs(high))
            for trouble in (~np.isfinite(array), outside):
                if trouble.any():
                    name = layout.column_name(part.start + int(trouble.argmax()) % part.size)
                    fact = f"{when}, {name} is {array.flat[trouble.argmax()]:g}"
                    if trouble is not outside:
                        raise UserError(f"env: {fact}. Observations must be finite.")
                    if part.kind == "choice":
                        raise UserError(f"env: {fact}, which is not among its space's choices.")
                    self.doubts.setdefault(part.name, f"{fact[0].upper()}{fact[1:]}, which is outside its space.")
        return np.concatenate(flat, 1)

    def _scalars(self, value: Any, name: str, step: int) -> np.ndarray:
        array = _numbers(value, f"at step {step}, {name}")
        if array.shape != self._batch and (self._batch or array.size != 1):
            raise UserError(f"env: at step {step}, {name} has shape {array.shape}. It must be one value for each copy.")
        if not np.isfinite(array).all() or (name != "reward" and not np.isin(array, (0, 1)).all()):
            raise UserError(
                f"env: at step {step}, {name} is {value}. It must be {'finite' if name == 'reward' else 'a bool'}."
            )
        return array.ravel()


def _numbers(value: Any, what: str) -> np.ndarray:
    with suppress(TypeError, ValueError):
        array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
        if array.dtype.kind in "biuf":
            return array.astype(np.float64)
    raise UserError(f"env: {what} is {value!r}, which is not numeric.")
