"""One simulated run, from settings to a finished run folder."""

from typing import Any

from scope_flwr.config import Settings
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.data.catalog import Catalog
from scope_flwr.errors import ScopeError
from scope_flwr.federation.coordinator import Coordinator, coordinate
from scope_flwr.federation.held_out import HeldOutDomain
from scope_flwr.federation.plan import Plan, catalog_of, count_clients, make_plan, site_domains
from scope_flwr.federation.site_scores import score_sites
from scope_flwr.federation.task_scores import score_task
from scope_flwr.federation.virtual_link import Nodes, VirtualLink
from scope_flwr.federation.virtual_sites import write_sites
from scope_flwr.runs.folder import RunFolder
from scope_flwr.strategies.selection import Snapshot
from scope_flwr.tasks import TASKS
from scope_flwr.training.runtime import backbone_of

LONG_TEST = 1000  # images, whose scoring can keep a CPU silent for minutes


def fit_to_nodes(settings: Settings, catalog: Catalog, nodes: int) -> Settings:
    """Refuse a wrong number of nodes. The demo instead trains on as many domains as fit."""
    domains = site_domains(settings, catalog)
    clients = count_clients(settings, catalog)
    if nodes == clients or not domains:
        return settings
    fitting, spare = divmod(nodes, settings.clients_per_domain)
    by_domain = settings.partition == "domain" and not settings.source_domains
    if settings.dataset == "demo" and by_domain and nodes < clients and not spare:
        print(f"With {nodes} nodes the demo trains on {' and '.join(domains[:fitting])} only.")
        return settings.replace(source_domains="+".join(domains[:fitting]))
    raise ScopeError(
        f"This run has {clients} clients, but the federation has {nodes} nodes. "
        f"Add --federation-config 'num-supernodes={clients}' to `flwr run`."
    )


def simulate(
    settings: Settings,
    nodes: Nodes | None = None,
    catalog: Catalog | None = None,
    *,
    begun: bool = False,
) -> RunFolder:
    """Without `nodes` the clients take turns in this process. A `begun` run goes on."""
    with make_plan(settings, catalog or catalog_of(settings)) as plan:
        backbone = backbone_of(settings.on_server())
        with coordinate(settings, begun) as coordinator:
            print(*plan.notes, sep="\n", flush=True)
            for warning in plan.warnings:
                print(f"Warning: {warning}", flush=True)
            result = _train_and_score(coordinator, plan, backbone, nodes)
            coordinator.finish(result, plan.warnings)
    return coordinator.folder


def _train_and_score(
    coordinator: Coordinator, plan: Plan, backbone: Any, nodes: Nodes | None
) -> dict[str, Any]:
    settings = coordinator.settings = coordinator.settings.replace(window=plan.dataset.window)
    folder, split = coordinator.folder, plan.split
    federation = {
        "classes": split.classes,
        "clients": {c.name: {"train": len(c.train), "val": len(c.val)} for c in split.clients},
        "splits": split.used,
        "window": settings.window,
        "data_fingerprint": plan.dataset.fingerprint,
        "backbone_fingerprint": backbone.fingerprint,
    }
    if coordinator.checkpoint:
        coordinator.checkpoint.check(backbone.fingerprint, plan.dataset.fingerprint)
    strategy = coordinator.strategy(federation, backbone, plan.source())
    held_out = HeldOutDomain(settings.on_server(), plan, backbone)

    def score_round(snapshot: Snapshot) -> None:
        trained = strategy.centred(snapshot) or strategy.trained(snapshot)
        if settings.centres and not trained.centre:
            trained = held_out.centred(trained, strategy.memory.sections["centring"]["means"])
        accuracy = held_out.score(trained)["accuracy"]
        coordinator.record({"event": "test_curve", "round": snapshot.round, "accuracy": accuracy})

    if settings.test_every_round:
        strategy.selection.watch = score_round
    write_sites(folder, plan, coordinator.run)
    link = VirtualLink(settings, coordinator.run, list(strategy.task.sites), nodes)
    outcome = coordinator.train(strategy, link, federation)

    if len(split.test) >= LONG_TEST:
        text = f"scoring the {len(split.test):,} held-out images"
        coordinator.record({"event": "note", "round": 0, "text": text})
    result: dict[str, Any] = {"test_domain": split.test_domain}
    if settings.task != CLASSIFICATION:
        result |= score_task(settings.on_server(), plan, backbone, folder)
    elif len(split.test):
        result |= held_out.score_and_save(outcome.model, folder)
        curve = {e["round"]: e["accuracy"] for e in folder.events() if e["event"] == "test_curve"}
        result |= {"test_accuracy_by_round": curve} if curve else {}
    elif settings.protocol != "unseen":
        result |= score_sites(settings.on_server(), plan, backbone, folder)
    if (value := result.get(f"test_{(score := TASKS[settings.task].tested_by[0])}")) is not None:
        coordinator.record(
            {"event": "test", "round": outcome.summary["selected_round"], score: value}
        )
    return result | outcome.summary | federation
