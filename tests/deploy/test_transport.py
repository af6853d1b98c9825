"""What a bad line, a node that returns and a node of another release cost."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import ArrayRecord, Error, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.common import FitIns, Parameters
from flwr.common.constant import ErrorCode
from flwr.proto import fleet_pb2
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

import scope_flwr
from scope_flwr.config import resolve
from scope_flwr.deploy import asking, connections, daemons, roster
from scope_flwr.deploy.bundles import Bundle, write_bundles
from scope_flwr.deploy.gate import Members, Refusal
from scope_flwr.deploy.status import SiteStatus, ask_statuses
from scope_flwr.errors import ScopeError
from scope_flwr.flower import fleet, messages
from scope_flwr.flower.environment import private_environment
from scope_flwr.flower.flower_run import App
from scope_flwr.flower.processes import Supervised, free_port, new_scratch
from scope_flwr.privacy.identity import read_private_key
from tests.deploy import echo
from tests.deploy.helpers import Federation, step_of
from tests.helpers import ROOT, wait_for

PROTOBUF = {"content-type": "application/protobuf"}
LOST = SimpleNamespace(has_error=lambda: True, error=Error(ErrorCode.NODE_UNAVAILABLE))


class Enough(BaseException):
    pass


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    write_bundles(folder := tmp_path_factory.mktemp("bundles"), ["a"], "127.0.0.1", 8000)
    return folder


@pytest.fixture
def facing(bundles, monkeypatch):
    """Have a node call `respond` in the place of a SuperLink, until it has paused three times."""

    def facing(respond):
        seen = SimpleNamespace(urls=[], said=[], pauses=[])

        def handle(transport, request):
            seen.urls.append(request.url)
            return respond(request)

        def sleep(seconds):
            seen.pauses.append(seconds)
            if len(seen.pauses) == 3:
                raise Enough

        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)
        monkeypatch.setattr(fleet, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: 0))
        monkeypatch.setattr(fleet.FleetNode, "_beat", lambda self: None)
        key = read_private_key(bundles / "sites/a/node.key")
        node = fleet.FleetNode("127.0.0.1:8000", bundles / "sites/a/ca.crt", key, seen.said.append)
        with pytest.raises(Enough):
            node.serve(None, None)
        return seen

    return facing


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(
    ("code", "parts", "words"),
    [
        (307, {"headers": {"location": "http://127.0.0.1:8001/"}}, "never follows"),
        (200, {"html": "<p>Sign in</p>"}, "cannot read"),
        (200, {"headers": PROTOBUF, "content": b"\xff\xff\xff"}, "cannot read"),
        (500, {}, "status 500"),
        (503, {}, "Cannot reach"),
        (401, {"text": "No.\x1b[2J"}, "refuses this node. No.[2J"),
    ],
)
def test_a_node_says_what_is_wrong_pauses_and_stays_at_its_address(
    facing, joined, code, parts, words
):
    def respond(request):
        if joined and request.url.path.endswith("activate-node"):
            return httpx.Response(200, headers=PROTOBUF)
        return httpx.Response(code, **parts)

    seen = facing(respond)
    assert len(seen.said) == 1 and words in seen.said[0]
    assert seen.pauses == [fleet.RETRY_SECONDS] * 3
    assert {(url.scheme, url.port) for url in seen.urls} == {("https", 8000)}


def test_a_node_outlives_a_request_that_is_no_message(facing):
    waiting = fleet_pb2.PullMessagesResponse(messages_list=[{}], message_object_trees=[{}])
    answers = {"pull-messages": waiting.SerializeToString(), "pull-object": b"\x08\x01\x10\x01"}

    def respond(request):
        content = answers.get(request.url.path.rpartition("/")[2], b"")
        return httpx.Response(200, headers=PROTOBUF, content=content)

    assert "cannot read" in facing(respond).said[-1]


def test_a_node_that_cannot_go_on_sends_its_reply_and_then_signs_off(bundles, monkeypatch):
    calls = []
    key = read_private_key(bundles / "sites/a/node.key")
    node = fleet.FleetNode("127.0.0.1:8000", bundles / "sites/a/ca.crt", key, print)
    node._node = 7
    monkeypatch.setattr(node, "_serve_one", lambda answer: not calls.append("replied"))
    monkeypatch.setattr(node._client, "leave", lambda node: calls.append("left"))
    node.serve(None, lambda: len(calls) < 2)
    assert calls == ["replied", "replied", "left"]


def test_a_node_names_a_coordinator_of_an_earlier_release(facing):
    (said,) = facing(lambda request: httpx.Response(200, headers=PROTOBUF)).said
    assert f"scope-flwr 0.2.0 or earlier, and this node {scope_flwr.__version__}" in said


def test_a_server_of_the_first_release_gets_an_error_that_it_can_show():
    metadata = Metadata(1, "id", 1, 2, "", "", time.time(), 60, "train")
    request = make_message(metadata, RecordDict({"fitins.parameters": ArrayRecord()}))
    reply = messages.replied(request, lambda ins: messages.failure("Not ours."))
    assert reply.error.reason == f"It runs scope-flwr {scope_flwr.__version__}. Not ours."


@pytest.mark.parametrize(
    ("headers", "named"),
    [
        ({}, "scope-flwr 0.1.0 or Flower's own flower-supernode"),
        ({"scope-activity": "{}"}, "scope-flwr 0.2.0"),
        ({"scope-release": "9.1.0"}, "scope-flwr 9.1.0"),
        ({"scope-release": "\x1b[2J"}, "another release"),
    ],
)
def test_the_gate_names_a_node_of_another_release(bundles, headers, named):
    key, request = read_private_key(bundles / "sites/a/node.key"), httpx.Request("POST", "/")
    request.headers.update(headers)
    signer = NodeAuthHttpInterceptor(key, key.public_key())
    signer.intercept(SimpleNamespace(request=request), lambda context: None)
    members = Members(bundles / "coordinator/nodes", lambda key: None, (log := []).append)
    members.refresh()
    with pytest.raises(Refusal, match=f"It runs {named}, and the coordinator runs") as refusal:
        members.admit(request.headers)
    assert members.statuses()["a"].refused == str(refusal.value)
    assert log[-1] == f"a is refused. {refusal.value}"


@pytest.mark.parametrize("silent_seconds", [1, 600])
def test_a_run_says_why_the_gate_refused_a_site(sites, monkeypatch, silent_seconds):
    del sites.configs[0]
    status = SiteStatus(connected=False, refused="It is old.", silent_seconds=silent_seconds)
    monkeypatch.setattr(roster, "refused_sites", lambda: {"c": status})
    with pytest.raises(ScopeError, match="At c: It is old"):
        sites.train()


def test_a_key_passes_to_another_process_only_once_the_first_is_silent(monkeypatch):
    known = connections.Connections(SimpleNamespace(disconnect=lambda key: None))
    monkeypatch.setattr(connections, "REPLACEABLE_SECONDS", 3600)
    assert known.join(b"key", "first") and known.join(b"key", "first")
    assert not known.join(b"key", "second") and not known.hear(b"key", "second")
    monkeypatch.setattr(connections, "REPLACEABLE_SECONDS", 0)
    assert known.join(b"key", "second") and not known.hear(b"key", "first")


def test_a_site_that_returns_is_not_left_out(sites, monkeypatch):
    send, lost = sites.send, []

    def losing(number, ins, *rest):
        reply = send(number, ins, *rest)
        if number == 0 and step_of(ins) == ("train", 1) and ins not in lost:
            lost.append(ins)
            return LOST
        return reply

    monkeypatch.setattr(sites, "send", losing)
    events = list(sites.train(join_timeout=60).events())
    assert lost and not [event for event in events if event["event"] == "left_out"]
    assert (sites.root / "state/c/site.log").read_text().count("round 1: train done") == 1


@pytest.mark.parametrize(("online", "sent"), [([], 1), ([7], asking.MOST_LOSSES)])
def test_a_node_that_stays_away_or_keeps_dying_is_given_up(online, sent):
    asked = []
    mailbox = SimpleNamespace(nodes=lambda: online, send=lambda *given: asked.append(given) or LOST)
    settings = resolve({"join_timeout": 60 if online else 0.01})
    result = asking.ask(mailbox, 7, "a", FitIns(Parameters([], ""), {}), settings, print)
    assert result.status.message == asking.LOST and len(asked) == sent


def echoes(federation, faults, size):
    """What came of each fault at site a, whose node is started again whenever it ends."""
    operator = daemons.operator_port(Bundle.open(federation.coordinator, "coordinator"))
    output = federation.root / "echoes.json"

    def keep_up():
        if (node := federation.processes.get("a")) is None or node.poll() is not None:
            words = [sys.executable, "-m", "tests.deploy.echo", federation.folder / "sites/a"]
            variables = os.environ | daemons.SMALL_CHUNKS
            federation.processes["a"] = subprocess.Popen(words, cwd=ROOT, env=variables)
        return True

    wait_for(lambda: keep_up() and ask_statuses(operator)["a"].connected)
    config = {"faults": "+".join(faults), "bytes": size, "output": str(output)}
    with daemons.connected(operator) as cli:
        app = App("tests.deploy.echo:server", config)
        cli.run(app, federation.root / "flower.log", output.exists, keep_up)
    return json.loads(output.read_text())


@pytest.mark.slow
@pytest.mark.flower
def test_each_loss_is_made_good_and_flowers_own_node_is_named(tiny, tmp_path, monkeypatch):
    # The link runs the echoing server, and `flwr run` imports it first to check the app.
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with Federation(tmp_path, tiny, "ab") as federation:
        federation.start_link()
        found = echoes(federation, echo.FAULTS, 2**21)
        print(json.dumps(found, indent=1))  # with each fault's seconds, for pytest -s
        assert all(own["echoed"] for own in found.values())
        assert not found["a chunk's answer is lost"]["notes"]
        notes = {note for own in found.values() for note in own["notes"]}
        assert notes == {"asking a again, since the request or its reply was lost"}

        site = federation.folder / "sites/b"
        words = ["flower-supernode", "--superlink", f"127.0.0.1:{federation.port}"]
        words += ["--root-certificates", site / "ca.crt", "--port", str(free_port())]
        words += ["--auth-supernode-private-key", site / "node.key"]
        named = "It runs scope-flwr 0.1.0 or Flower's own flower-supernode"
        with (tmp_path / "b.log").open("wb") as log:
            scratch = new_scratch()
            stock = Supervised(
                list(map(str, words)), scratch, private_environment(scratch), log=log
            )
        with closing(stock):
            wait_for(lambda: named in federation.said("b"), 120)
        assert f"b is refused. {named}" in federation.said("link")
