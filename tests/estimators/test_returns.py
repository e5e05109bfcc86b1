import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from keel.estimators.returns import discounted_sums, gae


@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(0, 1)), min_size=1, max_size=40))
def test_sums_match_the_recursion(steps):
    expected = [0.0]
    for term, discount in reversed(steps):
        expected.insert(0, term + discount * expected[0])
    terms, discounts = torch.tensor(steps, dtype=torch.float64).T
    assert discounted_sums(terms, discounts).tolist() == pytest.approx(expected[:-1], abs=1e-9)


@pytest.mark.parametrize(("terminated", "truncated", "last"), [(0, 1, 1 + 0.5 * 4), (1, 0, 1), (1, 1, 1)])
def test_termination_stops_the_bootstrap_and_either_flag_stops_the_sum(terminated, truncated, last):
    rewards, following = torch.tensor([1.0, 1, 1000]), torch.tensor([0.0, 4, 0])
    flags = torch.tensor([0.0, terminated, 0]), torch.tensor([0.0, truncated, 0])
    assert gae(rewards, torch.zeros(3), following, *flags, 0.5, 0.5).tolist() == [1 + 0.25 * last, last, 1000]
