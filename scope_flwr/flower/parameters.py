"""Arrays as Flower's `Parameters`, with the same bytes as Flower's own functions give.

Those format or parse a header for every array, which takes most of their time when a message has
many small ones. A run has only a few different headers, so here each is worked out once.
"""

import functools
import io
import math
from collections.abc import Iterable

import numpy as np
from flwr.common import Parameters, bytes_to_ndarray, ndarray_to_bytes
from numpy.lib import format as npy

_MAGIC = npy.magic(1, 0)  # Two bytes with the length of the header's text follow it.
_NUMBERS = "biuf"  # Any other kind of array is left to Flower.


def to_parameters(arrays: Iterable[np.ndarray]) -> Parameters:
    """Return what Flower's `ndarrays_to_parameters` does."""
    return Parameters([_written(np.asanyarray(array)) for array in arrays], "numpy.ndarray")


def to_arrays(parameters: Parameters) -> list[np.ndarray]:
    """Return what Flower's `parameters_to_ndarrays` does. Damaged bytes fail as they do there."""
    return [_read(tensor) for tensor in parameters.tensors]


def _written(array: np.ndarray) -> bytes:
    if type(array) is np.ndarray and array.dtype.kind in _NUMBERS and array.flags.c_contiguous:
        return _header(array.dtype.str, array.shape) + array.data
    return ndarray_to_bytes(array)


def _read(tensor: bytes) -> np.ndarray:
    if tensor.startswith(_MAGIC):
        text = len(_MAGIC) + 2
        start = text + int.from_bytes(tensor[len(_MAGIC) : text], "little")
        shape, is_fortran, dtype = _described(tensor[len(_MAGIC) : start])
        is_whole = len(tensor) == start + math.prod(shape) * dtype.itemsize
        if is_whole and dtype.kind in _NUMBERS and not is_fortran:
            return np.frombuffer(tensor, dtype, offset=start).reshape(shape).copy()
    return bytes_to_ndarray(tensor)


@functools.lru_cache(maxsize=256)
def _header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


@functools.lru_cache(maxsize=256)
def _described(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    return npy.read_array_header_1_0(io.BytesIO(header))
