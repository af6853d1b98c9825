"""One run's folder in a site's state: what the run began with, and the site's last reply."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from flwr.common import (
    Code,
    FitIns,
    FitRes,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)

from scope_flwr.config import Settings
from scope_flwr.config.registry import changeable_settings
from scope_flwr.errors import ScopeError, SharedError
from scope_flwr.files import read_mapping, write_json
from scope_flwr.migrations import as_stored
from scope_flwr.store import tensor_file
from scope_flwr.store.site_state import SAMPLE_FILE

FORMAT_VERSION = 1
REPLY_VERSION = 2


@dataclass(frozen=True)
class SiteRun:
    """What a site keeps of the run with the id `run`, under its `state` folder."""

    state: Path
    run: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-f]{32}", self.run):  # it names a folder
            raise SharedError("The request's run id is not one that a server makes.")

    @property
    def folder(self) -> Path:
        """The run's folder at this site."""
        return self.state / "runs" / self.run

    @contextmanager
    def locked(self, seconds: float) -> Iterator[None]:
        """Hold the run's lock, waiting up to `seconds` for it.

        The process of a request that the server gave up on may still be at work.
        """
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with FileLock(self.folder / ".lock", timeout=seconds):
                yield
        except Timeout:
            raise SharedError("It is still busy with an earlier request.") from None

    @property
    def has_joined(self) -> bool:
        """Whether the site has been bound to this run by `check_same`."""
        return (self.folder / "run.json").is_file()

    def joined_with(self, key: str) -> Any:
        """The value that a setting had when the site joined, or None if it has not."""
        first = read_mapping(self.folder / "run.json")
        return as_stored(first["settings"])[key] if first else None

    def began_with(self, data: str) -> bool:
        """Whether the site joined this run with the images that have the fingerprint `data`."""
        return read_mapping(self.folder / "run.json").get("data") == data

    def check_settings(self, settings: Settings, but: Collection[str] = ()) -> None:
        """Refuse settings that differ from those with which the site joined, except those in `but`.

        Other settings could, for example, ask for a masked upload again in the clear.
        """
        first, fixed = read_mapping(self.folder / "run.json"), _fixed(settings)
        if first.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise SharedError("Its state was written by a later release of scope-flwr.")
        joined = as_stored(first["settings"]) if first else {}
        if any(fixed.get(key, value) != value for key, value in joined.items() if key not in but):
            raise SharedError("The settings are not those with which it joined this run.")

    def check_same(self, site: str, settings: Settings, data: str, backbone: str) -> None:
        """Refuse a name or fingerprints that differ from those with which the site joined.

        The first call stores them, with the settings.
        """
        now, path = {"site": site, "data": data, "backbone": backbone}, self.folder / "run.json"
        if not path.exists():
            write_json(
                path, {"format_version": FORMAT_VERSION, **now, "settings": _fixed(settings)}
            )
        first = read_mapping(path)
        for key, what in {"site": "name", "data": "images", "backbone": "backbone"}.items():
            if first[key] != now[key]:
                raise SharedError(f"Its {what} changed after it joined this run.")

    def earlier_reply(self, ins: FitIns, settings: Settings) -> FitRes | None:
        """Return the stored reply if this very request was the last one answered, or else None."""
        try:
            arrays, header = tensor_file.read(self._reply, "reply", REPLY_VERSION)
        except ScopeError:  # without it the round is trained again, from the same start
            return None
        if header["request"] != _digest(ins, settings):
            return None
        ordered = ndarrays_to_parameters([arrays[str(n)] for n in range(len(arrays))])
        return FitRes(Status(Code.OK, ""), ordered, header["count"], header["metrics"])

    def keep_reply(self, ins: FitIns, settings: Settings, result: FitRes) -> None:
        """Store a reply in the place of the last one, in case its request comes again."""
        arrays = {
            str(n): array for n, array in enumerate(parameters_to_ndarrays(result.parameters))
        }
        header = {"count": result.num_examples, "metrics": result.metrics}
        header["request"] = _digest(ins, settings)
        tensor_file.write(self._reply, "reply", REPLY_VERSION, arrays, header)

    def close(self) -> None:
        """Delete the stored reply and features, and point state/latest at this run's folder."""
        self._reply.unlink(missing_ok=True)
        (self.folder / SAMPLE_FILE).unlink(missing_ok=True)
        link = self.state / ".latest"
        link.unlink(missing_ok=True)
        link.symlink_to(self.folder.relative_to(self.state))
        link.replace(self.state / "latest")

    @property
    def _reply(self) -> Path:
        return self.folder / "reply.safetensors"


def _fixed(settings: Settings) -> dict[str, Any]:
    # The sites agree on the window as they join. A later change shows in the images' fingerprint.
    free = (*changeable_settings(settings), "release_private_trunk", "window")
    return {key: value for key, value in settings.as_dict().items() if key not in free}


def _digest(ins: FitIns, settings: Settings) -> str:
    # comm sets the rate's schedule. A checkpoint gives the arrays back in another order.
    digest = hashlib.sha256(json.dumps([ins.config["fields"], settings.comm]).encode())
    names = json.loads(str(ins.config["names"]))
    for name, tensor in sorted(zip(names, ins.parameters.tensors, strict=True)):
        digest.update(name.encode() + tensor)
    return digest.hexdigest()
