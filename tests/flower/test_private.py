"""Which of Flower's private modules we use, and why. Read this list before raising its version."""

import ast
import functools
import importlib
from pathlib import Path

import flwr

ROOT = Path(__file__).parents[2]
PRIVATE = ROOT / "scope_flwr/flower/private"
FOLDERS = ("scope_flwr", "strategies", "clients", "examples", "benchmarks", "scripts")
# Those that Flower's API reference documents. Every other module counts as private.
PUBLIC = {
    *("flwr", "flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"),
    *("flwr.client", "flwr.common", "flwr.server", "flwr.server.strategy"),
    *("flwr.server.client_manager", "flwr.server.client_proxy"),
}
NEEDED_FOR = {
    "flwr.app.message": "Announcing a reply without its content, which follows in chunks",
    "flwr.common.constant": "Error codes, the limits on a node's clock, and a SuperLink's options",
    "flwr.common.serde": "Turning a reply's envelope into protobuf",
    "flwr.proto.fleet_pb2": "A node's calls, which the gate also reads to notice a lost request",
    "flwr.proto.heartbeat_pb2": "A node's heartbeat",
    "flwr.proto.message_pb2": "A reply's list of parts, and the answer to a repeated chunk",
    "flwr.proto.node_pb2": "Naming the node in each of its calls",
    "flwr.supercore.constant": "The names of the signed headers, and an upload's time limit",
    "flwr.supercore.error": "Refusing `flower-supernode` in the only form that it shows",
    "flwr.supercore.inflatable.inflatable_object": "Listing the parts of a message",
    "flwr.supercore.inflatable.inflatable_protobuf_utils": "The calls that move one part",
    "flwr.supercore.inflatable.inflatable_utils": "Moving all the parts of a message",
    "flwr.supercore.interceptors.http.runtime_version": "Stating Flower's version in each call",
    "flwr.supercore.primitives.asymmetric": "Checking a node's signature before its call is read",
    "flwr.supercore.protobuf.constants": "Telling a SuperLink's answer from a proxy's page",
    "flwr.superlink.cli.flower_superlink": "Starting and stopping a SuperLink's own processes",
    "flwr.superlink.config_loader": "Configuring a SuperLink without its command line",
    "flwr.superlink.main": "The SuperLink as an app, so that the gate can stand in front of it",
    "flwr.supernode.fleet_http_client": "A node that downloads no code and opens no port",
    "flwr.supernode.node_auth_http_interceptor": "Signing a node's calls",
}


@functools.cache
def is_module(name):
    path = Path(flwr.__file__).parents[1].joinpath(*name.split("."))
    return path.is_dir() or path.with_suffix(".py").is_file()


def private_imports(source):
    """The private modules that `source` imports anywhere, inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("flwr"):
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {name if is_module(name) else node.module for name in whole}
    return {name for name in names if name.startswith("flwr.")} - PUBLIC


def test_each_way_to_import_a_private_module_is_seen():
    source = """
import flwr.proto.node_pb2, flwr.app
from flwr.common import FitIns, serde
def later():
    from flwr.supercore.error import FlowerError
"""
    expected = {"flwr.proto.node_pb2", "flwr.common.serde", "flwr.supercore.error"}
    assert private_imports(source) == expected


def test_no_other_file_imports_a_private_module():
    files = {path.resolve() for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}
    others = [path for path in files if path.parent != PRIVATE.resolve()]
    assert ROOT.resolve() / "strategies/base.py" in others
    imported = {path: private_imports(path.read_text("utf-8")) for path in others}
    assert not {path: names for path, names in imported.items() if names}


def test_each_private_module_is_listed_and_still_has_what_we_take_from_it():
    imported = set()
    for path in PRIVATE.glob("[a-z]*.py"):
        imported |= private_imports(path.read_text("utf-8"))
        importlib.import_module(f"scope_flwr.flower.private.{path.stem}")
    assert imported == NEEDED_FOR.keys()
