"""A real node's side of an exchange.

The node config alone names its files and gives its consent. The server hears only the cause of
an error, and the site's log has the rest.
"""

import json
import sys
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters

import scope_flwr
from scope_flwr import wire
from scope_flwr.config import PLACES, Settings, resolve
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.deploy.site_run import SiteRun
from scope_flwr.errors import ScopeError, SharedError, reported_as
from scope_flwr.federation.node import fit
from scope_flwr.flower.messages import failure
from scope_flwr.runs.site_state import SiteState
from scope_flwr.wire import Packet, Step

LOG_NAME = "site.log"


def answer(ins: FitIns, node_config: Mapping[str, Any]) -> FitRes:
    try:
        config = NodeConfig.of(node_config, Path.cwd())
    except ScopeError as error:  # it names keys, never values
        return failure(str(error), str(node_config.get("name", "")))
    try:
        with reported_as("It failed"):
            return _answer(ins, config)
    except SharedError as error:
        with suppress(OSError):
            _log(config, traceback.format_exc(), echo=False)
        print(f"{error} ({Path(config.state, LOG_NAME)})", file=sys.stderr)
        return failure(str(error), config.name)


def _answer(ins: FitIns, config: NodeConfig) -> FitRes:
    Path(config.state).mkdir(mode=0o700, parents=True, exist_ok=True)
    address = json.loads(str(ins.config["address"]))
    step = Step(*json.loads(str(ins.config["fields"]))["step"])
    if address.get("version") != scope_flwr.__version__:
        raise SharedError(f"It runs scope-flwr {scope_flwr.__version__}, and the server does not.")
    if config.name not in str(address["settings"].get("sites")).split("+"):
        raise SharedError("It is not one of this run's sites.")
    settings = _own_settings(address["settings"], config)
    run = SiteRun(Path(config.state), address["run"])
    with run.locked(settings.round_timeout):
        if step.kind != wire.HELLO and (earlier := run.earlier_reply(ins, settings)):
            _log(config, f"round {step.round}: {step.kind} was asked again, and is not repeated")
            return earlier
        result = _work(ins, step, address.get("classes", []), config, settings, run)
        if step.kind == wire.FINISH:
            run.close()
            _log(config, f"finished: this site's model is in {run.folder}")
        elif step.kind != wire.HELLO:
            run.keep_reply(ins, settings, result)
            _log(config, f"round {step.round}: {step.kind} done")
        return result


def _work(
    ins: FitIns,
    step: Step,
    classes: list[str],
    config: NodeConfig,
    settings: Settings,
    run: SiteRun,
) -> FitRes:
    from scope_flwr.clients.base import Site
    from scope_flwr.deploy.site_data import open_site_data
    from scope_flwr.training.runtime import backbone_of

    with open_site_data(config, settings, len(classes)) as data:
        with reported_as("It cannot load the backbone; its node config's `model` can name a copy"):
            fingerprint = backbone_of(settings).fingerprint
        if step.kind == wire.HELLO:
            _log(config, "\n".join([f"joining run {run.run}", *data.warnings]), echo=False)
            said = {"site": config.name, "classes": data.classes, "fingerprint": fingerprint}
            hello = said | {"val": len(data.split.val), "consent": config.release_private_trunk}
            # A wrong backbone is for the server to name, and must not bind the site to it.
            if fingerprint == json.loads(str(ins.config["fields"]))["fingerprint"]:
                run.check_same(config.name, settings, data.dataset.fingerprint, fingerprint)
            _, header = wire.pack(Packet(fields=hello))
            nothing = ndarrays_to_parameters([])
            return FitRes(Status(Code.OK, ""), nothing, len(data.split.train), header)
        run.check_same(config.name, settings, data.dataset.fingerprint, fingerprint)
        train, val = (data.images(own, classes) for own in (data.split.train, data.split.val))
        state = SiteState(run.folder, run.run, config.name)
        return fit(settings, Site(config.name, classes, train, val, state, len(train)), ins)


def _own_settings(sent: Mapping[str, Any], config: NodeConfig) -> Settings:
    """The run's settings, with the node's own answer to every question of place and consent."""
    ours = (*PLACES, "model", "cache_gb", "device", "release_private_trunk")
    ours += ("class_descriptions",)  # the server's alone, and it could name a file
    theirs = {key: value for key, value in sent.items() if key not in ours}
    cache = str(Path(config.state, "cache"))
    try:
        settings = resolve(theirs | {"cache_dir": cache, "device": config.device})
    except ScopeError as error:  # about the server's own words
        raise SharedError(f"It refuses the settings. {error}") from None
    model = config.model or f"hf-hub:{str(sent['model']).removeprefix('hf-hub:')}"
    consent = config.release_private_trunk
    return settings.replace(model=model, release_private_trunk=consent)


def _log(config: NodeConfig, text: str, echo: bool = True) -> None:
    with Path(config.state, LOG_NAME).open("a", encoding="utf-8", errors="replace") as log:
        log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text.rstrip()}\n")
    if echo:
        print(f"{config.name}: {text}", flush=True)
