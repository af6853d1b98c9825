"""The server's checkpoint: one file that is replaced atomically, and the snapshots it names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.errors import ScopeError
from scope_flwr.store import tensor_file
from scope_flwr.wire import Packet

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    """All that the server needs to go on with a run.

    Attributes:
        run: The run's id, which the sites' stored state must have too.
        round: The last round that is complete.
        state: The strategy's own arrays and fields.
        snapshots: The models of the rounds that are still needed, by name.
    """

    run: str
    round: int
    done: int  # the exchanges that a resumed run skips
    metrics_bytes: int  # the lines after these belong to an exchange that will be repeated
    federation: dict[str, Any]  # its classes, sites and fingerprints, which must stay the same
    state: Packet
    snapshots: Mapping[str, Arrays]

    def check(self, backbone: str, data: str | None) -> None:
        """Refuse to go on with other weights or images, given their fingerprints."""
        if self.federation["backbone_fingerprint"] != backbone:
            raise ScopeError("The backbone's weights are not those that this run began with.")
        if self.federation.get("data_fingerprint") != data:
            raise ScopeError("The images are not those that this run began with.")


@dataclass(frozen=True)
class Checkpoints:
    """The folder that holds a run's last checkpoint."""

    folder: Path

    def save(self, checkpoint: Checkpoint) -> None:
        """Replace the last checkpoint. If this is cut short, that one is still whole."""
        self.folder.mkdir(exist_ok=True)
        for name, arrays in checkpoint.snapshots.items():
            if not self._path(name).exists():
                stamp = {"run": checkpoint.run, "name": name}
                tensor_file.write(self._path(name), "snapshot", FORMAT_VERSION, arrays, stamp)
        small = {"state": checkpoint.state.fields, "snapshots": list(checkpoint.snapshots)}
        header = vars(checkpoint) | small
        header["facts"] = header.pop("federation")
        arrays = wire.flatten(checkpoint.state.sections)
        tensor_file.write(self._path("server"), "checkpoint", FORMAT_VERSION, arrays, header)
        self.keep_only(checkpoint)

    def load(self) -> Checkpoint | None:
        """The last checkpoint, or None if there is none. A damaged one raises a ScopeError."""
        if not self._path("server").exists():
            return None
        arrays, header = tensor_file.read(self._path("server"), "checkpoint", FORMAT_VERSION)
        snapshots = {}
        for name in header["snapshots"]:
            snapshots[name], stamp = tensor_file.read(self._path(name), "snapshot", FORMAT_VERSION)
            if (stamp["run"], stamp["name"]) != (header["run"], name):
                raise ScopeError(f"{self._path(name)} belongs to another run or round.")
        plain = {key: header[key] for key in ("run", "round", "done", "metrics_bytes")}
        state = Packet(wire.unflatten(arrays), header["state"])
        return Checkpoint(**plain, federation=header["facts"], state=state, snapshots=snapshots)

    def keep_only(self, checkpoint: Checkpoint | None) -> None:
        """Remove older snapshots, and whatever a crash left half done."""
        names = ["server", *checkpoint.snapshots] if checkpoint else []
        for path in set(self.folder.glob("*")) - set(map(self._path, names)):
            if path.suffix in (".safetensors", ".partial"):
                path.unlink()

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"
