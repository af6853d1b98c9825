"""Whom a model descends from, and what left them, for a run's report and a model card."""

from typing import Any

from scope_flwr.config.protection import FEWEST_IMAGES
from scope_flwr.privacy.disclosure import PUBLIC, listed
from scope_flwr.privacy.lineage import Lineage
from scope_flwr.report.page import Table, Text
from scope_flwr.report.words import counted

_MOST_ROUNDS_NAMED = 10


def descent(lineage: Lineage) -> list[Text | Table]:
    """Every run behind the model with its sites, the oldest first."""
    blocks: list[Text | Table] = []
    for number, entry in enumerate(lineage):
        start = "The weights come from" if not number else "Training then went on in"
        if entry["kind"] == "adapted":
            words = (
                f"It then adapted to {counted(entry['images'], 'unlabelled image')} from "
                f"{entry['site']}, and was frozen."
            )
            blocks.append(Text(words))
        elif entry["kind"] == "unknown":
            known = f" Among them are {', '.join(entry['sites'])}." if entry["sites"] else ""
            words = f"{start} a run whose record was not with the model, so not all its sites are"
            blocks.append(Text(f"{words} known here.{known}"))
        else:
            blocks += _of_run(entry, start)
    return blocks


def what_left(lineage: Lineage) -> list[Text]:
    """What left the sites. Where the runs behind the model differ in that, each has its own."""
    runs = [entry for entry in lineage if entry["kind"] != "adapted"]
    words = list(map(_what_left, runs))
    if len(set(words)) == 1:
        return [Text(words[0])]
    return [
        Text(f"Run {n} of {len(runs)}. {sentence}") for n, sentence in enumerate(words, start=1)
    ]


def _of_run(run: dict[str, Any], start: str) -> list[Text | Table]:
    sites = run["sites"]
    words = (
        f"{start} a {'deployment' if run['deployed'] else 'simulation'} of {run['method']}, with "
        f"{counted(len(sites), 'site')} and {counted(run['rounds'], 'round')}."
    )
    words += " The server also trained on labelled images of its own." * run["server_images"]
    head = ["Site", "Training images", "Validation images"]
    rows = [[site, f"{entry['train']:,}", f"{entry['val']:,}"] for site, entry in sites.items()]
    if any(entry["missed"] for entry in sites.values()):
        head.append("Missed")
        rows = [
            [*row, _missed(entry["missed"])]
            for row, entry in zip(rows, sites.values(), strict=True)
        ]
    elif run["deployed"]:
        words += " No site missed a round."
    return [Text(words), Table(head, rows, folded="Every site" * (len(rows) > 20))]


def _missed(rounds: list[int]) -> str:
    trained = [str(number) for number in rounds if number]
    parts = ["the set-up"] * (0 in rounds)
    if len(trained) > _MOST_ROUNDS_NAMED:
        parts.append(counted(len(trained), "round"))
    elif trained:
        parts.append(f"round{'s' * (len(trained) > 1)} {', '.join(trained)}")
    return " and ".join(parts) or "nothing"


def _what_left(run: dict[str, Any]) -> str:
    if run["kind"] == "unknown":
        return "What left its sites is not recorded."
    words = [f"No image left a site. Each told the coordinator {PUBLIC}."]
    if not run["deployed"]:
        words = [f"It was simulated in one place. In it, each site told the coordinator {PUBLIC}."]
    if run["sent"]:
        noise = ", with the noise of differential privacy" * run["noisy"]
        words.append(f"Each also sent{noise}: {listed(run['sent'])}.")
        words.append(
            "Secure aggregation masked those, so the coordinator could read only their sums over "
            "three sites or more."
            if run["summed"]
            else "The coordinator could read those site by site."
        )
    if run["floor"] and not run["server_images"]:
        words.append(
            f"No statistic of a class stood on fewer than {FEWEST_IMAGES} images, unless a site's "
            "own policy allowed that."
        )
    return " ".join(words)
