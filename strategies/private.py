"""The server's side of a run with differential privacy."""

from typing import Any

from scope_flwr.algorithms.averaging import summed
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT, Shapes
from scope_flwr.config import Settings
from scope_flwr.privacy import head, noisy_head
from scope_flwr.protocol import private
from scope_flwr.strategies.base import Reply
from scope_flwr.strategies.stages import Finishing, SolvingHead, Training
from scope_flwr.wire import Packet, Step


class SolvingPrivateHead(SolvingHead):
    exchange = private.HEAD

    def ask(self, step: Step, site: str) -> Packet:
        return self.exchange.request()

    def uploads(self, step: Step, site: str) -> dict[str, Shapes]:
        task = self.server.task
        return {"head": head.shapes(len(task.classes), task.backbone.feature_width)}

    def learn(self, step: Step, replies: list[Reply]) -> None:
        server = self.server
        total = summed([reply.packet.head for reply in replies])
        weight, bias = noisy_head.solve(total, self._text, server.settings.head_penalty)
        server.memory.fields["class_counts"] = noisy_head.class_counts(total).tolist()
        server.start_from({HEAD_WEIGHT: weight, HEAD_BIAS: bias})
        server.record({"event": "setup", "round": 0})


class TrainingPrivately(Training):
    def ask(self, step: Step, site: str) -> Packet:
        server = self.server
        return private.PrivateRequest(
            model=server.model_for(server.latest, site),
            class_counts=server.memory.fields.get("class_counts"),
        )


class FinishingPrivately(Finishing):
    exchange = private.FINISH


def privacy_of(settings: Settings, spent: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    """For the result and the model. `spent` has each site's last word on its ε and its unit."""
    if not settings.is_protected:
        return None
    found: dict[str, Any] = {"secure_aggregation": settings.secure_aggregation, "epsilon": None}
    if not settings.dp_epsilon:
        return found | {"covers": "The model has no differential privacy."}
    unit = "group" if all(own["unit"] == "group" for own in spent.values()) else "image"
    found |= {"epsilon": max(own["epsilon"] for own in spent.values()), "unit": unit}
    covers = (
        f"The model, and all that a site sent, are ({found['epsilon']:.3g}, {settings.dp_delta:g})"
        f"-differentially private for each training {unit} at that site. This does not cover the "
        "sites' class names and numbers of images and groups, which images max_per_class or "
        "min_class_images leave out, other runs on the same images, or scores on test images"
    )
    covers += ", nor the model that this run started from." if settings.init_from else "."
    return found | {"delta": settings.dp_delta, "covers": covers, "sites": spent}
