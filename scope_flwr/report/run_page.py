"""The report of one run."""

from scope_flwr.experiments.row_names import method_title
from scope_flwr.metrics.predictions import Predictions, Share
from scope_flwr.metrics.scores import NAMES, titled
from scope_flwr.report import evaluation_sections, figures
from scope_flwr.report.method_sections import (
    method_section,
    privacy_section,
    record_section,
    traffic_section,
    warnings_section,
)
from scope_flwr.report.page import Block, Headline, Page, Section, Table, Text, chart
from scope_flwr.report.prediction_sections import (
    LARGE_GAP,
    calibration_section,
    cautions,
    classes_section,
    features_section,
    share_cells,
)
from scope_flwr.report.run import StoredRun
from scope_flwr.report.words import (
    NOTHING,
    counted,
    dataset_name,
    percent,
    setting,
    span,
    without_paths,
)
from scope_flwr.store.evaluation_file import evaluation_in

_WITHOUT_ADAPTING = (
    "The score without adapting is that of each image answered alone, as `predict` and an ONNX "
    "export answer by default."
)


def run_page(run: StoredRun) -> Page:
    """The whole report of one run, finished or not."""
    predictions, evaluation = run.predictions, evaluation_in(run.folder) if run.result else None
    sections = [
        *(evaluation_sections.sections(evaluation) if evaluation else []),
        Section(
            "Training" if evaluation else "Summary",
            _summary(run, predictions, evaluation is not None),
        ),
        _new_site_section(run),
        warnings_section([run]),
        privacy_section(run),
        _rounds_section(run),
    ]
    if predictions:
        sections += [
            classes_section(predictions, run.test_images),
            calibration_section(predictions, run.test_images),
        ]
    sections += [
        features_section([run]),
        method_section(run),
        traffic_section(run),
        record_section([run]),
    ]
    first = (
        evaluation_sections.headlines(evaluation) if evaluation else _headlines(run, predictions)
    )
    if run.settings.get("sites"):  # it has no data set to be named after
        return Page(
            run.folder.path.absolute().name, f"{run.method} · {_subtitle(run)}", first, sections
        )
    title = f"Run of {method_title(run.method)}"
    if dataset := run.settings.get("dataset"):
        title += f" on {dataset_name(dataset)}"
    return Page(title, _subtitle(run), first, sections)


def _subtitle(run: StoredRun) -> str:
    parts = []
    network = "network" if run.settings.get("network") in ("cnn", "focalnet") else "model"
    if domain := run.fact("test_domain"):
        parts.append(f"{domain} held out")
    if clients := run.result.get("clients"):
        parts += [counted(len(clients), "site"), f"{len(run.classes)} classes"]
    parts.append(counted(len(run.rounds), "round"))
    parts += [f"{k} {setting(run.settings[k])}" for k in (network, "seed") if k in run.settings]
    return " · ".join(parts)


def _validation(run: StoredRun) -> Share:
    accuracy = run.result.get("validation", {}).get("accuracy")
    images = sum(counts["val"] for counts in run.result.get("clients", {}).values())
    return Share(0, 0) if accuracy is None else Share(round(accuracy * images), images)


def _headlines(run: StoredRun, predictions: Predictions | None) -> list[Headline]:
    headlines = []
    if predictions:
        accuracy, balanced = predictions.accuracy, predictions.balanced_accuracy
        interval = f"95% interval {span(accuracy.interval)}"
        name = "Test accuracy, sites pooled" if run.at_home else "Held-out accuracy"
        where = "Test" if run.at_home else "Held-out"
        notes = {"accuracy": interval, "balanced_accuracy": "every class counts alike"}
        for score in notes:
            if (alone := run.result.get(f"test_{score}_unadapted")) is not None:
                notes[score] += f"\n{percent(alone)} without adapting"
        headlines += [
            Headline(name, percent(accuracy.value), notes["accuracy"]),
            Headline(f"{where} balanced accuracy", percent(balanced), notes["balanced_accuracy"]),
            Headline(
                f"{where} calibration error", percent(predictions.ece), "ECE; lower is better"
            ),
        ]
    if (validation := _validation(run)).total:
        chosen = f"round {run.result['selected_round']}, the selected one"
        headlines.append(Headline("Source validation", percent(validation.value), chosen))
    return headlines


def _summary(run: StoredRun, predictions: Predictions | None, is_evaluated: bool) -> list[Block]:
    if not run.result:
        state = f"failed: {without_paths(run.error)}" if run.error else "has not finished."
        return [Text(f"This run {state}", alert=True), Text("Below is what it recorded so far.")]
    if run.validated_by != "accuracy":
        value = percent(run.result["validation"].get(run.validated_by))
        words = (
            f"Round {run.result['selected_round']} was kept. Its {NAMES[run.validated_by]} on "
            f"validation is {value}."
        )
        words += " No labelled test images were scored." * (not is_evaluated)
        return [Text(words, alert=not is_evaluated), *_sites_table(run)]
    validation = _validation(run)
    rows = [["Source validation", *share_cells(validation)]]
    scored = "The sites' own test images" if run.at_home else f"Held out: {run.fact('test_domain')}"
    blocks: list[Block] = []
    if predictions:
        rows.insert(0, [scored, *share_cells(predictions.accuracy)])
        blocks += cautions(predictions)
        if (alone := run.result.get("test_accuracy_unadapted")) is not None:
            images = predictions.accuracy.total
            share = Share(round(alone * images), images)
            rows.insert(1, [f"{scored}, without adapting", *share_cells(share)])
            blocks.append(Text(f"{run.result['test_adaptation']['reason']} {_WITHOUT_ADAPTING}"))
        elif run.adapts and not run.at_home:
            words = "The model adapted to the held-out images, and this run has no score without."
            blocks.append(Text(f"{words} `scope-flwr evaluate` gives that.", alert=True))
        drop = (validation.value or 0) - (predictions.accuracy.value or 0)
        if drop > LARGE_GAP and not run.at_home:
            words = f"Accuracy is {100 * drop:.1f} points lower on the held-out domain than on "
            blocks.append(Text(f"{words}source validation.", alert=True))
    elif (accuracy := run.result.get("test_accuracy")) is not None:
        rows.insert(0, [scored, percent(accuracy), NOTHING, NOTHING])
        words = "The held-out predictions are missing or not finite, so their figures are left out."
        blocks.append(Text(words, alert=True))
    elif run.settings.get("sites"):
        words = "`scope-flwr deploy evaluate` adds each site's sensitivity, specificity and AUROC."
        blocks += [] if is_evaluated else [Text(words, alert=True)]
    elif run.at_home:
        blocks.append(Text("No site had labelled test images to be scored on.", alert=True))
    else:
        words = "No domain was held out, so nothing here shows how the model does at a new site."
        blocks.append(Text(f"{words} Set test_domain to measure that.", alert=True))
    if not validation.total and run.rounds and not run.result.get("epsilon"):
        blocks.append(
            Text("There were no validation images, so the last round was kept.", alert=True)
        )
    measure = "balanced_accuracy" if run.fact("select_by") == "balanced_accuracy" else "accuracy"
    selected = run.result.get("validation", {}).get(measure, 1)
    if run.curve("validation", measure).get(0, 0) > selected:
        words = "On source validation the selected round is below round 0, before any training."
        if run.fact("select_margin") and run.fact("select_start"):
            words += " The gap is within what chance does to so few images."
        blocks.append(Text(words, alert=True))
    note = (
        "An interval allows for the number of images, taken as independent. It does not allow "
        "for the difference between one site and the next: a study holds out each "
        "domain in turn to show that. Source validation chooses the round, so it is optimistic."
    )
    table = Table(["Scored on", "Accuracy", "95% interval", "Images"], rows, note)
    return [*blocks, table, *_sites_table(run)]


def _new_site_section(run: StoredRun) -> Section:
    estimate = run.result.get("new_site_estimate")
    if not estimate or run.fact("test_domain"):
        return Section("", [])
    scores = (
        estimate["sites"] | {"Mean": estimate}
        if "Mean" not in estimate["sites"]
        else estimate["sites"]
    )
    rows = [
        [name, percent(of_site["accuracy"]), percent(of_site["balanced_accuracy"])]
        for name, of_site in scores.items()
    ]
    words = (
        "Each site was scored with the closed-form head of the other sites, on the frozen "
        "backbone. That model is simpler than the trained one and has one site fewer, so this is "
        "a cautious guide. A site that differs more than these do from each other can still fall "
        "below it."
    )
    table = Table(["Left out", "Accuracy", "Balanced accuracy"], rows)
    return Section("What to expect at a new site", [Text(words), table])


def _sites_table(run: StoredRun) -> list[Block]:
    selected = ("validation", run.result.get("selected_round"))
    scored: dict[str, dict[str, float]] = next(
        (e.get("sites", {}) for e in run.events if (e["event"], e["round"]) == selected), {}
    )
    tested = run.result.get("test_accuracy_by_site", {})
    rows = [
        [
            name,
            f"{counts['train']:,}",
            f"{counts['val']:,}",
            percent(scored.get(name, {}).get(run.validated_by)),
            *([percent(tested.get(name))] if tested else []),
        ]
        for name, counts in run.result.get("clients", {}).items()
    ]
    head = ["Site", "Training images", "Validation images", f"Validation {NAMES[run.validated_by]}"]
    head += ["Test accuracy"] if tested else []
    return [Table(head, rows, folded="Every site, as a table")] if rows else []


def _rounds_section(run: StoredRun) -> Section:
    reading = (
        "Source validation scores each round's model as a new site would get it, and alone "
        "chooses the round. Round 0, if there, is the closed-form head before any training."
    )
    if run.at_home:
        reading = "Validation on the labelled images of those that train, with their own models."
    if run.curve("test_curve"):
        reading += " If the held-out curve falls while validation rises, the model overfits."
    otherwise = "No round was scored." if run.rounds else "This run has no round of training."
    drawn = chart("accuracy-by-round", figures.accuracy_by_round(run), reading, otherwise)
    return Section(f"{titled(run.validated_by)} by round", drawn)
