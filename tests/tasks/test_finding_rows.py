"""Tables that give an image a row for each finding, box or rater."""

import numpy as np
import pytest

from scope_flwr.data.cache import Cache
from tests.data.helpers import encode, pixels, refusal, settled, write

TASK = {"task": "multilabel"}


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 1)


def write_table(folder, rows):
    for name in "abc":
        write(folder / f"set/{name}.png", encode(pixels(name)))
    return write(folder / "set/labels.csv", rows.replace(" / ", "\n")).parent


def findings_of(root, cache, **stated):
    catalog = settled(root, cache, **TASK, **stated)
    assert catalog.classes == ["Mass", "Nodule, small"]
    return [np.frombuffer(sample.present, np.int8).tolist() for sample in catalog.samples]


@pytest.mark.parametrize(
    "rows",
    [
        'image_id,class_name,x_min / a,Mass,1 / a,Mass,2 / b,"Nodule, small",3 / c,No finding, '
        "/ b,mass,4",
        'image,finding,rad_id / a,Mass,R1 / a,Mass,R2 / b,Mass,R1 / b,"Nodule, small",R1 '
        "/ c,Normal,R1 / c,Normal,R2",
        *(
            f'image,finding,{value} / a,Mass,1 / a,"Nodule, small",0 / b,Mass,1 '
            '/ b,"Nodule, small",1 / c,Mass,0 / c,"Nodule, small",0'
            for value in ("present", "label")
        ),
        'image,reader,Mass,"Nodule, small" / a,R1,1,0 / a,R2,1,0 / b,R1,1,1 / c,R1,0,0',
    ],
)
def test_an_images_rows_are_joined(tmp_path, cache, rows):
    assert findings_of(write_table(tmp_path, rows), cache) == [[1, 0], [1, 1], [0, 0]]


def test_raters_who_disagree_need_a_rule(tmp_path, cache):
    root = write_table(
        tmp_path,
        "image,class_name,rad_id / a,Mass,1 / a,No finding,2 / a,No finding,3 "
        '/ b,Mass,1 / b,Mass,2 / b,"Nodule, small",2 / b,"Nodule, small",3 '
        '/ c,Mass,1 / c,"Nodule, small",1',
    )
    assert "rows of 2 images disagree" in refusal(root, cache, **TASK)
    assert findings_of(root, cache, raters="any") == [[1, 0], [1, 1], [1, 1]]
    assert findings_of(root, cache, raters="majority") == [[0, 0], [1, 1], [1, 1]]
    assert findings_of(root, cache, raters="all") == [[0, 0], [0, 0], [1, 1]]
    assert "Give it one row" in refusal(root, cache, **TASK, label_checks=False)


def test_a_finding_without_a_row_is_a_blank_if_the_rows_have_values(tmp_path, cache):
    rows = 'image,finding,value / a,Mass,1 / a,"Nodule, small",0 / b,"Nodule, small",1 / c,Mass,0'
    root = write_table(tmp_path, rows)
    assert findings_of(root, cache) == [[1, 0], [-1, 1], [0, -1]]
    assert findings_of(root, cache, blank_means="absent") == [[1, 0], [0, 1], [0, 0]]


def test_ids_that_lost_their_leading_zeros_still_find_their_images(tmp_path, cache):
    for name in ("007", "010", "10"):
        write(tmp_path / f"set/images/{name}.png", encode(pixels(name)))
    root = write(tmp_path / "set/labels.csv", "image_id,label\n7,a\n10,b").parent
    names = [sample.path.rsplit("/")[-1] for sample in settled(root, cache).samples]
    assert names == ["007.png", "10.png"]
