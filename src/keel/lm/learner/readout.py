"""Per-token outputs of a network for a list of episodes, from one pass over their prefix tree."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from keel.lm.learner.microbatches import inputs
from keel.lm.model.network import Network
from keel.lm.records import Episode

# Logits exist for at most this many (token, vocabulary entry) pairs at a time.
CHUNK_LOGITS = 1 << 24


@dataclass(frozen=True)
class Readout:
    """For one episode: tensors over its tokens. All but `logprobs` are computed only on demand."""

    logprobs: Tensor
    entropy: Tensor | None
    values: Tensor | None
    hidden: Tensor | None


def read(
    network: Network,
    episodes: Sequence[Episode],
    temperature: float,
    needs: Collection[str] = (),
    recompute: bool = False,
) -> list[Readout]:
    turns = [turn for episode in episodes for turn in episode.turns]
    with network.recomputing(recompute):
        features, paths = network.features([inputs(turn) for turn in turns])
    # One position can predict several tokens, where samples branch. Its logits are computed once.
    predicting = np.concatenate([path[len(turn.context) - 1 :] for turn, path in zip(turns, paths, strict=True)])
    positions, rows = np.unique(predicting, return_inverse=True)
    targets, order = np.concatenate([turn.tokens for turn in turns]), np.argsort(rows, kind="stable")
    on_device = partial(torch.as_tensor, device=network.device)
    features = features.index_select(0, on_device(positions))

    def chunk(features: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        logits = network.logits(features).float()
        table = (logits if temperature == 1 else logits / temperature).log_softmax(1)
        return table[rows, targets], -(table.exp() * table).sum(1) if "entropy" in needs else None

    size, results = max(CHUNK_LOGITS // network.model.config.get_text_config().vocab_size, 1), []
    for number, piece in enumerate(features.split(size)):
        chosen = order[rows[order] // size == number]
        arguments = (piece, on_device(rows[chosen] - number * size), on_device(targets[chosen]))
        results.append(checkpoint(chunk, *arguments, use_reentrant=False) if recompute else chunk(*arguments))
    at = on_device(rows)
    columns = (
        torch.cat([logprobs for logprobs, _ in results])[on_device(np.argsort(order))],
        torch.cat([entropy for _, entropy in results])[at] if "entropy" in needs else None,
        network.values(features)[at] if "values" in needs else None,
        features[at].float() if "hidden" in needs else None,
    )
    lengths = [episode.length for episode in episodes]
    pieces = [[None] * len(lengths) if column is None else column.split(lengths) for column in columns]
    return [Readout(*fields) for fields in zip(*pieces, strict=True)]
