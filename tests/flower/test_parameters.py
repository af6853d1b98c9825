"""Our quicker conversions must agree with Flower's, since either can be at the other end."""

import io

import numpy as np
import pytest
from flwr.common import Parameters, ndarray_to_bytes, ndarrays_to_parameters, parameters_to_ndarrays

from scope_flwr.flower.parameters import to_arrays, to_parameters

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)
ARRAYS = [
    *(TABLE.astype(kind) for kind in ("f2", "f4", ">f4", "f8", "i8", "u1", "?", "c8", "U4")),
    *(TABLE.T, TABLE[:, ::2], TABLE[:0], TABLE[:1].T, TABLE.ravel(), np.array(2.5), np.int64(3)),
]
WHOLE = ndarray_to_bytes(TABLE)


def pickled() -> bytes:
    np.save(file := io.BytesIO(), np.array([{}], object))
    return file.getvalue()


def test_the_bytes_are_flowers():
    assert to_parameters(ARRAYS) == ndarrays_to_parameters(ARRAYS)


def test_the_arrays_are_flowers_and_can_be_changed():
    parameters = ndarrays_to_parameters(ARRAYS)
    for ours, flowers in zip(
        to_arrays(parameters), parameters_to_ndarrays(parameters), strict=True
    ):
        np.testing.assert_array_equal(ours, flowers, strict=True)
        assert ours.flags.writeable
        assert ours.flags.f_contiguous == flowers.flags.f_contiguous


@pytest.mark.parametrize(
    "damaged",
    [
        b"not an array",
        WHOLE[:9],
        WHOLE[:40],
        WHOLE[:-1],
        WHOLE.replace(b"(3, 4)", b"(4, 4)"),
        WHOLE.replace(b"(3, 4), ", b"(-3, -4)"),
        pickled(),
    ],
    ids=["other", "no length", "half a header", "short", "longer shape", "negative", "pickled"],
)
def test_damaged_bytes_fail_as_in_flower(damaged):
    parameters = Parameters([damaged], "numpy.ndarray")
    with pytest.raises(ValueError, match=r"\w") as flowers:
        parameters_to_ndarrays(parameters)
    with pytest.raises(ValueError, match=r"\w") as ours:
        to_arrays(parameters)
    assert str(ours.value) == str(flowers.value)


def test_objects_are_never_written():
    with pytest.raises(ValueError, match="allow_pickle"):
        to_parameters([np.array([{}], object)])
