"""Estimates with stratified bootstrap intervals, as in rliable (Agarwal et al., 2021, arxiv.org/abs/2108.13264)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000


class Estimate(NamedTuple):
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def pooled_iqm(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)


def estimate(*tasks: np.ndarray) -> Estimate:
    """The interquartile mean. Each task's scores are [..., runs]."""
    return with_interval(pooled_iqm, tasks)


def improvement(first: list[np.ndarray], second: list[np.ndarray]) -> Estimate:
    """The chance that a run of the first scores higher than one of the second, on a random task. A tie counts half."""

    def chance(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        pairs = zip(samples[: len(first)], samples[len(first) :], strict=True)
        leads = [np.sign(ours[..., :, None] - theirs[..., None, :]).mean((-2, -1)) for ours, theirs in pairs]
        return (1 + np.mean(leads, 0)) / 2

    return with_interval(chance, (*first, *second))


def with_interval(statistic: Callable[..., np.ndarray], samples: tuple[np.ndarray, ...]) -> Estimate:
    """The 95% interval is NaN if a sample has only one run."""
    value = statistic(*samples)
    if min(scores.shape[-1] for scores in samples) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    # SciPy resamples each of several samples on its own, which is what stratifying means.
    result = stats.bootstrap(samples, statistic, n_resamples=RESAMPLES, batch=200, axis=-1, method="percentile", rng=0)
    return Estimate(value, *result.confidence_interval)
