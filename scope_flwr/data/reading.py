"""Unpack and list each path, hand it to its reader, and gather what was understood or wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from scope_flwr.config.groups.run import SEGMENTATION
from scope_flwr.data import readers
from scope_flwr.data.archives import open_archive
from scope_flwr.data.cache import Cache, Hold
from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.layouts.mask_pairs import pair_masks
from scope_flwr.data.masks.drawings import Drawing
from scope_flwr.data.names import some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.readers.base import DataSource, bare_entries
from scope_flwr.data.walk import (
    ARCHIVE_SUFFIXES,
    NO_VOLUME_MASKS,
    SCAN_SUFFIXES,
    TABLE_SUFFIXES,
    Listing,
    is_junk,
    walk,
)
from scope_flwr.errors import ScopeError

FORMATS = (
    "a folder laid out as <domain>/<class>/<image>, a table or split lists, Parquet files, "
    "or a .zip or .tar.gz of these"
)


@dataclass
class Reading:
    """One pass over the paths of a data set. `labelled` is as in `DataSource`."""

    cache: Cache
    options: ReadingOptions
    labelled: bool = True
    problems: list[Problem] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)  # They keep unpacked files in the cache.
    archives: dict[Path, Path] = field(default_factory=dict)  # The archive of each such folder.
    class_table: Path | None = None  # A table of the masks' classes that lay among the files.
    drawings: dict[str, Drawing] = field(default_factory=dict)  # Each image's annotation.

    def entries(self, path: Path) -> list[Entry]:
        """List the images of a file, a folder or an archive."""
        path, name, claimed = self._unpacked(path), path.name.lower(), readers.claimed_suffixes()
        if not path.is_dir():
            listing = Listing(
                claimed=[path] * name.endswith(claimed),
                tables=[path] * name.endswith(TABLE_SUFFIXES),
            )
            return self._read(self._source(path, listing))
        options = self.options
        scans = (options.states_scans or None) if options.reads_scans else False
        listing = walk(path, claimed, options.rules.knows_later_formats, scans)
        if options.task == SEGMENTATION and any(
            image.name.lower().endswith(SCAN_SUFFIXES) for image in listing.images
        ):
            raise ScopeError(NO_VOLUME_MASKS)
        self.problems += listing.problems
        if listing.archives:
            return [entry for archive in listing.archives for entry in self.entries(archive)]
        source = self._source(path, listing)
        if not source.has_images_to_segment:
            self._leave_masks_out(listing)
            self.problems += [p for reader in readers.READERS for p in reader.passed_over(source)]
        return self._read(source)

    def hub_entries(self, name: str, folder: Path, shards: Sequence[Path]) -> list[Entry]:
        """List the images in the chosen files of the hub data set `name`."""
        return self._read(replace(self._source(folder, Listing(claimed=list(shards))), name=name))

    def final_names(self, entries: list[Entry]) -> list[Entry]:
        """Name unpacked images as `data.zip/photo/...`, and not by their place in the cache."""
        if not self.archives:
            return entries
        return [replace(entry, name=self._shown(entry.name)) for entry in entries]

    def final_problems(self) -> list[Problem]:
        """Return each problem once, with files named as in `final_names`."""
        return [replace(p, message=self._shown(p.message)) for p in dict.fromkeys(self.problems)]

    def _source(self, path: Path, listing: Listing) -> DataSource:
        archive = self.archives.get(path)
        return DataSource(path, listing, self.options, self.labelled, self.problems, archive)

    def _read(self, source: DataSource) -> list[Entry]:
        if chosen := readers.readers_for(source):
            entries = [entry for reader in chosen for entry in reader.read(source)]
            self.class_table = source.class_table
            self.drawings |= source.drawings
            return entries
        if self.labelled:
            raise ScopeError(f"{source.path} is not in a form that is read. Give {FORMATS}.")
        # Any other single file may be an image to classify. Decoding will tell.
        images = [] if is_junk(source.path.name) else [source.path]
        return source.by_dicom_patient(bare_entries(images))

    def _leave_masks_out(self, listing: Listing) -> None:
        paired = pair_masks(listing.images)
        if paired.masks and self.options.rules.leaves_masks_out:
            listing.images = paired.images
            message = (
                f"{len(paired.masks)} files are masks by their names, and are left out: "
                f"{some(map(str, paired.masks), 3)}."
            )
            message += " To learn them, give task=segmentation." * self.labelled
            self.problems.append(Problem("warning", "masks", message))

    def _shown(self, text: str) -> str:
        for folder, archive in self.archives.items():
            text = text.replace(str(folder), str(archive))
        return text

    def _unpacked(self, path: Path) -> Path:
        if path.is_dir() or not path.name.lower().endswith(ARCHIVE_SUFFIXES):
            return path
        if self.archives.keys() & set(path.parents):
            raise ScopeError(f"{self._shown(str(path))} is an archive in an archive. Unpack it.")
        hold, folder = open_archive(path, self.cache)
        self.holds.append(hold)
        self.archives[folder] = path
        return folder
