"""Functions over NumPy arrays: no torch and no Flower."""

import numpy as np

Arrays = dict[str, np.ndarray]
