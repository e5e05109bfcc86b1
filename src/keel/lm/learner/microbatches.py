"""Splitting a batch into forward passes by a budget of tokens."""

from collections.abc import Sequence

import numpy as np

from keel.lm.model.tree import shared_length
from keel.lm.records import Episode, Turn


def inputs(turn: Turn) -> list[int]:
    """What the model reads to predict a turn. Nothing is predicted from the last token."""
    return turn.context + turn.tokens[:-1]


def split(units: Sequence[Sequence[Episode]], budget: int, shared: bool) -> list[tuple[list[int], int]]:
    """Micro-batches of whole units, each as the units' indices and its size in tokens.

    Units are taken in the order of their tokens, so that those with a common prefix meet. With `shared` such a prefix
    counts once, and otherwise every sequence counts as long as the longest. A unit over the budget goes alone.
    """
    sequences = [sorted(inputs(turn) for episode in unit for turn in episode.turns) for unit in units]
    order = sorted(range(len(units)), key=lambda index: sequences[index] if shared else max(map(len, sequences[index])))
    arrays = [[np.asarray(tokens) for tokens in unit] for unit in sequences]

    def grown(size: int, before: list[np.ndarray], unit: list[np.ndarray]) -> int:
        if not shared:
            return (len(before) + len(unit)) * max(map(len, unit))
        previous = [before[-1] if before else unit[0][:0], *unit]
        return size + sum(
            len(tokens) - shared_length(last, tokens) for last, tokens in zip(previous, unit, strict=False)
        )

    batches: list[tuple[list[int], int]] = []
    held: list[np.ndarray] = []
    for index in order:
        if batches and (size := grown(batches[-1][1], held, arrays[index])) <= budget:
            batches[-1] = ([*batches[-1][0], index], size)
            held += arrays[index]
        else:
            batches.append(([index], grown(0, [], arrays[index])))
            held = list(arrays[index])
    return batches
