"""Accuracy from per-class counts, which add up across clients."""

import numpy as np

NAMES = {
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "auroc": "AUROC",
    "average_precision": "average precision",
    "dice": "Dice",
    "miou": "mean IoU",
    "iou": "IoU",
    "accuracy": "accuracy",
    "calibration_error": "calibration error",
}


def titled(score: str) -> str:
    """Return a score's name as it begins a sentence or heads a column."""
    return NAMES[score][0].upper() + NAMES[score][1:]


def tally(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Return 2 × classes: the right answers for each class, and its images."""
    right = np.bincount(labels[labels == predicted], minlength=classes)
    return np.stack([right, np.bincount(labels, minlength=classes)])


def scores(counts: np.ndarray) -> dict[str, float]:
    """Accuracy, and the mean recall of the classes present. Empty if there are no images."""
    right, total = counts
    if not total.any():
        return {}
    present = total > 0
    return {
        "accuracy": float(right.sum() / total.sum()),
        "balanced_accuracy": float((right[present] / total[present]).mean()),
    }


def gap_error(first: float, second: float, images: float) -> float:
    """The standard error of the gap between two shares of that many images each.

    Each gets one more success and one more failure (Agresti and Caffo, 2000), so that a perfect
    score of a few images is not taken for certain.
    """
    shares = (np.array([first, second]) * images + 1) / (images + 2)
    return float(np.sqrt((shares * (1 - shares)).sum() / (images + 2)))
