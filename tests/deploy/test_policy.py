"""A site's policy and audit log, its keys, and starting from an earlier run."""

import datetime
import hashlib
import json
import shutil

import numpy as np
import pytest
from cryptography import x509
from flwr.common import FitIns, Parameters
from typer.testing import CliRunner

from scope_flwr.cli.main import app
from scope_flwr.config import resolve
from scope_flwr.deploy import certificates, membership, node
from scope_flwr.deploy.bundles import Bundle, write_bundles
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.errors import ScopeError
from scope_flwr.federation.methods import check_start
from scope_flwr.store.folder import RunFolder
from scope_flwr.training.runtime import backbone_of
from scope_flwr.wire import flatten
from tests.deploy.helpers import audit_of, packet_of, rewritten, step_of
from tests.deploy.test_methods import deploy
from tests.helpers import tensors


def invoke(*words):
    return CliRunner().invoke(app, ["deploy", *map(str, words)], catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("policy", "given", "cause"),
    [
        (
            {"allow_methods": ["frozen", "lora"]},
            {},
            "allows only the methods frozen, lora, not scope",
        ),
        ({"allow_methods": []}, {}, r"allows only the methods \(none\)"),
        ({"allow_models": ["facebook/dinov2-small"]}, {}, "allows only the models facebook"),
        ({"require_secure_aggregation": True}, {}, "requires secure aggregation"),
        ({"privacy_budget": 8}, {}, "requires dp_epsilon"),
        ({"privacy_budget": 2}, {"dp_epsilon": 3, "comm": 1}, "privacy_budget is ε = 2"),
        ({"min_class_images": 2}, {"group_pattern": r"(\d+)"}, "no group_pattern from a run"),
        ({"min_class_images": 2}, {"max_per_class": 1}, "no class with so many"),
    ],
)
def test_a_policy_refuses_what_it_forbids_and_says_why(sites, policy, given, cause):
    sites.configs[0] |= policy
    with pytest.raises(ScopeError, match=rf"cannot start without c.\nAt c: Its policy.* {cause}"):
        sites.train(**given)
    (entry,) = audit_of(sites.root / "state/c")
    assert entry["refusal"].startswith("Its policy") and "fields" not in entry


@pytest.mark.parametrize(
    "given", [{"max_per_class": 5}, {"label_checks": False}, {"pixel_rule": 2}]
)
def test_a_private_run_cannot_change_what_epsilon_is_for(sites, given):
    with pytest.raises(ScopeError, match=f"At a, b, c: With dp_epsilon .*{next(iter(given))}"):
        sites.train(dp_epsilon=1, **given)


def test_a_run_cannot_hide_a_sites_patients_by_an_older_reading(sites):
    for site in "abc":
        paths = sorted(
            path.relative_to(sites.images / site) for path in sites.images.glob(f"{site}/*/*")
        )
        rows = [f"{path},{path.parent},p{number // 2}" for number, path in enumerate(paths)]
        (sites.images / site / "labels.csv").write_text("\n".join(["path,label,subject_id", *rows]))
    result = sites.train(dp_epsilon=3, comm=0, data_reading="first_release").result()
    assert result["privacy"]["unit"] == "group"


def test_a_policy_holds_at_every_request(sites):
    sites.configs[0]["allow_methods"] = ["scope"]
    fedavg = {"method": "fedavg", "private_blocks_count": 0, "do_drift": False}
    fedavg |= {"agg_strategy": "fedavg", "ttablend_target": "none"}
    sites.tamper = lambda _, ins: rewritten(ins, **fedavg) if step_of(ins)[1] == 2 else ins
    with pytest.raises(ScopeError, match="At c: Its policy allows only the methods scope"):
        sites.train()


@pytest.mark.parametrize("kind", ["train", "centre", "mix"])
def test_a_method_that_does_not_train_cannot_be_asked_to(sites, kind):
    sites.train(method="frozen", comm=0, private_blocks_count=0, adapter_blocks="none")
    ins = next(ins for site, ins, _ in reversed(sites.heard) if site == "c")
    asked = FitIns(ins.parameters, ins.config | {"fields": json.dumps({"step": [kind, 1, 0]})})
    assert "has no such exchange" in sites.answer(0, asked).status.message


def test_a_run_cannot_ask_whether_a_file_exists(sites, tmp_path):
    sites.tamper = lambda _, ins: rewritten(ins, method=str(tmp_path / "Smith, J.png"))
    (tmp_path / "Smith, J.png").touch()
    with pytest.raises(ScopeError, match="method must be a plain name"):
        sites.train()


def test_a_small_class_is_in_nothing_that_a_site_sends(sites):
    sites.configs[0]["min_class_images"] = 6  # it trains on 8, 8 and 5, and validates on 2, 2 and 1
    run = sites.train(comm=1, common_start=False)  # A site then scores its own model too.
    assert "c has no images of: plain." in run.result()["warnings"]
    sent = {step_of(ins): packet_of(reply) for site, ins, reply in sites.heard if site == "c"}
    assert sent["hello", 0].fields["classes"] == ["across", "down"]
    assert sent["count", 0].sections["counts"]["classes"].tolist() == [8, 8, 0]
    assert not sent["head", 0].sections["head"]["cross"][:, 2].any()
    assert not np.any([sent["train", 1].fields[tally] for tally in ("incoming", "local")])


def test_a_floor_on_classes_refuses_a_method_that_uploads_single_images(sites):
    sites.configs[0]["min_class_images"] = 2
    with pytest.raises(ScopeError, match=r"At c: .* uploads a row for each image"):
        deploy(sites, "fedpall")


def test_a_sites_own_groups_hold_whatever_the_run_says(sites):
    sites.configs[0]["group_pattern"] = r"(\d+)"
    sites.configs[1]["group_pattern"] = r"down(\d+)"  # which leaves most images without one
    privacy = sites.train(dp_epsilon=3, comm=1, local_steps=1).result()["privacy"]
    assert [own["unit"] for own in privacy["sites"].values()] == ["image", "image", "group"]
    assert privacy["unit"] == "image"


def test_the_audit_log_has_every_reply(sites, tmp_path):
    run = sites.train().result()["run"]
    replies = [packet_of(reply) for site, _, reply in sites.heard if site == "a"]
    entries = audit_of(tmp_path / "state/a")
    assert len(entries) == len(replies) == 8
    for entry, reply in zip(entries, replies, strict=True):
        assert (entry["run"], entry["fields"]) == (run, reply.fields)
        assert {name: (own["shape"], own["sha256"]) for name, own in entry["arrays"].items()} == {
            name: (list(array.shape), hashlib.sha256(array.tobytes()).hexdigest())
            for name, array in flatten(reply.sections).items()
        }
    write_bundles(tmp_path / "federation", ["a"], "localhost", 8000)
    with (tmp_path / "state/a/audit.jsonl").open("a") as log:
        log.write('{"cut short')
    assert node.NOT_OURS in sites.answer(1, FitIns(Parameters([], ""), {})).status.message
    assert [entry is None for entry in audit_of(tmp_path / "state/a")[-3:]] == [False, True, False]
    said = invoke("audit", tmp_path / "federation/sites/a", "--state", tmp_path / "state/a")
    said = " ".join(said.split())
    assert "ε =" not in said and "left without differential privacy" in said
    assert "In the clear: its name" in said and "each class's mean feature" in said


def test_nothing_leaves_that_cannot_be_put_on_record(sites, tmp_path):
    (tmp_path / "state/c/audit.jsonl").mkdir(parents=True)
    with pytest.raises(ScopeError, match=r"At c: It cannot write its audit log \(Is a directory\)"):
        sites.train()


@pytest.fixture
def federation(sites, tmp_path):
    """Sites that made their own keys, and whose nodes use them."""
    folder = tmp_path / "federation"
    (tmp_path / "keys").mkdir()
    for name in "abc":
        invoke("key", tmp_path / name, name)
        shutil.copy(tmp_path / name / f"{name}.pub", tmp_path / "keys")
    invoke("init", folder, "--sites", "a,b,c", "--host", "localhost", "--keys", tmp_path / "keys")
    assert not list(folder.rglob("node.key"))
    for name in "abc":
        shutil.copytree(folder / "sites" / name, tmp_path / name, dirs_exist_ok=True)

    def answer(number, ins):
        config = NodeConfig.of(sites.configs[number], tmp_path)
        return node.answer_as(ins, config, Bundle.open(tmp_path / config.name, "site"))

    sites.answer = answer
    return folder


def test_a_site_that_requires_secure_sums_trusts_only_the_keys_that_it_has(sites, federation):
    root, secure = federation.parent, {"secure_aggregation": True, "comm": 1, "quorum": 1}
    sites.configs[0]["require_secure_aggregation"] = True
    sites.add("d")
    invoke("add-site", federation / "coordinator", "d", "--output", root / "d")
    with pytest.raises(ScopeError, match=r"At c: Its policy .* has no peers/d.pub"):
        sites.train(**secure)
    shutil.copy(root / "a/a.pub", root / "c/peers/d.pub")
    with pytest.raises(ScopeError, match=r"At c: The key that it was shown for d is not its peers"):
        sites.resume()
    shutil.copy(federation / "coordinator/nodes/d.pub", root / "c/peers")
    assert not sites.resume().result()["warnings"]


def test_mistakes_with_keys_are_named_and_change_nothing(federation):
    root, coordinator = federation.parent, federation / "coordinator"
    for words, cause in [
        (("add-site", coordinator, "A"), "a site already"),
        (("add-site", coordinator, "../d"), "distinct names"),
        (("add-site", coordinator, "d", "--key", root / "a/a.pub"), "a and d have the same key"),
        (("add-site", coordinator, "d", "--key", root / "a/node.key"), "not the public half"),
        (("add-site", coordinator, "d", "--output", root / "a"), "never overwritten"),
        (("remove-site", coordinator, "aa"), "Did you mean 'a'"),
        (("key", root / "a", "a"), "never overwritten"),
        (("node", federation / "sites/a"), "has no node.key"),
    ]:
        with pytest.raises(ScopeError, match=cause):
            invoke(*words)
    assert Bundle.open(coordinator, "coordinator").sites() == ["a", "b", "c"]


def test_a_renewed_certificate_is_good_for_the_sites_old_authority(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "SERVER_DAYS", 10)
        patch.setattr(certificates, "AUTHORITY_DAYS", 100)
        write_bundles(tmp_path / "f", ["a"], "link.example.org", 8000)
    write_bundles(tmp_path / "other", ["a"], "link.example.org", 8000)
    bundle = Bundle.open(tmp_path / "f/coordinator", "coordinator")
    assert len(membership.expiry_warnings(bundle)) == 1
    with pytest.raises(ScopeError, match="another federation"):
        membership.renew(bundle, tmp_path / "other/authority")
    assert "must replace its ca.crt" in invoke(
        "renew", bundle.path, "--authority", tmp_path / "f/authority"
    )
    server, old, new = (
        x509.load_pem_x509_certificate((tmp_path / "f" / name).read_bytes())
        for name in ("coordinator/server.pem", "sites/a/ca.crt", "coordinator/ca.crt")
    )
    server.verify_directly_issued_by(old)
    assert new.not_valid_after_utc > server.not_valid_after_utc
    assert server.not_valid_after_utc > old.not_valid_after_utc + datetime.timedelta(days=700)
    assert not membership.expiry_warnings(bundle) and not membership.renew(
        bundle, tmp_path / "f/authority"
    )


def test_a_fourth_site_with_a_new_class_starts_from_the_earlier_model(sites, tmp_path):
    first = sites.train(select_by="last", comm=1)
    sites.add("d")
    shutil.copytree(sites.images / "d/plain", sites.images / "d/blank")
    shutil.rmtree(sites.images / "d/plain")
    sites.folder, sites.heard = RunFolder(tmp_path / "second"), []
    result = sites.train(init_from=first.path, comm=1, lr=1e-9, select_by="last").result()
    assert result["classes"] == ["across", "blank", "down", "plain"]
    assert "head" not in [step_of(ins)[0] for _, ins, _ in sites.heard]
    assert not any(str(tmp_path) in ins.config["address"] for _, ins, _ in sites.heard)
    before, after = tensors(first), tensors(sites.folder)
    np.testing.assert_allclose(
        after["shared/block3_qkv.b"], before["shared/block3_qkv.b"], atol=1e-6
    )
    np.testing.assert_allclose(
        after["shared/head.weight"][[0, 2, 3]], before["shared/head.weight"], atol=1e-6
    )
    start = next(e for e in sites.folder.events() if e["event"] == "validation")
    assert start["round"] == 0 and start["sites"]["a"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_experts": 2, "seed": 1}, "Give num_experts=4[.]"),
        ({"test_domain": "Red"}, "trained on Red"),
        ({"dp_epsilon": 1}, "features of one length"),
        ({"init_from": "nowhere"}, "not a finished run's folder"),
    ],
)
def test_an_earlier_model_that_does_not_fit_is_refused(tiny, finished, change, cause):
    settings = resolve(tiny | {"init_from": finished.path} | change)
    with pytest.raises(ScopeError, match=cause):
        check_start(settings, backbone_of(settings).fingerprint)
