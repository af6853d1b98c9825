"""WebDataset: `key.jpg` beside `key.cls`, in an archive such as `train-000000.tar`."""

from pathlib import Path

from scope_flwr.data.catalog import Entry, note
from scope_flwr.data.names import domain_of_table, split_in
from scope_flwr.data.readers.base import DataSource, Reader
from scope_flwr.data.text import peek


class WebDataset(Reader):
    """Takes each label from a `.cls` file, and the domain and split from the archive's name."""

    name = "images with .cls files"
    suffixes = (".cls",)

    def recognises(self, source: DataSource) -> bool:
        is_folder = source.path.is_dir()
        return is_folder and super().recognises(source) and not source.has_images_to_segment

    def read(self, source: DataSource) -> list[Entry]:
        labels = {_key(path): peek(path).strip() for path in source.files(self.suffixes)}
        archive = source.archive or source.path
        name = "".join(letter for letter in archive.stem if not letter.isdigit())
        domain, split = domain_of_table(archive, name), split_in(archive.stem)
        source.problems.append(note("Read each image's label from the .cls file beside it."))
        entries = [
            Entry(str(image), str(image), domain, labels.get(_key(image), ""), split)
            for image in source.listing.images
        ]
        return source.complete(entries)


def _key(path: Path) -> tuple[Path, str]:
    return path.parent, path.name.split(".")[0]
