"""Tables as clinics and public sets have them: each is read, or refused with a setting."""

import csv
import io
import json
import tarfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.scans.views import read_samples
from scope_flwr.data.sources import list_images
from scope_flwr.data.text import decoded
from tests.data.helpers import (
    CLASSES,
    ITEMS,
    SIZE,
    advised,
    assert_clean,
    encode,
    messages,
    pixels,
    refusal,
    settled,
    write,
    write_shard,
    write_tree,
)
from tests.helpers import PER_IMAGE


def name(item):
    return f"IMG_{ITEMS.index(item):03}"


@pytest.fixture
def parts(tmp_path):
    """The images under bare names, in the parts of a download."""
    return write_tree(tmp_path / "set", lambda *item: f"part_{item[2]}/{name(item)}.png")


def write_csv(path, header, row, items=ITEMS):
    text = io.StringIO()
    csv.writer(text).writerows([header.split(","), *map(row, items)] if header else map(row, items))
    return write(path, text.getvalue())


def plain(item):
    return [name(item), item[1], item[0]]


@pytest.mark.parametrize(
    "header", ["image_id,dx,hospital", "Image Index,Diagnosis,Centre", "Bild,label,site"]
)
def test_usual_names_and_bare_ids_are_known(parts, cache, header):
    table = write_csv(parts / "meta.csv", f"{header},age", lambda item: [*plain(item), 50])
    assert "Unused columns: age." in assert_clean(parts, cache).notes[0]
    assert_clean(table, cache)


def test_an_unknown_column_is_refused_with_the_setting_to_give(parts, cache):
    write_csv(parts / "meta.csv", "Bild,Befund,Haus", plain)
    said = refusal(parts, cache)
    assert "meta.csv" in said and "Bild, Befund, Haus" in said and "label_column=Befund" in said
    assert "layout=" not in said  # the parts are no classes
    assert_clean(parts, cache, label_column="befund", domain_column="Haus")
    assert "no column 'Befunt'" in refusal(parts, cache, label_column="Befunt")


def test_two_likely_labels_are_not_guessed_between(parts, cache):
    write_csv(parts / "a.csv", "image,diagnosis,site,target", lambda item: [*plain(item), item[2]])
    assert_clean(parts, cache, **advised(refusal(parts, cache), "label_column"))


def test_a_table_without_paths_gets_the_pattern_of_the_names(tmp_path, cache):
    root = write_tree(tmp_path / "set", lambda d, c, n: f"p/x_{ITEMS.index((d, c, n))}_y_{n}.png")
    write_csv(root / "m.csv", "x,y,label,center", lambda i: [ITEMS.index(i), i[2], i[1], i[0]])
    assert advised(refusal(root, cache), "path_column") == {"path_column": "x_{x}_y_{y}"}
    assert_clean(root, cache, path_column="x_{x}_y_{y}")


def test_a_row_for_each_patient_never_makes_patients_classes(tmp_path, cache):
    root = write_tree(tmp_path / "set", lambda d, c, n: f"{c}-at-{d}/{n}.png")
    rows = sorted({(f"{c}-at-{d}", c, d) for d, c, _ in ITEMS})
    write_csv(root / "people.csv", "patient,diagnosis,site", list, rows)
    assert_clean(root, cache, **advised(refusal(root, cache), "path_column"))


def test_a_table_that_agrees_with_the_folders_or_is_about_something_else_only_warns(tree, cache):
    write_csv(tree / "more.csv", "which,kind", lambda i: [f"{i[0]}/{i[1]}/{i[2]}.png", i[1] + "!"])
    write(tree / "log.csv", "epoch,loss\n1,0.3\n2,0.2\n")
    said = messages(assert_clean(tree, cache).problems, "unused-table")
    assert "log.csv (epoch, loss)" in said and "more.csv" in said


def test_one_hot_columns_are_classes(parts, cache):
    def row(item):
        return [name(item), *(float(item[1] == own) for own in CLASSES), 0.0, item[0]]

    write_csv(parts / "truth.csv", f"image,{','.join(CLASSES)},UNK,domain", row)
    write_csv(parts / "sample_submission.csv", "image,label", lambda item: [name(item), "dog"])
    assert_clean(parts, cache)


@pytest.mark.parametrize("closed_at", [None, 9])
def test_an_open_quote_is_named_with_its_row(parts, cache, closed_at):
    rows = [
        f"{','.join(plain(item))},{'ok' if n not in (2, closed_at) else chr(34)}"
        for n, item in enumerate(ITEMS)
    ]
    write(parts / "a.csv", "\n".join(["path,label,domain,note", *rows]))
    assert "row 4 opens a quote" in refusal(parts, cache)


def test_a_note_may_have_several_lines(parts, cache):
    write_csv(parts / "a.csv", "path,label,domain,note", lambda i: [*plain(i), "one\na, b, c, d"])
    assert_clean(parts, cache)


def test_workbooks_are_read_with_titles_and_several_sheets(parts, cache):
    book = openpyxl.Workbook()
    book.active.append(["Collected in spring"])
    for domain in ("art", "real_world"):
        sheet = book.create_sheet(domain)
        for row in (["Our images"], [], ["File name", "Class"]):
            sheet.append(row)
        for item in ITEMS:
            sheet.append(plain(item)[:2] if item[0] == domain else [])
    book.save(parts / "labels.xlsx")
    write(parts / "~$labels.xlsx", "a lock")
    assert_clean(parts, cache)
    write(parts / "labels.xlsx", "not one")
    assert "labels.xlsx cannot be read" in refusal(parts, cache)


@pytest.mark.parametrize("ending", ["jsonl", "json", "parquet"])
def test_records_are_a_manifest(parts, cache, ending):
    records = [dict(zip(["file_name", "label", "domain"], plain(i), strict=True)) for i in ITEMS]
    for record in records:
        record["file_name"] += ".png"
    if ending == "parquet":
        pq.write_table(pa.Table.from_pylist(records), parts / "metadata.parquet")
    else:
        lines = map(json.dumps, records if ending == "jsonl" else [records])
        write(parts / f"metadata.{ending}", "\n".join(lines))
    assert_clean(parts, cache)


@pytest.mark.parametrize("line", ["{},{}", "{}\t{}", "{} {}", '"{}";"{}"'])
def test_lists_of_class_names_need_no_header(parts, cache, line):
    for domain in ("art", "real_world"):
        rows = [line.format(f"{name(item)}.png", item[1]) for item in ITEMS if item[0] == domain]
        write(parts / f"{domain}.txt", "\n".join(rows))
    assert_clean(parts, cache)


def test_a_name_in_two_folders_is_not_guessed(parts, cache):
    write_csv(parts / "a.csv", "image,label,domain", plain)
    write(parts / "other" / f"{name(ITEMS[0])}.jpg", encode(pixels("other")))
    assert "row 2: IMG_000 could be any of" in refusal(parts, cache)


@pytest.mark.parametrize("reader", ["own table", "paths", "column", "shards"])
def test_every_reader_finds_the_splits(tmp_path, cache, reader):
    splits, root = ("train", "validation", "test"), tmp_path / "set"
    if reader != "shards":
        write_tree(
            root, lambda *i: f"{'all' if reader == 'column' else splits[i[2]]}/{name(i)}.png"
        )
    for number, split in enumerate(splits):
        own = [item for item in ITEMS if item[2] == number]
        if reader == "own table":
            write_csv(root / split / "metadata.csv", "file_name,label,domain", plain, own)
        elif reader == "shards":
            write_shard(root / split / "0.parquet", own)
    if reader in ("paths", "column"):
        write_csv(
            root / "a.csv",
            "id,label,domain,part",
            lambda i: [*plain(i), splits[i[2]] * (reader == "column")],
        )
    assert assert_clean(root, cache).splits()["art"] == {"train": 3, "val": 3, "test": 3}


def test_numbered_splits_are_refused_once(parts, cache):
    write_csv(parts / "a.csv", "image,label,domain,split", lambda item: [*plain(item), item[2]])
    assert_clean(parts, cache, **advised(said := refusal(parts, cache), "split_column"))
    assert "a problem" in said


@pytest.mark.parametrize("both", ["dog|café", "dog;café", "['dog', 'café']", "dog café"])
def test_joined_labels_are_noticed(parts, cache, both):
    write_csv(parts / "a.csv", "image,labels", lambda i: [name(i), i[1].replace("train", both)])
    assert "task=multilabel" in (said := refusal(parts, cache))
    assert both in settled(parts, cache, **advised(said, "label_column")).classes


def test_names_of_several_words_are_not_joined_labels(parts, cache):
    names = dict(zip(CLASSES, ["red apple", "red pear", "crane, bird"], strict=True))
    write_csv(parts / "a.csv", "image,label", lambda item: [name(item), names[item[1]]])
    assert settled(parts, cache).problems == []


def test_minus_one_is_no_class_in_a_split_of_its_own(parts, cache):
    def table(labels):
        rows = lambda i: [name(i), labels[i[2]], ["train", "train", "test"][i[2]]]  # noqa: E731
        return settled(write_csv(parts / "a.csv", "image,label,split", rows), cache)

    assert table([0, 1, -1]).classes == ["0", "1"]
    assert table([-1, 1, 1]).problems == []
    assert "label -1" in messages(table([0, -1, 1]).problems, "minus-one")


def test_spellings_in_a_table_are_merged_with_a_warning_or_kept_apart(parts, cache):
    write_csv(parts / "a.csv", "image,label", lambda item: [name(item), "aAb"[item[2]]])
    merged = settled(parts, cache)
    assert len(merged.classes) == 2
    assert "merge_spellings=false" in messages(merged.problems, "spellings")
    assert settled(parts, cache, merge_spellings=False).classes == ["A", "a", "b"]


def test_a_shards_columns_can_be_chosen(tmp_path, cache):
    shard = write_shard(tmp_path / "a.parquet", coarse=["x", "y"] * 9)
    assert "Unused columns: coarse" in assert_clean(shard, cache).notes[0]
    chosen = settled(shard, cache, label_column="coarse", domain_column="none")
    assert list(chosen.counts().values()) == [{"x": 9, "y": 9}]


def test_arrow_files_of_save_to_disk(tmp_path, cache):
    table = pq.read_table(write_shard(tmp_path / "a.parquet"))
    write(tmp_path / "set/train/state.json", "{}")
    with pa.ipc.new_stream(tmp_path / "set/train/data-00000-of-00001.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=5)
    assert assert_clean(tmp_path / "set", cache).problems == []


def test_a_folder_of_webdataset_shards(tmp_path, cache):
    for number, split in enumerate(["train", "train", "test"]):
        (root := tmp_path / "set").mkdir(exist_ok=True)
        with tarfile.open(root / f"{split}-{number:06}.tar", "w") as archive:
            for item in (item for item in ITEMS if item[2] == number):
                for ending, content in {"png": encode(pixels(*item)), "cls": item[1]}.items():
                    archive.add(write(tmp_path / "one", content), f"{name(item)}.{ending}")
    catalog = settled(root, cache)
    assert catalog.counts() == {"set": dict.fromkeys(CLASSES, 6)}
    assert catalog.splits() == {"set": {"train": 12, "test": 6}}


def test_medmnists_arrays(tmp_path, cache):
    images, labels = np.stack([pixels(*item) for item in ITEMS]), np.arange(18)[:, None] % 2
    arrays = {"train_images": images[:12], "train_labels": labels[:12]}
    np.savez_compressed(
        path := tmp_path / "m.npz", **arrays, test_images=images[12:], test_labels=labels[12:]
    )
    catalog = settled(path, cache)
    assert catalog.splits() == {"m": {"train": 12, "test": 6}}
    order = [13, 17, 2, 11, 12]
    assert [catalog.samples[i].label for i in order] == [1, 1, 0, 1, 0]
    np.testing.assert_array_equal(
        list(read_samples([catalog.samples[i] for i in order], SIZE, PER_IMAGE)), images[order]
    )
    np.savez(path, train_images=np.zeros((2, 8, 8, 8, 8)), train_labels=labels[:2])
    assert "with any channels last" in refusal(path, cache)


def test_prediction_takes_the_same_settings(parts):
    write_csv(parts / "meta.csv", "Bild,Befund,Haus", plain)
    assert {sample.label for sample in list_images([parts], CLASSES).samples} == {-1}
    stated = list_images([parts], CLASSES, ReadingOptions(label_column="Befund"))
    assert [sample.label for sample in stated.samples] == [CLASSES.index(c) for _, c, _ in ITEMS]


def test_a_run_of_the_first_release_reads_the_columns_that_it_did(tree, cache):
    write_csv(
        tree / "a.csv", "path,label,lesion_id", lambda i: ["{}/{}/{}.png".format(*i), i[1], 7]
    )
    assert {s.group for s in settled(tree, cache).samples} == {"7"}
    assert {s.group for s in settled(tree, cache, data_reading="first_release").samples} == {""}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.text("abc ,\néüñß€–", max_size=30),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_the_three_encodings(text, encoding):
    text = "path," + text.replace("ß", "ße")  # in Windows-1252, "ß€" is also valid UTF-8
    assert decoded(text.encode(encoding)) == text
