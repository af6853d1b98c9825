"""Choose the images of a site whose labels would teach a model most."""

import numpy as np


def most_teaching(
    features: np.ndarray, probabilities: np.ndarray | None, count: int, seed: int
) -> np.ndarray:
    """Return the rows of up to `count` images, the most useful first.

    Args:
        features: Images × width.
        probabilities: The model's answers for them, images × classes.
        seed: It decides between images that are equally useful.
    """
    order = np.random.default_rng(seed).permutation(len(features))
    centred = features[order] - features.mean(axis=0)
    units = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)
    similarity, covered = units @ units.T, np.zeros(len(units), np.float32)
    chosen: list[int] = []
    for _ in range(min(count, len(units))):
        gains = np.maximum(similarity - covered, 0).sum(axis=1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = np.maximum(covered, similarity[chosen[-1]])
    return order[chosen]
