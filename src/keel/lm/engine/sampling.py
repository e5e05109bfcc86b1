"""Choosing tokens from logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256


def sample(logits: Tensor, rows: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a token from each of `logits[rows]`, and return the tokens with their log-probs.

    A draw inverts the cumulative distribution at one of `uniforms`, so it depends on its own seed and on no other
    row. The search goes first over blocks and then within one, which needs no running sum over the vocabulary.
    At temperature 0 it takes the likeliest token, and gives its log-prob at temperature 1.
    """
    greedy = temperatures == 0
    scaled = logits.index_select(0, rows).float()
    # In base 2, because torch's `exp2` is three times as fast as its `exp` on some processors.
    scaled.sub_(scaled.amax(1, keepdim=True)).div_(temperatures.masked_fill(greedy, 1)[:, None] * math.log(2))
    weights = scaled.exp2()
    if spare := -weights.shape[1] % BLOCK:
        weights = F.pad(weights, (0, spare))
    weights = weights.unflatten(1, (-1, BLOCK))
    sums, every = weights.sum(2), torch.arange(len(rows), device=rows.device)
    block, within = _invert(sums, uniforms)
    tokens = block * BLOCK + _invert(weights[every, block], within)[0]
    if greedy.any():
        tokens = torch.where(greedy, scaled.argmax(1), tokens)
    return tokens, scaled[every, tokens.clamp(max=scaled.shape[1] - 1)] * math.log(2) - sums.sum(1).log()


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The index at which each uniform falls, never one of zero weight, and how far into it."""
    ends = weights.cumsum(1)
    point = uniforms.clamp(0, 1 - 2**-23)[:, None] * ends[:, -1:]
    index = (ends <= point).sum(1, keepdim=True).clamp(max=weights.shape[1] - 1)
    return index[:, 0], (1 - (ends.gather(1, index) - point) / weights.gather(1, index))[:, 0]
