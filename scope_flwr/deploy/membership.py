"""Change a running federation: its sites, and its coordinator's certificate."""

import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from scope_flwr.deploy import bundles, certificates
from scope_flwr.deploy.bundles import NODE_KEY, SERVER_CERTIFICATE, SERVER_KEY, Bundle
from scope_flwr.errors import ScopeError, suggest
from scope_flwr.files import write_atomically
from scope_flwr.privacy import identity

WARN_DAYS = 45


def make_key(folder: Path, name: str) -> Path:
    """Write a site's new key pair into `folder`, and return the public half's file."""
    bundles.check_names([name])
    private, public = certificates.node_key_pair()
    bundles.write_folder(folder, {NODE_KEY: private, f"{name}.pub": public})
    return folder / f"{name}.pub"


def add_site(coordinator: Bundle, name: str, key: Path | None, target: Path) -> Path:
    """Write a new site's bundle to `target`, and return the coordinator's file of its public key.

    Without the site's own public `key`, a pair is made here. A running SuperLink lets the site in
    at once.
    """
    known = {path.stem: path.read_bytes() for path in coordinator.node_keys()}
    if name.lower() in map(str.lower, known):
        raise ScopeError(f"{name} is a site already. To change its key, remove it first.")
    bundles.check_names([name])
    private, public = bundles.key_pair(key)
    bundles.check_distinct(peers := known | {name: public})
    ca = coordinator.authority.read_bytes()
    bundles.write_folder(
        target, bundles.site_files(name, private, peers, ca, coordinator.host, coordinator.port)
    )
    write_atomically(registered := coordinator.path / "nodes" / f"{name}.pub", public)
    return registered


def remove_site(coordinator: Bundle, name: str) -> None:
    """Delete a site's public key. A running SuperLink then refuses it at once."""
    if name not in coordinator.sites():
        raise ScopeError(f"There is no site '{name}'. {suggest(name, coordinator.sites())}")
    (coordinator.path / "nodes" / f"{name}.pub").unlink()


def renew(coordinator: Bundle, authority: Path) -> bool:
    """Renew the SuperLink's certificate, and return whether the sites need a new ca.crt too."""
    key, server = _read_key(authority / "ca.key"), _read_key(coordinator.path / SERVER_KEY)
    ca = _read_certificate(coordinator.authority)
    if ca.public_key() != key.public_key():
        raise ScopeError(f"{authority} is the authority of another federation.")
    renewed = certificates.server_certificate(server, key, coordinator.host)
    write_atomically(coordinator.path / SERVER_CERTIFICATE, certificates.certificate_pem(renewed))
    if ends_first := ca.not_valid_after_utc < renewed.not_valid_after_utc:
        # With the same key, so the sites' old copies serve until their own end.
        longer = certificates.authority_certificate(key)
        write_atomically(coordinator.authority, certificates.certificate_pem(longer))
    return ends_first


def expiry_warnings(bundle: Bundle) -> list[str]:
    """Return a warning for each of the bundle's certificates that has ended or soon will."""
    now, warnings = datetime.datetime.now(datetime.UTC), []
    for path in filter(Path.exists, (bundle.path / SERVER_CERTIFICATE, bundle.authority)):
        if ((end := _read_certificate(path).not_valid_after_utc) - now).days < WARN_DAYS:
            verb = "ends" if end > now else "ended"
            warnings.append(
                f"{path} {verb} on {end:%Y-%m-%d}. See `scope-flwr deploy renew --help`."
            )
    return warnings


def fingerprints(keys: list[Path]) -> list[str]:
    """Return a line for each public key's file, with its site's name and its fingerprint."""
    return [f"{path.stem}: {identity.fingerprint(identity.read_public_key(path))}" for path in keys]


def _read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError:
        raise ScopeError(f"{path} is not a certificate.") from None


def _read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = load_pem_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError) as error:
        raise ScopeError(f"Cannot read the key {path}: {error}") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ScopeError(f"{path} is not a key that `scope-flwr deploy init` wrote.")
    return key
