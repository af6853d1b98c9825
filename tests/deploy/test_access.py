"""Who can do what at a real SuperLink and real nodes, all of them this test's own."""

import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys

import httpx
import psutil
import pytest
from flwr.proto import fleet_pb2
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from scope_flwr.deploy import daemons, node
from scope_flwr.deploy.bundles import Bundle
from scope_flwr.deploy.status import ask_statuses
from scope_flwr.flower import same_user
from scope_flwr.flower.environment import private_environment
from scope_flwr.flower.flower_run import FlowerCli
from scope_flwr.flower.private.superlink import superlink_app
from scope_flwr.privacy.identity import new_key, read_private_key
from scope_flwr.store.evaluation_file import NEW, VALIDATION
from scope_flwr.store.folder import RunFolder
from tests.deploy.helpers import PUBLIC, Federation, audit_of, deployed, write_sites
from tests.helpers import arguments, command, wait_for

NOBODY = 65534
HARMLESS_APP = """
import pathlib
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()

@client.train()
def train(message, context):
    pathlib.Path({marker!r}).touch()
    return Message(RecordDict(), reply_to=message)

@server.main()
def main(grid, context):
    asked = [Message(RecordDict(), node, "train") for node in grid.get_node_ids()]
    said = [reply.content["ending"]["cause"] for reply in grid.send_and_receive(asked)]
    pathlib.Path({answers!r}).write_text("\\n".join(said))
"""
HARMLESS_PROJECT = """
[project]
name = "harmless"
version = "1.0"
[tool.flwr.app]
publisher = "test"
components = {serverapp = "harmless:server", clientapp = "harmless:client"}
"""
FAST_CLOCK = """
import datetime
from flwr.supernode import node_auth_http_interceptor as signer
signer.now = lambda: datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=60)
"""

real = [pytest.mark.slow, pytest.mark.flower, pytest.mark.xdist_group("access")]


def with_real_processes(test):
    for mark in real:
        test = mark(test)
    return test


@pytest.fixture(scope="module")
def federation(tiny, tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("access"), tiny, "abc", policy={}) as federation:
        federation.start_all()
        federation.bundle = Bundle.open(federation.coordinator, "coordinator")
        federation.operator = daemons.operator_port(federation.bundle)
        wait_for(lambda: all(own.connected for own in ask_statuses(federation.operator).values()))
        yield federation


@pytest.fixture
def harmless(tmp_path):
    (app := tmp_path / "app").mkdir()
    files = {"marker": str(tmp_path / "marker"), "answers": str(tmp_path / "answers")}
    (app / "harmless.py").write_text(HARMLESS_APP.format(**files))
    (app / "pyproject.toml").write_text(HARMLESS_PROJECT)
    return app


@pytest.mark.parametrize("ask", [same_user.in_kernel_table, same_user.in_our_processes])
def test_a_connection_is_known_as_this_users_only_while_it_is_open(ask):
    if ask is same_user.in_kernel_table and sys.platform != "linux":
        pytest.skip("needs Linux")
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ports = (client.getsockname()[1], server.getsockname()[1])
            assert ask(*ports)
        assert not ask(*ports)


@with_real_processes
def test_the_public_port_refuses_every_call_but_the_nodes(federation, harmless, tmp_path):
    address, authority = f"127.0.0.1:{federation.port}", federation.bundle.authority
    paths = set(superlink_app(1).openapi()["paths"]) - {"/health"}
    closed = {path for path in paths if not re.match("/v1/fleet/(?!(un)?register|get-)", path)}
    assert all(
        any(word in path for path in closed)
        for word in ("start-run", "register-node", "acquire-task")
    )
    with httpx.Client(
        base_url=f"https://{address}", verify=ssl.create_default_context(cafile=authority)
    ) as public:
        assert {public.post(path).status_code for path in [*closed, "/scope/sites"]} == {403}
        assert {public.get(path).status_code for path in ("/docs", "/scope/sites")} == {403}
        assert {public.post(path).status_code for path in paths - closed} == {401}

    connection = {"address": address, "root-certificates": str(authority)}
    cli = FlowerCli(tmp_path, private_environment(tmp_path), connection)
    key = federation.coordinator / "nodes/a.pub"
    for words in (["run", str(harmless)], ["supernode", "register", str(key)]):
        assert re.search("403|nodes only|[Ff]orbidden|denied", cli.call(*words)["error-message"])
    with daemons.connected(federation.operator) as own:
        assert own.call("ls") == {"success": True, "runs": []}

    # Nor can a site, with its own key, register another.
    signer = read_private_key(federation.folder / "sites/a/node.key")
    signs = [NodeAuthHttpInterceptor(signer, signer.public_key())]
    client = FleetHttpClient.from_server_address(address, False, authority.read_bytes(), signs)
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        client.RegisterNode(
            fleet_pb2.RegisterNodeFleetRequest(
                public_key=public_key_to_bytes(new_key().public_key())
            )
        )


@with_real_processes
def test_a_node_has_no_port_and_the_operators_is_closed_to_other_users(federation):
    def listening(name):
        found = (one for process in federation.family(name) for one in process.net_connections())
        return {one.laddr.port for one in found if one.status == psutil.CONN_LISTEN}

    assert not listening("a") and listening("link") == {federation.port, federation.operator}
    if os.getuid():
        pytest.skip("only root can act as another user")
    # The interpreter's own files may be closed to that user, so it changes users once it has them.
    script = (
        f"import http.client as h, encodings.idna, os, sys; os.setuid(int(sys.argv[1]));"
        f"c = h.HTTPConnection('127.0.0.1', {federation.operator});"
        "c.request('GET', '/scope/sites'); print(c.getresponse().status)"
    )
    said = [
        subprocess.run([sys.executable, "-c", script, str(uid)], capture_output=True, text=True)
        for uid in (0, NOBODY)
    ]
    assert said[0].stdout == "200\n"
    assert said[1].stdout == "403\n" or "ConnectionResetError" in said[1].stderr


@with_real_processes
def test_the_coordinators_own_app_runs_at_no_site(federation, harmless, tmp_path):
    with daemons.connected(federation.operator) as cli:
        assert cli.call("run", str(harmless))["success"]
    wait_for(lambda: (tmp_path / "answers").exists() and (tmp_path / "answers").read_text())
    assert (tmp_path / "answers").read_text().splitlines() == [node.NOT_OURS] * 3
    assert not (tmp_path / "marker").exists()
    assert audit_of(federation.folder / "sites/a/state")[-1]["refusal"] == node.NOT_OURS


@with_real_processes
def test_the_deployment_pages_steps_from_the_first_run_to_a_sites_removal(
    federation, tiny, tmp_path
):
    def deploy(*words):
        done = command("deploy", *words)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def train(name, **changes):
        given = deployed(tiny, comm=1, output_dir=tmp_path / name, **changes)
        del given["secure_aggregation"]
        deploy("run", federation.coordinator, *arguments(given))
        return tmp_path / name

    first = train("study one")

    own = federation.folder / "sites/d"
    deploy("key", own, "d")
    deploy(
        "add-site", federation.coordinator, "d", "--key", own / "d.pub", "--output", tmp_path / "d"
    )
    shutil.copytree(tmp_path / "d", own, dirs_exist_ok=True)
    for name in "abc":
        shutil.copy(own / "d.pub", federation.folder / "sites" / name / "peers")
    write_sites(tiny, federation.images, "d")
    federation.configure("d")
    federation.configure("d", "share_scores = true")
    federation.patch("d", FAST_CLOCK)
    federation.start_node("d")
    wait_for(lambda: "Its clock is about 60 s ahead" in federation.said("d"))
    assert "Its clock" in ask_statuses(federation.operator)["d"].refused
    federation.kill("d")
    federation.variables.clear()
    federation.start_node("d")

    wait_for(lambda: ask_statuses(federation.operator)["d"].connected)
    (first / "evaluation.json").write_text("{}")
    assert "AUROC" in deploy("evaluate", federation.coordinator, first)
    scored = json.loads((first / "evaluation.json").read_text())["sites"]
    assert {site: scored[site]["scored_on"] for site in scored} == {"a+b+c": VALIDATION, "d": NEW}
    assert "<h1>study one</h1>" in (first / "report.html").read_text()
    assert [path.read_text() for path in first.glob("earlier/evaluation-*.json")] == ["{}"]
    for entry in audit_of(federation.folder / "sites/a/state"):
        if "refusal" not in entry:
            assert entry["arrays"].keys() <= {"masked/vector"} and entry["fields"].keys() <= PUBLIC

    deploy("renew", federation.coordinator, "--authority", federation.folder / "authority")
    wait_for(lambda: "renewed certificate is in use" in federation.said("link"))
    served = ssl.get_server_certificate(("127.0.0.1", federation.port))
    assert served == (federation.coordinator / "server.pem").read_text()
    assert list(RunFolder(train("second", init_from=first)).result()["clients"]) == list("abcd")

    assert "Earlier models still hold" in deploy("remove-site", federation.coordinator, "d")
    wait_for(lambda: "Its key is not one of the sites'" in federation.said("d"))
    assert list(ask_statuses(federation.operator)) == list("abc")
