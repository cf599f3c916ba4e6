"""VideoGen-RewardBench's two accuracies, and the constants that an export keeps."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from recipes.video_reward.pairs import TIE, UNLABELLED

CONSTANTS = ("mean", "std", "tie_threshold")


def accuracies(gaps: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """From each pair's score of A less that of B. What has no labels to go by is left out.

    The threshold is the smallest that is best on these very pairs, so the accuracy with ties is optimistic.
    """
    gaps, labels = gaps[labels != UNLABELLED], labels[labels != UNLABELLED]
    if not len(gaps):
        return {}
    is_right, sizes = gaps * labels > 0, np.abs(gaps)
    thresholds = np.unique([0, *sizes[np.isfinite(sizes)]])
    ties_within, wins_within = (
        np.searchsorted(np.sort(sizes[one]), thresholds, "right") for one in (labels == TIE, is_right)
    )
    right = ties_within + is_right.sum() - wins_within
    scores = {"accuracy": is_right.sum() / (labels != TIE).sum()} if (labels != TIE).any() else {}
    scores |= {"accuracy_with_ties": right.max() / len(gaps), "tie_threshold": thresholds[right.argmax()]}
    return {name: float(value) for name, value in scores.items()}


def accuracy_scores(rewards: np.ndarray, labels: np.ndarray, dimensions: Sequence[str]) -> dict[str, float]:
    """From raw rewards (pairs, 2, dimensions) and labels (pairs, dimensions)."""
    scores: dict[str, float] = {}
    for number, dimension in enumerate(dimensions if len(rewards) else []):
        own = rewards[..., number].astype(float)
        found = accuracies(own[:, 0] - own[:, 1], labels[:, number]) | {"mean": own.mean(), "std": own.std()}
        scores |= {f"val_{name}/{dimension}": float(value) for name, value in found.items()}
    for name in ("val_accuracy", "val_accuracy_with_ties"):
        values = [value for key, value in scores.items() if key.startswith(f"{name}/")]
        scores |= {name: fmean(values)} if values else {}
    return scores


def calibration_of(scores: Mapping[str, float], dimensions: Sequence[str]) -> dict[str, dict[str, float]]:
    """By dimension, in raw rewards, from a validation's scores."""
    return {
        dimension: {name: scores[key] for name in CONSTANTS if (key := f"val_{name}/{dimension}") in scores}
        for dimension in dimensions
        if scores.get(f"val_std/{dimension}", 0) > 0
    }
