"""What the user states about a backbone, and what had to be assumed."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from scope_flwr.config import Settings

Value = TypeVar("Value")


@dataclass(frozen=True)
class Facts:
    """The `backbone_*` settings. One that is given wins over the checkpoint."""

    architecture: str | None = None
    key: str | None = None
    heads: int | None = None
    activation: str | None = None
    norm_eps: float | None = None
    pooling: str | None = None
    projection: bool | None = None
    normalisation: str | None = None
    reading: str = "own"

    @classmethod
    def of(cls, settings: Settings) -> "Facts":
        return cls(**{one.name: getattr(settings, f"backbone_{one.name}") for one in fields(cls)})

    @property
    def as_first_release(self) -> bool:
        """It read every ViT's class token, with no projection, and took no hints."""
        return self.reading == "first_release"


@dataclass
class Findings:
    """What one load has found out."""

    facts: Facts
    assumed: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # What changes the features although the tensors are the same. It joins the fingerprint.
    marks: dict[str, Any] = field(default_factory=dict)

    def assume(self, fact: str, guess: Value) -> Value:
        """The user's value, or else the guess, which is then printed."""
        stated = getattr(self.facts, fact)
        if stated is None:
            self.assumed[fact] = guess
        return guess if stated is None else stated

    def messages(self) -> list[str]:
        if not self.assumed:
            return self.warnings
        said = " ".join(
            f"backbone_{fact}={str(value).lower() if isinstance(value, bool) else value}"
            for fact, value in self.assumed.items()
        )
        return [
            *self.warnings,
            f"Its files do not state every fact, so these are assumed: {said}. A wrong one spoils "
            "the features, so check them and give the right ones as settings.",
        ]
