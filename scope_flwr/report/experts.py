"""What a run's events say about its experts, in the federation's numbering."""

from typing import Any, NamedTuple

from scope_flwr.report.run import StoredRun


class Permutation(NamedTuple):
    """The order into which ELMA put one adapter's experts, for one site and round."""

    round: int
    site: str
    adapter: str
    order: list[int]  # order[e] is the site's expert that takes place e


def aligned_use(site: dict[str, Any]) -> dict[str, list[float]]:
    """Each adapter's token shares. A site counts them before ELMA renumbers its experts."""
    orders = site.get("expert_order", {})
    return {
        adapter: [shares[expert] for expert in orders.get(adapter, range(len(shares)))]
        for adapter, shares in site.get("expert_use", {}).items()
    }


def matchings(run: StoredRun) -> list[Permutation]:
    """Every order that ELMA chose in the run, whether or not it moved an expert."""
    return [
        Permutation(event["round"], name, adapter, order)
        for event in run.rounds
        for name, site in event.get("sites", {}).items()
        for adapter, order in site.get("expert_order", {}).items()
    ]


def reorderings(run: StoredRun) -> list[Permutation]:
    """The matchings that moved an expert."""
    return [matching for matching in matchings(run) if matching.order != sorted(matching.order)]
