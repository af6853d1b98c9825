"""From a run's or a study's folder to the HTML file and the PDF figures."""

from pathlib import Path

from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike, write_atomically
from scope_flwr.report.evaluation_sections import evaluation_page
from scope_flwr.report.figures.style import as_pdf
from scope_flwr.report.page import Page, render
from scope_flwr.report.run import is_run, read_run
from scope_flwr.report.run_page import run_page
from scope_flwr.report.study import SUMMARY_NAME, read_study
from scope_flwr.report.study_page import study_page
from scope_flwr.store.evaluation_file import evaluation_in
from scope_flwr.store.folder import RunFolder

FILE_NAME = "report.html"
_SIGNATURE = b'<meta name="generator" content="scope-flwr report">'


def write_report(folder: PathLike, output: PathLike | None = None) -> list[Path]:
    """Write the report of a run, a study or an evaluation, as `scope-flwr report` does.

    Args:
        folder: The folder to report on.
        output: The HTML file. Without it, report.html in `folder`.

    Returns:
        The files written: the HTML file, and then the figures as PDF.
    """
    target = Path(output) if output else Path(folder, FILE_NAME)
    if output and (target.is_dir() or not target.parent.is_dir()):
        raise ScopeError(f"--output {target} must name a file in a folder that exists.")
    if target.exists() and not _holds_report(target):
        raise ScopeError(f"{target} exists and is not a report. Choose another --output.")
    page = build_page(Path(folder))
    # Reports written side by side keep their figures apart.
    figures = target.with_name("figures" if target.name == FILE_NAME else f"{target.stem}-figures")
    files = {target: render(page).encode(errors="replace")}  # file names need not be Unicode
    files |= {figures / f"{chart.name}.pdf": as_pdf(chart.figure) for chart in page.charts}
    for path, content in files.items():
        try:
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, content)
        except OSError as error:
            raise ScopeError(
                f"Cannot write {path}: {error.strerror}. Choose another place with --output."
            ) from None
    return list(files)


def build_page(folder: Path) -> Page:
    """The report that suits the folder: a study's, a run's or an evaluation's."""
    if not folder.is_dir():
        cause = "is a file" if folder.exists() else "does not exist"
        raise ScopeError(f"{folder} {cause}. Give the folder of a run or of a study.")
    if (folder / SUMMARY_NAME).is_file():
        return study_page(read_study(folder))
    if is_run(folder):
        return run_page(read_run(folder))
    if evaluation := evaluation_in(RunFolder(folder)):
        return evaluation_page(evaluation)
    inside = sorted([*folder.glob("*/settings.yaml"), *folder.glob("runs/*/settings.yaml")])
    hint = f" There are runs inside it, such as {inside[0].parent}." if inside else ""
    raise ScopeError(
        f"{folder} is neither a run nor a study: it has no settings.yaml, result.json or "
        f"{SUMMARY_NAME}.{hint}"
    )


def _holds_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return not start or _SIGNATURE in start
