"""Means with 95% intervals. The task is the unit: callers average a task's samples first."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, stdev, variance
from typing import Any, TypedDict

Z = NormalDist().inv_cdf(0.975)


class Interval(TypedDict):
    """The bounds are None where the data cannot give any."""

    mean: float
    low: float | None
    high: float | None
    n: int


def interval(scores: Sequence[float]) -> Interval:
    """Student's interval, or Wilson's for scores in [0, 1] that are all 0 or 1, or all alike.

    Wilson's holds for any score in [0, 1], since a pass-or-fail score has the largest variance for its mean.
    """
    n, mean, values = len(scores), fmean(scores), set(scores)
    bounded = min(values) >= 0 and max(values) <= 1
    if bounded and (values <= {0, 1} or len(values) == 1):
        centre = (mean + Z**2 / (2 * n)) / (1 + Z**2 / n)
        half = Z * math.sqrt(mean * (1 - mean) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
        return Interval(mean=mean, low=max(0.0, min(centre - half, mean)), high=min(1.0, max(centre + half, mean)), n=n)
    return student(scores)


def paired_gain(before: Sequence[float | None], after: Sequence[float | None], level: float = 0.95) -> Interval | None:
    """The mean of after - before, on the tasks that both scored.

    For pass-or-fail scores the interval is Agresti and Min's (2005), which adds half a pair to each of the four
    outcomes. Otherwise it is Student's.
    """
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if old is not None and new is not None]
    if not pairs:
        return None
    gains = [new - old for old, new in pairs]
    if not {score for pair in pairs for score in pair} <= {0, 1}:
        return student(gains, level)
    n, wins, losses = len(gains) + 2, gains.count(1) + 0.5, gains.count(-1) + 0.5
    z = NormalDist().inv_cdf((1 + level) / 2)
    centre, half = (wins - losses) / n, z * math.sqrt(wins + losses - (wins - losses) ** 2 / n) / n
    return Interval(mean=fmean(gains), low=max(-1.0, centre - half), high=min(1.0, centre + half), n=len(gains))


def student(values: Sequence[float], level: float = 0.95) -> Interval:
    n, mean = len(values), fmean(values)
    if n < 2:
        return Interval(mean=mean, low=None, high=None, n=n)
    return _around(mean, stdev(values) / math.sqrt(n), n - 1, level, n)


def difference_of_means(first: Sequence[float], second: Sequence[float], level: float = 0.95) -> Interval:
    """Welch's interval for mean(second) - mean(first), from at least two independent values of each."""
    errors = [variance(values) / len(values) for values in (first, second)]
    spread = errors[0] ** 2 / (len(first) - 1) + errors[1] ** 2 / (len(second) - 1)
    freedom = sum(errors) ** 2 / spread if spread else 1
    return _around(fmean(second) - fmean(first), math.sqrt(sum(errors)), freedom, level, len(first) + len(second))


def _around(mean: float, error: float, freedom: float, level: float, n: int) -> Interval:
    from scipy.special import stdtrit

    half = float(stdtrit(freedom, (1 + level) / 2)) * error
    return Interval(mean=mean, low=mean - half, high=mean + half, n=n)


def show(score: Mapping[str, Any], sign: str = "") -> str:
    """As `0.850 (95% interval 0.767 to 0.907, n=100)`."""
    bounds = "" if score["low"] is None else f"95% interval {score['low']:{sign}.3f} to {score['high']:{sign}.3f}, "
    return f"{score['mean']:{sign}.3f} ({bounds}n={score['n']})"
