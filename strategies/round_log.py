"""What the sites report during a round, gathered into its line of metrics.jsonl."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from scope_flwr.algorithms.scores import scores
from scope_flwr.strategies.base import Reply


class RoundLog:
    def __init__(self) -> None:
        self.uploads = {"setup_upload_values": 0, "upload_values": 0}  # the largest site's
        self.sites: dict[str, dict[str, Any]] = {}  # those heard in this round

    def note_setup(self, replies: list[Reply]) -> None:
        self.uploads["setup_upload_values"] += max(reply.packet.values for reply in replies)

    def note(self, reply: Reply) -> None:
        fields = reply.packet.fields
        site = self.sites.setdefault(reply.site, {"images": reply.count, "upload_values": 0})
        site["upload_values"] += reply.packet.values
        if fields.get("local"):
            site["local_accuracy"] = scores(np.array(fields["local"])).get("accuracy")
        site |= {key: fields[key] for key in ("losses", "expert_use", "seconds") if key in fields}

    def close(
        self, number: int, event: Mapping[str, Any], by_site: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Any]:
        """Return the round's event, with each loss averaged over the sites by their images."""
        sites, self.sites = self.sites, {}
        losses = {name: site.pop("losses") for name, site in sites.items() if "losses" in site}
        counts, reported = [sites[name]["images"] for name in losses], list(losses.values())
        means = {
            term: float(np.average([terms[term] for terms in reported], weights=counts))
            for term in (reported[0] if reported else ())
            if term not in ("event", "round") and all(term in terms for terms in reported)
        }
        for name, site in sites.items():
            site |= {"loss": losses[name]["loss"]} if name in losses else {}
            site |= by_site.get(name, {})
            self.uploads["upload_values"] = max(
                self.uploads["upload_values"], site["upload_values"]
            )
        return {"event": "train", "round": number, **means, **event, "sites": sites}
