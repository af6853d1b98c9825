"""Log runs and studies to the MLflow store that the user names, and to nowhere else."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike, read_mapping, write_json
from scope_flwr.store.metrics import final_scores, scalars

ID_FILE = "mlflow.json"  # In a run's or a study's folder. It names no store, only runs.
_LOGGED_UNTIL = "scope_flwr.logged_until"  # A tag with the time of the last event in the store.
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}


@dataclass
class _Logged:
    """A run or a study that has started, and what the store does not have of it yet."""

    start: dict[str, Any]
    waiting: list[dict[str, Any]] = field(default_factory=list)
    run_id: str | None = None


class MlflowLogger:
    """A callback that logs settings, curves and final scores to MLflow.

    A study becomes a parent run, with its runs nested in it. A folder remembers its MLflow run,
    so a resumed run goes on there. Events that the store fails to take are sent with the next.

    Args:
        store: A tracking URI, such as `http://localhost:5000`, or the path of an SQLite file.
        experiment: The experiment's name. Without it, `$MLFLOW_EXPERIMENT_NAME` or `scope-flwr`.

    Raises:
        ScopeError: If MLflow is not installed, or the store cannot be opened.
    """

    def __init__(self, store: PathLike, experiment: str | None = None) -> None:
        # MLflow reads this as it is imported, and again before each report of its own use.
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        try:
            from mlflow import MlflowClient
        except ImportError:
            raise ScopeError(
                "Logging to MLflow needs an extra: pip install 'scope-flwr[mlflow]'"
            ) from None
        name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "scope-flwr"
        uri = _uri(os.fspath(store))
        try:
            self._client: Any = MlflowClient(uri, registry_uri=uri)
            self._experiment = self._experiment_id(name)
        except Exception as error:  # Each kind of store has errors of its own.
            raise ScopeError(f"The MLflow store cannot be opened: {error}") from None
        self._logged: dict[str, _Logged] = {}

    def __call__(self, event: dict[str, Any]) -> None:
        """Log one event of a run or of a study."""
        kind, folder = event["event"], event["folder"]
        if kind in ("start", "study_start"):
            self._logged[folder] = _Logged(event, event.get("earlier", []))
        elif kind not in ("end", "study_end"):
            self._logged[folder].waiting.append(event)
        run_id = self._catch_up(self._logged[folder])
        if kind in ("end", "study_end"):
            self._close(run_id, event)
            del self._logged[folder]

    def _experiment_id(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if self._client.get_experiment_by_name(name) is None:
            try:
                return str(self._client.create_experiment(name))
            except MlflowException as error:  # Another shard may have just made it.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment = self._client.get_experiment_by_name(name)
        if experiment.lifecycle_stage != "active":
            raise ScopeError(f"its experiment '{name}' is deleted. Restore it, or name another.")
        return str(experiment.experiment_id)

    def _catch_up(self, logged: _Logged) -> str:
        """Open the MLflow run if need be, log the waiting events, and return the run's id."""
        from mlflow.entities import RunTag

        if logged.run_id is None:
            run = self._open(logged.start)
            until = float(run.data.tags.get(_LOGGED_UNTIL, 0))
            logged.waiting = [event for event in logged.waiting if event["time"] > until]
            logged.run_id = str(run.info.run_id)
        if logged.waiting:
            metrics = [
                metric
                for event in logged.waiting
                for metric in _metrics(scalars(event), event["round"], event["time"])
            ]
            self._client.log_batch(logged.run_id, metrics)
            # Only now, so that a failure in between loses nothing.
            until_tag = RunTag(_LOGGED_UNTIL, repr(logged.waiting[-1]["time"]))
            self._client.log_batch(logged.run_id, tags=[until_tag])
            logged.waiting = []
        return logged.run_id

    def _open(self, start: Mapping[str, Any]) -> Any:
        """The folder's MLflow run, new or taken up again, with its settings logged."""
        from mlflow.entities import Param, RunTag

        run, tags = self._run_of(Path(start["folder"])), {"scope_flwr.folder": start["folder"]}
        if study := self._logged.get(start.get("study") or ""):
            tags |= {"mlflow.parentRunId": self._catch_up(study), "scope_flwr.row": start["row"]}
        params = []
        for key, value in start["settings"].items():
            if key not in run.data.params:
                params.append(Param(key, str(value)))
            elif str(value) != run.data.tags.get(f"resumed.{key}", run.data.params[key]):
                tags[f"resumed.{key}"] = str(value)  # MLflow lets no parameter change.
        self._client.log_batch(
            run.info.run_id, params=params, tags=[RunTag(*tag) for tag in tags.items()]
        )
        self._client.update_run(run.info.run_id, status="RUNNING")
        return run

    def _run_of(self, folder: Path) -> Any:
        from mlflow.exceptions import MlflowException

        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".mlflow.lock"):  # A study's shards share one parent run.
            run_ids = read_mapping(folder / ID_FILE).get("run_ids", [])
            for run_id in run_ids:
                try:
                    run = self._client.get_run(run_id)
                except MlflowException as error:  # It may be a run in another store.
                    if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                        raise
                    continue
                is_ours = run.info.experiment_id == self._experiment
                if is_ours and run.info.lifecycle_stage == "active":
                    return run
            run = self._client.create_run(self._experiment, run_name=folder.name)
            write_json(folder / ID_FILE, {"run_ids": [*run_ids, run.info.run_id]})
        return run

    def _close(self, run_id: str, end: Mapping[str, Any]) -> None:
        scores, step = {}, 0
        if result := end.get("result"):
            scores, step = final_scores(result), result["rounds"]
        for row in (summary := end.get("summary") or {}).get("rows", []):
            for part in ("mean", "worst"):
                if (value := row[f"{part}_accuracy"]) is not None:
                    scores[f"{part}_{summary['score']}/{row['label']}"] = value
        stored = self._client.get_run(run_id).data.metrics
        changed = [m for m in _metrics(scores, step, time.time()) if stored.get(m.key) != m.value]
        if changed:
            self._client.log_batch(run_id, changed)
        if end.get("error"):
            self._client.set_tag(run_id, "scope_flwr.error", end["error"][:1000])
        self._client.set_terminated(run_id, _STATUSES[end["status"]])


def _uri(store: str) -> str:
    if "://" in store or store == "databricks":
        return store
    path = Path(store).expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise ScopeError(
            f"The MLflow store '{store}' must be a URI, or a file in a folder that exists, such "
            "as mlflow.db."
        )
    if path.exists():  # MLflow would go on trying such a file for minutes.
        with path.open("rb") as file:
            if file.read(6) not in (b"", b"SQLite"):
                raise ScopeError(f"The MLflow store {path} is a file, but not a database.")
    return f"sqlite:///{path}"


def _metrics(values: Mapping[str, float], step: int, seconds: float) -> Iterator[Any]:
    from mlflow.entities import Metric

    for name, value in values.items():
        # MLflow takes few signs in a name, and none that reads as a path such as `..`.
        parts = (re.sub(r"[^\w\-. ]|^\.", "_", part) or "_" for part in name.split("/"))
        yield Metric("/".join(parts)[:250], value, int(seconds * 1000), step)
