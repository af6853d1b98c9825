"""Small data sets, written the way users bring them."""

import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from scope_flwr.data.catalog import raise_errors
from scope_flwr.data.dataset import load_dataset
from scope_flwr.data.names import fold
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.sources import open_catalog
from scope_flwr.errors import ScopeError
from scope_flwr.seeding import derive_rng

DOMAINS = ("art", "real_world")
CLASSES = ("café", "dog", "train")  # the vehicle, not the split
ITEMS = [(domain, label, n) for domain in DOMAINS for label in CLASSES for n in range(3)]
SIZE = 8


def pixels(*key):
    return derive_rng(*key).integers(0, 256, (SIZE, SIZE, 3), dtype=np.uint8)


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write(path: Path, content: bytes | str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_tree(root, place="{0}/{1}/{2}.png", items=ITEMS):
    for item in items:
        name = place(*item) if callable(place) else place.format(*item)
        write(root / name, encode(pixels(*item)))
    return root


def write_shard(path, items=ITEMS, **extra):
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = CLASSES[::-1]  # the schema's order is not the catalog's
    columns = {
        "image": [{"bytes": encode(pixels(*item)), "path": f"p{item[2]}.png"} for item in items],
        "domain": [item[0] for item in items],
        "label": [names.index(item[1]) for item in items],
    }
    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = pa.table(columns | extra, metadata={"huggingface": json.dumps(features)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=4)
    return path


def assert_clean(source, cache, **options):
    """Check that `source` gives the domains, classes, counts and pixels of ITEMS."""
    catalog = open_catalog(str(source), cache, ReadingOptions(**options))
    assert [fold(name) for name in catalog.domains] == [fold(name) for name in DOMAINS]
    assert [fold(name) for name in catalog.classes] == [fold(name) for name in CLASSES]
    with load_dataset(catalog, SIZE, cache) as dataset:
        images = np.load(dataset.images_path, mmap_mode="r")
        found = [
            (fold(sample.domain), sample.label, images[row].tobytes())
            for sample, row in zip(dataset.catalog.samples, dataset.rows, strict=True)
        ]
    wanted = [(fold(d), CLASSES.index(c), pixels(d, c, n).tobytes()) for d, c, n in ITEMS]
    assert sorted(found) == sorted(wanted)
    return dataset.catalog


def messages(problems, kind):
    return " ".join(problem.message for problem in problems if problem.kind == kind)


def settled(source, cache, **stated):
    """The catalog, which must have no error."""
    catalog = open_catalog(str(source), cache, ReadingOptions(**stated))
    raise_errors(catalog.problems)
    return catalog


def refusal(source, cache, **stated):
    with pytest.raises(ScopeError) as error:
        settled(source, cache, **stated)
    return str(error.value)


def advised(text, key):
    """The first value that a message gives for a setting, as a shell would read it."""
    word = re.findall(rf"{key}=(?!NAME|'{{a}})('[^']*'|[^\s,]+)", text)[0]
    return {key: shlex.split(word.rstrip("."))[0]}


def write_dicom(path, values, patient="", bits=None, compression=None, **tags):
    from pydicom import Dataset, uid

    data = Dataset()
    data.SOPClassUID, data.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
    data.PatientID, data.PatientName = patient, "Secret^Name"
    kind = tags.pop("PhotometricInterpretation", "RGB" if values.ndim == 3 else "MONOCHROME2")
    data.set_pixel_data(values, kind, bits or 8 * values.itemsize)
    for key, value in tags.items():
        setattr(data, key, value)
    if compression:
        data.compress(getattr(uid, compression))
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return path
