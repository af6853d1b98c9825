"""Turn the settings that a coordinator sends into those with which a site works.

This is the only way in which a coordinator's settings enter a node. They may choose among the
things that the site has installed, but never name a file to open or a module to import.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scope_flwr.config import PLACES, Settings, resolve
from scope_flwr.config.extensions import SEAMS
from scope_flwr.config.registry import is_method_file
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.deploy.site_run import SiteRun
from scope_flwr.errors import ScopeError, SharedError

_CHOOSING_CODE = ("method", "recipe_of", *(seam.key for seam in SEAMS))
# The class descriptions are for the server alone, and they could name a file.
_NEVER_TAKEN = (
    *PLACES,
    *("model", "cache_gb", "device", "release_private_trunk", "class_descriptions"),
)
_NOT_INVITED = "It is not one of this run's sites."


def site_settings(sent: Mapping[str, Any], config: NodeConfig, run: SiteRun) -> Settings:
    """Check a run's settings, and put the node config's own paths, device and consent into them.

    Raises:
        SharedError: If they name code, are not valid, or are those of a run without this site.
    """
    _check_names_no_code(sent)  # first, because resolving settings imports what they name
    if config.name not in str(sent.get("sites")).split("+"):
        raise SharedError(_NOT_INVITED)
    taken = {key: value for key, value in sent.items() if key not in _NEVER_TAKEN}
    cache = str(Path(config.state, "cache"))
    try:
        settings = resolve(taken | {"cache_dir": cache, "device": config.device})
    except ScopeError as error:  # It is about the server's own words, so the server may hear it.
        raise SharedError(f"It refuses the settings. {error}") from None
    if not settings.sites:  # A site may be called "none", which as a setting means no sites.
        raise SharedError(_NOT_INVITED)
    return settings.replace(
        model=config.model or f"hf-hub:{str(sent['model']).removeprefix('hf-hub:')}",
        release_private_trunk=config.release_private_trunk,
        group_pattern=config.group_pattern or settings.group_pattern,
        # An older way of reading could hide its patients, so only a run that began so keeps that.
        data_reading=run.joined_with("data_reading") or "own",
        init_from="an-earlier-run" if sent.get("init_from") else None,  # only that there is one
    )


def _check_names_no_code(sent: Mapping[str, Any]) -> None:
    """Allow only the plain names of built-in or installed components, whatever else was sent."""
    for key in _CHOOSING_CODE:
        if (name := sent.get(key)) is None:
            continue
        if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)) or is_method_file(name):
            raise SharedError(
                f"It runs only what it has installed, so {key} must be a plain name, and not a "
                "file or a module. Install the code on every machine as an entry point."
            )
