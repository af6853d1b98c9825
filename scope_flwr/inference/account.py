"""Say whether a call's answers were adapted to its images, and why."""

from dataclasses import dataclass
from typing import Any

from scope_flwr.inference.classifier import Adaptation, Classifier


@dataclass(frozen=True)
class Account:
    """`parts` names the adaptations that acted, and `reason` is a sentence for the user."""

    parts: tuple[str, ...]
    reason: str

    @property
    def adapted(self) -> bool:
        return bool(self.parts)

    def as_json(self) -> dict[str, Any]:
        return {"adapted": self.adapted, "parts": list(self.parts), "reason": self.reason}


def account_of(classifier: Classifier, adaptation: Adaptation) -> Account:
    """`adaptation` is what `classifier` learnt from the images of one call."""
    if not classifier.settings.adapts:
        cause = (
            "was adapted to one site when it was exported"
            if classifier.trained.correction
            else "is fixed"
        )
        return Account(
            (), f"Not adapted to these images: this model {cause}, and answers each one alone."
        )
    if not classifier.whole_site:
        return Account(
            (),
            "Not adapted: each image was answered alone, since they were not given as a whole "
            "site's. If they are, in its usual mix of classes, --adapt (adapt=True) can do better.",
        )
    acted = {
        "the blend of adapters": adaptation.weights is not None,
        "site centring": adaptation.shift is not None and adaptation.shift.any(),
        "the correction": adaptation.correction is not None and adaptation.correction.acts,
    }
    if parts := tuple(name for name, did in acted.items() if did):
        listed = " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
        return Account(parts, f"Adapted by {listed}, as the images were given as a whole site's.")
    return Account(
        (),
        "Not adapted: the images were given as a whole site's, but are too few, or show no new "
        "style that can be told from their mix of classes.",
    )
