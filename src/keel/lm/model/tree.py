"""Prefix trees of token sequences, and their division into tiles of attention. No tensors here.

Every token of a tree has a slot, where its key and value lie. A sequence is a path of slots, and sequences that
begin alike share the beginning of their paths. Sampling and training both describe their work as spans of paths.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

MOST_QUERIES = 256
# Fetching a key costs about as much as scoring this many queries against it.
FETCH_COST = 12


def shared_length(first: Ints, second: Ints) -> int:
    """The length of the common prefix."""
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size


@dataclass(frozen=True)
class Span:
    """The tokens `path[start:]` are computed, each attending to the path up to itself."""

    path: Ints
    start: int


@dataclass(frozen=True)
class Packed:
    """Sequences with each shared prefix stored once, depth first. A token's slot is its index in `tokens`."""

    tokens: Ints
    spans: list[Span]
    paths: list[Ints]
    """Each sequence's slots, in the order that the sequences were given."""


def pack(sequences: Sequence[Sequence[int]]) -> Packed:
    previous = path = np.empty(0, np.int64)
    pieces, spans, paths, size = [], [], [path] * len(sequences), 0
    for index in sorted(range(len(sequences)), key=lambda index: list(sequences[index])):
        tokens = np.asarray(sequences[index], np.int64)
        shared = shared_length(previous, tokens)
        path = paths[index] = np.concatenate([path[:shared], np.arange(size, size + len(tokens) - shared)])
        if shared < len(tokens):
            pieces.append(tokens[shared:])
            spans.append(Span(path, shared))
        previous, size = tokens, size + len(tokens) - shared
    return Packed(np.concatenate(pieces), spans, paths)


@dataclass(frozen=True)
class Tile:
    """Consecutive queries, with each key that any of them sees listed once.

    The tile's spans are numbered. A query sees a key if its span is in the key's range and its position is not lower.
    """

    queries: Ints
    """[3, queries]: index among all the queries, position, span."""
    keys: Ints
    """[4, keys]: slot, position, first span, last span."""


def tiles(spans: Sequence[Span]) -> Iterator[Tile]:
    """Cut long spans, and join neighbours for as long as sharing their keys is cheaper than fetching them twice."""
    members: list[tuple[Span, int]] = []
    first = queries = keys = 0
    for whole in spans:
        for start in range(whole.start, len(whole.path), MOST_QUERIES):
            span = Span(whole.path[: start + MOST_QUERIES], start)
            size, new = len(span.path), len(span.path) - start
            shared = shared_length(members[-1][0].path, span.path) if members else 0
            joined = (keys + size - shared) * (FETCH_COST + queries + new)
            apart = keys * (FETCH_COST + queries) + size * (FETCH_COST + new)
            if members and (joined > apart or queries + new > MOST_QUERIES):
                yield _tile(members, first, queries, keys)
                members, first, queries, keys, shared = [], first + queries, 0, 0, 0
            members.append((span, shared))
            queries, keys = queries + new, keys + size - shared
    yield _tile(members, first, queries, keys)


def _tile(members: list[tuple[Span, int]], first: int, queries: int, keys: int) -> Tile:
    tile = Tile(np.empty((3, queries), np.int64), np.empty((4, keys), np.int64))
    tile.queries[0] = np.arange(first, first + queries)
    chain, query, key = np.empty(0, np.int64), 0, 0
    for number, (span, shared) in enumerate(members):
        positions = np.arange(len(span.path))
        own, fresh = slice(query, query + len(span.path) - span.start), slice(key, key + len(span.path) - shared)
        tile.queries[1, own], tile.queries[2, own] = positions[span.start :], number
        tile.keys[0, fresh], tile.keys[1, fresh], tile.keys[2, fresh] = span.path[shared:], positions[shared:], number
        chain = np.concatenate([chain[:shared], np.arange(fresh.start, fresh.stop)])
        tile.keys[3, chain] = number
        query, key = own.stop, fresh.stop
    return tile
