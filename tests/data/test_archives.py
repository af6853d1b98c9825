import shutil
import tarfile
import zipfile

import pytest

from scope_flwr.data.sources import list_images, open_catalog
from scope_flwr.errors import ScopeError
from tests.data.helpers import CLASSES, assert_clean, write, write_shard


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_archives_match_a_clean_copy(tree, tmp_path, cache, kind):
    write(tree.parent / "__MACOSX/pictures/art/dog/._0.png", "junk")
    archive = shutil.make_archive(tmp_path / "packed", kind, tree.parent)
    catalog = assert_clean(archive, cache)
    assert catalog.samples[0].name == f"{archive}/pictures/art/café/0.png"
    assert all(sample.label >= 0 for sample in list_images([archive], CLASSES).samples)
    write_shard(tmp_path / "hub/data/train.parquet")
    assert_clean(shutil.make_archive(tmp_path / "packed", kind, tmp_path / "hub"), cache)


def test_links_inside_an_archive_are_read(tree, tmp_path, cache):
    (tree / "art/dog/0.png").rename(tree / "original.json")
    (tree / "art/dog/0.png").symlink_to("../../original.json")
    assert_clean(shutil.make_archive(tmp_path / "packed", "gztar", tree), cache)


def test_an_html_page_is_refused(tmp_path, cache):
    page = write(tmp_path / "PACS.zip", "\n<!DOCTYPE html><title>Sign in</title>")
    with pytest.raises(ScopeError, match=r"PACS\.zip is an HTML page"):
        open_catalog(str(page), cache)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_download_is_refused(tree, tmp_path, cache, kind, kept):
    path = tmp_path / shutil.make_archive(tmp_path / "packed", kind, tree)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ScopeError, match=r"packed.* is damaged"):
        open_catalog(str(path), cache)
    assert cache.size == 0


@pytest.mark.parametrize("name", ["../a.png", "art/../../a.png", "..\\a.png", "{tmp}/a.png"])
def test_a_member_outside_the_archive_is_refused(tmp_path, cache, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        file.writestr(name.format(tmp=tmp_path), "x")
    with pytest.raises(ScopeError, match=r"a\.png' points outside"):
        open_catalog(str(tmp_path / "a.zip"), cache)
    assert not list(tmp_path.rglob("a.png"))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_out_of_the_archive_is_refused(tmp_path, cache, kind):
    link = tarfile.TarInfo("art/a.png")
    link.type, link.linkname = kind, "../../b.png"
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as file:
        file.addfile(link)
    with pytest.raises(ScopeError, match=r"art/a\.png' points outside"):
        open_catalog(str(tmp_path / "a.tar.gz"), cache)
