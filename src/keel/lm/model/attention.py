"""Attention over a prefix tree, registered with `transformers` so that stock models use it.

Work is done a stack of tiles at a time, and nothing of a tile is kept for the backward pass. So memory is linear in
the number of tokens, however long or branched the tree is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from keel.lm.model.tree import FETCH_COST, Ints, Span, Tile, tiles

NAME = "keel_tree"
# Limits in (query, key) pairs: the size of one stack, the masks kept from layer to layer, and the cost of a call.
STACK_PAIRS, KEPT_PAIRS, CALL_PAIRS = 1 << 19, 1 << 22, 1 << 13


class KeyStore(Protocol):
    def write(self, key: Tensor, value: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """Store the next layer's new keys and values, and return all of that layer's, by slot."""


@dataclass(frozen=True)
class Scoring:
    """What a layer does to its attention scores."""

    scale: float | None
    window: int | None
    cap: float | None


class Stack:
    """Tiles of about one size, padded to be computed in one call. A padding query repeats the tile's last."""

    def __init__(self, members: Sequence[Tile], device: torch.device) -> None:
        def padded(arrays: list[Ints]) -> tuple[Tensor, Ints]:
            sizes = np.array([array.shape[1] for array in arrays])
            index = np.minimum(np.arange(sizes.max()), sizes[:, None] - 1) + (sizes.cumsum() - sizes)[:, None]
            return torch.from_numpy(np.concatenate(arrays, 1).take(index, 1)).to(device), sizes

        self._queries, query_counts = padded([tile.queries for tile in members])
        self._keys, key_counts = padded([tile.keys for tile in members])
        self.count, self.width, self.depth = len(members), int(query_counts.max()), int(key_counts.max())
        self._real_keys = torch.from_numpy(np.arange(self.depth) < key_counts[:, None]).to(device)
        self.real = torch.from_numpy(np.flatnonzero(np.arange(self.width) < query_counts[:, None])).to(device)
        self.queries, self.slots = self._queries[0].flatten(), self._keys[0].flatten()
        self.targets = self.queries[self.real]
        self.masks: dict[tuple[int | None, int, torch.dtype], Tensor] | None = None

    def _mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """[tiles, 1, queries x repeats, keys]: 0 where a query sees a key, and minus infinity elsewhere."""
        if self.masks is not None and (window, repeats, dtype) in self.masks:
            return self.masks[window, repeats, dtype]
        _, position, span = self._queries[..., None]
        _, key_position, first, last = self._keys[:, :, None]
        sees = (key_position <= position) & (first <= span) & (span <= last) & self._real_keys[:, None]
        if window:
            sees &= key_position > position - window
        mask = (
            torch.full_like(sees, -torch.inf, dtype=dtype).masked_fill_(sees, 0).repeat_interleave(repeats, 1)[:, None]
        )
        if self.masks is not None:
            self.masks[window, repeats, dtype] = mask
        return mask

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return query.index_select(0, self.queries), key.index_select(0, self.slots), value.index_select(0, self.slots)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
        """From gathered [tokens, heads, size] to the same for the real queries.

        Query heads that share a key head are folded into the query dimension, so keys are never repeated.
        """
        heads, shared, dtype = query.shape[1], key.shape[1], query.dtype
        folded = (self.count, self.width, shared, heads // shared, -1)
        query = query.view(folded).transpose(1, 2).flatten(2, 3)
        key, value = (x.view(self.count, self.depth, shared, -1).transpose(1, 2) for x in (key, value))
        # On the CPU the fused kernel is as fast in fp32, where its result hardly depends on the tiling, so that sampler
        # and learner round alike. For the backward pass, plain products in bf16 are three times as fast.
        narrow = query.is_cpu and query.requires_grad and dtype != torch.float32
        if query.is_cpu and not narrow:
            query, key, value = query.float(), key.float(), value.float()
        mask = self._mask(scoring.window, heads // shared, query.dtype)
        if scoring.cap is None and sinks is None and not narrow:
            mixed = F.scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale)
        else:
            scores = query @ key.mT
            scores = (scores if narrow else scores.float()) * (scoring.scale or query.shape[-1] ** -0.5)
            scores = ((scores / scoring.cap).tanh() * scoring.cap if scoring.cap else scores) + mask
            if sinks is not None:
                column = sinks.view(shared, -1).repeat(1, self.width).expand(self.count, -1, -1)[..., None]
                scores = torch.cat([scores, column], -1)
            mixed = scores.softmax(-1)[..., : self.depth].to(value.dtype) @ value
        rows: Tensor = mixed.to(dtype).unflatten(2, (self.width, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        return rows if len(self.real) == len(rows) else rows.index_select(0, self.real)


def _stacks(every: list[Tile]) -> Iterator[list[Tile]]:
    """Group tiles for as long as the padding costs less than another call."""
    members: list[Tile] = []
    width = depth = 0
    for tile in sorted(every, key=lambda tile: (tile.queries.shape[1] // 16, tile.keys.shape[1])):
        queries, keys = tile.queries.shape[1] + FETCH_COST, tile.keys.shape[1]
        joined = (len(members) + 1) * max(width, queries) * max(depth, keys)
        if members and joined > min(STACK_PAIRS, len(members) * width * depth + queries * keys + CALL_PAIRS):
            yield members
            members, width, depth = [], 0, 0
        members.append(tile)
        width, depth = max(width, queries), max(depth, keys)
    yield members


class Plan:
    """One forward pass's attention, shared by all layers. Without a store, a token's slot is its index."""

    def __init__(self, spans: Sequence[Span], device: torch.device, store: KeyStore | None = None) -> None:
        self.store = store
        self.positions = torch.from_numpy(np.concatenate([np.arange(s.start, len(s.path)) for s in spans])).to(device)
        self.stacks = [Stack(members, device) for members in _stacks(list(tiles(spans)))]
        pairs = 0
        for stack in self.stacks:
            pairs += stack.count * stack.width * stack.depth
            stack.masks = {} if pairs <= KEPT_PAIRS else None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for stack in self.stacks:
            output.index_copy_(0, stack.targets, stack.attend(*stack.gather(query, key, value), sinks, scoring))
        return output


class _Recomputed(torch.autograd.Function):
    """`Plan.attend`, with each stack computed again in the backward pass instead of being kept."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring, plan: Plan
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.scoring, ctx.plan = scoring, plan
        return plan.attend(query, key, value, sinks, scoring)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, sinks = ctx.saved_tensors
        sums = [torch.zeros(x.shape, dtype=torch.float32, device=x.device) for x in inputs]
        sinks = None if sinks is None else sinks.detach().requires_grad_()
        for stack in ctx.plan.stacks:
            gathered = [x.requires_grad_() for x in stack.gather(*inputs)]
            with torch.enable_grad():
                stack.attend(*gathered, sinks, ctx.scoring).backward(upstream.index_select(0, stack.targets))
            for total, index, x in zip(sums, (stack.queries, stack.slots, stack.slots), gathered, strict=True):
                total.index_add_(0, index, x.grad.float())
        return *sums, None if sinks is None else sinks.grad, None, None


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    keel_plan: Plan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, size] to [1, tokens, heads, size], as `transformers` expects."""
    if attention_mask is not None:
        raise NotImplementedError("the model builds an attention mask of its own")
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if keel_plan.store:
        key, value = keel_plan.store.write(key, value, sliding_window)
    arguments = (
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        s_aux,
        Scoring(scaling, sliding_window, softcap),
    )
    if torch.is_grad_enabled():
        return _Recomputed.apply(*arguments, keel_plan)[None], None  # type: ignore[no-untyped-call]
    return keel_plan.attend(*arguments)[None], None


AttentionInterface.register(NAME, tree_attention)
