import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from keel.run.statistics import difference_of_means, interval, paired_gain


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


def test_seeds_get_welchs_interval():
    first, second = [1.0, 2.0, 4.0], [3.0, 9.0, 5.0, 6.0]
    expected = stats.ttest_ind(second, first, equal_var=False).confidence_interval(0.975)
    assert bounds(difference_of_means(first, second, 0.975)) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("tasks", [30, 300])
@pytest.mark.parametrize("samples", [1, 8])
def test_equal_policies_are_rarely_called_different(tasks, samples):
    random, wrong = np.random.default_rng(0), 0
    for _ in range(2000):
        scores = random.binomial(samples, random.beta(1, 1, tasks), (2, tasks)) / samples
        low, high = bounds(paired_gain(*scores.tolist()))
        wrong += not low <= 0 <= high
    assert 0.02 < wrong / 2000 <= 0.06
