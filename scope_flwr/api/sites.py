"""Make a site's own model from a received one, and go on teaching it."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scope_flwr.api.output import warn
from scope_flwr.data.options import ReadingOptions, paths_and_options
from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike, as_paths

if TYPE_CHECKING:
    from scope_flwr.local.making import FirstModel
    from scope_flwr.local.site import LocalSite
    from scope_flwr.prediction import Predictor

Paths = PathLike | Iterable[PathLike] | None


def adapt(
    run_folder: PathLike,
    images: Paths = None,
    output: PathLike | None = None,
    *,
    labels: Paths = None,
    accuracy: float | None = None,
    new_classes: Sequence[str] = (),
    onnx: bool = False,
    skip_bad_images: bool = False,
    device: str = "auto",
    model: PathLike | None = None,
    code: Paths = None,
    **reading: Any,
) -> "LocalSite":
    """Make a site's own model in the new folder `output`, or teach one that has been made.

    Args:
        run_folder: The model that you received, or a folder that this call wrote before. That one
            learns from its to_label.csv and from `labels`, and keeps its earlier versions.
        images: The whole site's images, in its usual mix of classes. They need no labels.
        labels: Tables with `path` and `label`, or folders with one subfolder for each class.
        accuracy: What the answers that are not marked `unsure` are to reach, such as 0.95.
            It stands until another is stated, and 0 takes it back.
        new_classes: Names in the labels that are meant as new classes, though like known ones.
        onnx: Also write model.onnx.
        reading: The settings that say what files mean, such as `path_column`.

    `device`, `model` and `code` are as in `load`. Return the site.
    """
    from scope_flwr import exporting
    from scope_flwr.local.making import digest_of
    from scope_flwr.local.site import LocalSite, check_accuracy
    from scope_flwr.prediction import Predictor

    source, options = Path(run_folder).expanduser().absolute(), ReadingOptions.given(reading)
    target = source if output is None else Path(output).expanduser().absolute()
    # With labels, the columns that are named are those of their table.
    of_images = replace(options, path_column="auto", label_column="auto") if labels else options
    paths = list(map(Path, as_paths(images)))
    # Adapting takes minutes, so what can be refused at once is.
    check_accuracy(accuracy)
    for table in (tables := as_paths(labels)):
        if not Path(table).expanduser().exists():
            raise ScopeError(f"There is no file or folder '{table}' to read labels from.")

    if LocalSite.is_site(source):
        if paths:
            LocalSite(source, device, code=code).find_images(paths, of_images)
        if target != source:
            exporting.check_target(target)
            shutil.copytree(source, target, dirs_exist_ok=True)
    elif not (paths and output):
        raise ScopeError(
            "Give the site's images and a new folder for its model, as in "
            "`scope-flwr adapt MODEL IMAGES --output SITE`."
        )
    else:
        if (goes_on := LocalSite.is_site(target)) and not labels:
            raise ScopeError(
                f"{target} holds a site's model already, and adapting never overwrites one. Go on "
                f"with `scope-flwr adapt {target}`, or name a new folder."
            )
        if not goes_on:
            exporting.check_target(target)
        received = Predictor.open(source, device=device, model=model, adapt=True, code=code)
        if goes_on:
            earlier = LocalSite(target, device, code=code)
            if earlier.pool.origin["model"] != digest_of(received):
                raise ScopeError(f"{target} was made from another model. Name a new folder.")
            earlier.find_images(paths, of_images)
        else:
            exported, scores = exporting.for_export(received, source, None, library=True)
            first = adapted_site(received, exported, paths, of_images, skip_bad_images)
            with exporting.new_folder(exported, target) as partial:
                first.write(partial, target.name, scores, onnx=False)
    site = LocalSite(target, device, code=code)
    try:
        for table in tables:
            if not site.add_labels(table, options, new_classes):
                raise ScopeError(f"{table} holds no label.")
        # Asking for an ONNX file does not undo going back.
        stays = onnx and not tables and not site.versions()[-1].is_current
        if (site.has_new_labels and not stays) or accuracy is not None:
            warn(_lost_labels(site))
            site.update(accuracy, new_classes)
    except ScopeError as error:
        if target == source:
            raise
        raise ScopeError(
            f"{error}\n{target} holds the site's model all the same. Go on from there, as in "
            f"`scope-flwr adapt {target} --labels TABLE`."
        ) from None
    warn(_unread_copies(target) if not tables else [])
    if onnx and not (target / "model.onnx").exists():
        site.add_onnx()
    return site


def adapted_site(
    received: "Predictor",
    exported: "Predictor",
    images: Sequence[PathLike],
    options: ReadingOptions | None = None,
    skip_bad: bool = False,
) -> "FirstModel":
    """Adapt `received`, whose library serves the blend, under the description of `exported`.

    Without `form`, words such as `layout=class/group` among `images` are settings.
    """
    from scope_flwr.local.making import make_site

    paths, stated = paths_and_options(list(map(Path, images)))
    described = replace(received, description=exported.description)
    return make_site(described, paths, options or stated, warn, skip_bad)


def _lost_labels(site: "LocalSite") -> Iterator[str]:
    """A spreadsheet that was open while the page labelled saves over those labels."""
    count, table = site.lost_labels()
    if count:
        yield (
            f"to_label.csv no longer has {count} of the last version's labels. If you did not take "
            f"them back, add `--labels {table}`."
        )


def _unread_copies(folder: Path) -> Iterator[str]:
    """A spreadsheet offers to save in its own format, which leaves to_label.csv as it was."""
    table = folder / "to_label.csv"
    for copy in filter(Path.exists, map(table.with_suffix, (".xlsx", ".xls", ".ods"))):
        if not table.exists() or copy.stat().st_mtime > table.stat().st_mtime:
            yield f"{copy} is not read. Save it as {table.name}, or name it with --labels."
