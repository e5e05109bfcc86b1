"""What the collector asks of a batch of environments, however they are stepped."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch


class Outcome(NamedTuple):
    """Views of an array with a row for each environment, which `step` and `reset` fill."""

    rows: Any
    observation: Any
    """To act on next. It starts a new episode if the last one ended."""
    next_observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    span: Any

    @classmethod
    def of(cls, rows: Any) -> "Outcome":
        size = (rows.shape[-1] - 4) // 2
        return cls(rows, rows[..., :size], rows[..., size:-4], *(rows[..., column] for column in range(-4, 0)))

    @staticmethod
    def width(observation_size: int) -> int:
        return 2 * observation_size + 4


class Batch(Protocol):
    count: int
    outcome: Outcome
    device: torch.device | None
    """Where its tensors are, or None if it works in numpy."""
    gaps: bool
    """Whether a step may only reset an environment."""

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        """Begin new episodes, from these seeds or else from the batch's own."""

    def step(self, commands: Any, live: Any = None) -> None:
        """It may leave alone the environments that are not `live`."""

    def configure(self, parameters: Mapping[str, float]) -> None: ...

    def state(self) -> Any: ...

    def resume(self, state: Any) -> list[bool]:
        """For each environment, whether its episode goes on. The others have begun a new one."""

    def close(self) -> None: ...
