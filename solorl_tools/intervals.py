"""The interquartile mean and its stratified bootstrap interval (Agarwal et al., 2021, arxiv.org/abs/2108.13264)."""

from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000


class Estimate(NamedTuple):
    iqm: np.ndarray
    low: np.ndarray
    high: np.ndarray


def pooled_iqm(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)


def estimate(*tasks: np.ndarray) -> Estimate:
    """Each task's scores are [..., runs]. The 95% interval is NaN if a task has only one run."""
    iqm = pooled_iqm(*tasks)
    if min(scores.shape[-1] for scores in tasks) < 2:
        return Estimate(iqm, iqm * np.nan, iqm * np.nan)
    # SciPy resamples each of several samples on its own, which is what stratifying means.
    result = stats.bootstrap(tasks, pooled_iqm, n_resamples=RESAMPLES, batch=200, axis=-1, method="percentile", rng=0)
    return Estimate(iqm, *result.confidence_interval)
