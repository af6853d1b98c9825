"""Volumes through the commands of a deployment, with real processes on loopback."""

import shutil
from pathlib import Path

import httpx
import pytest
from pydicom.uid import PYDICOM_ROOT_UID

from scope_flwr.store.folder import RunFolder
from tests.data.scan_files import SECRET, write_enhanced, write_nifti, write_series
from tests.deploy.helpers import Federation
from tests.helpers import command, wait_for
from tests.scans.conftest import CLASSES, volume


@pytest.mark.slow
@pytest.mark.flower
def test_three_nodes_train_on_three_formats_and_a_fourth_site_serves(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SCOPE_FLWR_CACHE", str(tmp_path / "cache"))
    with Federation(tmp_path, tiny, "abc", policy={}) as federation:
        shutil.rmtree(images := federation.images)
        for number in range(28):
            label, name = number % 2, f"{CLASSES[number % 2]}/k{number}"
            write_nifti(images / "a" / f"{name}.nii.gz", volume(label, number))
            write_series(images / "b" / name, volume(label, 100 + number))
            write_enhanced(images / "c" / name / "scan.dcm", volume(label, 200 + number))
        federation.configure("b", 'layout = "class/scan"')
        federation.configure("c", 'layout = "class/group"')
        federation.start_all()
        # All else is at its default. These only fit the run to the tiny backbone.
        given = {k: tiny[k] for k in ("model", "image_size", "private_blocks_count")}
        run = federation.train(given, tmp_path / "out")
        assert run.wait(600) == 0, federation.said("run")
        result = RunFolder(tmp_path / "out").result()
        assert result["views"] == 18 and result["privacy"]["secure_aggregation"]
        assert [sum(site.values()) for site in result["clients"].values()] == [28] * 3

        for number in range(20):
            write_series(images / "d" / f"m{number}", volume(number % 2, 300 + number))
        adapted = command("adapt", tmp_path / "out", images / "d", "--output", tmp_path / "site")
        assert adapted.returncode == 0, adapted.stderr
        server = federation.start("serve", "serve", tmp_path / "site", "--port=0")
        wait_for(lambda: "Ready at" in federation.said("serve") or server.poll() is not None)
        address = federation.said("serve").partition("Ready at ")[2].split()[0]
        texts = [adapted.stdout, adapted.stderr]
        with httpx.Client(base_url=address, trust_env=False, timeout=60) as web:
            for label, name in enumerate(CLASSES):
                upload = shutil.make_archive(images / name, "zip", images / f"d/m{label}")
                reply = web.post("/predict", content=Path(upload).read_bytes())
                assert reply.json()["predictions"][0]["label"] == name
                texts.append(reply.text)

    written = [p for p in tmp_path.rglob("*") if p.is_file() and not p.is_relative_to(images)]
    contents = [path.read_bytes() for path in written] + [t.encode() for t in texts]
    for field in (SECRET, PYDICOM_ROOT_UID):
        assert not [path for path in written if field in str(path)]
        assert not any(field.encode() in content for content in contents)
