"""A batch's loss as a sum over its episodes, so that any split into micro-batches gives the same gradient."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from keel.errors import UserError
from keel.lm.records import Batch, Episode, Outputs
from keel.lm.slots import Objective


@dataclass(frozen=True)
class Term:
    """An objective part, built, with what it declares."""

    label: str
    function: Callable[[Any], Tensor]
    weight: float
    unit: str
    weighted: bool
    needs: frozenset[str]

    @classmethod
    def of(cls, part: Objective) -> Self:
        traits = part.trait("unit", "token"), part.trait("weighted", False), frozenset(part.needs)
        return cls(part.label, part.build(), part.weight, *traits)


@dataclass(frozen=True)
class Loss:
    """A weighted sum of terms. Episode and group terms are means. Token terms follow `reduction`:

    token_mean:    the sum over tokens / the batch's tokens
    episode_mean:  the mean over episodes of each one's mean over tokens
    episode_sum:   the mean over episodes of each one's sum over tokens
    constant:      episode_sum / `scale`, the token limit
    """

    terms: Sequence[Term]
    reduction: str = "token_mean"
    scale: int = 1

    @property
    def needs(self) -> set[str]:
        return {need for term in self.terms for need in term.needs}

    def units(self, batch: Batch) -> list[list[Episode]]:
        """The sets of episodes that a micro-batch keeps whole, without those for which every term is zero."""
        by_group = any(term.unit == "group" for term in self.terms)
        units = [group.episodes for group in batch.groups] if by_group else [[episode] for episode in batch.episodes]
        if all(term.weighted for term in self.terms):
            units = [unit for unit in units if any(e.advantages is not None and e.advantages.any() for e in unit)]
        return [unit for unit in units if unit]

    def shares(self, units: Sequence[Sequence[Outputs]], batch: Batch) -> Iterator[tuple[Term, Tensor]]:
        """What these units add to each term, before its weight. The denominators count the whole batch."""
        episodes, groups = len(batch.episodes), sum(1 for group in batch.groups if group.episodes)
        tokens = sum(episode.length for episode in batch.episodes)
        fixed = {"token_mean": tokens, "episode_sum": episodes, "constant": episodes * self.scale}.get(self.reduction)
        for term in self.terms:
            for unit in units:
                if term.unit == "group":
                    yield term, _checked(term, list(unit), ()) / groups
                    continue
                for outputs in unit:
                    if term.unit == "episode":
                        yield term, _checked(term, outputs, ()) / episodes
                    else:
                        length = len(outputs.logprobs)
                        yield term, _checked(term, outputs, (length,)).sum() / (fixed or episodes * length)


def _checked(term: Term, argument: Any, shape: tuple[int, ...]) -> Tensor:
    value = term.function(argument)
    if not isinstance(value, Tensor) or value.shape != shape:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise UserError(
            f"objective {term.label} has the unit '{term.unit}', so it should return a tensor of shape {shape}, "
            f"but it returned {got}. Declare another unit with @keel.part(unit=...)."
        )
    return value
