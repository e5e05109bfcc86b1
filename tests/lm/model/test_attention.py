import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from keel.lm.model.attention import Plan, tree_attention
from keel.lm.model.tree import pack

forests = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=8)


def attend(tree, query, key, value, **scoring):
    return tree_attention(None, query, key, value, None, keel_plan=Plan(tree.spans, query.device), **scoring)[0][0]


@given(forests)
def test_a_tree_holds_each_distinct_prefix_once(sequences):
    tree = pack(sequences)
    assert len(tree.tokens) == len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})
    assert [tree.tokens[path].tolist() for path in tree.paths] == sequences


@given(forests, st.none() | st.integers(1, 6))
def test_each_path_gets_ordinary_causal_attention(sequences, window):
    tree = pack(sequences)
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, heads, len(tree.tokens), 4) for heads in (4, 2, 2))
    mixed = attend(tree, query, key, value, sliding_window=window)
    for path in tree.paths:
        back = torch.arange(len(path))[:, None] - torch.arange(len(path))
        mask = (back >= 0) & (back < (window or len(path)))
        expected = F.scaled_dot_product_attention(*(x[:, :, path] for x in (query, key, value)), mask, enable_gqa=True)
        torch.testing.assert_close(mixed[path], expected[0].transpose(0, 1))


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_memory_is_linear_in_the_packed_length():
    def footprint(length):
        inputs, kept = [torch.randn(1, 1, length, 4, requires_grad=True) for _ in range(3)], []
        with Largest() as largest:
            with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
                total = attend(pack([[1] * length]), *inputs, softcap=5.0).sum()
            total.backward()
        return largest.size, sum(kept)

    (largest, kept), (largest_of_double, kept_of_double) = footprint(4096), footprint(8192)
    assert largest_of_double <= 2 * largest < 4096**2 / 4
    assert kept_of_double == 2 * kept
