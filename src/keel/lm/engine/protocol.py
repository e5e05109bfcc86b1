"""What any engine offers: tokens in, tokens out, under a versioned snapshot of the weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from keel.lm.records import Finish

if TYPE_CHECKING:
    from torch import Tensor

    from keel.lm.model.network import Network
    from keel.lm.tasks.chat import Chat


@dataclass(frozen=True)
class Request:
    context: list[int]
    max_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    seed: int = 0
    stop: tuple[str, ...] = ()


@dataclass
class Completion:
    """The sampled tokens, with the one that ended them. `finish` is None until then."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish: Finish | None = None


@dataclass(frozen=True)
class EngineSetup:
    network: Network
    """The learner's own. An engine that samples during updates must work from a copy."""
    chat: Chat
    cache_tokens: int
    overlapped: bool = False
    """Whether sampling goes on during updates."""


class Engine(Protocol):
    async def generate(self, request: Request) -> Completion: ...

    async def publish(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Sample from these trainable weights from the next token on. Called once before the first request."""

    async def aclose(self) -> None: ...
