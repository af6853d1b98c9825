"""Turn what the server writes into a run's folder into the events that callbacks get."""

from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from scope_flwr.config import Settings
from scope_flwr.errors import ScopeError
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.metrics import EventReader, shown_settings
from scope_flwr.tracking.callbacks import Callbacks


class RunTracker:
    """Sends one run's `start`, each new line of its metrics.jsonl once, and its `end`.

    Build it before the run is started or reopened, and call `poll` while the run goes. As a
    context manager it ends when its block does.

    Args:
        callbacks: Who is told.
        settings: The run's settings, whose `output_dir` is its folder.
        study: The folder of the study that it belongs to, if any.
        row: The name of its row in that study's table.
    """

    def __init__(
        self, callbacks: Callbacks, settings: Settings, study: str | None = None, row: str = ""
    ) -> None:
        self._callbacks, self._settings = callbacks, settings
        self._place = {"study": study, "row": row or None}
        self._folder = RunFolder.of(settings)
        self._reader = EventReader(self._folder)
        self._earlier = self._new_events()
        self._has_started = self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        self.end(error)

    def poll(self) -> None:
        """Send what has happened since the last call. A run starts once it has its folder."""
        if not self._callbacks or self._has_ended or not self._folder.settings.is_file():
            return
        if not self._has_started:
            self._has_started = True
            start = {"event": "start", "settings": shown_settings(self._settings)}
            self._send(start | self._place | {"earlier": self._earlier})
            self._earlier = []
        for event in self._new_events():
            self._send(event)

    def end(self, error: BaseException | None = None) -> None:
        """Send the last events and `end`. A run that `error` kept from starting sends nothing."""
        if self._has_ended or (error and not self._has_started):
            return
        self.poll()
        self._has_ended = True
        if not self._has_started:
            return
        result = None
        with suppress(ScopeError):  # Whoever reads the result next says that it is damaged.
            result = self._folder.result()
        cause = self._folder.error() or (str(error) if isinstance(error, Exception) else None)
        status = "finished" if result else "failed" if cause else "stopped"
        self._send({"event": "end", "status": status, "result": result, "error": cause})

    def _new_events(self) -> list[dict[str, Any]]:
        try:
            return self._reader.new_events() if self._callbacks else []
        except ScopeError:  # The run itself refuses a damaged history, and says why.
            return []

    def _send(self, event: dict[str, Any]) -> None:
        self._callbacks.send(event | {"folder": str(self._folder.path)})
