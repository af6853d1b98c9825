"""The folders that `deploy init` writes: the authority's, the coordinator's and one a site."""

import ipaddress
import json
import re
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json
from scope_flwr.runs.folder import RunFolder

FORMAT_VERSION = 1
AUTHORITY = "ca.crt"
NODE_CONFIG = "node.toml"
NODE_KEY = "node.key"

_FEDERATION = "federation.json"
_POINTER = "deployment.json"
_FIRST_NODE_PORT = 9094
_HOST_NAME = re.compile(r"(?!-)[a-z0-9-]{1,63}(\.(?!-)[a-z0-9-]{1,63})*", re.IGNORECASE | re.ASCII)

_NODE_TEMPLATE = """\
# This site's node config. Paths start from this file's folder.
name = "{name}"
data = "images"  # <class>/<image>
state = "state"  # the private trunk, this site's model and its log: back it up

# device = "cpu"  # auto, cpu or cuda
# model = "dinov2-small"  # a local copy of the backbone's weights, for a site with no hub
# release_private_trunk = true  # consent to upload it, if a run asks with ttablend_target=both
"""
_SITE_README = """\
Site {name}. Keep this folder private: node.key is the site's identity.

Install scope-flwr. Then, in this folder:

    scope-flwr deploy node . --data FOLDER_OF_IMAGES

The images are laid out as <class>/<image>. The node connects to {address} and opens no port to
the network. When a run has finished, this site's own model is in state/latest:

    scope-flwr predict state/latest IMAGES
"""


@dataclass(frozen=True)
class Bundle:
    """The coordinator's folder or a site's."""

    path: Path
    federation: dict[str, Any]

    @classmethod
    def open(cls, path: Path, role: str) -> "Bundle":
        wanted = {"coordinator": "the coordinator's folder", "site": "a site's folder"}[role]
        try:
            federation = json.loads((path / _FEDERATION).read_bytes())
            version, found = federation["format_version"], federation["role"]
        except PermissionError as error:
            raise ScopeError(f"Cannot read {path}: {error.strerror}.") from None
        except (OSError, ValueError, LookupError, TypeError):
            version, found = 0, None
        if found != role:
            raise ScopeError(f"{path} is not {wanted}, as `scope-flwr deploy init` writes it.")
        if version > FORMAT_VERSION:
            raise ScopeError(f"{path} was written by a later release. Upgrade scope-flwr.")
        return cls(path.absolute(), federation)

    @property
    def host(self) -> str:
        return str(self.federation["host"])

    @property
    def port(self) -> int:
        return int(self.federation["port"])

    @property
    def authority(self) -> Path:
        return self.path / AUTHORITY

    @property
    def local_port(self) -> int:
        """Of a site's SuperNode, on loopback."""
        return int(self.federation["local_port"])

    def node_keys(self) -> list[Path]:
        return sorted(self.path.glob("nodes/*.pub"))

    def sites(self) -> list[str]:
        return [key.stem for key in self.node_keys()]


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def write_bundles(target: Path, sites: list[str], host: str, port: int) -> str:
    """Write everything or nothing. Return the commands, as they stand in README.txt."""
    from scope_flwr.deploy import certificates

    _check(target, sites, host)
    authority, server = certificates.new_key(), certificates.new_key()
    ca = certificates.certificate_pem(certificates.authority_certificate(authority))
    federation = {"format_version": FORMAT_VERSION, "host": host, "port": port}
    commands = _commands(target, sites)
    files = {
        "README.txt": commands.encode(),
        "authority/ca.key": certificates.key_pem(authority),
        f"authority/{AUTHORITY}": ca,
        f"coordinator/{AUTHORITY}": ca,
        "coordinator/server.key": certificates.key_pem(server),
        "coordinator/server.pem": certificates.certificate_pem(
            certificates.server_certificate(server, authority, host)
        ),
        f"coordinator/{_FEDERATION}": _json(federation | {"role": "coordinator"}),
    }
    for number, name in enumerate(sites):
        private, public = certificates.node_key_pair()
        # Each has its own loopback port, so that sites can be tried out on one machine.
        own = federation | {"role": "site", "local_port": _FIRST_NODE_PORT + number}
        readme = _SITE_README.format(name=name, address=address(host, port))
        files |= {
            f"coordinator/nodes/{name}.pub": public,
            f"sites/{name}/{NODE_KEY}": private,
            f"sites/{name}/{AUTHORITY}": ca,
            f"sites/{name}/{NODE_CONFIG}": _NODE_TEMPLATE.format(name=name).encode(),
            f"sites/{name}/{_FEDERATION}": _json(own),
            f"sites/{name}/README.txt": readme.encode(),
        }
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".deploy.", dir=target.parent) as scratch:
        for name, content in files.items():
            path = Path(scratch, "all", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600 if path.suffix == ".key" else 0o644)
            path.write_bytes(content)
        Path(scratch, "all").rename(target)
    return commands


def remember_coordinator(folder: RunFolder, bundle: Bundle) -> None:
    pointer = {"format_version": FORMAT_VERSION, "coordinator": str(bundle.path)}
    write_json(folder.path / _POINTER, pointer)


def coordinator_of(folder: RunFolder) -> Path:
    if not (folder.path / _POINTER).is_file():
        raise ScopeError("This run is a deployment's. Name its folder with --coordinator FOLDER.")
    return Path(json.loads((folder.path / _POINTER).read_bytes())["coordinator"])


def _check(target: Path, sites: list[str], host: str) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ScopeError(f"{target} already exists, and keys are never overwritten.")
    try:
        if resolve({"sites": "+".join(sites)}).site_names != sorted(sites):
            raise ScopeError
    except ScopeError:
        raise ScopeError(
            "--sites takes distinct names of letters, digits, - and _, as in --sites a,b,c."
        ) from None
    try:
        usable = not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        usable = bool(_HOST_NAME.fullmatch(host))
    if not usable:
        raise ScopeError(
            f"--host {host} must be the name or IP address at which the sites reach the "
            "coordinator, with no scheme or port."
        )


def _commands(target: Path, sites: list[str]) -> str:
    def at(*parts: str) -> str:
        return shlex.quote(str(target.joinpath(*parts)))

    nodes = [f"    scope-flwr deploy node {at('sites', name)} --data IMAGES\n" for name in sites]
    return (
        f"1. On the coordinator, and leave it running:\n\n"
        f"    scope-flwr deploy link {at('coordinator')}\n\n"
        "2. Give each site its own folder, and only that one. There, and leave it running:\n\n"
        f"{''.join(nodes)}\n"
        "3. On the coordinator, train:\n\n"
        f"    scope-flwr deploy run {at('coordinator')}\n\n"
        f"No command needs {at('authority')}. Whoever has its key can pose as the coordinator, so\n"
        "move it off this machine.\n"
    )


def _json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
