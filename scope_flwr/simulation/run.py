"""One simulated run, from settings to a finished run folder."""

from typing import Any

import numpy as np

from scope_flwr.config import VIT, Settings
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.data.catalog import Catalog
from scope_flwr.federation.coordinator import Coordinator, coordinate
from scope_flwr.federation.plan import Plan, catalog_of, make_plan
from scope_flwr.simulation.forecast import forecast
from scope_flwr.simulation.held_out import HeldOutDomain
from scope_flwr.simulation.site_scores import score_sites
from scope_flwr.simulation.task_scores import score_task
from scope_flwr.simulation.virtual_link import Nodes, VirtualLink
from scope_flwr.simulation.virtual_sites import take_samples, write_sites
from scope_flwr.store.folder import RunFolder
from scope_flwr.strategies.selection import Snapshot
from scope_flwr.tasks import TASKS
from scope_flwr.training.runtime import backbone_of
from scope_flwr.wrapping import say

LONG_TEST = 1000  # images, whose scoring can keep a CPU silent for minutes


def simulate(
    settings: Settings,
    nodes: Nodes | None = None,
    catalog: Catalog | None = None,
    *,
    begun: bool = False,
) -> RunFolder:
    """Train on virtual clients, score the model, and return the finished run's folder.

    Args:
        settings: The run's settings.
        nodes: The workers that answer for the clients. Without any, this process does so.
        catalog: The listed data, if the caller has it already.
        begun: Whether the run has begun before, and goes on from its checkpoint.
    """
    with make_plan(settings, catalog or catalog_of(settings)) as plan:
        backbone = backbone_of(settings.on_server())
        with coordinate(settings, begun) as coordinator:
            say("\n".join(plan.notes))
            for warning in plan.warnings:
                say(f"Warning: {warning}")
            result = _train_and_score(coordinator, plan, backbone, nodes)
            coordinator.finish(result, plan.warnings)
    return coordinator.folder


def _holders(plan: Plan) -> list[int]:
    """How many of the clients would name each class. All name every finding and mask class."""
    clients, classes = plan.split.clients, len(plan.split.classes)
    if plan.dataset.catalog.task != CLASSIFICATION:
        return [len(clients)] * classes
    held = [
        np.unique(plan.images(np.append(client.train, client.val)).labels) for client in clients
    ]
    return np.bincount(np.concatenate(held), minlength=classes).tolist()


def _train_and_score(
    coordinator: Coordinator, plan: Plan, backbone: Any, nodes: Nodes | None
) -> dict[str, Any]:
    settings = coordinator.settings = coordinator.settings.with_fitted(plan.dataset.fitted)
    folder, split = coordinator.folder, plan.split
    federation = {
        "classes": split.classes,
        "clients": {c.name: {"train": len(c.train), "val": len(c.val)} for c in split.clients},
        "splits": split.used,
        **({"holders": _holders(plan)} if settings.secure_aggregation else {}),
        **plan.dataset.fitted,
        "data_fingerprint": plan.dataset.fingerprint,
        "backbone_fingerprint": backbone.fingerprint,
    }
    if coordinator.checkpoint:
        coordinator.checkpoint.check(backbone.fingerprint, plan.dataset.fingerprint)
        if "holders" not in coordinator.checkpoint.federation:  # It began without a census.
            federation.pop("holders", None)
    strategy = coordinator.strategy(federation, backbone, plan.source())
    if (
        settings.comm
        and settings.plans_steps
        and settings.network == VIT
        and not coordinator.checkpoint
    ):
        sizes = [len(client.train) for client in split.clients]
        coordinator.note(forecast(settings, sizes, len(split.classes), backbone))
    held_out = HeldOutDomain(settings.on_server(), plan, backbone)

    def score_round(snapshot: Snapshot) -> None:
        trained = strategy.centred(snapshot) or strategy.trained(snapshot)
        if settings.centres and not trained.centre:
            trained = held_out.centred(trained, strategy.memory.sections["centring"]["means"])
        scored = held_out.score(trained)
        scores = {key: scored[key] for key in ("accuracy", "accuracy_unadapted")}
        coordinator.record({"event": "test_curve", "round": snapshot.round, **scores})

    if settings.test_every_round:
        strategy.selection.watch = score_round
    write_sites(folder, plan, coordinator.run, "holders" in federation and not settings.dp_epsilon)
    link = VirtualLink(settings, coordinator.run, list(strategy.context.sites), nodes)
    outcome = coordinator.train(strategy, link, federation)
    known = take_samples(folder, coordinator.run, list(strategy.context.sites), settings.comm)

    if len(split.test) >= LONG_TEST:
        coordinator.note(f"scoring the {len(split.test):,} held-out images")
    result: dict[str, Any] = {"test_domain": split.test_domain}
    if settings.task != CLASSIFICATION:
        result |= score_task(settings.on_server(), plan, backbone, folder)
    elif len(split.test):
        result |= held_out.score_and_save(outcome.model, folder, known)
        points = [event for event in folder.events() if event["event"] == "test_curve"]
        for key in ("accuracy", "accuracy_unadapted"):
            curve = {point["round"]: point[key] for point in points if key in point}
            result |= {f"test_{key}_by_round": curve} if curve else {}
    elif settings.protocol != "unseen":
        result |= score_sites(settings.on_server(), plan, backbone, folder)
    if (value := result.get(f"test_{(score := TASKS[settings.task].tested_by[0])}")) is not None:
        event = {"event": "test", "round": outcome.summary["selected_round"], score: value}
        coordinator.record(event | {"unadapted": result.get(f"test_{score}_unadapted")})
    return result | outcome.summary | federation
