"""Running the model for one step of generation: over the prefix tree, or with the model's own cache."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from keel.lm.engine.prefix_cache import ROOT, PrefixCache
from keel.lm.engine.protocol import Completion, Request
from keel.lm.model.attention import Plan
from keel.lm.model.network import Network
from keel.lm.model.probe import run_tree
from keel.lm.model.tree import Ints, Span


@dataclass(eq=False)
class Row:
    """A request in progress."""

    id: int
    request: Request
    random: random.Random
    completion: Completion = field(default_factory=Completion)

    @property
    def sequence(self) -> list[int]:
        return self.request.context + self.completion.tokens

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - len(self.completion.tokens)


class Decoder(Protocol):
    @property
    def held(self) -> int:
        """Tokens in the cache that running rows depend on."""

    def cost(self, row: Row) -> int:
        """How much admitting the row would add to `held`."""

    def admit(self, row: Row) -> None: ...

    def step(self, rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
        """Features for the running rows' next tokens, and each row's index into them."""

    def release(self, row: Row) -> None: ...


class Slots:
    """Each layer's keys and values by slot, as [slots, heads, size]. It grows with use, up to the cache's capacity."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []

    def begin(self, targets: Tensor, cache: PrefixCache) -> None:
        """Say where the coming forward pass writes."""
        self._targets, self._cache, self._next = targets, cache, 0

    def write(self, key: Tensor, value: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        return self._write(key), self._write(value)

    def _write(self, new: Tensor) -> Tensor:
        if self._next == len(self._tensors):
            self._tensors.append(new[:0])
        stored = self._tensors[self._next]
        if len(stored) < self._cache.size:
            grown = new.new_empty(min(2 * self._cache.size, self._cache.capacity), *new.shape[1:])
            grown[: len(stored)] = stored
            stored = self._tensors[self._next] = grown
        self._next += 1
        return stored.index_copy_(0, self._targets, new)


class TreeDecoder:
    """All rows in one pass. Rows that hold the same tokens so far, prompt or sampled, share their computation."""

    def __init__(self, network: Network, capacity: int) -> None:
        self._network, self._cache, self._slots = network, PrefixCache(capacity), Slots()
        self._paths: dict[Row, Ints] = {}
        self._due: dict[int, tuple[Span, list[int]]] = {}
        """Spans to compute, with their tokens, by their last slot."""

    @property
    def held(self) -> int:
        return self._cache.held

    def cost(self, row: Row) -> int:
        return self._cache.cost(row.sequence)

    def admit(self, row: Row) -> None:
        self._extend(row, np.empty(0, np.int64), row.sequence)

    def _extend(self, row: Row, path: Ints, tokens: list[int]) -> None:
        slots, slot, new = [], int(path[-1]) if len(path) else ROOT, 0
        for token in tokens:
            slot, is_new = self._cache.hold(slot, token)
            slots.append(slot)
            new += is_new
        path = self._paths[row] = np.concatenate([path, slots])
        # The cache holds keys and not features, so a last token that it has seen is computed once more.
        self._due.setdefault(slot, (Span(path, len(path) - max(new, 1)), tokens[-max(new, 1) :]))

    def step(self, rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
        for row in rows:
            if len(self._paths[row]) < len(row.request.context) + len(row.completion.tokens):
                self._extend(row, self._paths[row], row.completion.tokens[-1:])
        due, self._due = sorted(self._due.values(), key=lambda item: item[0].path.tobytes()), {}
        spans, device = [span for span, _ in due], self._network.device
        self._slots.begin(torch.from_numpy(np.concatenate([s.path[s.start :] for s in spans])).to(device), self._cache)
        tokens = torch.tensor([token for _, tokens in due for token in tokens])
        hidden = run_tree(self._network.model, tokens, Plan(spans, device, self._slots))
        ends = np.cumsum([len(tokens) for _, tokens in due]) - 1
        index = {span.path[-1]: number for number, span in enumerate(spans)}
        return hidden[torch.from_numpy(ends).to(device)], [index[self._paths[row][-1]] for row in rows]

    def release(self, row: Row) -> None:
        self._cache.release(self._paths.pop(row))


@dataclass
class Cohort:
    """Rows of one length, which share a cache without padding. `state` holds it under the model's own keyword."""

    rows: list[Row]
    state: dict[str, Any] = field(default_factory=dict)


class PlainDecoder:
    """A sequence per row, for models that mix tokens outside attention. Equal prompts are still read only once."""

    def __init__(self, network: Network, capacity: int) -> None:
        self._network = network
        self._cohorts: list[Cohort] = []
        self._new = defaultdict[int, list[Row]](list)
        self.held = 0

    def cost(self, row: Row) -> int:
        return len(row.sequence)

    def admit(self, row: Row) -> None:
        self._new[len(row.sequence)].append(row)
        self.held += len(row.sequence)

    def step(self, rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
        running, cohorts = set(rows), [*self._cohorts, *map(Cohort, self._new.values())]
        self._new.clear()
        self._cohorts = [cohort for cohort in cohorts if running.intersection(cohort.rows)]
        features = torch.cat([self._advance(cohort, running) for cohort in self._cohorts])
        index = {row: number for number, row in enumerate(row for cohort in self._cohorts for row in cohort.rows)}
        self.held = sum(len(row.sequence) + 1 for row in rows)
        return features, [index[row] for row in rows]

    def _advance(self, cohort: Cohort, running: set[Row]) -> Tensor:
        kept = [number for number, row in enumerate(cohort.rows) if row in running]
        if len(kept) < len(cohort.rows):
            self._select(cohort, kept)
            cohort.rows = [cohort.rows[number] for number in kept]
        if cohort.state:
            return self._run(cohort, [row.completion.tokens[-1:] for row in cohort.rows])
        distinct: dict[tuple[int, ...], int] = {}
        copies = [distinct.setdefault(tuple(row.sequence), len(distinct)) for row in cohort.rows]
        features = self._run(cohort, list(distinct))
        self._select(cohort, copies)
        return features[copies]

    def _run(self, cohort: Cohort, ids: Sequence[Sequence[int]]) -> Tensor:
        """A model that returns no `Cache` leaves the state empty, and reads its whole sequence at each step."""
        outputs = self._network(
            input_ids=torch.tensor(ids, device=self._network.device), use_cache=True, **cohort.state
        )
        cohort.state = {name: value for name, value in outputs.items() if isinstance(value, Cache)}
        features: Tensor = outputs[0][:, -1]
        return features

    def _select(self, cohort: Cohort, numbers: list[int]) -> None:
        for cache in cohort.state.values():
            cache.reorder_cache(torch.tensor(numbers, device=self._network.device))

    def release(self, row: Row) -> None:
        self.held -= len(row.sequence)
