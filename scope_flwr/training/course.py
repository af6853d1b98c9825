"""Which batches a round trains on, at which point of the rate's schedule, and with what seeds."""

from dataclasses import dataclass

import numpy as np

from scope_flwr.config import VIT, Settings
from scope_flwr.seeding import derive_rng
from scope_flwr.training.batches import even_batches_of, round_batches

Name = tuple[int | str, ...]

EARLY_ROUNDS = 2 / 3  # the share of a run that trains on `token_keep` of the patches
MOST_FILLING = 1.1


@dataclass(frozen=True)
class Span:
    """Steps whose losses and moments are averaged together.

    Attributes:
        batches: The images' indices, as steps × batch.
        progress: At each step, the share of the whole run's training that is done.
        with_private: At each step, whether the private adapters are in use.
        rng: The generator that the augmentation draws from.
    """

    batches: np.ndarray
    progress: np.ndarray
    with_private: np.ndarray
    rng: np.random.Generator


@dataclass(frozen=True)
class RoundSchedule:
    """Everything that is decided about one site's round before it trains.

    Attributes:
        spans: The steps, in their order.
        name: What seeds torch's generators, together with the run's seed.
        token_keep: The share of each image's patches that it trains on.
    """

    spans: list[Span]
    name: Name
    token_keep: float = 1

    @property
    def steps(self) -> int:
        """The number of steps in all its spans."""
        return sum(len(span.batches) for span in self.spans)


def one_span(
    images: int,
    settings: Settings,
    epochs: int,
    steps: int | None,
    stretch: tuple[float, float],
    name: Name,
) -> RoundSchedule:
    """Plan `steps` shuffled batches, or else `epochs` passes, over `images` images.

    `stretch` holds the shares of the run's training that are done before and after them.
    """
    rng = derive_rng(settings.seed, *name)
    batches = round_batches(images, settings.batch_size, epochs, steps, rng)
    progress = stretch[0] + (stretch[1] - stretch[0]) * np.arange(len(batches)) / len(batches)
    return RoundSchedule([Span(batches, progress, np.ones(len(batches), bool), rng)], name)


def planned(
    labels: np.ndarray, settings: Settings, steps: int, stretch: tuple[float, float], name: Name
) -> RoundSchedule:
    """Plan the tuned recipe's round, in which the classes take turns in the batches.

    `stretch` holds the shares of the run's training that are done before and after it.
    """
    rng = derive_rng(settings.seed, *name)
    if settings.balanced_loss:
        batches = even_batches_of(labels, settings.batch_size, steps, rng)
    else:
        batches = round_batches(len(labels), settings.batch_size, 1, steps, rng)
    progress = np.linspace(*stretch, steps, endpoint=False)
    with_private = rng.random(steps) >= settings.private_dropout
    span = Span(batches, progress, with_private, rng)
    return RoundSchedule([span], name, _token_keep(settings, stretch[1]))


def epoch_by_epoch(images: int, settings: Settings, number: int, site: str) -> RoundSchedule:
    """Plan SCOPE's round `number` with a span for each epoch, as DRIFT uses the last one's."""
    epochs = settings.local_epochs or 1
    first, spans = (number - 1) * epochs, []
    # With local_steps, one longer or shorter span takes the place of all the epochs.
    length = epochs if settings.local_steps else 1
    size = _batch_size(images, settings)
    for epoch in range(first, first + epochs, length):
        rng = derive_rng(settings.seed, "epoch", epoch, site)
        batches = round_batches(images, size, 1, settings.local_steps, rng)
        epochs_done = epoch + length * np.arange(len(batches)) / len(batches)
        progress = epochs_done / (settings.comm * epochs)
        with_private = rng.random(len(batches)) >= settings.private_dropout
        spans.append(Span(batches, progress, with_private, rng))
    return RoundSchedule(
        spans, ("router", number, site), _token_keep(settings, number / settings.comm)
    )


def _token_keep(settings: Settings, done: float) -> float:
    """For a round after which that share of the run is `done`."""
    is_early = done <= EARLY_ROUNDS and settings.network == VIT and not settings.is_dense
    return settings.token_keep if is_early else 1


def _batch_size(images: int, settings: Settings) -> int:
    steps = -(-images // settings.batch_size)
    is_wasteful = steps * settings.batch_size > MOST_FILLING * images
    return -(-images // steps) if settings.even_batches and is_wasteful else settings.batch_size
