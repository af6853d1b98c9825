"""Images in <site>/<image>, with labels in a file that is not understood: sites are no classes."""

import json

import pytest

from tests.data.helpers import advised, assert_clean, encode, pixels, refusal, settled, write

SITES = ("north", "south")
ROWS = [(site, f"{site[0]}{n}", n % 3) for site in SITES for n in range(6)]


@pytest.fixture
def sites(tmp_path):
    for site, stem, _ in ROWS:
        write(tmp_path / "set" / site / f"{stem}.png", encode(pixels(stem)))
    return tmp_path / "set"


def lines(pattern, header="", rows=ROWS):
    written = (pattern.format(s=s, d=SITES.index(s), i=i, c=c) for s, i, c in rows)
    return "\n".join([header, *written]).strip()


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("train_list.txt", lines("{s}/{i}.png {c} {d}"), "2"),
        ("all.csv", lines("{d},{s}/{i}.png,{c}"), "3"),
        ("all.tsv", lines("{i}.png\t{s}\tgrade{c}"), "3"),
        ("all.csv", lines("{i}.png,{s},{c}", "file,camera,stage"), "stage"),
    ],
)
def test_a_third_column_is_refused_with_the_settings_that_read_it(sites, cache, name, text, column):
    write(sites / name, text)
    said = refusal(sites, cache)
    assert name in said
    stated = advised(said, "label_column") | advised(said, "layout")
    assert stated == {"label_column": column, "layout": "domain"}
    counts = settled(sites, cache, **stated).counts()
    assert {site: list(own.values()) for site, own in counts.items()} == dict.fromkeys(
        SITES, [2] * 3
    )
    assert settled(sites, cache, layout="class").classes == list(SITES)
    assert settled(sites, cache, label_checks=False).classes == list(SITES)


NESTED = {
    "images": [{"id": n, "file_name": f"{i}.png"} for n, (_, i, _) in enumerate(ROWS)],
    "annotations": [{"image_id": n, "category_id": c} for n, (*_, c) in enumerate(ROWS)],
}


@pytest.mark.parametrize(
    "files",
    [
        {
            f"{s}.txt": lines("{s}/{i}.png {c} {d}", rows=ROWS[6 * n :][:6])
            for n, s in enumerate(SITES)
        },
        {"a.txt": lines("/old/disk/{i}.png {c}").replace(".png", ".jpg")},
        {"a.txt": lines("{c} {i}")},
        {"a.txt": lines("{s}/{i}.png {c} {d}", "12\nstage camera")},
        {"a.txt": "\n".join(f"{i}.png" + " 4" * c for _, i, c in ROWS)},
        {"a.dat": lines("{s}/{i}.png {c}")},
        {"labels": lines("{s}/{i}.png {c}")},
        {"a.json": json.dumps(NESTED)},
        {"a.json": json.dumps({"labels": [[f"{s}/{i}.png", c] for s, i, c in ROWS]})},
        {"a.json": json.dumps({i: c for _, i, c in ROWS})},
        {"a.json": json.dumps({k: [f"{i}.png" for _, i, c in ROWS if c == k] for k in range(3)})},
        {"a.xml": lines('<image name="{s}/{i}.png"><tag label="{c}"/></image>')},
        {"a.yaml": lines("{i}.png: {c}")},
        {"a.csv": "mild,severe\n" + "".join(f"n{n}.png,s{n}.png\n" for n in range(6))},
        {
            "mild.txt": lines("{i}.png", rows=ROWS[::2]),
            "bad.txt": lines("{i}.png", rows=ROWS[1::2]),
        },
    ],
)
def test_labels_in_any_other_form_are_refused_by_name(sites, cache, files):
    for name, text in files.items():
        write(sites / name, text)
    said = refusal(sites, cache)
    assert all(str(sites / name) in said for name in files)
    assert settled(sites, cache, layout="class").classes == list(SITES)


@pytest.mark.parametrize(
    "files",
    [
        {
            "train.txt": lines("{i}.png", rows=ROWS[::2]),
            "test.txt": lines("{i}.png", rows=ROWS[1::2]),
        },
        {"split.json": json.dumps({"train": [f"{i}.png" for _, i, _ in ROWS]})},
        {"sums.txt": "".join(f"{n:032x}  {s}/{i}.png\n" for n, (s, i, _) in enumerate(ROWS))},
        {"a.txt": lines("/old/disk/{i}.png {d}").replace(".png", ".jpg")},
        {"a.csv": lines("{i}.png,{d},{c}00,{c}", "file,number,width,fold")},
        {"north/boxes.txt": lines("{i}.png {c} 0 2{c} 30", rows=ROWS[:6])},
        {"notes.txt": "See north/n0.png and south/s1.png for examples.\nMade in spring."},
    ],
)
def test_a_file_that_says_no_more_than_the_folders_is_passed_over(sites, cache, files):
    for name, text in files.items():
        write(sites / name, text)
    assert settled(sites, cache).classes == list(SITES)


def test_one_sites_table_is_not_dropped_because_anothers_is_read(sites, cache):
    write(sites / "north.csv", lines("{i}.png,{c},{d}{c}", "file,label,ward", ROWS[:6]))
    for row in ("{i}.png,{c}", "{i}.png,grade{c}"):
        write(sites / "south.csv", lines(row, "file,Befund", ROWS[6:]))
        assert "south.csv" in refusal(sites, cache)
    write(sites / "south.csv", lines("{i}.png,{c}", "file,ward", ROWS[6:]))  # it has no labels
    assert settled(sites, cache).domains == ["north"]


def test_a_list_that_repeats_both_levels_of_folders_changes_nothing(tree, cache):
    files = sorted(path.relative_to(tree) for path in tree.rglob("*.png"))
    write(tree / "a.txt", "".join(f"{p} {len(p.parts[1])} {len(p.parts[0])}\n" for p in files))
    assert_clean(tree, cache)
