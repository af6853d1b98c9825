"""Make a site's next model from its labels: teach the head, then check and calibrate it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scope_flwr.algorithms.rows import widened
from scope_flwr.algorithms.teaching import taught_head
from scope_flwr.config.groups.run import MULTILABEL
from scope_flwr.errors import ScopeError
from scope_flwr.inference.model import Model
from scope_flwr.inference.predictions import confidences
from scope_flwr.inference.thresholds import decided
from scope_flwr.local.labels import as_targets, new_classes, tells
from scope_flwr.local.pool import Pool
from scope_flwr.metrics import checking
from scope_flwr.metrics.calibration import Calibration
from scope_flwr.prediction import Predictor
from scope_flwr.report.local_sections import check_in_words
from scope_flwr.tasks import TASKS


@dataclass(frozen=True)
class Labelled:
    """Some of the pool's images, by number, with their labels as the user wrote them."""

    numbers: np.ndarray
    labels: list[str]


def divided(pool: Pool, labels: dict[int, str]) -> tuple[Labelled, Labelled]:
    """The images that teach, and those that check. No patient has images in both."""
    telling = {number: label for number, label in sorted(labels.items()) if tells(label)}
    checked = [number for number in pool.to_check.tolist() if number in telling]
    set_apart = pool.related_to(checked)
    taught = [number for number in telling if not set_apart[number]]
    teach, check = (
        Labelled(np.array(p, np.int64), [telling[n] for n in p]) for p in (taught, checked)
    )
    return teach, check


def learn(
    unlabelled: Predictor, pool: Pool, labels: dict[int, str], accuracy: float | None
) -> tuple[Predictor, dict[str, Any]]:
    """Return the model that these labels make, and what its description is to say of them.

    Args:
        unlabelled: The site's first model. Every later one starts from it, so the order in which
            the labels came does not count.
        accuracy: What the answers that are not `unsure` are to reach, if anything.
    """
    teach, check = divided(pool, labels)
    model, has_findings = unlabelled.model, unlabelled.task == MULTILABEL
    if is_taught := bool(teach.labels) and model.has_linear_head:
        model = _taught(model, pool, teach)
    classes = [*model.classes, *new_classes(check.labels, model.classes, has_findings)]
    truth = as_targets(check.labels, classes, has_findings)
    features = pool.features[check.numbers]
    sensitivity = (unlabelled.description.decision or {}).get("sensitivity")
    calibrated = _calibrated(model, features, truth, is_taught, sensitivity)
    description = replace(unlabelled.description, classes=model.classes)
    try:
        learnt = Predictor.of(calibrated, description, unlabelled.backbone_name)
    except ScopeError as error:
        if not has_findings and (added := model.classes[len(unlabelled.classes) :]):
            raise ScopeError(
                f"This model answers by a threshold between its two classes, so it cannot learn "
                f"'{added[0]}'. Change that label, or adapt a model without a threshold."
            ) from None
        raise ScopeError(
            f"This model answers by a threshold for a sensitivity of {sensitivity:g}, which the "
            "random sample must set again once labels have taught it. Your labels are kept. "
            "Label more of the rows marked `check`, or adapt a model without a threshold. "
            f"{str(error).partition(', and the sites')[0]}"
        ) from None
    outcome: dict[str, Any] = {"taught": len(teach.labels) * is_taught, "accuracy": accuracy}
    outcome |= {"unused": len(teach.labels) * (not is_taught), "check": None}
    outcome["set_apart"] = sum(map(tells, labels.values())) - len(teach.labels) - len(check.labels)
    outcome["new_classes"] = classes[len(unlabelled.classes) :]
    if not check.labels:
        return learnt, outcome
    places = [pool.to_check.tolist().index(number) for number in check.numbers.tolist()]
    # The scores are taken before local calibration, which was fitted to these very labels.
    named = decided(after := learnt.model.probabilities(features), learnt.threshold)
    stages = {
        "before": (pool.received[places], None),
        "unlabelled": (unlabelled.model.probabilities(features), None),
        "after": (model.probabilities(features), named),
    }
    report: dict[str, Any] = {"images": len(truth)}
    for stage, (probabilities, answers) in stages.items():
        answers = decided(probabilities, unlabelled.threshold) if answers is None else answers
        report[stage] = _figures(learnt, classes, truth, probabilities, answers)
    are_right = _are_right(truth, named)
    report["more_labels_to_halve"] = checking.labels_to_halve(len(truth), int(are_right.sum()))
    report["left_to_label"] = sum(not labels.get(number) for number in pool.to_check.tolist())
    report["could_not_tell"] = len(pool.to_check) - report["left_to_label"] - len(truth)
    report["skipped"] = sum(not labels.get(n) for n in pool.to_check[: max(places)].tolist())
    report["has_set_threshold"] = bool(is_taught and sensitivity)
    report["unsure"] = None
    if accuracy is not None:
        least = checking.sure_from(confidences(after, named), are_right, accuracy)
        everything = learnt.model.probabilities(pool.features)
        confident = confidences(everything, decided(everything, learnt.threshold))
        share = 1.0 if least is None else float(np.mean(confident < least))
        report["unsure"] = {"accuracy": accuracy, "from_confidence": least, "share": share}
    report["sentences"] = check_in_words(report, learnt.task)
    return learnt, outcome | {"check": report}


def _taught(model: Model, pool: Pool, teach: Labelled) -> Model:
    has_findings = model.settings.task == MULTILABEL
    classes = [*model.classes, *new_classes(teach.labels, model.classes, has_findings)]
    targets, answers = (
        as_targets(teach.labels, classes, has_findings),
        model.probabilities(pool.features),
    )
    head = taught_head(*model.head, pool.features, teach.numbers, targets, len(classes), answers)
    calibration = model.trained.calibration if has_findings else None
    if calibration and calibration.ranks is not None:  # A new finding is named from a half on.
        added = ((0, len(classes) - len(model.classes)), (0, 0), (0, 0))
        calibration = replace(calibration, ranks=np.pad(calibration.ranks, added))
    return model.with_head(*head, classes).with_parts(correction=None, calibration=calibration)


def _calibrated(
    model: Model,
    features: np.ndarray,
    truth: np.ndarray,
    is_taught: bool,
    sensitivity: float | None,
) -> Model:
    """The sources' validation scores are of the head that they trained, and not of a taught one."""
    count, task, earlier = len(model.classes), TASKS[model.settings.task], model.trained.calibration
    has_findings = model.settings.task == MULTILABEL
    if has_findings and not (is_taught and sensitivity):
        return model
    known = np.ones(len(truth), bool) if has_findings else truth < count
    if not known.any():
        return model.with_parts(calibration=None) if is_taught else model
    probabilities = model.probabilities(features[known])
    truth = truth[:, :count] if has_findings else truth[known]
    power = 1.0 if has_findings else checking.local_power(probabilities, truth)
    if earlier and not is_taught:
        return model.with_parts(
            calibration=replace(earlier, power=earlier.power * np.float32(power))
        )
    ranks = task.calibration_sums(probabilities, truth).get("ranks")
    return model.with_parts(calibration=Calibration(np.array([power], np.float32), ranks))


def _figures(
    predictor: Predictor,
    classes: list[str],
    truth: np.ndarray,
    probabilities: np.ndarray,
    named: np.ndarray,
) -> dict[str, Any]:
    """As in evaluation.json. A model never names a class that it does not have."""
    task = TASKS[predictor.task]
    named = widened(named, len(classes)) if named.ndim > 1 else named
    counts = task.counts_type.of(truth, widened(probabilities, len(classes)), named, False)
    return dict(task.scores_type(classes, counts, predictor.positive).figures())


def _are_right(truth: np.ndarray, named: np.ndarray) -> np.ndarray:
    """An answer of findings is right if all those that are known are."""
    if truth.ndim == 1:
        return truth == named
    return np.all((truth == widened(named, truth.shape[1])) | (truth < 0), axis=1)
