"""Choose the images of a site whose labels would teach a model most.

A label teaches about the images that look like its own, and most where the model is in doubt. So
each next image is the one that best stands for the doubtful images that no chosen one stands for
yet. This is the greedy solution of the facility location problem.
"""

import heapq

import numpy as np

from scope_flwr.algorithms.rows import unit_rows

LEAST_DOUBT = 0.01  # so that a model that is always certain is still asked about varied images


def most_teaching(
    features: np.ndarray, probabilities: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Return the rows of up to `count` images, the most useful first.

    A larger `count` only adds rows at the end.

    Args:
        features: Images × width.
        probabilities: The model's answers for them, images × classes or findings.
        count: How many images to choose.
        seed: It decides only between images that are equally useful.
    """
    order = np.random.default_rng(seed).permutation(len(features))
    units = unit_rows(features[order] - features.mean(axis=0))
    doubt = (probabilities * (1 - probabilities)).sum(axis=1)[order] + LEAST_DOUBT
    similarity, covered = units @ units.T, np.zeros(len(units))

    def entry(row: int) -> tuple[float, int]:
        gain = doubt[row] * (np.maximum(similarity[row] - covered, 0) @ doubt)
        return -float(gain), row

    # A gain can only fall as images are chosen, so only the best one has to be worked out again.
    waiting = sorted(map(entry, range(len(units))))
    chosen: list[int] = []
    while waiting and len(chosen) < count:
        best = entry(heapq.heappop(waiting)[1])
        if waiting and waiting[0] < best:
            heapq.heappush(waiting, best)
        else:
            chosen.append(best[1])
            np.maximum(covered, similarity[best[1]], out=covered)
    return order[chosen]
