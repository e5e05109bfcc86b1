"""Means with 95% intervals. The task is the unit: callers average a task's samples first."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, stdev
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
    return _student(scores)


def paired_gain(before: Sequence[float | None], after: Sequence[float | None]) -> Interval | None:
    """The mean of after - before, on the tasks that both scored.

    For pass-or-fail scores the interval is Agresti and Min's (2005), which adds half a pair to each of the four
    outcomes. Otherwise it is Student's.
    """
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if old is not None and new is not None]
    if not pairs:
        return None
    gains = [new - old for old, new in pairs]
    if not {score for pair in pairs for score in pair} <= {0, 1}:
        return _student(gains)
    n, wins, losses = len(gains) + 2, gains.count(1) + 0.5, gains.count(-1) + 0.5
    centre, half = (wins - losses) / n, Z * math.sqrt(wins + losses - (wins - losses) ** 2 / n) / n
    return Interval(mean=fmean(gains), low=max(-1.0, centre - half), high=min(1.0, centre + half), n=len(gains))


def _student(values: Sequence[float]) -> Interval:
    from scipy.special import stdtrit

    n, mean = len(values), fmean(values)
    if n < 2:
        return Interval(mean=mean, low=None, high=None, n=n)
    half = float(stdtrit(n - 1, 0.975)) * stdev(values) / math.sqrt(n)
    return Interval(mean=mean, low=mean - half, high=mean + half, n=n)


def show(score: Mapping[str, Any], sign: str = "") -> str:
    """As `0.850 (95% interval 0.767 to 0.907, n=100)`."""
    bounds = "" if score["low"] is None else f"95% interval {score['low']:{sign}.3f} to {score['high']:{sign}.3f}, "
    return f"{score['mean']:{sign}.3f} ({bounds}n={score['n']})"
