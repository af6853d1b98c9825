"""Components of a user's own: their settings, and when their code is run."""

import json
import shutil

import pytest
import yaml
from typer.testing import CliRunner

from scope_flwr.cli.main import app
from scope_flwr.config import resolve
from scope_flwr.config.extensions import AUGMENTATIONS
from scope_flwr.config.unread import unread_warnings
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.study import expand_study
from scope_flwr.report import read_run, read_study
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.resume import resumed_settings
from tests.experiments.test_study import planned

DIM = """
from dataclasses import dataclass, field

@dataclass
class Dim:
    dim_share: float = field(default=0.5, metadata={"at_most": 1})

    def __call__(self, images, masks=None):
        return images * self.dim_share
"""


def write(folder, code=DIM):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(code)
    return f"{folder}/mine.py:Dim"


def test_a_field_is_a_checked_setting_that_reaches_the_component(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    absolute = write(tmp_path)
    settings = resolve(given := {"augment": "mine.py:Dim", "dim_share": "0.25"})
    assert settings.augment == absolute and not unread_warnings(given, settings)
    assert AUGMENTATIONS.built(settings).dim_share == 0.25
    assert AUGMENTATIONS.built(resolve({"augment": absolute})).dim_share == 0.5
    with pytest.raises(ScopeError, match="at most 1"):
        resolve(given | {"dim_share": 2})
    with pytest.raises(ScopeError, match="no setting 'dim_share'"):
        resolve({"dim_share": 1})


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (DIM.replace("dim_share", "lr"), "'lr', and a setting has that name"),
        (DIM.replace("dim_share", "seeds"), "'seeds', and a setting has that name"),
        (DIM.replace("default=0.5, ", ""), "needs a default"),
        (DIM.replace("Dim", "Other"), "has no 'Dim'"),
        ("1 / 0", r"ZeroDivisionError.*mine\.py, line 1"),
    ],
)
def test_a_mistake_in_a_component_is_named(tmp_path, code, message):
    with pytest.raises(ScopeError, match=message):
        resolve({"augment": write(tmp_path, code)})


def test_two_components_cannot_share_a_settings_name(tmp_path):
    with pytest.raises(ScopeError, match="'dim_share', and a setting has that name"):
        resolve(dict.fromkeys(("augment", "adaptation"), write(tmp_path)))


def test_a_study_sweeps_a_components_setting_in_its_rows_alone(tmp_path):
    given = {"augment": f"general,{write(tmp_path)}", "dim_share": "0.1,0.2"}
    rows = expand_study(given).rows
    assert [row.label for row in rows] == [
        "augment=general",
        "augment=mine.py:Dim, dim_share=0.1",
        "augment=mine.py:Dim, dim_share=0.2",
    ]
    rows = expand_study(given | {"augment": write(tmp_path), "method": "scope,fedavg"}).rows
    assert [row.settings.dim_share for row in rows] == [0.1, 0.1, 0.2, 0.2]
    assert len(expand_study({"aggregator": "mean,median"}).rows) == 2


def test_an_edit_repeats_a_studys_runs_and_a_comment_or_a_move_does_not(tiny, tmp_path):
    def name(folder, code, helper="SCALE = 1"):
        reference = write(tmp_path / folder, f"import dim_helper\n{code}")
        (tmp_path / folder / "dim_helper.py").write_text(helper)
        return planned(tiny | {"augment": reference})[1][0].folder.path.name

    first = name("a", DIM)
    assert name("a", f"# A note.\n{DIM}") == name("b", DIM) == first
    assert len({first, name("a", DIM.replace("*", "/")), name("a", DIM, "SCALE = 2")}) == 3


def test_its_settings_are_stored_and_its_file_may_move_before_a_resume(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.begin(resolve({"augment": write(tmp_path / "here"), "dim_share": 0.25}))
    assert resumed_settings(folder, {}).dim_share == 0.25
    moved = f"{shutil.move(tmp_path / 'here', tmp_path / 'there')}/mine.py:Dim"
    with pytest.raises(ScopeError, match=r"mine\.py"):
        resumed_settings(folder, {})
    settings = resumed_settings(folder, {"augment": moved})
    assert (settings.augment, AUGMENTATIONS.built(settings).dim_share) == (moved, 0.25)
    with pytest.raises(ScopeError, match="another dim_share"):
        resumed_settings(folder, {"augment": moved, "dim_share": 1})


@pytest.mark.parametrize("key", ["augment", "adapter", "aggregator", "method"])
def test_opening_a_folder_runs_none_of_the_code_that_it_names(finished, tmp_path, key):
    """The summary has no marks, as an earlier release's, so that they are worked out."""
    reference = write(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')\n{DIM}")
    if key == "method":
        (reference := tmp_path / "idea.yaml").write_text("extends: scope\nclient: mine:Dim")
    rows = []
    for name, changes in {"a": {}, "b": {key: str(reference), "tta_correction": False}}.items():
        folder = RunFolder(shutil.copytree(finished.path, tmp_path / name))
        folder.settings.write_text(yaml.dump(yaml.safe_load(folder.settings.read_text()) | changes))
        entry = {"folder": name, "test_domain": "grey", "seed": 0, "status": "finished"}
        rows.append({"label": name, "settings": {}, "runs": [entry]})
    summary = {"rows": rows, "domains": ["grey"], "seeds": [0], "selection": "validation"}
    (tmp_path / "summary.json").write_text(json.dumps(summary | {"caption": "", "dataset": ""}))

    assert read_run(folder.path).settings_read[key] == str(reference)
    assert len(read_study(tmp_path).runs) == 2
    with pytest.raises(ScopeError, match=f"If you trust that code.*{key}="):
        words = ["cost", str(folder.settings), "num_classes=3"]
        CliRunner().invoke(app, words, catch_exceptions=False)
    assert not (tmp_path / "ran").exists()
