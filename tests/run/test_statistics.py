import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from keel.run.statistics import interval, paired_gain


def bounds(result):
    return result["low"], result["high"]


@given(st.lists(st.sampled_from([0.0, 1.0]), min_size=1, max_size=200))
def test_pass_or_fail_scores_get_wilsons_interval(scores):
    expected = stats.binomtest(int(sum(scores)), len(scores)).proportion_ci(method="wilson")
    assert bounds(interval(scores)) == pytest.approx(tuple(expected), abs=1e-9)


def test_other_scores_get_students():
    scores = [0.5, 2.0, -1.0, 3.5]
    assert bounds(interval(scores)) == pytest.approx(tuple(stats.ttest_1samp(scores, 0).confidence_interval()))
    assert bounds(interval([3.0])) == (None, None)


def test_a_gain_is_paired_on_the_tasks_that_both_scored():
    gain = paired_gain([0.1, None, 0.5, 0.2], [0.3, 0.9, 0.6, 0.5])
    assert (gain["mean"], gain["n"]) == (pytest.approx(0.2), 3)
    assert bounds(gain) == pytest.approx(tuple(stats.ttest_rel([0.3, 0.6, 0.5], [0.1, 0.5, 0.2]).confidence_interval()))


def test_the_interval_of_a_pass_or_fail_gain_covers_the_truth_95_times_in_100():
    random, outcomes = np.random.default_rng(0), np.array([[1, 1], [0, 1], [1, 0], [0, 0]])
    trials = [outcomes[random.choice(4, 60, p=[0.6, 0.15, 0.05, 0.2])].T.tolist() for _ in range(2000)]
    covered = [low <= 0.1 <= high for low, high in (bounds(paired_gain(*trial)) for trial in trials)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)
