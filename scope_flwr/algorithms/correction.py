"""Correct a classifier's answers with a new site's unlabelled images, whatever their class mix.

Two steps. A new domain tilts all logits the same way, so that offset is estimated and removed.
And a domain's images still cluster by class, so each answer is mixed with its neighbours'.
Each step is taken only as far as the images bear its premise out. Both would wear a rare class
away, so an answer never moves to a class that is much commoner at the site. And a class that may
be rare keeps the answers that it had before any adapting, unless the evidence is strong.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import scipy

from scope_flwr.algorithms.rows import unit_rows

FEWEST_IMAGES = 40  # with fewer, an image's neighbours are mostly of other classes
MOST_NEIGHBOURS = 10
NEIGHBOURS_SHARE = 0.7  # of an answer, at most; the rest is the image's own
# The offset is trusted from not at all to fully as the classes' evenness rises over this range.
OFFSET_EVENNESS = (0.6, 0.9)
NEIGHBOURS_EVENNESS = (0.5, 0.75)
# The neighbours must also agree beyond chance. Where they do not, the images
# cluster by something else, such as their background.
AGREEMENT_RANGE = (0.2, 0.45)
MOST_COMMONER = 2  # an answer moves only to a class with at most this many times the images
# These are of an even share. Adapting evens the answers out, so a rare class looks commoner.
RARE_BELOW, COMMON_FROM = 0.9, 1.5
# An answer leaves a class that looks rare, or either of two classes, only at these odds.
ODDS_OF_RARE, ODDS_OF_TWO = 10, 4
CONFIDENT = (0.75, 0.85)  # a mean confidence
_POWER_RANGE = (0.3, 6)
SAME_IMAGE = 0.999  # a cosine
_CHUNK = 256


@dataclass(frozen=True)
class Correction:
    """What `fit_correction` learnt from a site. It treats each later image on its own."""

    offset: np.ndarray  # classes
    centre: np.ndarray  # width
    bank: np.ndarray  # images × width: the site's features, centred and of unit length
    answers: np.ndarray  # images × classes: their probabilities after both steps
    share: np.ndarray  # one number: the neighbours' share of an answer
    power: np.ndarray = field(default_factory=lambda: np.ones(1, np.float32))  # one number
    # A model of an earlier release has neither of these.
    uncentre: np.ndarray | None = None  # classes: added to the logits, it undoes site centring
    odds: np.ndarray | None = None  # classes: at which an unadapted answer may leave each

    @property
    def counts(self) -> np.ndarray:
        """The site's images of each class, as far as can be told."""
        return np.bincount(self.answers.argmax(axis=1), minlength=self.answers.shape[1])

    @property
    def acts(self) -> bool:
        """Whether it can change an answer."""
        return bool(self.offset.any() or self.share.any())

    def apply(self, features: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the corrected probabilities, images × classes, from the centred `logits`."""
        parts = [slice(start, start + _CHUNK) for start in range(0, len(features), _CHUNK)]
        proposed = np.concatenate([self._proposed(features[part], logits[part]) for part in parts])
        answers = accepted(scipy.special.softmax(logits, axis=1), proposed, self.counts)
        if self.odds is not None:
            unadapted = (logits + self.uncentre).argmax(axis=1)
            answers = spared(answers, proposed, unadapted, self.odds)
        return _raised(answers, self.power)

    def _proposed(self, features: np.ndarray, logits: np.ndarray) -> np.ndarray:
        similarity = unit_rows(features - self.centre) @ self.bank.T
        around = self.answers[_nearest(similarity, neighbour_count(*self.answers.shape))]
        alone = scipy.special.softmax(logits - self.offset, axis=1)
        mixed = (1 - self.share) * alone + self.share * around.mean(axis=1)
        # An image of the bank has been mixed with its neighbours already.
        known = similarity.max(axis=1, keepdims=True) > SAME_IMAGE
        spread = np.where(known, self.answers[similarity.argmax(axis=1)], mixed)
        return _raised(spread, 1 + self.share)  # averaging has flattened them


def fewest_images(classes: int) -> int:
    """Return how many images a correction needs."""
    return max(FEWEST_IMAGES, 2 * classes)


def fit_correction(
    features: np.ndarray,
    logits: np.ndarray,
    calibrated: bool = False,
    uncentre: np.ndarray | float = 0,
) -> Correction | None:
    """Learn a correction from a site's unlabelled images, or return None if they are too few.

    Args:
        features: Images × width.
        logits: Images × classes, after site centring.
        calibrated: Whether the model is calibrated, in which case it keeps its confidence.
        uncentre: What site centring took from each class's logit.
    """
    images, classes = logits.shape
    if images < fewest_images(classes):
        return None
    centre = features.mean(axis=0)
    bank = unit_rows(features - centre)
    graph = _neighbour_graph(bank, neighbour_count(images, classes))
    plain, kappa = scipy.special.softmax(logits, axis=1), agreement(graph, logits)
    # Where a few classes make up the site, an offset cannot be told from the class mix, and a
    # rare class's neighbours are mostly of other classes.
    mix = np.bincount(propagate(graph, plain, NEIGHBOURS_SHARE).argmax(axis=1), minlength=classes)
    trust = ramp(evenness(mix), OFFSET_EVENNESS) * images / (images + 2 * classes)
    # The two estimates are averaged, because they go wrong on different sites.
    offset = (trust * (balanced_mean(logits) + prior_offset(logits)) / 2).astype(np.float32)
    share = (
        NEIGHBOURS_SHARE * ramp(kappa, AGREEMENT_RANGE) * ramp(evenness(mix), NEIGHBOURS_EVENNESS)
    )
    answers = propagate(graph, scipy.special.softmax(logits - offset, axis=1), share).astype(
        np.float32
    )
    correction = Correction(offset, centre, bank, answers, np.full(1, share, np.float32))
    named = np.bincount(correction.apply(features, logits).argmax(axis=1), minlength=classes)
    correction = replace(
        correction,
        uncentre=np.zeros(classes, np.float32) + np.float32(uncentre),
        odds=odds_to_leave(named, kappa),
    )
    if calibrated:
        return correction
    # A hesitant model's confidence rises as its accuracy is likely to: by up to half of the
    # answers that changed. A confident model's would rise past its accuracy.
    changed = (correction.apply(features, logits).argmax(axis=1) != plain.argmax(axis=1)).mean()
    confidence = plain.max(axis=1).mean()
    gain = changed / 2 * ramp(kappa, AGREEMENT_RANGE) * (1 - ramp(confidence, CONFIDENT))
    power = power_for(plain, confidence + gain) if gain else 1
    return replace(correction, power=np.full(1, power, np.float32))


def accepted(plain: np.ndarray, proposed: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the `plain` probabilities, changed to name the `proposed` class where that is safe.

    With r the site's images of the new class over those of the old, r must be at most
    MOST_COMMONER, and the new class must be proposed r² times as strongly as the old.
    """
    rows, old, new = np.arange(len(plain)), plain.argmax(axis=1), proposed.argmax(axis=1)
    ratio = (counts[new] + 1) / (counts[old] + 1)
    strong = proposed[rows, new] >= ratio**2 * proposed[rows, old]
    return _naming(plain, np.where((ratio <= MOST_COMMONER) & strong, new, old))


def odds_to_leave(named: np.ndarray, kappa: float) -> np.ndarray:
    """Return the odds at which an answer may leave each class. With 0 it always may.

    `named` counts how often the adapted model names each class.
    Where neighbours agree little (`kappa`), the answers come out even whatever the mix, so any
    class may be rare that is not plainly common. Of two classes either may always be.
    """
    shares, doubt = named / named.mean(), 1 - ramp(kappa, AGREEMENT_RANGE)
    odds = np.where((shares < COMMON_FROM) & (doubt > 0), ODDS_OF_RARE**doubt, 0)
    odds = np.where(shares < RARE_BELOW, ODDS_OF_RARE, odds)
    return np.maximum(odds, ODDS_OF_TWO if len(named) == 2 else 0).astype(np.float32)


def spared(
    answers: np.ndarray, proposed: np.ndarray, unadapted: np.ndarray, odds: np.ndarray
) -> np.ndarray:
    """Give back each `unadapted` answer, unless the new one is proposed at its class's `odds`."""
    rows, new = np.arange(len(answers)), answers.argmax(axis=1)
    is_close = proposed[rows, new] < odds[unadapted] * proposed[rows, unadapted]
    return _naming(answers, np.where(is_close, unadapted, new))


def agreement(graph: scipy.sparse.csr_array, logits: np.ndarray) -> float:
    """Cohen's κ between the answers at the two ends of the graph's links."""
    answers, links = logits.argmax(axis=1), graph.tocoo()
    observed = links.data[answers[links.row] == answers[links.col]].sum() / graph.sum()
    chance = ((np.bincount(answers) / len(answers)) ** 2).sum()
    return float((observed - chance) / max(1 - chance, 1e-9))


def evenness(counts: np.ndarray) -> float:
    """The effective number of classes, 1 / Σ p², scaled to run from 0 (one class) to 1 (even)."""
    return float((counts.sum() ** 2 / (counts**2).sum() - 1) / (len(counts) - 1))


def balanced_mean(logits: np.ndarray) -> np.ndarray:
    """The mean logits, with each predicted class given the same weight however common it is."""
    mean = np.zeros(logits.shape[1])
    for _ in range(5):
        members = scipy.special.softmax(3 * (logits - mean), axis=1)
        weights = (members / (members.sum(axis=0) + 1)).sum(axis=1)
        mean = weights @ logits / weights.sum()
    return mean


def prior_offset(logits: np.ndarray) -> np.ndarray:
    """Solve b = log(C · mean softmax(logits − b)), which partly evens the answers out."""
    offset = np.zeros(logits.shape[1])
    for _ in range(30):
        mix = scipy.special.softmax(logits - offset, axis=1).mean(axis=0)
        offset += 0.3 * (np.log(len(offset) * mix + 1e-6) - offset)
    return offset


def propagate(graph: scipy.sparse.csr_array, start: np.ndarray, share: float) -> np.ndarray:
    """Label spreading (Zhou et al., 2004): iterate p = (1 − share) start + share graph p."""
    spread = start
    for _ in range(15):
        spread = (1 - share) * start + share * (graph @ spread)
    return spread / spread.sum(axis=1, keepdims=True)


def _naming(probabilities: np.ndarray, new: np.ndarray) -> np.ndarray:
    """In each row, the class `new` swaps its probability with the likeliest."""
    rows, old = np.arange(len(new)), probabilities.argmax(axis=1)
    swapped = probabilities.copy()
    swapped[rows, old], swapped[rows, new] = probabilities[rows, new], probabilities[rows, old]
    return swapped


def ramp(value: float, limits: tuple[float, float]) -> float:
    """Return 0 up to the first limit and 1 from the second, and rise evenly between them."""
    return float(np.interp(value, limits, (0, 1)))


def _raised(probabilities: np.ndarray, power: np.ndarray | float) -> np.ndarray:
    raised = probabilities.astype(np.float64) ** power
    return raised / raised.sum(axis=1, keepdims=True)


def power_for(probabilities: np.ndarray, confidence: float) -> float:
    """Return the power of `probabilities` that gives this mean confidence, or comes nearest."""

    def excess(power: float) -> float:
        return float(_raised(probabilities, power).max(axis=1).mean() - confidence)

    low, high = _POWER_RANGE
    if excess(low) > 0 or excess(high) < 0:
        return low if excess(low) > 0 else high
    return float(scipy.optimize.brentq(excess, low, high, xtol=1e-4))


def _neighbour_graph(units: np.ndarray, count: int) -> scipy.sparse.csr_array:
    parts = []
    for start in range(0, len(units), _CHUNK):
        similarity = units[start : start + _CHUNK] @ units.T
        np.fill_diagonal(similarity[:, start:], -np.inf)
        parts.append(_nearest(similarity, count).copy())
    nearest, shape = np.concatenate(parts), (len(units), len(units))
    starts = np.arange(0, nearest.size + 1, count)
    links = scipy.sparse.csr_array((np.ones(nearest.size), nearest.ravel(), starts), shape)
    # One-sided links are weak, or a common class would swallow the rare ones beside it.
    links = links * links.T + 0.1 * (links + links.T)
    scale = scipy.sparse.diags_array(links.sum(axis=1) ** -0.5)
    return scipy.sparse.csr_array(scale @ links @ scale)


def neighbour_count(images: int, classes: int) -> int:
    """Return how many neighbours an image has, which is at most half of an average class."""
    return int(np.clip(images // (2 * max(classes, 10)), 1, MOST_NEIGHBOURS))


def _nearest(similarity: np.ndarray, count: int) -> np.ndarray:
    return np.argpartition(-similarity, count, axis=1)[:, :count]
