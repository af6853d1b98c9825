"""`flwr run` against a deployment's SuperLink, with the run's true outcome."""

import json
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

import scope_flwr
from scope_flwr.errors import ScopeError
from scope_flwr.flower import wording


@dataclass(frozen=True)
class App:
    """A Flower app that is only a pyproject.toml, because its code is the installed package.

    Attributes:
        server: Its ServerApp, as `module:name`.
        config: Its run config.
    """

    server: str
    config: Mapping[str, Any]

    def write(self, folder: Path) -> None:
        """Create `folder`, so that `flwr run` can be pointed at it."""
        folder.mkdir()
        components = {"serverapp": self.server, "clientapp": "scope_flwr.client_app:app"}
        app = {"publisher": "scope-flwr", "components": components, "config": dict(self.config)}
        project = {"name": "scope-flwr", "version": scope_flwr.__version__}
        text = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
        (folder / "pyproject.toml").write_text(text, encoding="utf-8")


class FlowerCli:
    """Flower's own command line, set up to talk to one SuperLink.

    Args:
        scratch: An empty folder in which the commands run.
        environment: Their environment, as `private_environment` gives it.
        connection: The SuperLink's entry for Flower's config.toml, such as its "address".
    """

    def __init__(
        self, scratch: Path, environment: Mapping[str, str], connection: Mapping[str, Any]
    ) -> None:
        self._scratch, self._environment = scratch, environment
        self._run_id: str | None = None
        home = Path(environment["FLWR_HOME"])
        home.mkdir(exist_ok=True)
        connections = {"superlink": {"default": "own", "own": dict(connection)}}
        (home / "config.toml").write_text(tomli_w.dumps(connections), encoding="utf-8")

    def call(self, *words: str) -> dict[str, Any]:
        """Run `flwr WORDS`, and return its JSON, with "success" and perhaps "error-message"."""
        try:
            done = subprocess.run(
                ["flwr", *words, "--format", "json"],
                capture_output=True,
                cwd=self._scratch,
                env=self._environment,
                timeout=60,
            )
            return json.loads(done.stdout)
        except (subprocess.TimeoutExpired, ValueError):
            return {"success": False, "error-message": f"`flwr {words[0]}` gave no answer."}

    def run(
        self,
        app: App,
        log: Path,
        finished: Callable[[], bool],
        alive: Callable[[], bool],
    ) -> None:
        """Submit `app`, append its output to `log`, and return once `finished()` is true.

        Raises:
            ScopeError: If the run ends before that, or if `alive()` says that the SuperLink is
                gone.
        """
        app.write(self._scratch / "app")
        with log.open("ab") as output:
            start = output.tell()
            stream = subprocess.Popen(
                ["flwr", "run", "app", "--stream"],
                stdout=output,
                stderr=output,
                cwd=self._scratch,
                env=self._environment,
                start_new_session=True,
            )
        try:
            while stream.poll() is None and alive():
                if finished():
                    return
                time.sleep(0.2)
        finally:
            stream.kill()
            stream.wait()
            printed = log.read_bytes()[start:].decode(errors="replace")
            self._run_id = wording.started_run(printed)
        if not finished():
            cause = self._cause() if alive() else "the SuperLink has stopped."
            tail = "\n".join(printed.strip().splitlines()[-8:])
            raise ScopeError(f"Flower ended early: {cause or tail}\nIts log is {log}.")

    def stop(self) -> None:
        """Stop the run that `run` began, on a SuperLink that goes on."""
        if self._run_id:
            self.call("stop", self._run_id)

    def stop_all(self) -> int:
        """Stop every unfinished run on the SuperLink, and return how many were stopped."""
        runs = self.call("ls").get("runs", [])
        going = [str(run["run-id"]) for run in runs if not wording.is_finished(run["status"])]
        return sum(bool(self.call("stop", run_id).get("success")) for run_id in going)

    def _cause(self) -> str:
        """`flwr run` exits with 0 even when the run fails; `flwr ls` knows the outcome."""
        runs = self.call("ls", "--run-id", self._run_id).get("runs") if self._run_id else None
        return runs[0].get("status-details", "") if runs else ""
