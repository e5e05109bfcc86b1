import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keel.lm.engine.prefix_cache import ROOT, PrefixCache


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), max_size=30))
def test_a_slot_that_is_called_known_holds_exactly_that_prefix(sequences):
    cache, content, running = PrefixCache(9), {}, []
    for tokens in sequences:
        while cache.held + cache.cost(tokens) > cache.capacity:
            cache.release(running.pop(0))
        expected, path = cache.held + cache.cost(tokens), [ROOT]
        for depth, token in enumerate(tokens):
            slot, new = cache.hold(path[-1], token)
            assert not (new and any(slot in other for other in running))
            if new:
                content[slot] = tokens[: depth + 1]
            assert content[slot] == tokens[: depth + 1]
            path.append(slot)
        running.append(np.array(path[1:]))
        assert cache.held == expected == len(set(np.concatenate(running)))
