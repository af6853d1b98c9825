"""NIfTI-1 and NIfTI-2 volumes, through nibabel. No text from a header gets into a message."""

import gzip
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.images.channels import chosen, raw_of
from scope_flwr.data.images.raw import HOUNSFIELD, Raw, Unreadable
from scope_flwr.data.scans.choice import check_size
from scope_flwr.data.scans.volume import Volume, steps_of

_GZIP = b"\x1f\x8b"
_AIR, _BELOW_AIR = (-1100, -900), (-1400, -1200)  # in Hounsfield units
_OUTSIDE = (-3024, -2048, -2000)  # what CT scanners write beyond their round field of view
_SOME_AIR = 0.02  # of a CT slice


def is_nifti(start: bytes) -> bool:
    """Say by a file's first 352 bytes whether it is NIfTI. No other format here is gzipped."""
    return start[:2] == _GZIP or start[344:348] == b"n+1\0" or start[4:8] == b"n+2\0"


def open_nifti(file: IO[bytes], channels: str) -> Volume:
    """Read the header. The file must stay open until the slices have been read."""
    image = _image(file)
    columns, rows, slices, *more = (*image.shape, 1, 1)[: max(3, len(image.shape))]
    count = int(np.prod(more))
    check_size(slices * count, rows * columns, is_volume=True)
    if count > 1 and channels == AUTO:
        raise Unreadable(
            f"it holds {count} volumes, such as sequences or times. Choose among them, as in "
            "channels=1 or channels=1+2+3"
        )
    places = chosen(channels, count) if count > 1 else [0]
    data = image.dataobj.reshape((columns, rows, slices, count))

    def stored(place: int, volume: int) -> np.ndarray:
        try:
            values = np.asarray(data[:, :, place, volume]).T
        except (OSError, EOFError, ValueError):
            raise Unreadable("it is a NIfTI file that is cut short") from None
        if values.dtype.kind == "c":
            raise Unreadable("its values are not real numbers")
        return structured_to_unstructured(values)[..., :3] if values.dtype.names else values

    is_ct = _looks_like_ct(stored(slices // 2, places[0]))

    def read(wanted: Sequence[int]) -> Iterator[Raw]:
        # A gzipped file is slow to read backwards, so several volumes are read in long runs.
        run = 1 if len(places) == 1 else max(1, 2**24 // (rows * columns * len(places)))
        for start in range(0, len(wanted), run):
            runs = [[stored(n, volume) for n in wanted[start : start + run]] for volume in places]
            for same_slice in zip(*runs, strict=True):
                raw = raw_of(np.dstack(same_slice), AUTO if count > 1 else channels)
                yield replace(raw, kind=HOUNSFIELD) if is_ct else raw

    shape = (slices, rows, columns)
    if not (image.header["sform_code"] or image.header["qform_code"]):
        spacing = [*image.header.get_zooms(), 1][2::-1]
        return Volume(shape, steps_of(spacing), read, is_oriented=False, has_units=is_ct)
    # NIfTI's coordinates grow towards the right and the front.
    return Volume(shape, np.diag([-1, -1, 1]) @ image.affine[:3, 2::-1], read, has_units=is_ct)


def _looks_like_ct(values: np.ndarray) -> bool:
    """NIfTI names no modality, but only CT has a peak at −1000, which is air.

    A body may fill the field of view, and then the scanner's value for what lies outside it tells.
    A map of phases has values near −1000 too, but as many below that.
    """

    def share(low: float, high: float) -> float:
        return float(((low <= values) & (values <= high)).mean())

    empty = share(*_AIR) + float(np.isin(values, _OUTSIDE).mean())
    return empty > max(_SOME_AIR, 2 * share(*_BELOW_AIR))


def _image(file: IO[bytes]) -> Any:
    import nibabel

    logging.getLogger("nibabel.global").disabled = True  # It would quote a header's faults.
    try:
        is_packed = file.read(2) == _GZIP
        file.seek(0)
        stream: Any = gzip.GzipFile(fileobj=file) if is_packed else file
        kind = nibabel.Nifti2Image if stream.read(8)[4:] == b"n+2\0" else nibabel.Nifti1Image
        stream.seek(0)
        return kind.from_stream(stream)
    except Exception as error:  # nibabel's messages quote the header.
        raise Unreadable(f"it is not a whole NIfTI file ({type(error).__name__})") from None
