"""The exchanges of every run: the head's set-up, training, the last score and the close."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field, FiniteFloat

from scope_flwr import wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.layout import Shapes
from scope_flwr.protocol.checks import Refused
from scope_flwr.protocol.message import Exchange, Message, Need, Phase, Sender, section, value

# The right answers for each class, and its images. A further column may hold the small classes.
Tally = list[list[Annotated[int, Field(ge=0, lt=2**40)]]]
Numbers = dict[str, FiniteFloat]


def check_tally(name: str, tally: Tally | None, sender: Sender) -> None:
    """Raise Refused unless the field `name` can count the sender's validation images."""
    if tally is None:
        return
    widths = [[sender.classes + further] * 2 for further in range(1 + sender.withholds)]
    if list(map(len, tally)) not in widths or np.greater(tally[0], tally[1]).any():
        raise Refused(f"the field '{name}' holds impossible counts")
    # A site that claimed more validation images than it has would choose the round alone.
    images = sender.validation_images
    if images is not None and sender.counts_images and not _adds_up(sum(tally[1]), images, sender):
        raise Refused(f"the field '{name}' does not count its {images} validation images")


def check_class_counts(counts: np.ndarray, sender: Sender) -> None:
    """Raise Refused unless the counts by class can be those of the sender's training images."""
    images = sender.training_images
    is_whole = not (counts % 1).any() and _adds_up(counts.sum(dtype=np.float64), images, sender)
    if (counts < 0).any() or counts.max() > images or (sender.counts_images and not is_whole):
        raise Refused(f"its class counts do not add up to its {images} images")


def _adds_up(counted: float, images: int, sender: Sender) -> bool:
    return counted <= images if sender.withholds else counted == images


class Request(Message):
    """What any request may hold: a model, and the state of the run that a site needs."""

    model: Arrays = section()
    score: bool = value(default=False)  # whether to score the model before any other work
    scored: Arrays = section()  # the model to score, if that is another
    # A site goes on from the last round that the server took from it, so a reply that came late
    # or was refused leaves no trace in its private state either.
    trained: int = value(default=0)
    chosen: int = value(default=0)  # the same, as of the best round so far
    centring: Arrays = section()  # with site centring: "means", of each class's frozen features
    # The classes of which the census found enough images at the sites together.
    pooled_classes: list[int] | None = value()
    # The sum of the sites' class directions, for `label_check`, and whether this site's are in it.
    class_directions: Arrays = section()
    is_in_directions: bool = value(default=True)
    lineage: list[dict[str, Any]] | None = value()  # at the close, for the site's own model


class Answer(Message):
    """What any reply may hold: the score of the incoming model, and the time taken."""

    incoming: Tally | None = value(Need.EACH)  # of the model that was scored
    seconds: Numbers | None = value(Need.EACH)

    def check(self, sender: Sender) -> None:
        super().check(sender)
        check_tally("incoming", self.incoming, sender)


class CensusRequest(Request):
    """Asks for the site's part in the secure count of each class's images."""

    shared_classes: list[int] = value()  # those that three sites or more have named


class Census(Answer):
    """A site's part in that count."""

    census: Arrays = section(Need.SUM)  # "images", as `small_classes.for_census` gives them


class ClassCounts(Answer):
    """A site's images of each class, and the sums of their frozen features."""

    counts: Arrays = section(Need.SUM)  # "classes"
    features: Arrays = section(Need.SUM)  # with site centring: "sums", of each class
    directions: Arrays = section(Need.SUM)  # with check_labels: `label_check.directions`

    def check(self, sender: Sender) -> None:
        super().check(sender)
        check_class_counts(self.counts["classes"], sender)


class HeadRequest(Request):
    """Asks for the sums from which the closed-form head is solved."""

    class_weights: list[float] = value()


class HeadSums(Answer):
    """A site's terms of the ridge regression that gives the closed-form head."""

    head: Arrays = section(Need.SUM)  # "gram" and "cross"


class AssessRequest(Request):
    """Asks a site to measure the chosen model."""

    wants_centre: bool = value(default=False)
    others: Arrays = section()  # a head that was solved without this site, and its `Centre`


def centred_shapes(classes: int, width: int) -> Shapes:
    """Return the shapes of the section "centred" of an `Assessment`."""
    return {"sums": (classes, width), "counts": (classes,), "scatter": (2,), "shift": (width,)}


class Assessment(Answer):
    """A site's measurements of the chosen model."""

    centred: Arrays = section(Need.SUM)  # as `centring.centred_sums` gives them
    calibration: Arrays = section(Need.SUM)  # `calibration.sums`
    familiar: Arrays = section(Need.SUM)  # `familiarity.sums`
    as_new: Tally | None = value(Need.EACH)  # of the others' head, on its training images

    def check(self, sender: Sender) -> None:
        super().check(sender)
        check_tally(
            "as_new", self.as_new, replace(sender, validation_images=sender.training_images)
        )
        if self.calibration:
            if sender.validation_images not in (None, self.calibration["images"][0]):
                raise Refused("its calibration does not count its validation images")
            if any((array < 0).any() for array in self.calibration.values()):
                raise Refused("its calibration holds a negative sum")
        fewest = 0 if sender.withholds else 1
        if self.familiar and not fewest <= self.familiar["gram"][-1, -1] <= sender.training_images:
            raise Refused("its moments are of more images than it has, or of none")
        if self.centred:
            counts = self.centred["counts"]
            if not (np.isin(counts, (0, 1)).all() and counts.sum() >= fewest):
                raise Refused("it does not say of each class whether it holds it")
            if (self.centred["scatter"] < 0).any():
                raise Refused("its scatter is negative")


class TrainRequest(Request):
    """Asks a site to train the model that comes with it."""

    steps: int | None = value()  # in place of the settings' own
    progress: list[float] | None = value()  # the stretch of the rate's schedule, likewise


class Update(Answer):
    """A site's trained model and losses, for a server that needs only their average."""

    model: Arrays = section(Need.SUM, averaged=True)
    losses: Numbers = value(Need.SUM, required=True)
    local: Tally | None = value(Need.EACH)  # of the model that the site trained
    expert_use: dict[str, list[FiniteFloat]] | None = value(Need.EACH)

    def check(self, sender: Sender) -> None:
        super().check(sender)
        check_tally("local", self.local, sender)
        if "loss" not in self.losses:
            raise Refused("the field 'losses' lacks 'loss'")


class UnsummedUpdate(Update):
    """An update for a server that does more with the sites' models than average them."""

    model: Arrays = section(Need.EACH)


CENSUS = Exchange(wire.CENSUS, CensusRequest, Census, Phase.SETUP)
COUNT = Exchange(wire.COUNT, Request, ClassCounts, Phase.SETUP)
HEAD = Exchange(wire.HEAD, HeadRequest, HeadSums, Phase.SETUP)
TRAIN = Exchange(wire.TRAIN, TrainRequest, Update)
SCORE = Exchange(wire.SCORE, Request, Answer, Phase.CLOSING)
ASSESS = Exchange(wire.ASSESS, AssessRequest, Assessment, Phase.CLOSING)
FINISH = Exchange(wire.FINISH, Request, Answer, Phase.CLOSING)
