"""Write one volume or clip in each of the formats that scans come in."""

import av
import nibabel
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

SECRET = "Quixote"  # It is in every text of every header.
# The steps along an axial volume's slices, rows and columns, towards the left, back and head.
AXIAL = np.array([[0, 0, 1.0], [0, 1.5, 0], [2.0, 0, 0]])


def head(seed=0, shape=(20, 24, 28), scale=900):
    """Smooth values that no turn or mirror leaves the same."""
    z, y, x = np.meshgrid(*(np.linspace(0, 1, n) for n in shape), indexing="ij")
    noise = np.random.default_rng(seed).random(shape)
    return (scale * (z + 2 * y**2 + 3 * x**3 + noise) / 7).astype(np.int16)


def turned(values, steps, order, flips):
    """The same patient, stored along other axes."""
    values, steps = values.transpose(order), steps[:, order].copy()
    steps[:, list(flips)] *= -1
    return np.flip(values, flips), steps


def write_nifti(path, values, steps=AXIAL):
    path.parent.mkdir(parents=True, exist_ok=True)
    affine = np.eye(4)
    affine[:3, :3] = np.diag([-1, -1, 1]) @ steps[:, ::-1]
    image = nibabel.Nifti1Image(values.T, affine)
    image.header["descrip"] = SECRET
    nibabel.save(image, path)
    return path


def _item(**fields):
    item = Dataset()
    item.update(fields)
    return item


def _numbers(values):
    return [round(float(value), 6) for value in values]


def _directions(steps):
    lengths = np.linalg.norm(steps, axis=0)
    across, down = (steps / lengths).T[[2, 1]]
    return _numbers([*across, *down]), _numbers(lengths[1:])


def _save(path, values, kind, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = _item(SOPClassUID=kind, SOPInstanceUID=uid.generate_uid(), Modality="MR")
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    data.set_pixel_data(np.ascontiguousarray(values), "MONOCHROME2", 8 * values.itemsize)
    named = f"{SECRET}{path.parent.name}"
    data.update({"PatientName": named, "PatientID": named, "SeriesDescription": SECRET})
    data.StudyInstanceUID = uid.generate_uid(entropy_srcs=[named])
    data.update(fields)
    data.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, values, steps=AXIAL, prefix="", skip=(), start=0, **fields):
    """Neither the files' names nor their instance numbers follow the slices."""
    orientation, spacing = _directions(steps)
    fields = {"SeriesInstanceUID": uid.generate_uid(), "PixelSpacing": spacing} | fields
    for place, name in enumerate(np.random.default_rng(1).permutation(len(values)).tolist()):
        if place not in skip:
            fields |= {"ImagePositionPatient": _numbers(start + place * steps[:, 0])}
            fields |= {"ImageOrientationPatient": orientation, "InstanceNumber": name}
            _save(folder / f"{prefix}{name}.dcm", values[place], uid.MRImageStorage, **fields)
    return folder


def write_enhanced(path, values, steps=AXIAL):
    """The frames are shuffled, and each has an intercept of its own."""
    orientation, spacing = _directions(steps)
    order = np.random.default_rng(2).permutation(len(values))
    shared = _item(
        PlaneOrientationSequence=[_item(ImageOrientationPatient=orientation)],
        PixelMeasuresSequence=[_item(PixelSpacing=spacing)],
    )
    frames = [
        _item(
            PlanePositionSequence=[_item(ImagePositionPatient=_numbers(n * steps[:, 0]))],
            PixelValueTransformationSequence=[_item(RescaleSlope=1, RescaleIntercept=-n)],
        )
        for n in order.tolist()
    ]
    stored = (values[order] + order[:, None, None]).astype(np.int16)
    groups = {"SharedFunctionalGroupsSequence": [shared]}
    groups |= {"PerFrameFunctionalGroupsSequence": frames}
    return _save(path, stored, uid.EnhancedMRImageStorage, **groups)


def write_video(path, frames, codec="mpeg4", rate=25, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream(codec, rate, options)
        for number, frame in enumerate(frames):
            if not number:
                stream.height, stream.width = frame.shape[:2]
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())
    return path
