"""The figures of docs/scans.md: `python -m benchmarks.scans PART [FOLDER] [key=value...]`.

volumes   five folds of FOLDER/<site>/<class>/*.nii.gz, and the same views from other formats
bags      attention against the mean, on the slices and the labels.csv of the gliomas in FOLDER
reading   the clips in FOLDER, and the multi-frame files that are installed with pydicom
many      peak memory for ten times the scans (Linux)
long      peak memory for a long CT and a long video, and the seconds that a refusal takes (Linux)
"""

import csv
import json
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import nibabel
import numpy as np
import psutil
import pydicom

from scope_flwr.config import load_settings, resolve
from scope_flwr.data.images import dicom
from scope_flwr.data.images.decode import attempt
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.scans.choice import MAX_FRAMES, evenly
from scope_flwr.data.scans.views import decode_views
from scope_flwr.data.walk import SCAN_SUFFIXES
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.inference.model import Model
from scope_flwr.simulation.run import simulate
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import load_model
from scope_flwr.training.runtime import backbone_of
from tests.data import scan_files
from tests.helpers import COMMAND, arguments, write_tiny_vit

FOLDS, CONVERTED = 5, 5
BAG_SLICES, BAGS_A_CLASS = 12, 2  # A patient gives this many bags with the tumour, and without.
RULE, SIZE = Intensity(views=18), 224
POOLINGS: dict[str, dict[str, Any]] = {
    "mean": {"method": "frozen"},
    "attention": {
        "view_pooling": "attention",
        "method": "fedavg",
        "adapter_blocks": "none",
        "comm": 20,
    },
}
SIMULATE = """
import sys
from scope_flwr.config import resolve
from scope_flwr.simulation.run import simulate
simulate(resolve(dict(word.split("=", 1) for word in sys.argv[1:])))
"""

Given = Mapping[str, Any]


def volumes(work: Path, given: Given, folder: Path) -> dict[str, Any]:
    """Test each volume once. The classes are dealt evenly among the folds."""
    files = sorted(folder.glob("*/*/*.nii.gz"))
    shuffled = [files[n] for n in np.random.default_rng(0).permutation(len(files))]
    dealt, scores = sorted(shuffled, key=lambda file: file.parent.name), []
    for fold in range(FOLDS):
        with (table := work / f"{fold}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("path", "label", "domain", "split")]
                + [
                    (path, path.parent.name, "all", "test" if n % FOLDS == fold else "train")
                    for n, path in enumerate(dealt)
                ]
            )
        own = {"dataset": str(table), "method": "frozen", "protocol": "per_site"}
        scores.append(_score(_run(work, own | dict(given))))
    differences = [_difference(work / f"copy{n}", one) for n, one in enumerate(dealt[:CONVERTED])]
    return _summary(scores) | {"largest difference between formats": max(differences)}


def _difference(work: Path, file: Path) -> int:
    """Return how far any pixel of the views moves if the volume is stored in another way.

    All the copies hold the file's whole numbers, without its scale factor.
    """
    image: Any = nibabel.load(file)
    values = np.asarray(image.dataobj.get_unscaled()).T.astype(np.int16)
    steps = np.diag([-1, -1, 1]) @ image.affine[:3, 2::-1]
    copies: list[Any] = []
    for name, stored in enumerate(
        [(values, steps), scan_files.turned(values, steps, (2, 0, 1), (0, 2))]
    ):
        series = scan_files.write_series(work / str(name), *stored)
        copies += [tuple(sorted(map(str, series.iterdir())))]
        copies += [scan_files.write_enhanced(work / f"{name}.dcm", *stored)]
        copies += [scan_files.write_nifti(work / f"{name}.nii", *stored)]
    first, *others = (decode_views(one, SIZE, RULE).pixels.astype(int) for one in copies)
    return max(int(np.abs(other - first).max()) for other in others)


def bags(work: Path, given: Given, folder: Path) -> dict[str, Any]:
    """Hold each institution out in turn, for the tumour and then for the grade."""
    sites = _write_bags(folder, made := work / "bags")
    common = {"layout": "domain/class/scan", "image_size": 112}
    of_bags = {"dataset": str(made), "views": BAG_SLICES, "group_pattern": r"TCGA_\w\w_\w{4}"}
    results: dict[str, Any] = {}
    for name, pooling in POOLINGS.items():
        scores, tops, grades = [], [], []
        for site in sites:
            own = common | pooling | {"test_domain": site} | dict(given)
            scores.append(_score(run := _run(work, of_bags | own)))
            tops += _top_views_show_it(run)
            grades.append(_score(_run(work, {"dataset": str(folder)} | own)))
        results[name] = {"tumour": _summary(scores), "bags with the tumour": len(tops)}
        results[name] |= {"top view shows it": round(100 * float(np.mean(tops)), 1)}
        results[name] |= {"grade": _summary(grades)}
    return results


def _top_views_show_it(run: RunFolder) -> list[bool]:
    """For each held-out bag with the tumour: does the view that speaks most for it show it?"""
    settings, trained = load_settings([str(run.settings)]), load_model(run.model)[0]
    with make_plan(settings, catalog_of(settings)) as plan:
        test, samples = plan.split.test, plan.dataset.catalog.samples
        test = test[plan.dataset.labels[test] == plan.split.classes.index("tumour")]
        model = Model(trained, plan.split.classes, settings, backbone_of(settings))
        tops = model.ranked_views(scans := plan.images(test), scans.labels)[:, 0]
    places = evenly(BAG_SLICES, settings.views or 0)
    files = (samples[n].parts[places[top]] for n, top in zip(test, tops, strict=True))
    return ["tumour" in Path(file).name for file in files]


def _write_bags(folder: Path, made: Path) -> list[str]:
    """Write bags of one patient's slices, of which none, one or two show the tumour."""
    rng = np.random.default_rng(0)
    with (folder / "labels.csv").open(newline="") as file:
        patients = list(csv.DictReader(file))
    for row in patients:
        slices, marked = sorted((folder / row["path"]).iterdir()), row["tumour_slices"].split()
        shown = [path for path in slices if str(int(path.stem)) in marked]
        clear = [path for path in slices if path not in shown]
        for number, count in enumerate([0] * BAGS_A_CLASS + [*range(1, BAGS_A_CLASS + 1)]):
            bag = made / row["site"] / ("tumour" if count else "clear")
            (bag := bag / f"{row['patient']}-{number}").mkdir(parents=True)
            chosen = [shown[n] for n in rng.permutation(len(shown))[:count]]
            chosen += [clear[n] for n in np.resize(rng.permutation(len(clear)), BAG_SLICES - count)]
            for place, path in enumerate(sorted(chosen)):
                shutil.copyfile(path, bag / f"{place}{'-tumour' * (path in shown)}{path.suffix}")
    return sorted({row["site"] for row in patients})


def reading(work: Path, given: Given, folder: Path) -> dict[str, Any]:
    """Count the files that are read, and give each refusal."""
    clips = [p for p in folder.rglob("*") if p.name.lower().endswith((*SCAN_SUFFIXES, ".gif"))]
    samples = (Path(pydicom.__file__).parent / "data/test_files").glob("*.dcm")
    groups = {"clips": clips, "pydicom": [path for path in samples if _has_frames(path)]}
    results: dict[str, Counter[str]] = defaultdict(Counter)
    for name, paths in groups.items():
        for path in sorted(paths):
            views = attempt(path.name, partial(decode_views, path, SIZE, RULE))
            results[name][str(views) if isinstance(views, ScopeError) else "read"] += 1
    return results


def _has_frames(path: Path) -> bool:
    return str(dicom.whole_header(str(path)).get("NumberOfFrames") or 1) != "1"


def many(work: Path, given: Given) -> dict[str, Any]:
    """Measure a whole simulation with a tiny ViT, in one process so that all its memory counts."""
    results = {}
    tiny = {"model": write_tiny_vit(work / "vit"), "private_blocks_count": 2, "image_size": 64}
    tiny |= {"adapter_blocks": "odd", "comm": 1, "local_steps": 2, "batch_size": 8}
    for count in (40, 400):
        data = _write_volumes(work / f"data{count}", count)
        own = tiny | {"dataset": data, "test_domain": "d", "output_dir": work / f"run{count}"}
        words = [sys.executable, "-c", SIMULATE, *arguments(own | dict(given))]
        results[f"{count} scans"] = _watched(words)
    return results


def long(work: Path, given: Given) -> dict[str, Any]:
    """Measure whole `predict` commands, with the default backbone."""
    results = {}
    few = {"dataset": str(_write_volumes(work / "few", 8)), "source_domains": "a+b+c"}
    model = _run(work, few | {"method": "frozen", "window": "-160..240"} | dict(given)).path
    ct = np.random.default_rng(0).integers(0, 80, (600, 512, 512), np.int16)
    ct[:, :100] = -1000
    scans = {
        "CT as NIfTI": scan_files.write_nifti(work / "ct.nii.gz", ct),
        "CT as a series": scan_files.write_series(work / "ct", ct, Modality="CT"),
        "CT as one DICOM file": scan_files.write_enhanced(work / "ct.dcm", ct),
        "ten minutes of video": _write_video(work / "long.mp4", 25 * 600, (1080, 1920)),
    }
    for name, path in scans.items():
        results[name] = _watched([*COMMAND, "predict", model, path])

    header = nibabel.Nifti1Header()
    header.set_data_shape((2048, 2048, 600))
    with (huge := work / "huge.nii").open("wb") as file:
        header.write_to(file)
        file.truncate(352 + 4 * 2048 * 2048 * 600)  # It is sparse, and takes no room.
    endless = _write_video(work / "endless.mkv", MAX_FRAMES + 100, (16, 16))
    for name, path in {"too many voxels": huge, "too many frames": endless}.items():
        results[name] = _watched([*COMMAND, "predict", model, path], is_refused=True)
    return results


def _write_volumes(folder: Path, count: int) -> Path:
    for number in range(count):
        path = folder / "abcd"[number // 2 % 4] / ("one", "two")[number % 2] / f"{number}.nii"
        scan_files.write_nifti(path, scan_files.head(number, scale=240))
    return folder


def _write_video(path: Path, frames: int, shape: tuple[int, int]) -> Path:
    """Repeat two seconds of packets, which is far quicker than to encode every frame."""
    ramp = np.indices((*shape, 3)).sum(axis=0)
    moving = ((ramp + 5 * number).astype(np.uint8) for number in range(50))
    part = scan_files.write_video(path.with_stem("part"), moving)
    with av.open(str(part)) as source, av.open(str(path), "w") as video:
        stream = video.add_stream_from_template(source.streams.video[0])
        packets = [(bytes(one), one.is_keyframe) for one in source.demux() if one.size]
        for number in range(frames):
            content, is_keyframe = packets[number % len(packets)]
            packet = av.Packet(content)
            packet.stream, packet.time_base = stream, Fraction(1, 25)
            packet.pts, packet.dts, packet.is_keyframe = number, number, is_keyframe
            video.mux(packet)
    return path


def _watched(words: list[Any], is_refused: bool = False) -> dict[str, Any]:
    """Run a command. Its own memory leaves out the pages of files, which the system can drop."""
    started, resident, own = time.monotonic(), 0, 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(list(map(str, words)), stdout=output, stderr=output)
        while process.poll() is None:
            used = process.memory_info()
            resident, own = max(resident, used.rss), max(own, used.rss - used.shared)
            time.sleep(0.005)
        output.seek(0)
        said = output.read()
    if bool(process.returncode) != is_refused:
        raise RuntimeError(said)
    figures = {"resident MB": resident // 10**6, "own MB": own // 10**6}
    figures["seconds"] = round(time.monotonic() - started)
    return figures | ({"said": said.strip()} if is_refused else {})


def _run(work: Path, given: Given) -> RunFolder:
    return simulate(resolve({**given, "output_dir": tempfile.mkdtemp(dir=work)}))


def _score(run: RunFolder) -> float:
    return round(100 * (run.result() or {})["test_balanced_accuracy"], 1)


def _summary(scores: list[float]) -> dict[str, Any]:
    return {"balanced accuracy": round(float(np.mean(scores)), 1), "each": scores}


if __name__ == "__main__":
    part: Any = {one.__name__: one for one in (volumes, bags, reading, many, long)}[sys.argv[1]]
    folders = [Path(word).absolute() for word in sys.argv[2:] if "=" not in word]
    settings = dict(word.split("=", 1) for word in sys.argv[2:] if "=" in word)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(part(Path(scratch), settings, *folders), indent=2))
