"""The server's side of a run with differential privacy."""

from typing import Any

from scope_flwr.algorithms.averaging import summed
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT, Shapes
from scope_flwr.config import Settings
from scope_flwr.privacy import head, noisy_head
from scope_flwr.protocol import private
from scope_flwr.store import recounting
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.stages import Finishing, SolvingHead, Training
from scope_flwr.wire import Packet, Step


class SolvingPrivateHead(SolvingHead):
    """Solves the closed-form head from the sites' noisy sums."""

    exchange = private.HEAD

    def ask(self, step: Step, site: str) -> Packet:
        return self.exchange.request()

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        context = self.server.context
        return {"head": head.shapes(len(context.classes), context.backbone.feature_width)}

    def learn(self, step: Step, replies: list[Reply]) -> None:
        server = self.server
        total = summed([reply.packet.head for reply in replies])
        weight, bias = noisy_head.solve(total, self._text, server.settings.head_penalty)
        server.memory.fields["class_counts"] = noisy_head.class_counts(total).tolist()
        server.start_from({HEAD_WEIGHT: weight, HEAD_BIAS: bias})
        server.record({"event": "setup", "round": 0})


class TrainingPrivately(Training):
    """A round in which the sites train by DP-SGD."""

    def prepare(self, step: Step) -> None:
        server = self.server
        if not all(map(recounting.is_recounted, server.memory.fields.get("spent", {}).values())):
            text = (
                "Warning: release 0.2.0 began this run with too little noise. The remaining rounds "
                "have today's, but the whole run will spend more than its dp_epsilon="
                f"{server.settings.dp_epsilon:g}. The result and the model state the true ε."
            )
            server.record({"event": "note", "round": server.latest.round, "text": text})

    def ask(self, step: Step, site: str) -> Packet:
        server = self.server
        return private.PrivateRequest(
            model=server.model_for(server.latest, site),
            class_counts=server.memory.fields.get("class_counts"),
        )


class FinishingPrivately(Finishing):
    """The closing exchange, in which each site states the privacy that it has spent."""

    exchange = private.FINISH


def privacy_of(settings: Settings, spent: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    """Describe a run's protection, for its result and its model, or return None if it has none.

    `spent` has the "epsilon", "delta" and "unit" of each site's last reply.
    """
    if not settings.is_protected:
        return None
    privacy: dict[str, Any] = {"secure_aggregation": settings.secure_aggregation, "epsilon": None}
    if not settings.dp_epsilon:
        return privacy | {"covers": "The model has no differential privacy."}
    sites = {
        name: recounting.recounted_spending(spending, settings.dp_delta, settings.comm)
        for name, spending in spent.items()
    }
    privacy |= {key: max(site[key] for site in sites.values()) for key in ("epsilon", "delta")}
    privacy["unit"] = "group" if all(s["unit"] == "group" for s in sites.values()) else "image"
    covers = _covers(settings, privacy["epsilon"], privacy["delta"], privacy["unit"])
    return privacy | {"neighbours": recounting.NEIGHBOURS, "covers": covers, "sites": sites}


def _covers(settings: Settings, epsilon: float, delta: float, unit: str) -> str:
    """The guarantee and its limits, in words."""
    other = "as many other images" if unit == "group" else "another, in its group if it has one"
    sentences = [
        f"The model, and all that a site sent, are ({epsilon:.3g}, {delta:.3g})-differentially "
        f"private for each training {unit} at that site: for replacing it by {other}."
    ]
    if settings.dp_epsilon and epsilon > settings.dp_epsilon:
        sentences.append(
            f"That is more than dp_epsilon={settings.dp_epsilon:g}, because release 0.2.0 began "
            "the run with too little noise."
        )
    outside = ["the sites' class names and numbers of images and groups"]
    outside.append("how long their work took" if settings.sites else "how the images were split")
    if settings.max_per_class or settings.max_train_images:
        outside.append("which images the cap left out")
    outside += ["other runs on the same images", "scores on test images"]
    outside += ["the model that this run started from"] * bool(settings.init_from)
    sentences.append(f"This does not cover {', '.join(outside[:-1])}, or {outside[-1]}.")
    return " ".join(sentences)
