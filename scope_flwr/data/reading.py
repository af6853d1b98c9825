"""Choose the reader for each path, and gather what was understood and what went wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.config.groups.run import CLASSIFICATION, SEGMENTATION
from scope_flwr.data.archives import open_archive
from scope_flwr.data.cache import Cache, Hold
from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.images.dicom import with_patients
from scope_flwr.data.layouts.inferred import read_folders
from scope_flwr.data.layouts.mask_pairs import pair_masks
from scope_flwr.data.layouts.patients import with_patient_folders
from scope_flwr.data.layouts.plausible import check_folders
from scope_flwr.data.layouts.stated import apply_layout
from scope_flwr.data.masks.catalog import check_domains, class_table, masked_entries
from scope_flwr.data.masks.sets import chosen_masks
from scope_flwr.data.names import absolute, domain_from, domain_of_table, fold, some, split_in
from scope_flwr.data.options import Form
from scope_flwr.data.readers.packed import holds_images, missing_shards, read_shards
from scope_flwr.data.tables.folder_tables import FolderTables
from scope_flwr.data.tables.labels import without_hidden_labels
from scope_flwr.data.text import peek
from scope_flwr.data.walk import (
    ARCHIVE_SUFFIXES,
    SHARD_SUFFIXES,
    TABLE_SUFFIXES,
    Listing,
    is_junk,
    walk,
)
from scope_flwr.errors import ScopeError

FORMS = (
    "a folder laid out as <domain>/<class>/<image>, a table or split lists, Parquet files, "
    "or a .zip or .tar.gz of these"
)


@dataclass
class Reading:
    """Unless `labelled`, every image is wanted, and one that no table names has no domain."""

    cache: Cache
    form: Form
    labelled: bool = True
    problems: list[Problem] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)
    archives: dict[str, str] = field(default_factory=dict)  # unpacked folder -> archive
    mask_classes: Path | None = None  # a table that was found among the files

    def entries(self, path: Path) -> list[Entry]:
        path, name = self._unpacked(path), path.name.lower()
        if path.is_dir():
            return self._folder(path)
        if name.endswith(SHARD_SUFFIXES) and (name.endswith(".npz") or holds_images(path)):
            return self.shards(path.parent, [path])
        if name.endswith((*TABLE_SUFFIXES, *SHARD_SUFFIXES)):
            entries = FolderTables.of_one(path, self.form, self.labelled).read(self.problems)
            return self._from_tables(Path(self.form.data_dir or path.parent), entries)
        if self.labelled:
            raise ScopeError(f"{path} is not in a form that is read. Give {FORMS}.")
        return self._with_patients(_bare([] if is_junk(path.name) else [path]))

    def shards(self, root: Path, shards: Sequence[Path], name: str = "") -> list[Entry]:
        name = name or domain_from(absolute(root).parts[-2:])
        entries = read_shards(shards, root, name, self.form, self.problems, self.labelled)
        return self._from_tables(root, entries)

    def final_names(self, entries: list[Entry]) -> list[Entry]:
        if not self.archives:
            return entries
        return [replace(entry, name=self._shown(entry.name)) for entry in entries]

    def final_problems(self) -> list[Problem]:
        return [replace(p, message=self._shown(p.message)) for p in dict.fromkeys(self.problems)]

    def _folder(self, folder: Path) -> list[Entry]:
        form, listing = self.form, walk(folder, self.form.is_first_release)
        self.problems += listing.problems
        if listing.archives:
            return [
                e for archive in listing.archives for e in self._folder(self._unpacked(archive))
            ]
        if form.task == SEGMENTATION and listing.images:
            return self._with_masks(folder, listing)
        self._leave_masks_out(listing)
        shards = [path for path in listing.shards if holds_images(path)]
        listing.tables += [p for p in listing.shards if p not in shards and p.suffix != ".npz"]
        if unread := [str(p) for p in listing.shards if p not in shards and p.suffix == ".npz"]:
            message = f"These hold no array named images or train_images: {some(unread, 3)}."
            self.problems.append(Problem("warning", "unread-format", message))
        tables = FolderTables(folder, listing, form, self.labelled)
        if shards:
            for gap in missing_shards(shards):
                self.problems.append(Problem("error", "missing-file", f"{gap} is missing."))
            entries = self.shards(folder, shards)
            self.problems += tables.unused("the images' own files")
        elif listing.class_files:
            entries = self._from_tables(folder, self._class_files(folder, listing))
        elif "class" in form.levels and not _names_columns(form):
            self.problems += tables.unused("the folders")
            return self._with_patients(
                apply_layout(folder, _bare(listing.images), form.levels, self.problems)
            )
        else:
            return self._tables_or_folders(folder, listing, tables)
        return entries + self._unlisted(folder, listing, entries)

    def _tables_or_folders(
        self, folder: Path, listing: Listing, tables: FolderTables
    ) -> list[Entry]:
        of_folders: list[Problem] = []
        by_folder = read_folders(folder, listing, self.form, of_folders) if listing.images else []
        entries = tables.read(self.problems, by_folder)
        if not entries and not self.labelled:
            bare = _bare(listing.images)
            levels = self.form.levels
            return self._with_patients(
                apply_layout(folder, bare, levels, self.problems) if levels else bare
            )
        if entries and not (self.labelled and _only_adds(entries, by_folder)):
            entries = self._from_tables(folder, entries)
            return entries + self._unlisted(folder, listing, entries)
        if not entries and tables.has_failed:
            return []
        if self.form.levels:
            raise ScopeError(f"layout={self.form.layout} names no class, and no table gives one.")
        self.problems += of_folders
        labels = {absolute(entry.path): entry.label for entry in entries}
        by_folder = (
            [replace(e, label=labels.get(absolute(e.path), e.label)) for e in by_folder]
            if labels
            else by_folder
        )
        by_folder = self._with_patients(by_folder)
        self.problems += check_folders(folder, by_folder, self.form)
        return by_folder

    def _with_masks(self, folder: Path, listing: Listing) -> list[Entry]:
        by_name: list[Problem] = []
        self.mask_classes = class_table(listing.tables)
        paired = chosen_masks(listing.images, self.form, by_name)
        stated = self.form.mask_classes and absolute(self.form.mask_classes)
        listing.tables = [
            p for p in listing.tables if p != self.mask_classes and absolute(p) != stated
        ]
        is_unclear = bool(by_name)
        entries = masked_entries(folder, paired, by_name)
        listing.images = paired.images
        tables = FolderTables(
            folder, listing, self.form, labelled=not (paired.masks_of or is_unclear)
        )
        if (listed := tables.read(self.problems, entries)) or tables.has_failed:
            masks = {absolute(mask) for entry in listed for mask in entry.masks}
            listing.images = [path for path in paired.images if absolute(path) not in masks]
            self._unlisted(folder, listing, listed)
            return self._from_tables(folder, listed)
        self.problems += by_name
        if self.form.levels:  # it alone then says what the domains are
            entries = [replace(entry, domain="") for entry in entries]
        elif self.form.is_checked:
            self.problems += check_domains(folder, entries)
        return self._from_tables(folder, entries)

    def _from_tables(self, root: Path, entries: list[Entry]) -> list[Entry]:
        if self.form.levels and entries:
            entries = apply_layout(root, entries, self.form.levels, self.problems)
        if self.labelled and self.form.task == CLASSIFICATION and not self.form.is_first_release:
            entries = without_hidden_labels(entries, self.problems)
        return with_patient_folders(self._with_patients(entries), self.form, self.problems)

    def _with_patients(self, entries: list[Entry]) -> list[Entry]:
        return with_patients(entries, self.form, self.problems)

    def _class_files(self, folder: Path, listing: Listing) -> list[Entry]:
        """WebDataset: `key.jpg` beside `key.cls`, in an archive such as `train-000000.tar`."""
        labels = {(p.parent, p.name.split(".")[0]): peek(p).strip() for p in listing.class_files}
        archive = Path(self.archives.get(str(folder), folder))
        name = "".join(letter for letter in archive.stem if not letter.isdigit())
        domain, split = domain_of_table(archive, name), split_in(archive.stem)
        self.problems.append(note("Read each image's label from the .cls file beside it."))
        return [
            Entry(str(p), str(p), domain, labels.get((p.parent, p.name.split(".")[0]), ""), split)
            for p in listing.images
        ]

    def _leave_masks_out(self, listing: Listing) -> None:
        paired = pair_masks(listing.images)
        if paired.masks and not self.form.is_first_release:
            listing.images = paired.images
            message = (
                f"{len(paired.masks)} files are masks by their names, and are left out: "
                f"{some(map(str, paired.masks), 3)}."
            )
            message += " To learn them, give task=segmentation." * self.labelled
            self.problems.append(Problem("warning", "masks", message))

    def _unlisted(self, folder: Path, listing: Listing, entries: list[Entry]) -> list[Entry]:
        listed = {absolute(path) for path in {entry.path for entry in entries}}
        unlisted = [image for image in listing.images if absolute(image) not in listed]
        if not self.labelled:
            return self._with_patients(_bare(unlisted))
        if unlisted:
            message = (
                f"{len(unlisted)} images are in no list, manifest or Parquet file of {folder}, and "
                f"are left out: {some(map(str, unlisted), 3)}."
            )
            self.problems.append(Problem("warning", "unlisted", message))
        return []

    def _shown(self, text: str) -> str:
        """Speak of an archive's files as `data.zip/photo/...`, not by their place in the cache."""
        for folder, archive in self.archives.items():
            text = text.replace(folder, archive)
        return text

    def _unpacked(self, path: Path) -> Path:
        if path.is_dir() or not path.name.lower().endswith(ARCHIVE_SUFFIXES):
            return path
        if self.archives.keys() & set(map(str, path.parents)):
            raise ScopeError(f"{self._shown(str(path))} is an archive in an archive. Unpack it.")
        hold, folder = open_archive(path, self.cache)
        self.holds.append(hold)
        self.archives[str(folder)] = str(path)
        return folder


def _bare(images: Sequence[Path]) -> list[Entry]:
    return [Entry(str(image), str(image), "", "") for image in images]


def _names_columns(form: Form) -> bool:
    return any(form.column(role) not in (AUTO, "none") for role in ("path", "label", "group"))


def _only_adds(entries: Sequence[Entry], by_folder: Sequence[Entry]) -> bool:
    """Whether a table labels only images in no class folder, and with the folders' classes."""
    loose = {absolute(entry.path) for entry in by_folder if not entry.label}
    classes = {fold(entry.label) for entry in by_folder} if loose else set()
    return all(absolute(e.path) in loose and fold(e.label) in classes for e in entries)
