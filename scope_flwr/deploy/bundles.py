"""The folders that `deploy init` writes: the authority's, the coordinator's and each site's."""

import ipaddress
import json
import re
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scope_flwr.config.groups.machine import SITE_NAME
from scope_flwr.deploy import certificates
from scope_flwr.errors import ScopeError
from scope_flwr.files import is_in_use, write_json
from scope_flwr.privacy.identity import (
    Identity,
    as_text,
    new_key,
    read_private_key,
    read_public_key,
)
from scope_flwr.store.folder import RunFolder

FORMAT_VERSION = 1
AUTHORITY = "ca.crt"
NODE_CONFIG = "node.toml"
NODE_KEY = "node.key"
SERVER_CERTIFICATE = "server.pem"
SERVER_KEY = "server.key"

_FEDERATION = "federation.json"
_POINTER = "deployment.json"
_HOST_NAME = re.compile(r"(?!-)[a-z0-9-]{1,63}(\.(?!-)[a-z0-9-]{1,63})*", re.IGNORECASE | re.ASCII)

_NODE_TEMPLATE = """\
# This site's node config. Paths start from this file's folder.
name = "{name}"
data = "images"  # <class>/<image>
state = "state"  # the private trunk, this site's model and its logs: back it up

# device = "cpu"  # auto, cpu or cuda
# model = "dinov2-small"  # a local copy of the backbone's weights, for a site with no hub
# group_pattern = '^(patient\\d+)'  # finds the patient in a file's name

# Its policy, which no run can loosen. As it stands, the coordinator reads only secure sums, over
# sites whose keys are in peers/, and no statistic of a class with fewer than five images.
# allow_methods = ["scope", "frozen"]
# allow_models = ["facebook/dinov2-small"]
# require_secure_aggregation = false  # let the coordinator read this site's own uploads
# share_scores = true  # let it read this site's own counts from `deploy evaluate`
# report_small_classes = true  # report on classes with fewer than five images too
# privacy_budget = 8.0  # the total epsilon of all runs, at privacy_delta
# privacy_delta = 1e-5
# min_class_images = 10  # a class with fewer is left out
# release_private_trunk = true  # consent to upload it, if a run asks with ttablend_target=both
"""
_SITE_README = """\
Site {name}. Keep this folder private: node.key is the site's identity.

Install scope-flwr, and set the site's policy in node.toml. Then, in this folder:

    scope-flwr deploy node . --data FOLDER_OF_IMAGES

The images are laid out as <class>/<image>. The node connects to {address} and opens no port.
state/audit.jsonl lists all that it sends. When a run has finished, this site's own model is in
state/latest:

    scope-flwr predict state/latest IMAGES
"""


@dataclass(frozen=True)
class Bundle:
    """The coordinator's folder or a site's, with its keys and certificates.

    Attributes:
        path: The folder.
        federation: Its federation.json, which has its role and the coordinator's address.
    """

    path: Path
    federation: dict[str, Any]

    @classmethod
    def open(cls, path: Path, role: str) -> "Bundle":
        """Open `path`, which must be a bundle of this `role`: "coordinator" or "site"."""
        wanted = {"coordinator": "the coordinator's folder", "site": "a site's folder"}[role]
        try:
            federation = json.loads((path / _FEDERATION).read_bytes())
            version, stored_role = federation["format_version"], federation["role"]
        except PermissionError as error:
            raise ScopeError(f"Cannot read {path}: {error.strerror}.") from None
        except (OSError, ValueError, LookupError, TypeError):
            version, stored_role = 0, None
        if stored_role != role:
            raise ScopeError(f"{path} is not {wanted}, as `scope-flwr deploy init` writes it.")
        if version > FORMAT_VERSION:
            raise ScopeError(f"{path} was written by a later release. Upgrade scope-flwr.")
        return cls(path.absolute(), federation)

    @property
    def host(self) -> str:
        """The name or IP address at which the sites reach the coordinator."""
        return str(self.federation["host"])

    @property
    def port(self) -> int:
        """The coordinator's public port."""
        return int(self.federation["port"])

    @property
    def authority(self) -> Path:
        """The file with the certificate of the federation's authority."""
        return self.path / AUTHORITY

    def node_keys(self) -> list[Path]:
        """Return the files of the sites' public keys, as this bundle has them."""
        folder = "peers" if self.federation["role"] == "site" else "nodes"
        return sorted(self.path.glob(f"{folder}/*.pub"))

    def identity(self, strict: bool) -> Identity:
        """Return this site's keys for secure sums. If `strict`, it refuses sites not in peers/."""
        return Identity(read_private_key(self.path / NODE_KEY), self.path / "peers", strict)

    def check_own_key(self, name: str) -> None:
        """Raise a ScopeError unless this site has a private key that fits peers/NAME.pub."""
        if not (self.path / NODE_KEY).is_file():
            raise ScopeError(
                f"{self.path} has no {NODE_KEY}. Copy this bundle into the folder that "
                "`scope-flwr deploy key` wrote."
            )
        private, listed = (
            read_private_key(self.path / NODE_KEY),
            self.path / "peers" / f"{name}.pub",
        )
        if listed.is_file() and read_public_key(listed) != private.public_key():
            raise ScopeError(f"{NODE_KEY} is not the key that the coordinator has for {name}.")

    def sites(self) -> list[str]:
        """Return the names of the sites whose public keys this bundle holds."""
        return [key.stem for key in self.node_keys()]


def address(host: str, port: int) -> str:
    """Write a host and a port as in a URL, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def write_bundles(
    target: Path, sites: list[str], host: str, port: int, keys: Path | None = None
) -> str:
    """Write a new federation's folders into `target`, and return the commands that start it.

    `keys` is a folder with each site's NAME.pub. Without it, the sites' keys are made here.
    """
    check_names(sites)
    _check_host(host)
    pairs = {name: key_pair(keys and keys / f"{name}.pub") for name in sites}
    check_distinct(peers := {name: public for name, (_, public) in pairs.items()})
    authority, server = new_key(), new_key()
    ca = certificates.certificate_pem(certificates.authority_certificate(authority))
    commands = _commands(target, sites)
    files = {
        "README.txt": commands.encode(),
        "authority/ca.key": certificates.key_pem(authority),
        f"authority/{AUTHORITY}": ca,
        f"coordinator/{AUTHORITY}": ca,
        f"coordinator/{SERVER_KEY}": certificates.key_pem(server),
        f"coordinator/{SERVER_CERTIFICATE}": certificates.certificate_pem(
            certificates.server_certificate(server, authority, host)
        ),
        f"coordinator/{_FEDERATION}": _federation("coordinator", host, port),
    }
    for name, (private, public) in pairs.items():
        of_site = site_files(name, private, peers, ca, host, port)
        files |= {f"sites/{name}/{path}": content for path, content in of_site.items()}
        files[f"coordinator/nodes/{name}.pub"] = public
    write_folder(target, files)
    return commands


def key_pair(public: Path | None) -> tuple[bytes | None, bytes]:
    """Return a new private and public key, or None and the public key that a site has sent."""
    if public is None:
        return certificates.node_key_pair()
    return None, f"{as_text(read_public_key(public))}\n".encode()


def site_files(
    name: str, private: bytes | None, peers: dict[str, bytes], ca: bytes, host: str, port: int
) -> dict[str, bytes]:
    """Return the content of each file of a site's bundle. `peers` are all the public keys."""
    return ({NODE_KEY: private} if private else {}) | {
        AUTHORITY: ca,
        NODE_CONFIG: _NODE_TEMPLATE.format(name=name).encode(),
        _FEDERATION: _federation("site", host, port),
        "README.txt": _SITE_README.format(name=name, address=address(host, port)).encode(),
        **{f"peers/{site}.pub": public for site, public in peers.items()},
    }


def write_folder(target: Path, files: dict[str, bytes]) -> None:
    """Write all of `files` into a new or empty folder, or none of them if anything fails."""
    if is_in_use(target):
        raise ScopeError(f"{target} already exists, and keys are never overwritten.")
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".deploy.", dir=target.parent) as scratch:
        for name, content in files.items():
            path = Path(scratch, "all", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600 if path.suffix == ".key" else 0o644)
            path.write_bytes(content)
        Path(scratch, "all").rename(target)


def remember_coordinator(folder: RunFolder, bundle: Bundle) -> None:
    """Note in a run's folder where its coordinator's bundle is, so that `resume` finds it."""
    pointer = {"format_version": FORMAT_VERSION, "coordinator": str(bundle.path)}
    write_json(folder.path / _POINTER, pointer)


def coordinator_of(folder: RunFolder) -> Path:
    """Return the path that `remember_coordinator` noted."""
    if not (folder.path / _POINTER).is_file():
        raise ScopeError("This run is a deployment's. Name its folder with --coordinator FOLDER.")
    return Path(json.loads((folder.path / _POINTER).read_bytes())["coordinator"])


def check_names(sites: list[str]) -> None:
    """Raise a ScopeError unless these can name sites, and differ in more than their case."""
    if not all(map(SITE_NAME.fullmatch, sites)) or len({n.lower() for n in sites}) < len(sites):
        raise ScopeError(
            "Sites need distinct names of letters, digits, - and _, as in --sites a,b,c."
        )


def check_distinct(keys: dict[str, bytes]) -> None:
    """Raise a ScopeError if two sites have the same public key."""
    owners: dict[bytes, str] = {}
    for name, key in keys.items():
        if (other := owners.setdefault(key.strip(), name)) != name:
            raise ScopeError(f"{other} and {name} have the same key. Each site needs its own.")


def _check_host(host: str) -> None:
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
        f"Only `deploy renew` needs {at('authority')}. Whoever has its key can pose as the\n"
        "coordinator, so move it off this machine.\n"
    )


def _federation(role: str, host: str, port: int) -> bytes:
    facts = {"format_version": FORMAT_VERSION, "host": host, "port": port, "role": role}
    return (json.dumps(facts, indent=2) + "\n").encode()
