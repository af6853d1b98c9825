"""The sections on how one run trained, and the record of its settings."""

from collections.abc import Collection, Sequence

from scope_flwr.experiments.row_names import method_title
from scope_flwr.privacy import lineage
from scope_flwr.report import figures
from scope_flwr.report.experts import matchings, reorderings
from scope_flwr.report.figures.federation import MOST_SITES, uploads_by_round
from scope_flwr.report.lineage_sections import descent, what_left
from scope_flwr.report.page import Block, Heading, Pairs, Section, Table, Text, chart
from scope_flwr.report.run import StoredRun
from scope_flwr.report.words import counted, setting, without_paths

MOST_PERMUTATIONS = 200
_PLACES = ("output_dir", "cache_dir", "data_dir")


def method_section(run: StoredRun) -> Section:
    """The figures on experts, ELMA, DRIFT and L-TTA."""
    title = "Experts, ELMA, DRIFT and L-TTA"
    if not run.has_experts:
        return Section(title, [])
    if not run.rounds:
        return Section(title, [Text("This run has no round of training.")])
    if run.result.get("privacy"):
        return Section(title, [Text("The sites kept all that these figures would show.")])
    many = len(run.shown_round.get("sites", {})) > MOST_SITES

    def limit(which: str) -> str:
        return f" Only the {MOST_SITES} sites with {which} are drawn." if many else ""

    blocks: list[Block] = [Heading("Expert use")]
    blocks += chart(
        "expert-use",
        figures.expert_use(run),
        "The share of each site's training tokens that each shared expert served, "
        "numbered as in the merged model. A column near 100 means that the router has collapsed "
        f"onto one expert; rows that differ mean that sites specialise.{limit('the most images')}",
        "This run has no shared experts.",
    )
    blocks.append(Heading("ELMA's permutations"))
    moved, total = len(reorderings(run)), len(matchings(run))
    blocks += chart(
        "elma-permutations",
        figures.permutations(run),
        f"ELMA changed the experts' order in {moved:,} of {counted(total, 'matching')}. A cell "
        "counts the adapters of a site that were reordered, and * marks the round's anchor. Dark "
        f"cells are where plain averaging would mix unlike experts.{limit('the most changes')}",
        f"ELMA kept the experts' order in all {counted(total, 'matching')}, so it gave the plain "
        "average. That is usual when the sites start from the same values."
        if total
        else "ELMA did not run at the server.",
    )
    blocks += _permutation_table(run)
    blocks.append(Heading("DRIFT distance"))
    off = "" if run.settings.get("do_drift", True) else " DRIFT was off: this is only measured."
    blocks += chart(
        "drift-distance",
        figures.drift_distance(run),
        "How far the sites' feature means and deviations are from their common "
        "targets, relative to the features' variance. It falls as the sites come to describe "
        f"images alike, and does not involve the held-out domain.{off}",
        "There is no DRIFT distance: the sites shared no feature moments.",
    )
    blocks.append(Heading("L-TTA's weights by layer"))
    blocks += chart(
        "ltta-weights",
        figures.blend_weights(run),
        "The mean weight of each site's adapters on the held-out domain, block by block. "
        "A dark row is a site that the new domain resembles; equal weights mean that the blend "
        f"is a plain average.{limit('the most weight')}",
        "There are no L-TTA weights: no adapters were blended for a held-out domain.",
    )
    return Section(title, blocks)


def traffic_section(run: StoredRun) -> Section:
    """The figure and the table of what a site uploads."""
    reading = (
        "The numbers that one site uploads; round 0, if there, is the set-up. No image is among "
        "them. Downloads are not counted."
    )
    blocks = chart("traffic", figures.traffic(run), reading)
    if uploads_by_round(run):
        blocks.append(traffic_table({method_title(run.method): run}))
    return Section("Traffic", blocks)


def traffic_table(runs: dict[str, StoredRun]) -> Table:
    """What a site uploads in each of `runs`, whose keys name the rows."""
    rows = []
    for label, run in runs.items():
        uploads = uploads_by_round(run)
        setup, released = uploads.pop(0, 0), run.result.get("released_values", 0)
        released += run.result.get("closing_upload_values", 0)
        each, total = max(uploads.values(), default=0), setup + sum(uploads.values()) + released
        counts = [f"{number:,}" for number in (setup, each, len(uploads), released, total)]
        rows.append([label, *counts, f"{4 * total / 1e6:,.1f}"])
    head = ["Values uploaded by a site", "Set-up", "Each round", "Rounds", "At the end", "In all"]
    return Table([*head, "MB as float32"], rows)


def privacy_section(run: StoredRun) -> Section:
    """Which sites the model descends from, what left them, and the ε that they spent."""
    privacy = run.result.get("privacy") or {}
    if not run.result:
        return Section("", [])
    runs = run.result.get("lineage") or lineage.of_folder(run.folder.path)
    blocks: list[Block] = [*descent(runs), *what_left(runs)]
    blocks.append(Text(privacy.get("covers", "The model has no differential privacy.")))
    if sites := privacy.get("sites"):
        blocks.append(Text("Validation would spend budget, so the last round was kept."))
        rows = [[name, f"{spent['epsilon']:.2f}", spent["unit"]] for name, spent in sites.items()]
        blocks.append(Table(["Site", "ε spent", "For each"], rows))
    return Section("Sites and privacy", blocks)


def warnings_section(runs: Sequence[StoredRun]) -> Section:
    """The runs' warnings, each once and without its paths."""
    warnings = dict.fromkeys(words for run in runs for words in run.result.get("warnings", []))
    return Section("Warnings", [Text(without_paths(words), alert=True) for words in warnings])


def record_section(runs: Sequence[StoredRun], skip: Collection[str] = ()) -> Section:
    """The runs' settings and versions, less the keys in `skip`, with every value that occurs."""
    settings = _merged([run.settings_read for run in runs], {*_PLACES, *skip})
    versions = _merged([run.versions for run in runs], ())
    blocks = [Pairs("Settings", settings), Pairs("Versions", versions)]
    return Section("Settings and versions", [block for block in blocks if block.values])


def _merged(mappings: list[dict], skip: Collection[str]) -> dict[str, str]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping if key not in skip)
    return {
        key: " | ".join(
            dict.fromkeys(setting(mapping[key]) for mapping in mappings if key in mapping)
        )
        for key in keys
    }


def _permutation_table(run: StoredRun) -> list[Block]:
    moved = reorderings(run)
    if not moved:
        return []
    rows = [
        [str(move.round), move.site, move.adapter, " ".join(str(e + 1) for e in move.order)]
        for move in moved[:MOST_PERMUTATIONS]
    ]
    head = ["Round", "Site", "Adapter", "The site's experts, in their new order"]
    which = "The" if len(rows) == len(moved) else f"The first {len(rows)}"
    return [Table(head, rows, folded=f"{which} permutations, as a table", numeric=False)]
