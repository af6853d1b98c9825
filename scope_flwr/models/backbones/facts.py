"""What the user states about a backbone, and what nothing states."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from scope_flwr.config import Settings
from scope_flwr.errors import ScopeError

Value = TypeVar("Value")


@dataclass(frozen=True)
class StatedFacts:
    """The `backbone_*` settings, without their prefix. One that is given wins over the files."""

    architecture: str | None = None
    key: str | None = None
    heads: int | None = None
    activation: str | None = None
    norm_eps: float | None = None
    pooling: str | None = None
    projection: bool | None = None
    normalisation: str | None = None
    guesses: bool = False
    reading: str = "own"

    @classmethod
    def of(cls, settings: Settings) -> "StatedFacts":
        """Take them from a run's settings."""
        return cls(**{one.name: getattr(settings, f"backbone_{one.name}") for one in fields(cls)})

    @property
    def as_first_release(self) -> bool:
        """Whether to read as release 0.1.0 did: always the class token, and no projection."""
        return self.reading == "first_release"


@dataclass
class LoadNotes:
    """What loading one backbone had to assume, and what it should warn of.

    Attributes:
        facts: What the user has stated.
        assumed: The guesses for the facts that neither the user nor the files state.
    """

    facts: StatedFacts
    assumed: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # What changes the features although the tensors are the same. It joins the fingerprint.
    marks: dict[str, Any] = field(default_factory=dict)

    def assume(self, fact: str, guess: Value) -> Value:
        """Return the user's value or else note the guess, so that one refusal names them all."""
        stated = getattr(self.facts, fact)
        if stated is None:
            self.assumed[fact] = guess
        return guess if stated is None else stated

    def require_stated(self) -> None:
        """Refuse a load that rests on a guess, unless a stored run was trained on that guess."""
        if self.assumed and not self.facts.guesses:
            raise ScopeError(
                " ".join([*self.warnings, "Its files do not state every fact."])
                + " A wrong one would spoil the features with no error, so check these likely "
                f"values against the model's own code, and give them as settings:\n{self._guessed}"
            )

    def messages(self) -> list[str]:
        """Return the warnings for a load that has succeeded."""
        if not self.assumed:
            return self.warnings
        return [
            *self.warnings,
            f"Its files do not state every fact, so these are assumed: {self._guessed}",
        ]

    @property
    def _guessed(self) -> str:
        return " ".join(
            f"backbone_{fact}={str(value).lower() if isinstance(value, bool) else value}"
            for fact, value in self.assumed.items()
        )
