"""The server of a launcher's runs. It does them in turn, so that they share Ray and its backbones.

It runs in the launcher's scratch folder, and ends when the launcher stops it.
"""

import json
import logging
import sys
import time
from logging.handlers import BufferingHandler
from pathlib import Path

from scope_flwr.config import Settings, stored_settings
from scope_flwr.files import write_json
from scope_flwr.imports import load_torch
from scope_flwr.simulation.ray_workers import RayWorkers
from scope_flwr.simulation.resources import Shares
from scope_flwr.simulation.runner import CHECKED, POLL_SECONDS, RUNS, START


def main() -> None:
    """Start Ray, check the first run's backbone, and then do the runs that the launcher lists."""
    start = json.loads(Path(START).read_bytes())
    first = stored_settings(start["settings"], None)
    workers = RayWorkers(Shares(**start["shares"]))
    workers.warm_up(first)
    load_torch()  # only now, so that the workers load it at the same time
    from scope_flwr.federation.plan import catalog_of
    from scope_flwr.simulation.run import simulate
    from scope_flwr.store.folder import RunFolder, RunIsBusy

    write_json(Path(CHECKED), {"fingerprint": _checked(first)})
    while not Path(RUNS).exists():
        time.sleep(POLL_SECONDS)
    catalog = None
    for values in json.loads(Path(RUNS).read_bytes()):
        folder = RunFolder.of(settings := stored_settings(values, None))
        try:
            catalog = catalog or catalog_of(settings)
            simulate(settings, workers, catalog, begun=folder.settings.exists())
        except Exception as error:
            if folder.error() is None and not isinstance(error, RunIsBusy):
                folder.fail(error)
            raise  # a worker may be dead or still busy, so the rest gets a new federation


def _checked(settings: Settings) -> str | None:
    """Return the backbone's fingerprint, or None if the launcher must check it itself.

    It must if there is anything to download or to tell the user.
    """
    from scope_flwr.federation.methods import check_method
    from scope_flwr.federation.plan import check_backbone
    from scope_flwr.training.runtime import backbone_of

    logging.getLogger("scope_flwr").addHandler(heard := BufferingHandler(sys.maxsize))
    try:
        check_method(settings)
        fingerprint = check_backbone(settings, backbone_of(settings.on_server()))
    except Exception:
        return None
    finally:
        logging.getLogger("scope_flwr").removeHandler(heard)
    return None if heard.buffer else fingerprint


if __name__ == "__main__":
    main()
