"""Changes to each row of a matrix."""

import numpy as np


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Scale each row to length 1. A row of zeros stays as it is."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def widened(rows: np.ndarray, columns: int) -> np.ndarray:
    """Add zeros to each row, until it has that many columns."""
    return np.pad(rows, ((0, 0), (0, columns - rows.shape[1])))
