"""What a user is told of a call: whether it was adapted to, and whether its images are usual."""

from dataclasses import dataclass
from typing import Any

from scope_flwr.algorithms.baseline import Comparison
from scope_flwr.inference.model import Model


@dataclass(frozen=True)
class Account:
    """`parts` names the adaptations that acted, and `reason` is a sentence for the user."""

    parts: tuple[str, ...]
    reason: str

    @property
    def adapted(self) -> bool:
        """Whether any adaptation acted."""
        return bool(self.parts)

    def as_json(self) -> dict[str, Any]:
        """As result.json and evaluation.json hold it."""
        return {"adapted": self.adapted, "parts": list(self.parts), "reason": self.reason}


def answered_alone(model: Model) -> Account:
    """The account of a call whose images were not given as a whole site's."""
    if model.settings.adapts:
        return Account(
            (),
            "Not adapted: each image was answered alone, since they were not given as a whole "
            "site's. If they are, in its usual mix of classes, --adapt (adapt=True) can do better.",
        )
    is_a_sites = model.trained.correction or model.trained.baseline
    cause = "was adapted to one site once" if is_a_sites else "is fixed"
    return Account(
        (), f"Not adapted to these images: this model {cause}, and answers each one alone."
    )


def adapted_by(parts: list[str]) -> Account:
    """The account of a whole site's images. `parts` names the adaptations that acted."""
    if not parts:
        return Account(
            (),
            "Not adapted: the images were given as a whole site's, but are too few, or show no new "
            "style that can be told from their mix of classes.",
        )
    listed = " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
    reason = f"Adapted by {listed}, as the images were given as a whole site's."
    return Account(tuple(parts), reason)


def unfamiliar_warning(flagged: int, images: int) -> list[str]:
    """A warning if most of the images are flagged as unfamiliar, or else none."""
    if 2 * flagged <= images:
        return []
    return [
        f"{flagged:,} of the {images:,} images are unlike those that the model was trained on. Do "
        "not rely on these answers before you have checked them with labelled images."
    ]


def change_in_words(comparison: Comparison) -> str:
    """How recent images compare with those that a site's model was adapted to."""
    if not comparison.enough:
        return "There are too few recent images to tell whether they have changed."
    if comparison.images_changed:
        return (
            "The images have changed since the model was adapted, and not just in their mix of "
            "classes. Look for a change of stain, focus or device. If it is there to stay, adapt "
            "the model that you received to the new images, and check it again."
        )
    if comparison.mix_changed:
        return "The mix of classes has changed since the model was adapted, but not the images."
    return "The images are like those that the model was adapted to."
