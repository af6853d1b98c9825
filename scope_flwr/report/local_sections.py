"""What a site's own labels say of its model, in words."""

from typing import Any

from scope_flwr.config.groups.run import SEGMENTATION
from scope_flwr.metrics.checking import fewest_to_show
from scope_flwr.metrics.scores import NAMES, titled
from scope_flwr.report.page import Table, Text
from scope_flwr.report.words import area, counted, percent
from scope_flwr.tasks import TASKS

_STAGES = {"before": "As received", "unlabelled": "Adapted, with no labels", "after": "Now"}


def check_in_words(check: dict[str, Any], task: str) -> list[str]:
    """Sentences on the scores, on how many more labels would help, and on `unsure`."""
    score = TASKS[task].tested_by[0]
    now, before = (_with_interval(score, check[stage][score]) for stage in ("after", "before"))
    sentences = [
        f"On {counted(check['images'], 'random image')} of this site, none of which taught it, the "
        f"model's {NAMES[score]} is {now}. As received it was {before}.",
        f"About {check['more_labels_to_halve']:,} more labels would halve the interval's width. "
        f"The random sample has {check['left_to_label']:,} left to label.",
    ]
    if skipped := check.get("skipped"):
        sentences[0] += (
            f" These scores may mislead, since the labels skip {counted(skipped, 'row')} of the "
            "random sample. Label it from the top, with ? where you cannot tell."
        )
    if check.get("has_set_threshold"):
        sentences.append(
            "The threshold was set on these same images, so the sensitivity here is no test of it."
        )
    if left_out := check["could_not_tell"]:
        sentences.append(
            f"The scores leave out {counted(left_out, 'image')} that nobody could tell, and such "
            "images are often the hard ones."
        )
    lacking = [name for name, one in check["after"]["classes"].items() if not one["count"]]
    if lacking:
        sentences.append(
            f"The sample has no image of {', '.join(lacking)}, so it says nothing of that."
        )
    if not (unsure := check["unsure"]):
        return sentences
    wanted, least = percent(unsure["accuracy"]), unsure["from_confidence"]
    if least is None:
        fewest = fewest_to_show(unsure["accuracy"])
        advice = (
            f"That takes {fewest} labels at the least, and more where the model makes mistakes."
        )
        if check["images"] >= fewest:
            advice = "Teach it more labels, check more images, or state a lower accuracy."
        return [
            *sentences,
            f"The sample cannot show that any of the answers reach an accuracy of {wanted}, so all "
            f"are marked unsure. {advice}",
        ]
    return [
        *sentences,
        f"Answers with a confidence from {least:.3f} on reach an accuracy of {wanted}. The others "
        f"are marked unsure, which is {percent(unsure['share'])} of the site's images.",
    ]


def headline(local: dict[str, Any], task: str) -> str | None:
    """A card's first sentence in Markdown, if labels have checked or changed the model."""
    if check := local.get("check"):
        return f"**{check['sentences'][0]}**"
    return f"**{unchecked(task)}**" if local.get("taught") else None


def unchecked(task: str) -> str:
    """What to say until the random sample has labels."""
    if task == SEGMENTATION:
        return (
            "This model is unchecked here. `scope-flwr evaluate` measures it on masks of your own."
        )
    return (
        "This model is unchecked here: no image of the random sample in to_label.csv has a label."
    )


def blocks(local: dict[str, Any], task: str) -> list[Text | Table]:
    """How this version was made, and what the check found."""
    taught = (
        f"{counted(local['taught'], 'label')} taught it"
        if local.get("taught")
        else "no label taught it"
    )
    parts: list[Text | Table] = [Text(f"This is version {local['version']}, and {taught}.")]
    if added := local.get("new_classes"):
        parts.append(Text(f"These labels are new to the model: {', '.join(added)}."))
    if apart := local.get("set_apart"):
        words = f"It left out {counted(apart, 'label')} of checked patients or of copies."
        parts.append(Text(words))
    if local.get("unused"):
        parts.append(Text("Its head is not one linear layer, so labels can only check it."))
    if not (check := local.get("check")):
        waiting = " Until then no answer is marked unsure." * bool(local.get("accuracy"))
        return [*parts, Text(unchecked(task) + waiting)]
    scores = TASKS[task].tested_by
    rows = [
        [title, *(_with_interval(score, check[stage][score], brief=True) for score in scores)]
        for stage, title in _STAGES.items()
    ]
    parts.append(Table(["On the random sample", *map(titled, scores)], rows))
    by_class = [
        [name, str(one["count"]), _with_interval("recall", _of_class(one), brief=True)]
        for name, one in check["after"]["classes"].items()
    ]
    parts.append(Table(["Class", "Images", "Found now"], by_class))
    return [*parts, *map(Text, check["sentences"])]


def _of_class(figures: dict[str, Any]) -> dict[str, Any]:
    return dict(figures.get("recall") or figures["sensitivity"])


def _with_interval(score: str, figure: dict[str, Any], brief: bool = False) -> str:
    number = area if score in ("auroc", "average_precision") else percent
    if figure["value"] is None or not figure["interval"]:
        return "not known" if figure["value"] is None else number(figure["value"])
    low, high = map(number, figure["interval"])
    return f"{number(figure['value'])} ({'' if brief else '95% interval '}{low} to {high})"
