"""What a reader is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from scope_flwr.config.groups.run import CLASSIFICATION, SEGMENTATION
from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.layouts.patients import grouped_by_dicom_header, grouped_by_folder
from scope_flwr.data.layouts.stated import apply_layout
from scope_flwr.data.masks.drawings import Drawing
from scope_flwr.data.names import absolute, some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.tables.labels import without_hidden_labels
from scope_flwr.data.walk import Listing


@dataclass
class DataSource:
    """One file or folder that the user has named. An archive has already been unpacked.

    Attributes:
        listing: the files in the folder, or the one file, sorted by kind.
        options: what the user has said about the files.
        labelled: false when images are listed to be classified. Every image is then wanted, and
            one that no table names is given no domain.
        problems: where a reader adds its errors, its warnings and its notes of what it understood.
        archive: the archive from which the folder was unpacked, if any.
        name: the data set's name on the hub, if it came from there.
        class_table: where a reader leaves a table that names the masks' classes, if it meets one.
        drawings: where a reader leaves each image's annotation, under the image's path.
    """

    path: Path
    listing: Listing
    options: ReadingOptions
    labelled: bool = True
    problems: list[Problem] = field(default_factory=list)
    archive: Path | None = None
    name: str = ""
    class_table: Path | None = None
    drawings: dict[str, Drawing] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        """The folder itself, or the one that the file is in."""
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def has_images_to_segment(self) -> bool:
        """Whether the task is segmentation, and there are image files for it."""
        return self.options.task == SEGMENTATION and bool(self.listing.images)

    def files(self, suffixes: tuple[str, ...]) -> list[Path]:
        """Return the files with these endings, which must be among some reader's `suffixes`."""
        return [path for path in self.listing.claimed if path.name.lower().endswith(suffixes)]

    def complete(self, entries: list[Entry], root: Path | None = None) -> list[Entry]:
        """Do what is the same for every format, after a reader has listed its images.

        This applies `layout=` to the folders below `root`, groups the images by patient, and deals
        with the image files that the reader has not listed.
        """
        options, problems = self.options, self.problems
        if options.levels and entries:
            entries = apply_layout(root or self.folder, entries, options.levels, problems)
        if self.labelled and options.task == CLASSIFICATION and options.rules.hides_minus_one:
            entries = without_hidden_labels(entries, problems)
        entries = grouped_by_folder(self.by_dicom_patient(entries), options, problems)
        return entries + self._unlisted(entries)

    def by_dicom_patient(self, entries: list[Entry]) -> list[Entry]:
        """Group DICOM images by their patients, and leave out DICOM files that are no images."""
        return grouped_by_dicom_header(entries, self.options, self.problems)

    def _unlisted(self, entries: list[Entry]) -> list[Entry]:
        """Return the other image files if they are to be classified, and else warn of them."""
        listed = {absolute(path) for path in {entry.path for entry in entries}}
        unlisted = [image for image in self.listing.images if absolute(image) not in listed]
        if not self.labelled:
            return self.by_dicom_patient(bare_entries(unlisted))
        if unlisted:
            message = (
                f"{len(unlisted)} images are in no list, manifest or Parquet file of "
                f"{self.folder}, and are left out: {some(map(str, unlisted), 3)}."
            )
            self.problems.append(Problem("warning", "unlisted", message))
        return []


class Reader(ABC):
    """One format of data set. It says whether a source is in that format, and lists its images.

    Attributes:
        name: what the format's files are called in a message, in the plural.
        suffixes: the endings, in lower case, of the files that only this format has.
            `DataSource.files` gives such files, and they are not reported as unread.
        is_fallback: whether it reads a source only if no other kind of reader recognises it.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()
    is_fallback: ClassVar[bool] = False

    @property
    def choice(self) -> str:
        """The setting that chooses this reader where another fits too, or "" if none does."""
        return ""

    def recognises(self, source: DataSource) -> bool:
        """Say whether `source` is in this format. By default, it is if it has such files."""
        return bool(source.files(self.suffixes))

    @abstractmethod
    def read(self, source: DataSource) -> list[Entry]:
        """List the images without decoding them, and return `source.complete(entries)`.

        Add a fault in one image or row to `source.problems`, so that the user sees all of them at
        once. Raise a ScopeError only if nothing can be read.
        """

    def passed_over(self, source: DataSource) -> list[Problem]:
        """Warn of files that have this format's ending, but hold something else."""
        return []


def bare_entries(images: Sequence[Path]) -> list[Entry]:
    """Return an entry with no domain and no label for each image file."""
    return [Entry(str(image), str(image), "", "") for image in images]
