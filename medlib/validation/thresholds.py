"""Where to cut one class's log odds against the rest. Each is chosen on validation."""

import numpy as np

from medlib import metrics


def against_the_rest(
    logits: np.ndarray, targets: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """The log odds of class k, and its `truth_of`."""
    return metrics.log_odds(logits, targets.ndim == 2)[:, k], truth_of(targets, k)


def truth_of(targets: np.ndarray, k: int) -> np.ndarray:
    """1 where class k is true, 0 where it is not, and -1 where that is uncertain."""
    return (targets[:, k] if targets.ndim == 2 else targets == k).astype(int)


def best_threshold(evidence: np.ndarray, positive: np.ndarray) -> float:
    """Youden's: midway between two values, and in a tie the nearest to even odds."""
    values = np.unique(evidence)
    cuts = np.append((values[1:] + values[:-1]) / 2, 0.0)
    cuts = cuts[np.argsort(abs(cuts))]
    missed, cleared = (
        np.sort(evidence[side]).searchsorted(cuts, "right") / side.sum()
        for side in (positive, ~positive)
    )
    return float(cuts[np.argmax((cleared - missed).round(12))])


def sensitive_threshold(evidence: np.ndarray, positive: np.ndarray, target: float) -> float:
    """A cut that meets the target here, and on average on new images too.

    A new positive is as likely to fall in any of the n + 1 gaps between these n, so the cut is
    under as many of those gaps as the target allows. It lies midway to the next lower image.
    """
    found = np.sort(evidence[positive])
    lowest_kept = found[max(int(round((len(found) + 1) * (1 - target), 9)), 1) - 1]
    lower = evidence[evidence < lowest_kept]
    return float((lowest_kept + (lower.max() if len(lower) else lowest_kept - 1)) / 2)
