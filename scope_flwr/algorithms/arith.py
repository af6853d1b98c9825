"""The outer step of Arith (Wang et al., 2025) and of Fish (Shi et al., 2022).

A chain starts at θ_1 = Θ, and stage i moves by g_i = θ_i − θ_{i+1}. The direction is Σ w_i g_i.
Both sums have a closed form, so a server need not keep each stage's model.
"""

import numpy as np


def arithmetic_direction(start: np.ndarray, mean_end: np.ndarray, stages: int) -> np.ndarray:
    """w_i = 2 (n + 1 − i) / (n (n + 1)), which heads for the mean of the stages' end points."""
    return 2 * (start - mean_end) / (stages + 1)


def uniform_direction(start: np.ndarray, last_end: np.ndarray, stages: int) -> np.ndarray:
    """w_i = 1 / n, which heads for the last end point."""
    return (start - last_end) / stages
