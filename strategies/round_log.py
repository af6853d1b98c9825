"""What the sites report during a round, gathered into its line of metrics.jsonl."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from scope_flwr.metrics.scores import scores
from scope_flwr.strategies.replies import Reply
from scope_flwr.tasks.classification import Classification

_KEPT = ("losses", "expert_use", "epsilon")


class RoundLog:
    """Gathers the figures of the round under way, and the size of the largest upload."""

    def __init__(self, task: Classification) -> None:
        self._task = task
        self.uploads = {"setup_upload_values": 0, "upload_values": 0}  # the largest site's
        self.sites: dict[str, dict[str, Any]] = {}  # those heard in this round
        self._pooled_losses: dict[str, float] = {}

    def note_setup(self, replies: list[Reply]) -> None:
        """Count the values of a set-up exchange's largest reply."""
        self.uploads["setup_upload_values"] += max(reply.packet.values for reply in replies)

    def note(self, reply: Reply, images: Mapping[str, int]) -> None:
        """Keep the figures of a round's reply. `images` has each site's training images."""
        if reply.summed:  # nothing is known of one site's losses
            self._pooled_losses = reply.packet.fields.get("losses", {})
        for name, sent in reply.by_site.items():
            site = self.sites.setdefault(name, {"images": images[name], "upload_values": 0})
            site["upload_values"] += reply.packet.values
            if local := sent.fields.get("local"):
                scored = self._task.named(scores(np.array(local)))
                site[f"local_{self._task.validated_by}"] = scored.get(self._task.validated_by)
            site |= {key: sent.fields[key] for key in _KEPT if key in sent.fields}
            for what, taken in (sent.fields.get("seconds") or {}).items():  # over all exchanges
                seconds = site.setdefault("seconds", {})
                seconds[what] = round(seconds.get(what, 0) + taken, 3)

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
        means, self._pooled_losses = means | self._pooled_losses, {}
        for name, site in sites.items():
            site |= {"loss": losses[name]["loss"]} if name in losses else {}
            site |= by_site.get(name, {})
            self.uploads["upload_values"] = max(
                self.uploads["upload_values"], site["upload_values"]
            )
        return {"event": "train", "round": number, **means, **event, "sites": sites}
