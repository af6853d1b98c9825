"""The scores of a model card. The first is always that of what the export holds."""

from dataclasses import dataclass
from typing import Any

from scope_flwr.metrics.scores import NAMES, titled
from scope_flwr.report import evaluation_sections, local_sections
from scope_flwr.report.page import Table, Text
from scope_flwr.report.words import area, counted, percent
from scope_flwr.store.evaluation_file import Evaluation
from scope_flwr.tasks import TASKS

_MEASURE = "`scope-flwr evaluate` measures it on labelled images."


@dataclass(frozen=True)
class CardScores:
    """All that is known of how an export's model scores."""

    task: str
    result: dict[str, Any]  # of the run, if it is at hand
    evaluation: Evaluation | None = None  # of the run's model
    run_adapts: bool = False  # whether the run's model adapts to a whole site's images
    site: str | None = None  # whose own model the export holds
    is_adapted: bool = False
    at_its_site: Evaluation | None = None  # of an adapted export, if those images have labels
    lost_library: bool = False
    has_threshold: bool = False  # for the positive one of two classes
    names_sites: bool = False

    def headline(self) -> str:
        """One or two sentences, in Markdown, that hold no name of the user's."""
        if self.at_its_site:
            scored = self.at_its_site.overall
            after, before = (
                self._words(_values(self.at_its_site, counts))
                for counts in (scored.by_image, scored.unadapted or scored.by_image)
            )
            return (
                f"**On {scored.by_image.size:,} images of the site that it adapted to, this export "
                f"scores {after}.** Without adapting they scored {before}. Adapting read no label."
            )
        if self.is_adapted:
            return f"**{local_sections.unchecked(self.task)}**"
        where, alone = self._alone()
        if not (words := self._words(alone)):
            return (
                f"**This export's score on new images, one at a time, is not recorded.** {_MEASURE}"
            )
        found = f"**Answering each image alone, as it does by default, it scores {words}** {where}."
        if self.has_threshold:
            found += " That is for naming the likelier class, and not for this export's threshold."
        return found

    def blocks(self) -> list[Text | Table]:
        """All that is known of the run's model."""
        found: list[Text | Table] = []
        if evaluation := self.evaluation:
            where = f"at {counted(len(evaluation.site_names), 'site')}" if evaluation.sites else ""
            adapted = " while adapting to them" * self._only_adapted(evaluation)
            found.append(Text(f"Evaluated {where or 'on labelled images'}{adapted}:"))
            found.append(
                evaluation_sections.figures_table(evaluation, evaluation.overall, alone_first=True)
            )
            if evaluation.sites and self.names_sites:
                found.append(evaluation_sections.sites_table(evaluation))
            found.append(Text(" ".join(evaluation_sections.remarks(evaluation))))
        if rows := self._rows():
            found.append(Table(["In the run", *map(titled, self._scores)], rows))
        if not found:
            return [Text("The run recorded none.")]
        note = "These are of the run's model, and were not measured again for this export."
        if self.lost_library and not self.is_adapted:
            note += " It has no library to blend, so its scores with adapting can differ."
        return [*found, Text(note)]

    @property
    def _scores(self) -> tuple[str, ...]:
        return TASKS[self.task].tested_by

    def _tested(self, ending: str = "") -> dict[str, Any]:
        return {score: self.result.get(f"test_{score}{ending}") for score in self._scores}

    def _held_out_alone(self) -> dict[str, Any]:
        return self._tested("_unadapted" if self.run_adapts else "")

    def _only_adapted(self, evaluation: Evaluation) -> bool:
        """Whether it adapted, and did not record the scores without."""
        return self.run_adapts and not evaluation.overall.unadapted and not evaluation.adaptation

    def _alone(self) -> tuple[str, dict[str, Any]]:
        """The most telling images that this very model was scored on, and its scores there."""
        if self.site:
            own = {key: (one or {}).get(self.site) for key, one in self._tested("_by_site").items()}
            held_out = self.result.get("test_domain")
            return "on a domain that was held out" if held_out else "on its site's test images", own
        if self.result.get("test_domain"):
            return "on a domain that was held out", self._held_out_alone()
        if (evaluation := self.evaluation) and not self._only_adapted(evaluation):
            scored = evaluation.new_sites or evaluation.overall
            where = "at new sites" if evaluation.new_sites else "at the sites that trained it"
            return where, _values(evaluation, scored.unadapted or scored.by_image)
        return "", {}

    def _rows(self) -> list[list[str]]:
        lines = {"The sites' own test images": self._tested()}
        if self.result.get("test_domain"):
            lines = {"A domain that was held out, each image alone": self._held_out_alone()}
            if self.run_adapts:
                lines["A domain that was held out, adapted to as a whole site"] = self._tested()
        lines["The sites' validation images, which chose the round"] = self.result.get(
            "validation", {}
        )
        lines["Each site, with a simpler model that had not seen it"] = self.result.get(
            "new_site_estimate", {}
        )
        return [
            [name, *(_number(score, values.get(score)) for score in self._scores)]
            for name, values in lines.items()
            if values and values.get(self._scores[0]) is not None
        ]

    def _words(self, values: dict[str, Any]) -> str:
        return " and ".join(
            f"{_number(score, values[score])} in {NAMES[score]}"
            for score in self._scores
            if values.get(score) is not None
        )


def _values(evaluation: Evaluation, counts: Any) -> dict[str, Any]:
    figures = evaluation.scores(counts).figures()
    return {score: figures[score]["value"] for score in TASKS[evaluation.task].tested_by}


def _number(score: str, value: float | None) -> str:
    return area(value) if score in ("auroc", "average_precision") else percent(value)
