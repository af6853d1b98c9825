"""Hand a model over."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from scope_flwr.api.output import warn
from scope_flwr.config import VIT
from scope_flwr.config.groups.run import CLASSIFICATION, FROM_TIMM
from scope_flwr.data.options import paths_and_form
from scope_flwr.store.evaluation_file import Evaluation, evaluation_in
from scope_flwr.store.folder import RunFolder

if TYPE_CHECKING:
    from scope_flwr.inference.answers import Answers
    from scope_flwr.prediction import Predictor

PathLike = str | os.PathLike[str]


def export(
    run_folder: PathLike,
    output: PathLike,
    *,
    adapt: PathLike | Iterable[PathLike] | None = None,
    library: bool = True,
    site: str | None = None,
    device: str = "auto",
    model: PathLike | None = None,
    onnx: bool = False,
    sensitivity: float | None = None,
    positive: str | None = None,
) -> Path:
    """Write one new folder, with the backbone and a model card, that `load` opens offline.

    `adapt` is a whole new site's images: the model adapts to them once, and is frozen.
    `library=False` leaves out each source site's adapters. `onnx=True` adds model.onnx. The rest
    are as in `load`. Return the folder's path.
    """
    from scope_flwr import exporting
    from scope_flwr.prediction import Predictor
    from scope_flwr.privacy import lineage
    from scope_flwr.report import model_card
    from scope_flwr.report.card_scores import CardScores

    target, folder = Path(output).expanduser().absolute(), RunFolder(Path(run_folder).expanduser())
    exporting.check_target(target)
    places = [adapt] if isinstance(adapt, str | os.PathLike) else list(adapt or ())
    predictor = Predictor(
        run_folder,
        device=device,
        model=model,
        adapt=bool(places),
        site=site,
        sensitivity=sensitivity,
        positive=positive,
    )
    adapted, at_its_site = _adapted(predictor, places) if places else (None, None)
    trained, description = exporting.exported(predictor, library, adapted)
    descent = description.lineage or lineage.of_folder(folder.path)
    if adapted:
        paths = paths_and_form(list(map(Path, places)))[0]
        descent = [*descent, lineage.adapted(paths, len(adapted.images))]
    description = replace(
        description, lineage=descent if library else lineage.without_names(descent)
    )
    settings = predictor._site.settings
    is_pretrained = settings.network == VIT or (
        settings.network in FROM_TIMM and settings.pretrained
    )
    result = folder.result() or {}
    scores = CardScores(
        task=predictor.task,
        result=result,
        evaluation=None if site else evaluation_in(folder),
        run_adapts=settings.adapts,
        site=site,
        adapted_to=len(adapted.images) if adapted else 0,
        at_its_site=at_its_site,
        lost_library=bool(predictor._site.trained.library) and not library,
        has_threshold="value" in (predictor._described_threshold or {}),
    )
    card = model_card.Card(
        name=target.name,
        model=trained,
        description=description,
        backbone=description.backbone["origin"] if is_pretrained else "",
        licence=description.backbone["licence"],
        result=result,
        scores=scores,
        names_sites=library,
        threshold=predictor._described_threshold,
        has_onnx=onnx,
    )
    with exporting.writing(predictor, trained, description, target) as partial:
        (partial / model_card.FILE_NAME).write_bytes(card.markdown().encode(errors="replace"))
        if onnx:
            exporting.add_onnx(predictor, trained, partial, adapted)
    return target


def _adapted(predictor: "Predictor", places: list[PathLike]) -> tuple["Answers", Evaluation | None]:
    """Also return its scores on those images, if their folders or their table give labels."""
    from scope_flwr.algorithms.correction import fewest_images
    from scope_flwr.exporting import check_adapts
    from scope_flwr.inference.scoring import Scoring
    from scope_flwr.prediction import unfamiliar_warning

    check_adapts(predictor)
    catalog, intensity = predictor._listed(*paths_and_form(list(map(Path, places))))
    warn(problem.message for problem in catalog.problems)
    answers = predictor._answers(catalog, intensity, skip_bad=False)
    flagged = sum(int(part.unfamiliar.sum()) for part in answers if part.unfamiliar is not None)
    warn(unfamiliar_warning(flagged, len(answers.images)))
    if answers.adaptation.correction is None and predictor._site.settings.corrects:
        fewest = fewest_images(len(predictor.classes))
        warn([f"The correction needs {fewest} images or more, and was left out."])
    if not answers.account.adapted:
        warn([answers.account.reason])
    if predictor.task != CLASSIFICATION:
        return answers, None
    scored = Scoring(catalog, predictor.classes, predictor._threshold).of(answers, catalog.samples)
    if scored is None:
        return answers, None
    return answers, Evaluation("", predictor.classes, scored, predictor._positive)
