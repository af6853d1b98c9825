"""Teach a model's linear head with a few labels from one site.

The taught head is the old one plus a penalised change. The change is fitted to the labels and, on
all other images of the site, to the model's own answers. Those hold the head in place wherever the
labels say nothing, and they pass on what the correction had gained.
"""

import numpy as np
import scipy

from scope_flwr.algorithms.correction import power_for
from scope_flwr.algorithms.ridge import LOGIT_SCALE
from scope_flwr.algorithms.rows import widened

# A class's unlabelled images together weigh as much as this many of its labels.
POOL_LABELS = 5
PENALTY = 0.01  # on the change, where all images together weigh 1
CONFIDENT = 0.9
BORNE_OUT = (0.25, 0.4)  # the share of confident answers that are right, from no trust to full
PASSES = 2  # each fits the answers of the one before, which spreads the labels to similar images
STAND_INS = 10  # the weight of the made-up images that protect a class, in real classes
NEW_CLASS_PASSES = 10  # a new class must first win its images from the classes that held them
FINDINGS_POOL_LABELS = 20  # all unlabelled images together weigh as much as this many labels
FINDINGS_PENALTY = 0.3  # on the change, where one label weighs 1


def taught_head(
    weight: np.ndarray,
    bias: np.ndarray,
    features: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    classes: int,
    probabilities: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight (`classes` × width) and the bias of the taught head.

    Args:
        weight: The untaught head's weight, its classes × width.
        bias: The untaught head's bias.
        features: Of the site's images, labelled or not: images × width.
        rows: The rows of `features` that have a label, each at most once.
        targets: Their class numbers. For findings it is rows × `classes`, and holds 1, 0, or −1
            where a finding is not known.
        classes: How many classes or findings there are now. New ones come after the head's.
        probabilities: The untaught model's answers for `features`, images × its classes.
    """
    mean = features.mean(axis=0, dtype=np.float64)
    spread = np.sqrt(features.var(axis=0, dtype=np.float64).sum()) or 1.0
    # The heads below have the bias as their last row, and act on these standardised features.
    inputs = np.c_[(features - mean) / spread, np.ones(len(features))]
    head = np.vstack([spread * weight.T, bias + weight @ mean])
    teach = _with_findings if targets.ndim == 2 else _with_classes
    head = teach(head, inputs, rows, targets, classes, probabilities.astype(np.float64))
    taught = np.ascontiguousarray(head[:-1].T / spread)
    return taught.astype(np.float32), (head[-1] - taught @ mean).astype(np.float32)


def _with_classes(
    head: np.ndarray,
    inputs: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
    classes: int,
    probabilities: np.ndarray,
) -> np.ndarray:
    """Ridge regression, whose squared loss lets no wrong label pull without limit."""
    known = head.shape[1]
    # The old head is rescaled to give probabilities, as nearly as a linear map can.
    head = head - head.mean(axis=1, keepdims=True)
    logits = inputs @ head
    head *= np.sum(logits * probabilities) / (np.sum(logits * logits) or 1.0)
    head[-1] += 1 / known
    start, answers = widened(head, classes), widened(probabilities, classes)
    penalty = PENALTY * np.eye(len(head))
    if (exposed := _exposure(probabilities, labels)).any():
        penalty += STAND_INS / classes * _stand_in_moments(head, inputs, exposed)
    # Where the labels refute the model's answers, those must not outvote them.
    trust = _trust(probabilities[rows], labels)
    start, trusted = start * trust.mean(), trust[probabilities.argmax(axis=1)]
    trusted[rows] = 1
    for _ in range(PASSES if classes == known else NEW_CLASS_PASSES):
        answers[rows] = np.eye(classes)[labels]
        weighted = inputs.T * trusted * _even_weights(answers, rows, labels)
        head = start + np.linalg.solve(
            weighted @ inputs + penalty, weighted @ (answers - inputs @ start)
        )
        answers, trusted = scipy.special.softmax(LOGIT_SCALE * inputs @ head, axis=1), np.ones(1)
    # The model stays as confident as it was, until a random sample calibrates it.
    return head * LOGIT_SCALE * power_for(answers, probabilities.max(axis=1).mean())


def _trust(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Say for each class, from about 0 to 1, how far labels bear out its confident answers."""
    is_confident, classes = probabilities.max(axis=1) >= CONFIDENT, probabilities.shape[1]
    named = probabilities.argmax(axis=1)[is_confident]
    right = np.bincount(named, named == labels[is_confident], classes)
    # The added answer keeps one wrong label from overturning a class.
    shares = (right + 1) / (np.bincount(named, minlength=classes) + 1)
    return np.interp(shares, BORNE_OUT, (0.02, 1))


def _exposure(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Say for each class, from 0 to 1, how easily teaching could wear it away.

    That befalls a class without labels, if the site has few images of it or the others have many
    labels.
    """
    classes = probabilities.shape[1]
    named = np.bincount(probabilities.argmax(axis=1), minlength=classes)
    outweighed = min(len(labels) / (POOL_LABELS * classes), 1)
    exposed = np.maximum(1 - named / named.mean(), outweighed)
    return np.where(np.isin(np.arange(classes), labels), 0, exposed)


def _stand_in_moments(head: np.ndarray, inputs: np.ndarray, exposed: np.ndarray) -> np.ndarray:
    """Sum the second moments of made-up images of each class, weighted by `exposed`.

    A stand-in is a real image, moved as little as makes the head name that class in its place.
    """
    classes = np.flatnonzero(exposed)
    turns = np.arange(max(len(inputs), len(classes)))
    moved, wanted = inputs[turns % len(inputs)], classes[turns % len(classes)]
    logits, towards = moved @ head, np.linalg.pinv(head[:-1], 1e-4)
    lead = logits.max(axis=1) - logits[turns, wanted]
    moved[:, :-1] += lead[:, None] * (towards[wanted] - towards[logits.argmax(axis=1)])
    return (moved.T * exposed[wanted] / np.bincount(wanted)[wanted]) @ moved


def _even_weights(answers: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Weigh the images so that each class counts the same, however many labels it has."""
    counts = np.bincount(labels, minlength=answers.shape[1])
    of_a_label = 1 / (counts + POOL_LABELS)
    weights = answers @ (POOL_LABELS * of_a_label / (answers.sum(axis=0) - counts + 1))
    weights[rows] = of_a_label[labels]
    return weights / len(counts)


def _with_findings(
    head: np.ndarray,
    inputs: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    findings: int,
    probabilities: np.ndarray,
) -> np.ndarray:
    """Logistic regression, which keeps the scale of probabilities that thresholds rely on."""
    start, wanted = widened(head, findings), widened(probabilities, findings)
    # The model's answers say nothing about a new finding.
    weights = widened(np.full(probabilities.shape, FINDINGS_POOL_LABELS / len(inputs)), findings)
    wanted[rows] = np.where(targets < 0, wanted[rows], targets)
    weights[rows] = np.where(targets < 0, weights[rows], 1)

    def loss_and_slope(change: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ (start + change.reshape(start.shape))
        loss = np.sum(weights * (np.logaddexp(0, logits) - wanted * logits))
        slope = inputs.T @ (weights * (scipy.special.expit(logits) - wanted))
        pull = FINDINGS_PENALTY * change
        return loss + pull @ change / 2, slope.ravel() + pull

    unchanged = np.zeros(start.size)
    best = scipy.optimize.minimize(loss_and_slope, unchanged, jac=True, method="L-BFGS-B")
    return start + best.x.reshape(start.shape)
