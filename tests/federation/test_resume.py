"""Runs that are cut short in this process, and go on."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from scope_flwr.errors import ScopeError
from scope_flwr.simulation.run import simulate
from scope_flwr.store import folder as folder_module
from scope_flwr.store.checkpoint import Checkpoints
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.resume import is_complete, reopen, resumed_settings
from scope_flwr.store.site_state import SiteState
from tests.helpers import resume, same, tensors, write_tiny_vit


class PowerCut(BaseException):
    """No handler of the product's sees it."""


def story(folder):
    kept = [event for event in folder.events() if event["event"] != "resumed"]
    return [(e["event"], e["round"], e.get("loss"), e.get("accuracy")) for e in kept]


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_a_cut_before_any_write_resumes_to_the_same_tensors(run, tmp_path, monkeypatch, stride):
    options = {"source_domains": "red+blue", "test_every_round": True}
    unbroken, replace = run(**options), Path.replace
    for fatal in itertools.count(1, stride):  # Write 0 is settings.yaml, which makes it a run.
        folder, writes = RunFolder(tmp_path / str(fatal)), itertools.count()

        def cut(path, target, folder=folder, writes=writes, fatal=fatal):
            if folder.path in path.parents and next(writes) == fatal:
                shutil.copy(path, path.with_suffix(".left.partial"))
                raise PowerCut
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", cut)
            try:
                run(output_dir=str(folder.path), **options)
                break
            except PowerCut:
                pass
        resume(folder)
        assert folder.model.read_bytes() == unbroken.model.read_bytes(), fatal
        assert story(folder) == story(unbroken), fatal
        assert not list(folder.path.rglob("*.partial")), fatal
        for site in ("0-blue", "1-red"):
            own = (RunFolder(each.path / "sites" / site) for each in (folder, unbroken))
            assert same(*map(tensors, own)), fatal
    assert fatal > 15


def test_a_straggler_spares_the_rounds_after_its_own(tmp_path):
    state = SiteState(tmp_path, "run", "site")
    for number in range(1, 5):
        state.save(number, {})
    state.keep_only({2, 3}, up_to=3)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["round-2", "round-3", "round-4"]


def test_a_finished_run_trains_on_and_keeps_what_it_had(run):
    options = {"lr_policy": "constant", "private_dropout": 0, "source_domains": "red+blue"}
    folder, longer = run(**options), run(comm=3, **options)
    before = folder.model.read_bytes()
    assert is_complete(folder, resumed_settings(folder, {}))
    resume(folder, comm=3)
    assert same(tensors(folder), tensors(longer)) and story(folder) == story(longer)
    assert (folder.path / "earlier/comm-2/model.safetensors").read_bytes() == before
    assert len(list(folder.checkpoints.iterdir())) <= 3


def test_a_full_disk_leaves_the_last_checkpoint_whole(run, finished, tmp_path, monkeypatch):
    folder, fsync = RunFolder(tmp_path), os.fsync

    def full(descriptor):
        if sum(event["event"] == "train" for event in folder.events()) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(os, "fsync", full)
        run(output_dir=str(tmp_path))
    assert Checkpoints(folder.checkpoints).load().round == 1
    assert same(tensors(resume(folder)), tensors(finished))


def test_what_may_change_and_what_may_not(run, tiny, tmp_path, monkeypatch):
    folder = run(comm=1, source_domains="red+blue")
    for changes, message in [({"lr": 1}, "another lr"), ({"comm": 0}, "only be raised")]:
        with pytest.raises(ScopeError, match=message):
            resumed_settings(folder, changes)
    with pytest.raises(ScopeError, match="weights are not those"):
        resume(folder, comm=2, model=write_tiny_vit(tmp_path / "vit", 1))
    moved = shutil.copytree(tiny["dataset"], tmp_path / "moved")
    assert resume(folder, model=tiny["model"], dataset=moved).result()["rounds"] == 2
    Image.new("RGB", (16, 16)).save(moved / "red/down/down0.png")
    with pytest.raises(ScopeError, match="images are not those"):
        resume(folder, comm=3)
    with pytest.raises(ScopeError, match="not a run folder"):
        resumed_settings(RunFolder(tmp_path), {})

    monkeypatch.setattr(folder_module, "LOCK_SECONDS", 0)
    settings = resumed_settings(folder, {"dataset": tiny["dataset"]})
    with folder.locked():
        for attempt in (lambda: reopen(folder, settings), lambda: simulate(settings, begun=True)):
            with pytest.raises(ScopeError, match="Another process"):
                attempt()
