"""The environment in which Flower and Ray call nothing outside the machine."""

import os
import secrets
import site
import sysconfig
from pathlib import Path

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_LOOPBACK = ("127.", "localhost", "[::1]")


def cluster_address() -> str | None:
    """Return the address of the Ray cluster that the user named in RAY_ADDRESS, or None."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def switches() -> dict[str, str]:
    """Return the variables that stop Flower's and Ray's outbound calls.

    Unless it is pinned to loopback, Ray finds its own address by routing to a public resolver. It
    is pinned, except when it must join a cluster on other machines.
    """
    address = cluster_address()
    local = address is None or address.startswith(_LOOPBACK)
    return QUIET | ({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if local else {})


def private_environment(scratch: Path) -> dict[str, str]:
    """Return this process's environment, with Flower's and Ray's own files moved into `scratch`."""
    # Ray probes cloud metadata addresses unless its home folder holds this file. No variable
    # stops that, and the user's home is not ours to write in.
    home = scratch / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home = Path.home()
    if (real_home / ".ray").is_dir():  # a cluster's token
        (home / ".ray").symlink_to(real_home / ".ray")
    still_at_home = {
        "XDG_CACHE_HOME": str(real_home / ".cache"),
        "TRITON_HOME": str(real_home),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    given = os.environ.copy()
    for key in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"):  # the apps run in another folder
        if given.get(key):
            given[key] = str(Path(given[key]).expanduser().absolute())
    if given.get("PYTHONPATH"):
        parts = given["PYTHONPATH"].split(os.pathsep)
        given["PYTHONPATH"] = os.pathsep.join(str(Path(part).absolute()) for part in parts)
    direct = ",".join(filter(None, [given.get("no_proxy") or given.get("NO_PROXY"), "127.0.0.1"]))
    scripts = [sysconfig.get_path("scripts"), str(Path(site.getuserbase(), "bin"))]
    ours = {
        "HOME": str(home),
        "FLWR_HOME": str(scratch / "flwr"),
        "PATH": os.pathsep.join([scripts[0], given.get("PATH", ""), scripts[1]]),
        "no_proxy": direct,
        "NO_PROXY": direct,
        "PYTHONUNBUFFERED": "1",
    }
    if not cluster_address():
        # Without a token, any user of the machine could run code through Ray's ports.
        ours |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        ours["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # or `uv run` installs anew for each worker
        ours["RAY_TMPDIR"] = str(scratch)
        # Ray would otherwise start a Python for every CPU.
        ours |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    return still_at_home | given | switches() | ours
