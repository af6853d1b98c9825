"""Methods that lie outside the package."""

import importlib
import re
import shutil

import numpy as np
import pytest

import scope_flwr
from scope_flwr.config import method_of, resolve
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.study import expand_study
from scope_flwr.federation.methods import check_method, client_class
from scope_flwr.report import write_report
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import load_model
from tests.deploy.conftest import sites  # noqa: F401
from tests.deploy.helpers import rewritten
from tests.experiments.test_study import planned
from tests.helpers import ROOT, resume, same, tensors
from tests.methods.helpers import train, write

SHRINK = """
from scope_flwr.clients import {base}

class Client({base}):
    def further_losses(self, features, labels):
        return {{"shrink": self.settings.pull * features[:, 0].square().mean()}}
"""
WITH_PULL = "client: idea:Client\nsettings:\n  pull: {default: 1.0, at_least: 0}\n"


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(ROOT / "examples/new-method", tmp_path / "example") / "compact.yaml"


@pytest.mark.parametrize(
    ("parent", "base", "network"),
    [
        ("scope", "ScopeClient", "vit_adapters"),
        ("fedavg", "FedAvgClient", "vit_adapters"),
        ("fedavg", "FedAvgClient", "cnn"),
    ],
)
def test_a_loss_is_added_and_at_weight_zero_changes_nothing(tiny, tmp_path, parent, base, network):
    idea = write(tmp_path, f"extends: {parent}\n{WITH_PULL}", SHRINK.format(base=base))
    options = {"network": network, "select_by": "last", "local_epochs": 1}
    plain = tensors(train(tiny, tmp_path / "plain", parent, **options))
    off, on = (train(tiny, tmp_path / str(n), idea, pull=n, **options) for n in (0, 1))
    assert same(tensors(off), plain) and not same(tensors(on), plain)
    assert all(event["shrink"] > 0 for event in on.events() if event["event"] == "train")
    assert on.result()["method"] == "idea"


@pytest.mark.parametrize("parent", ["Scope", "FedAvg"])
def test_the_aggregation_sees_the_round_the_last_model_and_its_state(tiny, tmp_path, parent):
    code = f"""
    import numpy as np
    from scope_flwr.strategies import {parent}Strategy

    class Strategy({parent}Strategy):
        def aggregate(self, round):
            assert round.sites == ["blue", "green", "red"] and len(round.models) == 3
            seen = round.state.setdefault("seen", [])
            assert seen == list(range(1, round.number))
            seen.append(round.number)
            total = round.state.setdefault("a/total", np.zeros(()))
            total += round.number
            assert total.shape == ()
            return round.previous | {{"head.bias": round.previous["head.bias"] + total}}
    """
    idea = write(tmp_path, f"extends: {parent.lower()}\nstrategy: idea:Strategy", code)
    folder = train(tiny, tmp_path / "out", idea, comm=1, select_by="last", local_epochs=1)
    first = tensors(folder)["shared/head.bias"]
    last = tensors(resume(folder, comm=3))["shared/head.bias"]
    np.testing.assert_allclose(last - first, 3 + 6, atol=1e-5)


def test_the_example_resumes_and_its_run_outlives_its_files(run, tiny, example, tmp_path):
    options = {"method": example, "lr_policy": "constant", "select_by": "last"}
    unbroken, folder = run(comm=3, **options), run(comm=2, **options)
    moved = shutil.move(example.parent, tmp_path / "moved")
    with pytest.raises(ScopeError, match="Cannot read the method file"):
        resume(folder, comm=3)
    assert same(tensors(resume(folder, comm=3, method=moved / "compact.yaml")), tensors(unbroken))

    shutil.rmtree(moved)
    export = scope_flwr.export(folder.path, tmp_path / "export")
    assert {
        one.label for one in scope_flwr.load(export).predict(f"{tiny['dataset']}/grey/down")
    } == {"down"}
    assert str(tmp_path).encode() not in RunFolder(export).model.read_bytes()
    page = write_report(folder.path)[0].read_text()
    assert "Run of compact" in page and "compact_weight" in page and "kl_weight" not in page


def test_a_methods_own_step_reaches_the_library_that_a_new_site_blends(run, example):
    trained, _ = load_model(run(method=example, select_by="last").model)
    adapters = [source.adapters["block3_qkv.b"] for source in trained.library]
    mean = np.average(adapters, axis=0, weights=[source.count for source in trained.library])
    np.testing.assert_allclose(mean, trained.shared["block3_qkv.b"], atol=1e-6)


def test_its_setting_is_checked_and_swept_for_it_alone(example):
    rows = expand_study({"method": ["scope", example], "compact_weight": [0, 0.5]}).rows
    assert [row.label for row in rows] == [
        "method=scope",
        "method=compact, compact_weight=0",
        "method=compact, compact_weight=0.5",
    ]
    assert rows[0].settings == expand_study({"method": "scope"}).rows[0].settings
    assert rows[2].varied == {"method": "compact", "compact_weight": 0.5}
    with pytest.raises(ScopeError, match="at least 0"):
        resolve({"method": example, "compact_weight": -1})
    with pytest.raises(ScopeError, match="Did you mean 'compact_weight'"):
        expand_study({"method": ["scope", example], "compact_wieght": 1})
    with pytest.raises(ScopeError, match="no setting 'compact_weight'"):
        resolve({"compact_weight": 1})


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("from helper import SCALE", "helper.py"),
        ("from .helper import SCALE", "helper.py"),
        ("from . import helper", "helper.py"),
        ("from lib.deep import SCALE", "lib/deep.py"),
    ],
)
def test_a_study_repeats_only_the_runs_whose_code_has_changed(tiny, tmp_path, line, file):
    code = f"import timm\n{line}\n" + SHRINK.format(base="ScopeClient")
    idea = write(tmp_path, f"extends: scope\n{WITH_PULL}", code)
    for name in ("lib", "timm"):
        (tmp_path / name).mkdir()
    (tmp_path / file).write_text("SCALE = 1")

    def names():
        return [job.folder.path.name for job in planned(tiny, f"method=scope,{idea}")[1]]

    first = names()
    explained = WITH_PULL.replace("at_least", "help: New words, at_least")
    write(tmp_path, f"# A note\nextends: scope\n{explained}", f'"""Words."""\n# More\n{code}\n\n')
    for name in ("unrelated.py", "__init__.py"):
        (tmp_path / name).write_text("?" * (name[0] != "_"))
    assert names() == first
    (tmp_path / file).write_text("SCALE = 2")
    second = names()
    write(tmp_path, f"extends: scope\nversion: 2\n{WITH_PULL}", code)
    third = names()
    assert first[0] == second[0] == third[0] and len({first[1], second[1], third[1]}) == 3


def test_two_methods_keep_their_modules_apart_and_an_edit_is_seen(tmp_path):
    code = """
    import helper
    from scope_flwr.clients import ScopeClient

    class Client(ScopeClient):
        def marks():
            import late
            return helper.MARK, late.MARK
    """
    for folder, mark in [("a", 1), ("b", 22), ("a", 333)]:
        idea = write(tmp_path / folder, "extends: scope\nclient: idea:Client", code)
        for name in ("helper.py", "late.py"):
            (tmp_path / folder / name).write_text(f"MARK = {mark}")
        assert client_class(resolve({"method": idea})).marks() == (mark, mark)


def test_a_clients_memory_lasts_beside_its_trunk_and_a_term_of_a_known_name_adds(tiny, tmp_path):
    code = """
    import numpy as np
    from scope_flwr.clients import ScopeClient

    class Client(ScopeClient):
        def train(self, step, request, reply):
            self.memory["rounds"] = self.memory.get("rounds", np.zeros(1)) + 1
            super().train(step, request, reply)

        def further_losses(self, features, labels):
            return {"cross_entropy": features.new_tensor(100 * self.memory["rounds"][0])}
    """
    idea, options = (
        write(tmp_path, "extends: scope\nclient: idea:Client", code),
        {"lr_policy": "constant", "local_epochs": 1},
    )
    folder = resume(train(tiny, tmp_path / "out", idea, comm=2, **options), comm=3)
    losses = [event["cross_entropy"] for event in folder.events() if event["event"] == "train"]
    assert [loss // 100 for loss in losses] == [1, 2, 3]
    assert same(
        tensors(folder), tensors(train(tiny, tmp_path / "plain", "scope", comm=3, **options))
    )


def test_a_misspelt_hook_is_pointed_out(tmp_path, caplog):
    code = SHRINK.format(base="ScopeClient").replace("further_losses", "further_loss")
    check_method(resolve({"method": write(tmp_path, f"extends: scope\n{WITH_PULL}", code)}))
    assert caplog.messages == [
        "Warning: Client.further_loss is no hook. Did you mean further_losses?"
    ]


def test_its_own_recipe_holds_on_the_vit_and_for_a_baseline(tmp_path):
    idea = write(tmp_path, "extends: scope\nrecipes:\n  tuned: {lr: 0.5}")
    assert [row.settings.lr for row in expand_study({"method": [idea, "fedavg"]}).rows] == [0.5] * 2
    assert "follow the recipe of scope" in expand_study({"method": ["scope", idea]}).warnings[0]


def test_a_users_client_is_replayed_as_a_graph_only_if_its_file_says_so(tmp_path):
    said = {"extends: scope": True, "extends: scope\nclient: a:B": False}
    said |= {"extends: scope\nclient: a:B\ngraphs: true": True}
    for text, graphs in said.items():
        assert method_of(resolve({"method": write(tmp_path, text)})).graphs == graphs


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("", "must build on a method"),
        ("- scope", "`key: value` lines"),
        ("extends: [", "not valid YAML"),
        ("extends: scope\nextends: fedavg", "duplicate key"),
        ("extends: skope", "Did you mean 'scope'"),
        ("extends: idea.yaml", "extends itself"),
        ("extends: scope\nclinet: a:B", "Did you mean 'client'"),
        ("extends: scope\nclient: Client", "module:Class"),
        ("extends: scope\nclient: idea:Gone", "no attribute 'Gone'"),
        ("extends: scope\nclient: nowhere:Client", "No module named 'nowhere'"),
        ("extends: scope\nclient: pathlib:Path", "must be a subclass"),
        ("extends: scope\nclient: scope_flwr.clients:FedAvgClient", "do not fit together"),
        ("extends: scope\nsettings: {pull: 0.1}", "declare a setting as"),
        ("extends: scope\nsettings: {lr: {default: 1}}", "'lr' is taken"),
        ("extends: scope\nsettings: {my-pull: {default: 1}}", "cannot be a setting's name"),
        ("extends: scope\nsettings: {pull: {default: null}}", "add `type:`"),
        ("extends: scope\nsettings: {pull: {default: 0, above: 0}}", "must be above 0"),
        ("extends: scope\nsettings: {pull: {default: 1, minimum: 0}}", "no key 'minimum'"),
        ("extends: scope\nfixed: {do_drfit: false}", "Did you mean 'do_drift'"),
        ("extends: scope\nnetworks: [vgg]", "networks"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, yaml, message):
    with pytest.raises(ScopeError, match=message):
        check_method(resolve({"method": write(tmp_path, yaml)}))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def further_losses(self, z, y): return {'x': z.sum(1)}", r"'x' must be .* not \(8,\)"),
        ("def further_losses(self, z, y): return z.sum()", "named terms"),
        ("def further_losses(self, z, y): return 1 / 0", r"ZeroDivisionError.*idea\.py, line 4"),
        ("def further_losses(self, z, y): return self.settings.pul", "no setting 'pul'"),
        ("def aggregate(self, round): return {}", "must return a site's names and shapes"),
        ("def aggregate(self, round): round.state['x'] = set()", "cannot be checkpointed"),
        ("def aggregate(self, round): round.state[1] = 2", "not text"),
        ("def aggregate(self, round): round.previous['head.bias'] += 1", "read-only"),
        ("def oops(", r"SyntaxError"),
    ],
)
def test_a_mistake_in_the_code_is_named(tiny, tmp_path, body, message):
    role, base = ("strategy", "ScopeStrategy") if "aggregate" in body else ("client", "ScopeClient")
    package = "strategies" if role == "strategy" else "clients"
    code = f"from scope_flwr.{package} import {base}\n\nclass Mine({base}):\n    {body}"
    idea = write(tmp_path, f"extends: scope\n{role}: idea:Mine", code)
    with pytest.raises((ScopeError, ValueError)):
        train(tiny, tmp_path / "out", idea, comm=1, local_epochs=1, head_init="random")
    assert re.search(message, RunFolder(tmp_path / "out").error())


@pytest.fixture
def installed(tmp_path, monkeypatch, example):
    """What pip leaves for a package that has the entry point."""
    root = tmp_path / "site-packages"
    shutil.copytree(example.parent, root / "my_ideas")
    (root / "my_ideas/__init__.py").touch()
    (root / "my_ideas-1.dist-info").mkdir()
    (root / "my_ideas-1.dist-info/METADATA").write_text("Name: my-ideas\nVersion: 1\n")
    points = "[scope_flwr.methods]\ncompact = my_ideas:compact.yaml\n"
    (root / "my_ideas-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(root)
    importlib.invalidate_caches()


@pytest.mark.usefixtures("installed")
def test_a_deployed_site_runs_an_installed_method_with_secure_sums(sites):  # noqa: F811
    assert resolve({"method": "compact", "sites": "a+b+c"}).secure_aggregation
    folder = sites.train(method="compact", compact_weight=0.5, secure_aggregation=True)
    assert all(event["compact"] > 0 for event in folder.events() if event["event"] == "train")
    assert folder.result()["privacy"]["secure_aggregation"]
    assert scope_flwr.load(sites.root / "state/a/latest").classes == ["across", "down", "plain"]


@pytest.mark.parametrize("key", ["method", "recipe_of"])
def test_a_deployed_site_never_loads_a_file_that_a_run_names(sites, tmp_path, key):  # noqa: F811
    idea = write(tmp_path, "extends: scope\nclient: idea:Client", f"open('{tmp_path}/ran', 'w')")
    with pytest.raises(ScopeError, match="only what it has installed"):
        sites.train(**{key: idea})
    sites.tamper = lambda _, ins: rewritten(ins, **{key: idea})
    with pytest.raises(ScopeError, match=r"At a, b, c: It runs only what it has installed"):
        sites.train()
    sites.tamper = lambda _, ins: rewritten(ins, **{key: "compact"})
    with pytest.raises(
        ScopeError, match=r"At a, b, c: It refuses the settings.*compact is not known"
    ):
        sites.resume()
    assert not (tmp_path / "ran").exists()
