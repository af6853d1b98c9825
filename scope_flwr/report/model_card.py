"""An export's model card: what the model is, what it needs, and what is known of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import scope_flwr
from scope_flwr.report import lineage_sections, local_sections
from scope_flwr.report.card_scores import CardScores
from scope_flwr.report.page import Table, Text
from scope_flwr.report.words import percent, setting
from scope_flwr.store.model_file import Description, TrainedModel

FILE_NAME = "model_card.md"
_EXAMPLE = """```python
import numpy as np, onnxruntime
from PIL import Image

image = Image.open("a.png").convert("RGB").resize(({size}, {size}), Image.BICUBIC)
session = onnxruntime.InferenceSession("model.onnx")
(probabilities,) = session.run(["probabilities"], {{"images": np.asarray(image)[None]}})
```"""
_SCAN_EXAMPLE = """```python
import onnxruntime, scope_flwr

views = scope_flwr.load(".").decode("scan.nii.gz").pixels
session = onnxruntime.InferenceSession("model.onnx")
(probabilities,) = session.run(["probabilities"], {{"images": views[None]}})
```"""


@dataclass(frozen=True)
class Card:
    """The facts of one export, which `markdown` puts into words."""

    name: str
    model: TrainedModel
    description: Description
    backbone: str  # as the run named it
    scores: CardScores
    threshold: dict[str, Any] | None
    has_onnx: bool

    def markdown(self) -> str:
        """The whole card. It begins with the score of what the export holds."""
        local, task = self.description.local, self.scores.task
        parts = {
            **({"At this site": _paragraphs(local_sections.blocks(local, task))} if local else {}),
            "Classes": self._classes(),
            "Input": self._input(),
            "Training data": self._training(),
            "Scores": self._scores(),
            "Privacy": self._privacy(),
            "Limits": self._limits(),
            "Backbone and licence": self._backbone(),
        }
        method = _text(self.description.run_settings().traits.name)
        lead = (
            f"Trained with the method {method}, and exported by scope-flwr "
            f"{scope_flwr.__version__}."
        )
        blocks = [f"# {_text(self.name)}", lead]
        blocks.append(local_sections.headline(local or {}, task) or self.scores.headline())
        for title, own in parts.items():
            blocks += [f"## {title}", *own]
        return "\n\n".join(blocks) + "\n"

    def _classes(self) -> list[str]:
        classes = self.description.classes
        found = [_table(["Output", "Class"], [[str(n), name] for n, name in enumerate(classes)])]
        if self.threshold and "values" in self.threshold:
            rows = [
                [str(n), name, f"{self.threshold['values'][name]:.6g}"]
                for n, name in enumerate(classes)
            ]
            return [_table(["Output", "Finding", "Named from"], rows)]
        if self.threshold:
            found.append(
                f"Name {_text(self.threshold['positive'])} if its probability is at "
                f"least {self.threshold['value']:.6g}. That was set for a sensitivity of "
                f"{percent(self.threshold['sensitivity'])} on the sites' validation images, where "
                f"the specificity was {percent(self.threshold['specificity'])}."
            )
        return found

    def _input(self) -> list[str]:
        size, settings = (
            self.description.preprocessing["image_size"],
            self.description.run_settings(),
        )
        window = settings.window
        brightness = {
            "auto": "It was trained on no images that need a range. A DICOM file other than CT or "
            "PET is shown through its own window."
            if settings.pixel_rule > 2
            else "A DICOM file is shown through its own window.",
            "per_image": "An image of more than 8 bits is scaled by the fewest bits that hold it.",
        }.get(window, f"Values of more than 8 bits go from black to white over `{window}`.")
        if settings.channels != "auto":
            brightness += f" It sees the channels `{settings.channels}`."
        found = [
            "An image is turned upright, laid on white and converted to RGB. It is then resized to "
            f"{size} × {size} with Pillow's bicubic filter, and not cropped. {brightness}"
        ]
        views = f"{settings.views} × " if settings.views else ""
        if views:
            planes = "" if settings.view_planes == "auto" else f" ({settings.view_planes})"
            found[0] = (
                f"It takes scans. It sees {settings.views} views of each{planes}, at {size} × "
                f"{size}, and joins them by {'attention' if settings.has_attention else 'the mean'}"
                f". MR is scaled by each scan's own values. {brightness}"
            )
        if self.has_onnx:
            same = "`scope-flwr predict` on this folder"
            if settings.is_dense:
                same = f"each class at each pixel, batch × classes × {size} × {size}, as in {same}"
            same += ", which does not adapt without `--adapt`" * settings.adapts
            flag = "It does not flag unfamiliar images."
            if self.model.baseline:
                flag = "Its second output, `unfamiliar`, is that command's flag."
            found += [
                f"`model.onnx` takes those bytes as `images`, batch × {views}{size} × {size} × 3, "
                f"and normalises them itself. It gives the `probabilities` of {same}. {flag}",
                (_SCAN_EXAMPLE if views else _EXAMPLE).format(size=size),
            ]
        return found

    def _training(self) -> list[str]:
        found = _paragraphs(lineage_sections.descent(self.description.lineage or []))
        if result := self.scores.result:
            kept, rounds = result["selected_round"], result["rounds"]
            found.append(f"The run kept the model of round {kept} of {rounds}.")
        return found

    def _scores(self) -> list[str]:
        return _paragraphs(self.scores.blocks())

    def _privacy(self) -> list[str]:
        privacy = self.description.privacy or {}
        covers = privacy.get("covers", "The model has no differential privacy.")
        held = ["trained weights"]
        held += ["each class's mean feature"] * bool(self.model.centre)
        held += ["the mean and covariance of the training features"] * bool(self.model.familiarity)
        held += ["each site's name, adapters and moments"] * bool(self.model.library)
        if self.model.correction:
            held.append(
                f"the features of {len(self.model.correction.bank):,} images that it adapted to"
            )
        if self.model.baseline:
            held.append("the mean and covariance of its own site's features")
        if self.description.local:
            covers += " What it learnt at its own site has no such protection." * bool(
                privacy.get("epsilon")
            )
        left = _paragraphs(lineage_sections.what_left(self.description.lineage or []))
        return [*left, f"{covers} It holds no image, but {'; '.join(held)}."]

    def _limits(self) -> list[str]:
        usual = "this site's" if self.model.baseline else "the training images"
        is_checked = (self.description.local or {}).get("check")
        fitted_to = "this site's random sample" if is_checked else "the sites' validation images"
        limits = [
            "It is no medical device, and nobody has approved it for decisions about people.",
            "It can do much worse at a new site. Evaluate it there on labelled images first.",
            "It knows only its own classes, whatever the image shows.",
            f"`scope-flwr predict` flags images that are unlike {usual}, but not all."
            if self.model.familiar_with
            else "It cannot tell an image that is unlike the training images.",
            f"Its confidence was fitted to {fitted_to}, and is too high where its "
            "accuracy is lower."
            if self.model.calibration and self.description.run_settings().task == "classification"
            else "Its confidence is not calibrated, so it is not the chance of being right.",
        ]
        return ["\n".join(f"- {limit}" for limit in limits)]

    def _backbone(self) -> list[str]:
        if not self.backbone:
            return ["The network was trained from scratch, so no other licence covers its weights."]
        licence = (
            f"Its stated licence is {_text(stated)}."
            if (stated := self.description.backbone["licence"])
            else ("Its files state no licence: look it up before you hand this model on.")
        )
        fingerprint = self.description.backbone["fingerprint"][:16]
        return [
            f"{_text(setting(self.backbone))}, with the fingerprint `{fingerprint}`. {licence} The "
            "terms of the training data may apply too."
        ]


def _paragraphs(blocks: Sequence[Text | Table]) -> list[str]:
    parts = (
        _shown(block) if isinstance(block, Table) else [_text(block.words)] for block in blocks
    )
    return [words for part in parts for words in part if words]


def _shown(table: Table) -> list[str]:
    rows = [[re.sub(r"\n(.*)", r" (\1)", cell) for cell in row] for row in table.rows]
    return [_table(table.head, rows), table.note.replace("Under each", "Beside each")]


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _text(words: str) -> str:
    """A user's name stays text, and never becomes a link, a tag or a table's edge."""
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(words.split()))
