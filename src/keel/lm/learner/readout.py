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

# In (token, vocabulary entry) pairs: the size of one product, and of one softmax, which should fit the CPU's cache.
CHUNK_LOGITS, CPU_BLOCK_LOGITS = 1 << 25, 1 << 19

# Calls a function, and keeps only its inputs for the backward pass.
_forgetting = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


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

    vocabulary, sorted_rows = network.model.config.get_text_config().vocab_size, rows[order]
    size = max(CHUNK_LOGITS // vocabulary, 1)
    block = max(CPU_BLOCK_LOGITS // vocabulary, 1) if network.device.type == "cpu" else size

    def pick(logits: Tensor, first: int) -> tuple[Tensor, Tensor]:
        chosen = order[slice(*np.searchsorted(sorted_rows, [first, first + len(logits)]))]
        table = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(1)
        entropy = -(table.exp() * table).sum(1) if "entropy" in needs else table.new_empty(0)
        return table[on_device(rows[chosen] - first), on_device(targets[chosen])], entropy

    def chunk(features: Tensor, first: int) -> list[tuple[Tensor, Tensor]]:
        blocks = enumerate(network.logits(features).split(block))
        return [_forgetting(pick, logits, first + number * block) for number, logits in blocks]

    run = partial(_forgetting, chunk) if recompute else chunk
    results = [result for number, piece in enumerate(features.split(size)) for result in run(piece, number * size)]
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
