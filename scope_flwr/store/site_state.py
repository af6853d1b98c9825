"""A site's private arrays, on disk: nodes move between Ray actors, so memory will not do."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.errors import ScopeError, SharedError
from scope_flwr.store import model_file, tensor_file
from scope_flwr.store.model_file import Description, TrainedModel

FORMAT_VERSION = 2
SAMPLE_FILE, _SAMPLE_VERSION = "sample.safetensors", 2


@dataclass(frozen=True)
class SiteState:
    """A site's private arrays in `folder`: a file for each round, stamped with the run and site."""

    folder: Path
    run: str
    site: str

    def save(self, number: int, arrays: Arrays) -> None:
        """Store the arrays that the site has after round `number`."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        stamp = {"run": self.run, "site": self.site, "round": number}
        tensor_file.write(self._path(number), "site state", FORMAT_VERSION, arrays, stamp)

    def load(self, number: int) -> Arrays:
        """The arrays of round `number`. A lost, damaged or foreign file raises a SharedError."""
        try:
            arrays, stamp = tensor_file.read(self._path(number), "site state", FORMAT_VERSION)
        except ScopeError as error:
            raise SharedError(
                f"Its private state of round {number} is missing or damaged. Restore its folder."
            ) from error
        if (stamp["run"], stamp["site"], stamp["round"]) != (self.run, self.site, number):
            raise SharedError(f"Its private state of round {number} is of another run or site.")
        return arrays

    def save_sample(self, number: int, rows: np.ndarray, features: np.ndarray) -> None:
        """Keep the features of these rows of the image cache while a run of `number` rounds closes.

        Whoever ends the run removes the file.
        """
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        arrays, stamp = {"rows": rows, "features": features}, {"run": self.run, "round": number}
        tensor_file.write(self.folder / SAMPLE_FILE, "sample", _SAMPLE_VERSION, arrays, stamp)

    def sample(self, number: int) -> dict[int, np.ndarray]:
        """What `save_sample` kept, by row. It is empty if that is lost, as it only saves work."""
        try:
            arrays, stamp = tensor_file.read(self.folder / SAMPLE_FILE, "sample", _SAMPLE_VERSION)
        except ScopeError:
            return {}
        if (stamp["run"], stamp["round"]) != (self.run, number):
            return {}
        return dict(zip(arrays["rows"].tolist(), arrays["features"], strict=True))

    def save_model(self, model: TrainedModel, description: Description) -> None:
        """Store the site's own finished model."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for leftover in self.folder.glob(f".{model_file.FILE_NAME}.*"):
            leftover.unlink(missing_ok=True)
        model_file.save_model(self.folder / model_file.FILE_NAME, model, description)

    def keep_only(self, numbers: Collection[int], up_to: int) -> None:
        """Remove the rounds until `up_to` that are not among `numbers`.

        Later rounds are spared, since a request that the server gave up on may end after them.
        """
        for path in [*self.folder.glob("round-*.safetensors"), *self.folder.glob(".round-*")]:
            number = int(re.findall(r"\d+", path.name)[0])
            if number <= up_to and (number not in numbers or path.suffix == ".partial"):
                path.unlink(missing_ok=True)

    def _path(self, number: int) -> Path:
        return self.folder / f"round-{number}.safetensors"
