"""Restores an environment without pickling it, by doing again what was done since its seeded reset.

Each observation is compared with the one seen the first time. The replay stops at the first that differs, so a machine
or a simulator that does not repeat itself is not driven blindly.
"""

from collections.abc import Callable, Mapping
from typing import Any
from zlib import crc32

import numpy as np

MOST_STEPS, MOST_BYTES = 250_000, 32_000_000


class Journal:
    def __init__(self, seed: int, parameters: Mapping[str, float], observation: np.ndarray | None) -> None:
        """Without an observation it records nothing."""
        self._seed, self._whole = seed, observation is not None
        self._changes = [(0, dict(parameters))]
        self._commands, self._checks = bytearray(), [] if observation is None else [crc32(observation.tobytes())]

    def stepped(self, command: np.ndarray, observation: np.ndarray) -> None:
        if self._whole:
            self._commands += command.tobytes()
            self._checks.append(crc32(observation.tobytes()))
            self._whole = len(self._checks) < MOST_STEPS and len(self._commands) < MOST_BYTES

    def changed(self, parameters: Mapping[str, float]) -> None:
        if self._whole:
            self._changes.append((len(self._checks), dict(parameters)))

    def state(self) -> dict[str, Any] | None:
        commands, checks = np.frombuffer(bytes(self._commands), np.float32), np.array(self._checks)
        state = {"seed": self._seed, "changes": self._changes, "commands": commands.copy(), "checks": checks}
        return state if self._whole else None


def replay(
    state: Mapping[str, Any] | None,
    configure: Callable[[Mapping[str, float]], None],
    reset: Callable[[int], np.ndarray],
    step: Callable[[np.ndarray], np.ndarray],
) -> bool:
    """Whether the environment is back where the journal ends. `reset` and `step` return the observation."""
    if state is None:
        return False
    checks, changes = state["checks"].tolist(), dict(state["changes"])
    commands = np.split(state["commands"], len(checks) - 1) if len(checks) > 1 else []
    for index, check in enumerate([*checks, None]):
        if index in changes:
            configure(changes[index])
        if check is not None and check != crc32(
            (step(commands[index - 1]) if index else reset(state["seed"])).tobytes()
        ):
            return False
    return True
