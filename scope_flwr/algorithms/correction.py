"""Correct a classifier's answers with a new site's unlabelled images, whatever their class mix.

Two steps. A new domain tilts all logits the same way, so that offset is estimated and removed.
And a domain's images still cluster by class, so each answer is mixed with its neighbours'.
Each step is taken only as far as the images bear its premise out.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import softmax

FEWEST_IMAGES = 40  # with fewer, an image's neighbours are mostly of other classes
MOST_NEIGHBOURS = 10
NEIGHBOURS_SHARE = 0.7  # of an answer, at most; the rest is the image's own
# The offset is trusted from not at all to fully as the classes' evenness rises over this range.
EVENNESS_RANGE = (0.25, 0.6)
# Likewise the neighbours, as their answers agree beyond chance. Where they do not, the images
# cluster by something else, such as their background.
AGREEMENT_RANGE = (0.2, 0.45)
_SAME_IMAGE = 0.999  # a cosine
_CHUNK = 1024


@dataclass(frozen=True)
class Correction:
    """Once fitted, it treats each image on its own."""

    offset: np.ndarray  # classes
    centre: np.ndarray  # width
    bank: np.ndarray  # images × width: the site's features, centred and of unit length
    answers: np.ndarray  # images × classes: their corrected probabilities
    share: np.ndarray  # one number: the neighbours' share of an answer

    def apply(self, features: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return class probabilities."""
        parts = [slice(start, start + _CHUNK) for start in range(0, len(features), _CHUNK)]
        return np.concatenate([self._apply(features[part], logits[part]) for part in parts])

    def _apply(self, features: np.ndarray, logits: np.ndarray) -> np.ndarray:
        similarity = _unit(features - self.centre) @ self.bank.T
        around = self.answers[_nearest(similarity, _neighbour_count(*self.answers.shape))]
        own = softmax(logits - self.offset, axis=1)
        mixed = (1 - self.share) * own + self.share * around.mean(axis=1)
        # An image of the bank has been mixed with its neighbours already.
        known = similarity.max(axis=1, keepdims=True) > _SAME_IMAGE
        # Averaging flattens probabilities. This restores their calibration, and keeps their order.
        sharp = np.where(known, self.answers[similarity.argmax(axis=1)], mixed) ** (1 + self.share)
        return sharp / sharp.sum(axis=1, keepdims=True)


def fit_correction(features: np.ndarray, logits: np.ndarray) -> Correction | None:
    """Return None if the images are too few to learn from."""
    images, classes = logits.shape
    if images < max(FEWEST_IMAGES, 2 * classes):
        return None
    centre = features.mean(axis=0)
    bank = _unit(features - centre)
    graph = _neighbour_graph(bank, _neighbour_count(images, classes))
    # Where a few classes make up the site, an offset cannot be told from the class mix.
    spread = propagate(graph, softmax(logits, axis=1), NEIGHBOURS_SHARE)
    mix = np.bincount(spread.argmax(axis=1), minlength=classes)
    trust = np.interp(evenness(mix), EVENNESS_RANGE, (0, 1)) * images / (images + 2 * classes)
    # Two estimates that go wrong on different sites.
    offset = (trust * (balanced_mean(logits) + prior_offset(logits)) / 2).astype(np.float32)
    share = NEIGHBOURS_SHARE * float(np.interp(agreement(graph, logits), AGREEMENT_RANGE, (0, 1)))
    answers = propagate(graph, softmax(logits - offset, axis=1), share).astype(np.float32)
    return Correction(offset, centre, bank, answers, np.full(1, share, np.float32))


def agreement(graph: sparse.csr_array, logits: np.ndarray) -> float:
    """Cohen's κ between the answers at the two ends of the graph's links."""
    answers = np.eye(logits.shape[1])[logits.argmax(axis=1)]
    observed = ((graph @ answers) * answers).sum() / graph.sum()
    chance = (answers.mean(axis=0) ** 2).sum()
    return float((observed - chance) / max(1 - chance, 1e-9))


def evenness(counts: np.ndarray) -> float:
    """The effective number of classes, 1 / Σ p², scaled to run from 0 (one class) to 1 (even)."""
    return float((counts.sum() ** 2 / (counts**2).sum() - 1) / (len(counts) - 1))


def balanced_mean(logits: np.ndarray) -> np.ndarray:
    """The mean logits, with each predicted class given the same weight however common it is."""
    mean = np.zeros(logits.shape[1])
    for _ in range(5):
        members = softmax(3 * (logits - mean), axis=1)
        weights = (members / (members.sum(axis=0) + 1)).sum(axis=1)
        mean = weights @ logits / weights.sum()
    return mean


def prior_offset(logits: np.ndarray) -> np.ndarray:
    """Solve b = log(C · mean softmax(logits − b)), which evens the answers out part of the way."""
    offset = np.zeros(logits.shape[1])
    for _ in range(30):
        mix = softmax(logits - offset, axis=1).mean(axis=0)
        offset += 0.3 * (np.log(len(offset) * mix + 1e-6) - offset)
    return offset


def propagate(graph: sparse.csr_array, own: np.ndarray, share: float) -> np.ndarray:
    """Label spreading (Zhou et al., 2004): iterate p = (1 − share) own + share graph p."""
    spread = own
    for _ in range(15):
        spread = (1 - share) * own + share * (graph @ spread)
    return spread / spread.sum(axis=1, keepdims=True)


def _neighbour_graph(units: np.ndarray, count: int) -> sparse.csr_array:
    similarity = units @ units.T
    np.fill_diagonal(similarity, -np.inf)
    nearest = _nearest(similarity, count)
    starts = np.arange(0, nearest.size + 1, count)
    links = sparse.csr_array((np.ones(nearest.size), nearest.ravel(), starts), similarity.shape)
    # One-sided links are weak, or a common class would swallow the rare ones beside it.
    links = links * links.T + 0.1 * (links + links.T)
    scale = sparse.diags_array(links.sum(axis=1) ** -0.5)
    return sparse.csr_array(scale @ links @ scale)


def _neighbour_count(images: int, classes: int) -> int:
    """Half of an average class at most."""
    return int(np.clip(images // (2 * max(classes, 10)), 1, MOST_NEIGHBOURS))


def _nearest(similarity: np.ndarray, count: int) -> np.ndarray:
    return np.argpartition(-similarity, count, axis=1)[:, :count]


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
