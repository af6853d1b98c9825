"""The runs and sites that a model's weights descend from, and what left those sites.

A lineage is a list of JSON objects, the oldest first. Each has a "kind":

- "run": its "method", "rounds" and "sites", and what they "sent".
- "adapted": the "site" to whose unlabelled "images" an export was adapted.
- "unknown": a run whose record was not with its model. Its "sites" are those of the library.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scope_flwr import wire
from scope_flwr.config import Settings
from scope_flwr.privacy import disclosure
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import load_model

Lineage = list[dict[str, Any]]


def of_run(
    settings: Settings, federation: Mapping[str, Any], events: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """One run's entry.

    Args:
        settings: The run's.
        federation: Its "clients" with their numbers of images, and a simulation's "splits". It has
            "holders" if the floor on small classes held from the run's start.
        events: Its metrics.jsonl. A site that was left out of the set-up has missed round 0.
    """
    gaps = [e for e in events if e["event"] == "left_out" and e["exchange"] not in wire.CLOSING]
    missed: dict[str, set[int]] = {}
    for event in gaps:
        for site in event["causes"]:
            missed.setdefault(site, set()).add(event["round"])
    return {
        "kind": "run",
        "method": settings.traits.name,
        "rounds": settings.comm,
        "deployed": bool(settings.sites),
        "sites": {
            site: {
                "train": record["train"],
                "val": record["val"],
                "missed": sorted(missed.get(site, ())),
            }
            for site, record in federation["clients"].items()
        },
        "domains": [
            name for name, record in federation.get("splits", {}).items() if "train" in record
        ],
        "server_images": settings.protocol == "unlabelled",
        "sent": disclosure.uploads_of(settings),
        "summed": settings.secure_aggregation,
        "noisy": bool(settings.dp_epsilon),
        "floor": "holders" in federation and not settings.dp_epsilon,
    }


def before(settings: Settings) -> Lineage:
    """The lineage of the model that a run starts from. It is empty without init_from."""
    return of_folder(Path(settings.init_from)) if settings.init_from else []


def of_folder(path: Path, _seen: frozenset[Path] = frozenset()) -> Lineage:
    """Return the lineage of the model in a run's, an export's or a site's folder.

    A model from before release 0.3.0 holds none, and gets what the files beside it can tell.
    """
    folder = RunFolder(path)
    if not folder.model.is_file() or path in _seen:
        return [{"kind": "unknown", "sites": {}}]
    model, description = load_model(folder.model)
    if description.lineage:
        return description.lineage
    if not ((result := folder.result()) and folder.settings.is_file()):
        return [{"kind": "unknown", "sites": {source.name: {} for source in model.library}}]
    settings = folder.stored_settings()
    earlier = of_folder(Path(settings.init_from), _seen | {path}) if settings.init_from else []
    return [*earlier, of_run(settings, result, folder.events())]


def adapted(places: Sequence[Path], images: int) -> dict[str, Any]:
    """The entry of `export --adapt`. The site is known only by its folders' names."""
    folders = (place if place.is_dir() else place.parent for place in map(Path.absolute, places))
    names = dict.fromkeys(folder.resolve().name for folder in folders)
    return {"kind": "adapted", "site": ", ".join(list(names)[:3]), "images": images}


def without_names(lineage: Lineage) -> Lineage:
    """Replace the sites' names by numbers, the same in every run, for `export --no-library`."""
    sites = dict.fromkeys(site for entry in lineage for site in entry.get("sites", ()))
    numbers = {site: f"site {number}" for number, site in enumerate(sites, start=1)}
    return [
        entry
        | {
            "sites": {numbers[site]: record for site, record in entry["sites"].items()},
            "domains": [],
        }
        if "sites" in entry
        else entry
        for entry in lineage
    ]
