"""VideoGen-RewardBench's two accuracies, and the calibration: the constants with which an export normalises scores."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from recipes.video_reward.pairs import TIE, UNLABELLED

CONSTANTS = ("mean", "std", "tie_threshold")


def accuracies(gaps: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """A gap is a pair's score of A minus its score of B. A metric that has no labels to go by is left out.

    The threshold is the smallest that is best on these very pairs, so the accuracy with ties is optimistic.
    """
    is_labelled = labels != UNLABELLED
    gaps, labels = gaps[is_labelled], labels[is_labelled]
    if not len(gaps):
        return {}
    has_winner = labels != TIE
    has_right_sign = gaps * labels > 0
    sizes = np.abs(gaps)

    # A gap within the threshold predicts a tie: that gains the true ties, and loses wins that had the right sign.
    thresholds = np.unique([0, *sizes[np.isfinite(sizes)]])
    ties_within = np.searchsorted(np.sort(sizes[labels == TIE]), thresholds, side="right")
    wins_within = np.searchsorted(np.sort(sizes[has_right_sign]), thresholds, side="right")
    right_by_threshold = ties_within + has_right_sign.sum() - wins_within

    scores = {}
    if has_winner.any():
        scores["accuracy"] = float(has_right_sign.sum() / has_winner.sum())
    scores["accuracy_with_ties"] = float(right_by_threshold.max() / len(gaps))
    scores["tie_threshold"] = float(thresholds[right_by_threshold.argmax()])
    return scores


def accuracy_scores(rewards: np.ndarray, labels: np.ndarray, dimensions: Sequence[str]) -> dict[str, float]:
    """The validation metrics, from raw rewards (pairs, 2, dimensions) and labels (pairs, dimensions)."""
    if not len(rewards):
        return {}
    scores: dict[str, float] = {}
    for number, dimension in enumerate(dimensions):
        pair_rewards = rewards[..., number].astype(float)  # (pairs, 2)
        metrics = accuracies(pair_rewards[:, 0] - pair_rewards[:, 1], labels[:, number])
        metrics |= {"mean": pair_rewards.mean(), "std": pair_rewards.std()}
        for name, value in metrics.items():
            scores[f"val_{name}/{dimension}"] = float(value)
    for name in ("val_accuracy", "val_accuracy_with_ties"):
        by_dimension = [value for key, value in scores.items() if key.startswith(f"{name}/")]
        if by_dimension:
            scores[name] = fmean(by_dimension)
    return scores


def calibration_of(scores: Mapping[str, float], dimensions: Sequence[str]) -> dict[str, dict[str, float]]:
    """Each dimension's constants, in raw rewards, from the validation metrics. Rewards that never vary get none."""
    calibration = {}
    for dimension in dimensions:
        if scores.get(f"val_std/{dimension}", 0) > 0:
            keys = {name: f"val_{name}/{dimension}" for name in CONSTANTS}
            calibration[dimension] = {name: scores[key] for name, key in keys.items() if key in scores}
    return calibration
