"""Means with confidence intervals, from scores grouped by document."""

from typing import Any

import numpy as np

Scores = dict[str, list[list[float]]]  # metric -> document -> one value for each question or token

RESAMPLES = 2000


def summarize(conditions: dict[str, Scores]) -> dict[str, dict[str, Any]]:
    """Each metric's mean and 95% interval, and F1 as a share of the full text's.

    The bootstrap draws whole documents, since questions about one document succeed and fail together. It draws the
    same documents for every condition, so the share's interval is paired.
    """
    draws = {
        name: {metric: _means(values) for metric, values in scores.items() if any(values)}
        for name, scores in conditions.items()
    }
    full = draws.get("full_text", {}).get("f1")
    if full is not None and full[0] > 0:
        for means in draws.values():
            means["share_of_full_text"] = 100 * means["f1"] / np.where(full > 0, full, np.nan)
    return {name: {metric: _interval(values) for metric, values in means.items()} for name, means in draws.items()}


def _means(documents: list[list[float]]) -> np.ndarray:
    """The mean itself, then that of each resample."""
    sums, counts = np.array([(sum(values), len(values)) for values in documents if values]).T
    rng = np.random.default_rng(0)
    picks = [np.arange(len(sums)), *(rng.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))]
    return np.array([sums[pick].sum() / counts[pick].sum() for pick in picks])


def _interval(means: np.ndarray) -> dict[str, float]:
    low, high = np.nanpercentile(means[1:], [2.5, 97.5])
    return {"mean": round(float(means[0]), 3), "low": round(float(low), 3), "high": round(float(high), 3)}
