import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from keel.estimators.baselines import centred, leave_one_out, standardised

ALL = [centred, standardised, leave_one_out]
rewards = st.lists(st.integers(-50, 50).map(lambda n: n / 10), min_size=2, max_size=12)


def test_hand_worked_values():
    assert centred([1, 0, 0, 0]) == pytest.approx([0.75, -0.25, -0.25, -0.25])
    assert standardised([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert leave_one_out([1, 0, 0, 0]) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])


@pytest.mark.parametrize("baseline", ALL)
@pytest.mark.parametrize("tie", [[1], [0, 0], np.float32([0.35] * 8), [0.35] * 7, [0.1 + 0.2, 0.3]])
def test_a_tie_or_a_single_sample_gives_exact_zeros(baseline, tie):
    assert baseline(tie).tolist() == [0] * len(tie)


def test_a_near_tie_stays_bounded():
    assert standardised(np.float32([0.35] * 7 + [0])) == pytest.approx([8**-0.5] * 7 + [-7 * 8**-0.5], abs=1e-4)


@given(rewards)
def test_leaving_one_out_is_what_it_says(values):
    expected = [value - np.delete(values, index).mean() for index, value in enumerate(values)]
    assert leave_one_out(values) == pytest.approx(expected, abs=1e-9)


@given(rewards.filter(lambda values: len(set(values)) > 1))
def test_standardising_agrees_with_scipy(values):
    assert standardised(values) == pytest.approx(stats.zscore(values, ddof=1), abs=1e-3)
