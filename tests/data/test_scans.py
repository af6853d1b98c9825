"""Scans give the same views whatever their format, and what is unclear is refused by name."""

import gzip
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from typer.testing import CliRunner

from scope_flwr.data.cache import Cache
from scope_flwr.data.dataset import load_dataset
from scope_flwr.data.images.decode import attempt
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.scans.views import decode_views, read_samples
from scope_flwr.data.sources import list_images, open_catalog
from scope_flwr.errors import ScopeError
from tests.data.scan_files import (
    AXIAL,
    SECRET,
    head,
    turned,
    write_enhanced,
    write_nifti,
    write_series,
    write_video,
)

SIZE, RULE, STATED = 32, Intensity(views=6), ReadingOptions(views=6)


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 1)


def views_of(path, rule=RULE):
    (pixels,) = read_samples(list_images([path], [], STATED).samples, SIZE, rule)
    assert isinstance(pixels, np.ndarray), pixels
    return pixels


def refusal(path, rule=RULE):
    error = attempt(path.name, lambda: decode_views(path, SIZE, rule))
    assert isinstance(error, ScopeError)
    assert SECRET not in str(error)
    return str(error)


def messages(catalog):
    return " ".join(problem.message for problem in catalog.problems)


def greys(levels, side=16):
    return [np.full((side, side, 3), level, np.uint8) for level in levels]


@pytest.mark.parametrize(
    ("order", "flips"), [((0, 1, 2), ()), ((2, 0, 1), (1,)), ((1, 2, 0), (0, 1, 2))]
)
def test_a_volume_gives_the_same_views_in_every_format_and_orientation(tmp_path, order, flips):
    expected = views_of(write_nifti(tmp_path / "plain.nii", head()))
    stored = turned(head(), AXIAL, order, flips)
    assert len({view.tobytes() for view in expected}) == 6
    assert np.array_equal(views_of(write_nifti(tmp_path / "a.nii.gz", *stored)), expected)
    assert np.array_equal(views_of(write_series(tmp_path / "series", *stored)), expected)
    assert np.array_equal(views_of(write_enhanced(tmp_path / "one.dcm", *stored)), expected)


def test_views_lie_as_radiologists_expect_and_keep_their_proportions(tmp_path):
    # NIfTI's axes go to the right, front and head.
    values = (100 + 10 * (np.indices((16,) * 3) >= 8).T @ [1, 2, 4]).T.astype(np.uint8)
    nibabel.save(nibabel.Nifti1Image(values, np.diag([1, 1, 0.5, 1])), tmp_path / "a.nii")
    pixels, names, _ = decode_views(tmp_path / "a.nii", SIZE, Intensity(views=3))
    axial, coronal, sagittal = pixels[..., 0]
    assert names == ("axial 9 of 16", "coronal 9 of 16", "sagittal 9 of 16")
    # The patient's right adds 10 and is on the left. The front adds 20, and the top 40.
    assert axial[4::24, 4::24].tolist() == [[130, 120], [110, 100]]
    assert coronal[10:22:11, 4::24].tolist() == [[150, 140], [110, 100]]
    assert sagittal[10:22:11, 4::24].tolist() == [[160, 140], [120, 100]]
    assert not coronal[:8].any()  # It is half as high as it is wide.
    assert not coronal[24:].any()


def test_mr_is_scaled_by_itself_and_ct_by_the_stored_rule(tmp_path):
    dim, bright = (write_nifti(tmp_path / f"{n}.nii", head() * n) for n in (1, 8))
    assert np.array_equal(views_of(dim), views_of(bright))
    assert views_of(dim).max() == 255
    stated = Intensity(stated=(0, 7200), views=6)
    assert views_of(dim, stated).max() < 40

    ct = np.full((20, 24, 28), -1000, np.int16)
    ct[:, 4:-4, 4:-4] = 40
    rule = Intensity({"hounsfield": (-160, 240)}, views=6)
    as_nifti = views_of(write_nifti(tmp_path / "ct.nii", ct), rule)
    series = write_series(tmp_path / "ct", ct + 1024, Modality="CT", RescaleIntercept=-1024)
    assert as_nifti[0, 16, 16, 0] == 128
    assert np.array_equal(views_of(series, rule), as_nifti)
    assert "trained on none" in refusal(tmp_path / "ct.nii")


def test_nifti_counts_as_ct_by_its_air_or_by_what_fills_its_corners(tmp_path):
    filling = np.full((20, 24, 28), 40, np.int16)
    filling[:, :4, :4] = -3024
    rule = Intensity({"hounsfield": (-160, 240)}, views=6)
    assert views_of(write_nifti(tmp_path / "ct.nii", filling), rule)[0, 16, 16, 0] == 128
    phases = np.random.default_rng(0).integers(-3141, 3142, filling.shape, np.int16)
    path = write_nifti(tmp_path / "phases.nii", phases)
    assert np.array_equal(views_of(path, rule), views_of(path))


def test_slices_tilted_to_each_disc_of_a_spine_are_one_scan_from_the_head_down(tmp_path):
    fields = {"SeriesInstanceUID": "1.2", "SeriesDescription": "Skeletal survey"}
    for disc, angle in enumerate(np.radians([30, 10, -10])):
        turn = [[1, 0, 0], [0, np.cos(angle), -np.sin(angle)], [0, np.sin(angle), np.cos(angle)]]
        values = head(shape=(3, 24, 28), scale=9) + 100 * np.arange(3)[:, None, None] + 300 * disc
        start = np.array([0, 0, 40 * disc])
        write_series(tmp_path, np.int16(values), turn @ AXIAL, f"{disc}-", start=start, **fields)
    catalog = list_images([tmp_path], [], STATED)
    assert [len(sample.parts) for sample in catalog.samples] == [9]
    assert "gaps" not in messages(catalog)
    assert (np.diff(views_of(tmp_path, Intensity(views=9)).mean(axis=(1, 2, 3))) < -20).all()


def test_a_stated_scan_stays_whole_if_each_file_has_a_series_id_of_its_own(tmp_path, cache):
    expected = views_of(folder := write_series(tmp_path / "data/ill/anna", head()))
    for number, path in enumerate(sorted(folder.iterdir())):
        data = pydicom.dcmread(path)
        data.SeriesInstanceUID = f"1.2.{number}"
        data.save_as(path)
    catalog = open_catalog(str(tmp_path / "data"), cache, ReadingOptions(layout="class/scan"))
    (pixels,) = read_samples(catalog.samples, SIZE, RULE)
    assert np.array_equal(pixels, expected)


def test_a_folder_of_dicom_files_is_sorted_into_its_series(tmp_path, cache):
    folder = tmp_path / "data" / "ill" / "anna"
    write_series(folder, head(1), prefix="a")
    write_series(folder, head(2), prefix="b", skip=[7])
    write_series(folder, head()[:2], prefix="scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    for name, order in (("x", (0, 1, 2)), ("y", (1, 0, 2))):  # a localiser that does not say so
        values, steps = turned(head(), AXIAL, order, ())
        write_series(folder, values[:3], steps, name, SeriesInstanceUID="1.2.3")
    for echo in (1, 2):
        fields = {"SeriesInstanceUID": "1.2.4", "EchoNumbers": echo}
        write_series(tmp_path / "data" / "well" / "ben", head(echo), prefix=f"e{echo}-", **fields)

    catalog = open_catalog(str(tmp_path / "data"), cache, ReadingOptions(layout="class/*"))
    assert [len(sample.parts) for sample in catalog.samples] == [20, 19, 20, 20]
    assert len({sample.name for sample in catalog.samples}) == 4
    assert len({sample.group for sample in catalog.samples}) == 2
    assert "8 DICOM files are localisers" in messages(catalog)
    assert "gaps for 1 more slices than its 19" in messages(catalog)
    assert SECRET not in repr(catalog)
    first, with_gap, *echoes = read_samples(catalog.samples, SIZE, RULE)
    assert np.array_equal(first, echoes[0])
    assert np.abs(with_gap.astype(int) - echoes[1]).mean() < 1


def test_slices_stay_single_images_if_they_have_their_own_labels_or_are_asked_for(tmp_path, cache):
    def count(**options):
        return len(open_catalog(str(tmp_path / "data"), cache, ReadingOptions(**options)).samples)

    ill = write_series(tmp_path / "data" / "ill", head())
    assert (count(), count(views=0), count(pixel_rule=2)) == (1, 20, 20)
    ill.with_name("well").mkdir()
    for path in sorted(ill.iterdir())[:9]:
        path.rename(ill.with_name("well") / path.name)
    assert count() == 20


def test_an_uploaded_zip_holds_one_series(tmp_path):
    def zipped():
        return Path(shutil.make_archive(tmp_path / "upload", "zip", folder)).read_bytes()

    expected = views_of(folder := write_series(tmp_path / "s", head()))
    assert np.array_equal(decode_views(zipped(), SIZE, RULE).pixels, expected)
    write_series(folder, head(1), prefix="other")
    assert "holds 2 DICOM series" in str(attempt("It", lambda: decode_views(zipped(), SIZE, RULE)))


def test_slices_at_one_place_are_refused(tmp_path):
    for name in "ab":
        write_series(tmp_path / "s", head(), prefix=name, SeriesInstanceUID="1.2")
    (error,) = read_samples(list_images([tmp_path / "s"], [], STATED).samples, SIZE, RULE)
    assert "40 slices lie at only 20 places" in str(error)


@pytest.mark.parametrize(
    "name", ["a.mp4", "a.avi", "a.mkv", "a.gif", "a.png", "a.tif", "channels.tif", "tiles"]
)
def test_a_clip_or_a_stack_gives_frames_at_even_steps(tmp_path, name):
    frames, path = greys(range(10, 220, 10)), tmp_path / name
    pictures = list(map(Image.fromarray, frames))
    if name == "tiles":
        path.mkdir()
        for number, picture in enumerate(pictures):
            picture.save(path / f"tile{number}.png")
        (sample,) = list_images([path], [], ReadingOptions(layout="scan")).samples
    elif name == "channels.tif":
        by_channel = np.moveaxis(np.stack(frames), 3, 0)
        tifffile.imwrite(path, by_channel, ome=True, metadata={"axes": "CZYX"})
    elif name[2:] in ("gif", "png", "tif"):
        pictures[0].save(path, save_all=True, append_images=pictures[1:])
    else:
        write_video(path, frames)
    views = decode_views(sample.parts if name == "tiles" else path.read_bytes(), SIZE, RULE)
    assert np.allclose(views.pixels.mean(axis=(1, 2, 3)), [40, 70, 100, 130, 160, 190], atol=3)
    assert views.names[0] in ("frame 4 of 21", "slice 4 of 21", "tile3.png")


def test_a_long_video_is_sought_to_the_very_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", greys(n % 23 * 10 for n in range(1400)), "libx264")
    expected = [n % 23 * 10 for n in range(200, 1400, 200)]
    assert np.allclose(views_of(path).mean(axis=(1, 2, 3)), expected, atol=4)


def test_medmnist_volumes_are_scans(tmp_path, cache):
    volumes = np.stack([head(n, (16, 16, 16), 255) for n in range(4)]).astype(np.uint8)
    np.savez(tmp_path / "organ3d.npz", train_images=volumes, train_labels=[[0], [1], [0], [1]])
    with load_dataset(open_catalog(str(tmp_path / "organ3d.npz"), cache), 16, cache) as dataset:
        pixels = np.load(dataset.images_path)
    assert (pixels.shape, dataset.views) == ((4, 18, 16, 16, 3), 18)
    assert np.array_equal(pixels[2, 0, ..., 0], volumes[2, 2])
    assert np.array_equal(pixels[2, 12, ..., 0], volumes[2, :, :, 2])


@pytest.fixture
def slices(tmp_path):
    rows = ["path,label,case"]
    for number, label in enumerate(["ill", "well", "ill", "well"]):
        (folder := tmp_path / "data" / label / f"k{number}").mkdir(parents=True)
        for place, values in enumerate(head(number, (3, 16, 16), 255)):
            Image.fromarray(values.astype(np.uint8)).save(folder / f"{place}.png")
            rows.append(f"data/{label}/k{number}/{place}.png,{label},k{number}")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    return tmp_path / "data"


def test_single_images_make_scans_only_if_the_user_says_which(slices, cache):
    write_nifti(slices / "ill" / "stray.nii", head())
    plain = open_catalog(str(slices), cache, ReadingOptions(layout="class/*"))
    assert (len(plain.samples), plain.has_scans) == (12, False)
    assert "1 .nii" in messages(plain)
    (slices / "ill" / "stray.nii").unlink()
    assert "layout=class/scan" in messages(open_catalog(str(slices), cache, STATED))

    table = slices.with_name("table.csv")
    by_folder = open_catalog(str(slices), cache, ReadingOptions(layout="class/scan"))
    by_column = open_catalog(str(table), cache, ReadingOptions(scan_column="case"))
    assert [s.parts for s in by_folder.samples] == [s.parts for s in by_column.samples]
    assert [len(sample.parts) for sample in by_folder.samples] == [3] * 4
    table.write_text(table.read_text().replace("2.png,ill", "2.png,well", 1))
    differing = open_catalog(str(table), cache, ReadingOptions(scan_column="case"))
    assert "differ in their labels" in messages(differing)


def test_a_pattern_finds_the_patient_in_the_name_of_a_scans_folder(tmp_path, cache):
    for number, name in enumerate(["ill/p1_may", "well/p1_june", "well/p2_may"]):
        (folder := tmp_path / "data" / name).mkdir(parents=True)
        for place, grey in enumerate(greys([number, 100 + number])):
            Image.fromarray(grey).save(folder / f"{place}.png")
    options = ReadingOptions(layout="class/scan", group_pattern=r"^p\d")
    catalog = open_catalog(str(tmp_path / "data"), cache, options)
    assert [sample.group for sample in catalog.samples] == ["p1", "p1", "p2"]


def test_the_cache_notices_a_change_in_any_slice(slices, cache):
    def fingerprint():
        catalog = open_catalog(str(slices), cache, ReadingOptions(layout="class/scan"))
        with load_dataset(catalog, 16, cache) as dataset:
            return dataset.fingerprint

    slices = slices.rename(slices.with_name("north"))
    before = fingerprint()
    (slices.parent / "moved").mkdir()
    slices = slices.rename(slices.parent / "moved" / "north")
    assert fingerprint() == before
    Image.new("L", (16, 16), 9).save(slices / "ill" / "k0" / "2.png")
    assert fingerprint() != before


def test_what_cannot_be_read_is_refused_by_name(tmp_path, cache):
    whole = write_nifti(tmp_path / "a.nii", head()).read_bytes()
    (tmp_path / "cut.nii.gz").write_bytes(gzip.compress(whole)[:-4000])
    assert "cut short" in refusal(tmp_path / "cut.nii.gz")
    huge = nibabel.load(tmp_path / "a.nii").header
    huge.set_data_shape((2000, 2000, 2000))
    (tmp_path / "huge.nii").write_bytes(huge.binaryblock + bytes(100))
    assert "limit of 2,000,000,000" in refusal(tmp_path / "huge.nii")
    both = write_nifti(tmp_path / "both.nii", np.stack([head(1), head()]))
    assert "channels=1" in refusal(both)
    assert np.array_equal(
        views_of(both, Intensity(channels="2", views=6)), views_of(tmp_path / "a.nii")
    )
    video = write_video(tmp_path / "a.mp4", greys(range(50)))
    video.write_bytes(video.read_bytes()[:-300])
    assert "video" in refusal(video)
    (tmp_path / "slide.svs").write_bytes(b"II*\0")
    assert "tiles" in refusal(tmp_path / "slide.svs")
    assert "views=18" in refusal(tmp_path / "a.nii", Intensity())

    for kind in ("images", "masks"):
        write_nifti(tmp_path / "organs" / kind / "a.nii.gz", head())
    with pytest.raises(ScopeError, match="masks of single images"):
        open_catalog(str(tmp_path / "organs"), cache, ReadingOptions(task="segmentation"))


def test_the_data_command_says_what_it_understood_and_shows_the_views(tmp_path):
    from scope_flwr.cli.main import app

    for number, label in enumerate(["ill", "well"]):
        write_nifti(tmp_path / "data" / label / "a.nii.gz", head(number))
        write_nifti(tmp_path / "data" / label / "a_seg.nii.gz", head() // 500)
    words = [str(tmp_path / "data"), "image_size=28", "--json", "--preview", str(tmp_path / "seen")]
    report = json.loads(CliRunner().invoke(app, ["data", *words]).stdout)
    assert "Read 2 scans. The model sees 18 views of each." in report["read"]
    assert Image.open(next(tmp_path.glob("seen/*/ill/a.png"))).size == (6 * 28, 3 * 28)
