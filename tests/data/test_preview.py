import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from scope_flwr.cli.main import app
from scope_flwr.errors import ScopeError
from tests.data.helpers import ITEMS, SIZE, encode, pixels, write


def preview(source, folder, *settings):
    """The pictures, by their paths in `folder`."""
    words = ["data", source, "--preview", folder, f"image_size={SIZE}", *settings]
    words += [f"cache_dir={folder.parent / 'cache'}"]
    CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    return {str(p.relative_to(folder)): np.array(Image.open(p)) for p in folder.rglob("*.png")}


def test_it_writes_the_models_pixels_and_overwrites_nothing(tree, tmp_path):
    found = preview(tree, tmp_path / "out")
    assert len(found) == len(ITEMS)
    for item in ITEMS:
        np.testing.assert_array_equal(found["{}/{}/{}.png".format(*item)], pixels(*item))
    for folder, cause in ((tmp_path / "out", "already in use"), (tree / "new", "inside the data")):
        with pytest.raises(ScopeError, match=cause):
            preview(tree, folder)


def test_names_from_a_table_stay_inside_the_folder(tmp_path):
    rows = ["path,label,domain"]
    for n, (name, label) in enumerate([("a/0", "../../up"), ("b/0", "../../up"), ("a/1", "x/y")]):
        write(tmp_path / f"set/{name}.png", encode(pixels(n)))
        rows.append(f"{name}.png,{label},..")
    found = preview(write(tmp_path / "set/labels.csv", "\n".join(rows)), tmp_path / "out")
    assert sorted(found) == ["_/_.._up/0-2.png", "_/_.._up/0.png", "_/x_y/1.png"]


def test_a_mask_is_laid_over_its_image(tmp_path):
    mask = np.zeros((SIZE, SIZE), np.uint8)
    mask[2:6, 3:7] = 1
    write(tmp_path / "set/images/0.png", encode(pixels(0)))
    write(tmp_path / "set/masks/0.png", encode(mask))
    found = preview(tmp_path / "set", tmp_path / "out", "task=segmentation")
    assert len(found) == 2
    for picture in found.values():
        np.testing.assert_array_equal((picture != pixels(0)).any(axis=2), mask)


def test_an_image_goes_under_each_of_its_findings(tmp_path):
    for n in range(3):
        write(tmp_path / f"set/{n}.png", encode(pixels(n)))
    table = write(tmp_path / "set/labels.csv", "path,mass,fluid\n0.png,1,1\n1.png,0,1\n2.png,0,0")
    found = preview(table, tmp_path / "out", "task=multilabel")
    wanted = ["fluid/0.png", "fluid/1.png", "mass/0.png", "no finding/2.png"]
    assert sorted(name.partition("/")[2] for name in found) == wanted
