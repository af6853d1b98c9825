import shutil
import stat
import threading

import pytest
from cryptography import x509
from flwr.common import FitIns, ndarrays_to_parameters

import scope_flwr
from scope_flwr.deploy.bundles import Bundle, write_bundles
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.errors import ScopeError
from scope_flwr.flower import messages
from scope_flwr.store.folder import RunFolder
from tests.deploy.helpers import deployed, rewritten, simulated, step_of
from tests.helpers import same, tensors, write_tiny_vit


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_classes_are_agreed_by_name_and_each_site_keeps_its_own_model(sites, tmp_path):
    shutil.rmtree(sites.images / "a/across")
    (sites.images / "b/down").rename(sites.images / "b/Down")
    result = sites.train().result()
    assert result["classes"] == ["across", "down", "plain"]
    assert result["warnings"] == ["a has no images of: across."]
    expected = simulated(deployed(sites.tiny), sites.images, tmp_path / "simulated")
    assert same(tensors(sites.folder), tensors(expected))

    scope_flwr.export(tmp_path / "state/c/latest", tmp_path / "export")
    assert "shared/block1_qkv.a" in tensors(RunFolder(tmp_path / "export"))
    found = scope_flwr.load(tmp_path / "export").predict(sites.images / "c/down")
    assert {prediction.label for prediction in found} == {"down"}


def test_the_run_config_cannot_name_a_nodes_files(sites, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    places = dict.fromkeys(("output_dir", "cache_dir", "dataset", "data_dir"), str(elsewhere))
    sites.tamper = lambda _, ins: rewritten(ins, model=str(elsewhere), device="cuda", **places)
    assert sites.train(comm=1).result() and not elsewhere.exists()


@pytest.mark.parametrize("model", ["{vit}", "hf-hub:{vit}", "../tiny/vit"])
def test_a_node_without_local_weights_reads_no_path_for_them(sites, model):
    del sites.configs[0]["model"]
    sites.tamper = lambda _, ins: rewritten(ins, model=model.format(vit=sites.tiny["model"]))
    with pytest.raises(ScopeError, match="At c: It cannot load the backbone"):
        sites.train()


def test_a_run_id_is_no_path(sites, tmp_path):
    sites.tamper = lambda _, ins: rewritten(ins, run="../../../elsewhere")
    with pytest.raises(ScopeError, match="run id"):
        sites.train()
    assert not list(tmp_path.rglob("elsewhere"))


def test_only_the_node_config_consents(sites, tmp_path):
    sites.configs[1]["release_private_trunk"] = sites.configs[2]["release-private-trunk"] = True
    with pytest.raises(ScopeError, match=r"without c\.\nAt c: .*release_private_trunk = true"):
        sites.train(ttablend_target="both")
    sites.configs[0]["release_private_trunk"] = True

    def withdraw(number, ins):
        if step_of(ins)[0] == "finish":
            sites.configs[0]["release_private_trunk"] = False
        return rewritten(ins, release_private_trunk=True)

    sites.tamper = withdraw
    with pytest.raises(ScopeError, match="At c: This site has not consented"):
        sites.resume()
    sites.configs[0]["release_private_trunk"], sites.tamper = True, lambda _, ins: ins
    assert "library/2/block1_qkv.a" in tensors(sites.resume())
    assert scope_flwr.load(sites.folder.path).predict(sites.images / "a/down")


def test_trained_private_blocks_cannot_be_declared_shared(sites):
    def unveil(_, ins):
        return rewritten(ins, private_blocks_count=0) if step_of(ins) == ("train", 2) else ins

    sites.tamper = unveil
    with pytest.raises(ScopeError, match="settings are not those with which it joined"):
        sites.train()


def test_file_names_stay_in_the_sites_log(sites, tmp_path):
    (sites.images / "b/down/patient-4711.png").write_bytes(b"\x89PNG broken")
    with pytest.raises(ScopeError, match="At b: Its images cannot all be read"):
        sites.train()
    assert "patient-4711" in (tmp_path / "state/b/site.log").read_text()
    assert b"patient-4711" not in everything_in(sites.folder.path)
    sites.folder = RunFolder(tmp_path / "skipping")
    sites.train(skip_bad_images=True, comm=1)
    told = everything_in(sites.folder.path)
    assert b"patient-4711" not in told and str(sites.images).encode() not in told


def test_patients_folders_never_become_class_names(sites):
    shutil.move(sites.images / "a", sites.images / "tumour")
    shutil.move(sites.images / "tumour", (sites.images / "a").mkdir() or sites.images / "a")
    with pytest.raises(ScopeError, match="At a: Its data is missing, or is not laid out"):
        sites.train()


def test_a_lost_request_is_sent_again(monkeypatch):
    class Forgetful:
        pushed = 0

        def push_messages(self, messages):
            self.pushed += 1
            return [self.pushed]

        def pull_messages(self, ids):
            return ["reply"] if 2 in ids else []

    monkeypatch.setattr(messages, "REMIND_SECONDS", 0.05)
    monkeypatch.setattr(messages, "Message", lambda *args, **options: None)
    ins, reminders = FitIns(ndarrays_to_parameters([]), {}), []
    assert messages.Mailbox(Forgetful(), 0.01).send(1, ins, 0.2) is None
    assert messages.Mailbox(Forgetful(), 0.01).send(1, ins, 60, reminders.append) == "reply"
    assert len(reminders) == 1


def test_a_slow_upload_holds_up_no_other_and_not_past_the_timeout(monkeypatch):
    uploading, ended = threading.Event(), threading.Event()

    class Slow:
        def push_messages(self, nodes):
            return nodes

        def pull_messages(self, ids):
            if ids == [1]:
                uploading.set()
                ended.wait()
            return ["reply"]

    monkeypatch.setattr(messages, "Message", lambda content, node, *args, **options: node)
    mailbox, ins = messages.Mailbox(Slow(), 0.01), FitIns(ndarrays_to_parameters([]), {})
    assert mailbox.send(1, ins, 0.5) is None and uploading.wait(60)
    assert mailbox.send(2, ins, 60) == "reply"
    ended.set()


def test_the_start_names_who_is_missing_or_wrong(sites, tmp_path):
    sites.configs[0]["model"] = str(write_tiny_vit(tmp_path / "other", seed=1))
    sites.configs[3] = sites.config("a") | {"state": str(tmp_path / "twin")}
    sites.configs[4] = sites.config("a") | {"name": "visitor"}
    with pytest.raises(ScopeError) as caught:
        sites.train(sites="a+b+c+d")
    assert str(caught.value).splitlines() == [
        "The run cannot start without a, c, d.",
        "At a: Two nodes give this name, so neither is used.",
        "At c: Its backbone's weights are not the server's.",
        "At d: It is not connected.",
    ]


def test_a_site_is_its_name_and_a_latecomer_cannot_take_it(sites, tmp_path):
    def shuffle(number, ins):
        if step_of(ins) == ("train", 1) and number == 2:
            sites.configs[7] = sites.config("a") | {"state": str(tmp_path / "twin")}
        if step_of(ins) == ("train", 2) and 8 not in sites.configs:
            sites.configs[8] = sites.configs[0]
            sites.nodes = lambda: [1, 2, 7, 8]
        return ins

    sites.tamper = shuffle
    sites.train(comm=3, quorum=1)
    assert "A second node calls itself a" in sites.folder.metrics.read_text()
    expected = simulated(deployed(sites.tiny, comm=3), sites.images, tmp_path / "simulated")
    assert same(tensors(sites.folder), tensors(expected))


def test_below_the_quorum_the_run_fails_and_resumes_without_training_twice(sites, tmp_path):
    sites.tamper = lambda n, ins: None if n and step_of(ins) == ("train", 2) else ins
    with pytest.raises(ScopeError, match=r"Round 2 failed: its quorum is 2.\nAt a, b: No reply"):
        sites.train()
    sites.tamper = lambda _, ins: ins
    sites.resume()
    log = (tmp_path / "state/c/site.log").read_text()
    assert log.count("round 2: train done") == 1 and "is not repeated" in log
    expected = simulated(deployed(sites.tiny), sites.images, tmp_path / "simulated")
    assert same(tensors(sites.folder), tensors(expected))


def test_a_site_that_missed_the_close_gets_its_model_by_resuming(sites, tmp_path):
    sites.tamper = lambda n, ins: None if not n and step_of(ins)[0] == "finish" else ins
    assert sites.train().result()["sites_without_model"] == ["c"]
    sites.tamper = lambda _, ins: ins
    assert not sites.resume().result()["sites_without_model"]
    assert (tmp_path / "state/c/latest/model.safetensors").is_file()


def test_a_site_that_lost_its_state_says_so_rather_than_starting_afresh(sites, tmp_path):
    def lose(number, ins):
        for path in tmp_path.glob("state/c/runs/*/round-1.*") if step_of(ins)[1] == 2 else ():
            path.unlink()
        return ins

    sites.tamper = lose
    assert "state of round 1 is missing" in sites.train().result()["warnings"][0]


def test_a_site_reads_its_files_once_a_run_and_notices_a_change_when_it_joins_again(sites):
    def remove(number, ins):
        if step_of(ins) == ("train", 2):
            (sites.images / "c/down/down0.png").unlink(missing_ok=True)
        return ins

    sites.tamper = remove
    assert not sites.train().result()["warnings"]
    assert "Its images changed" in sites.resume(comm=3).result()["warnings"][0]


def test_the_bundles(tmp_path):
    folder = tmp_path / "federation"
    write_bundles(folder, ["a", "b"], "link.example.org", 8443)
    keys = {path: path.read_bytes() for path in folder.rglob("*.key")}
    assert len(set(keys.values())) == 4
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
    for part in ("coordinator", "sites/a", "sites/b"):
        held = everything_in(folder / part)
        assert (
            held.count(b"PRIVATE KEY-----") == 2 and keys[folder / "authority/ca.key"] not in held
        )
    server = x509.load_pem_x509_certificate((folder / "coordinator/server.pem").read_bytes())
    server.verify_directly_issued_by(
        x509.load_pem_x509_certificate((folder / "sites/a/ca.crt").read_bytes())
    )
    names = server.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert "link.example.org" in names.get_values_for_type(x509.DNSName)
    assert NodeConfig.read(folder / "sites/b/node.toml", {}).state == f"{folder}/sites/b/state"
    with pytest.raises(ScopeError, match="never overwritten"):
        write_bundles(folder, ["a"], "localhost", 1)
    with pytest.raises(ScopeError, match="not a site's folder"):
        Bundle.open(folder / "coordinator", "site")


@pytest.mark.parametrize(
    ("names", "host"),
    [
        (["a", "A"], "h"),
        (["../a"], "h"),
        ([""], "h"),
        (["a+b"], "h"),
        (["a"], "h:1"),
        (["a"], "0.0.0.0"),
    ],
)
def test_a_bad_name_or_host_writes_nothing(tmp_path, names, host):
    with pytest.raises(ScopeError, match=r"--sites|--host"):
        write_bundles(tmp_path / "federation", names, host, 8000)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"release_private_trunk": "false"}, "true or false"),
        ({"stat": "x"}, "Did you mean 'state'"),
        ({"data": ""}, "needs data"),
        ({"device": "gpu"}, "auto, cpu or cuda"),
        ({"allow_methods": "scope"}, "a list of names"),
        ({"privacy_budget": float("inf")}, "a number above 0"),
        ({"privacy_budget": True}, "a number above 0"),
        ({"min_class_images": 2.5}, "a whole number"),
        ({"require_secure_aggregation": "true"}, "true or false"),
    ],
)
def test_a_mistake_in_the_node_config(tmp_path, change, message):
    with pytest.raises(ScopeError, match=message):
        NodeConfig.of({"name": "a", "data": "d", "state": "s"} | change, tmp_path)
