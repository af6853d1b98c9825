"""One reader for each format of data set, and the choice among them.

To add a format, write a subclass of `Reader` in a file of its own here, and list it in `READERS`.
"""

from scope_flwr.data.readers.base import DataSource, Reader
from scope_flwr.data.readers.coco import CocoFiles
from scope_flwr.data.readers.cvat import CvatFiles
from scope_flwr.data.readers.image_folders import ImageFolders
from scope_flwr.data.readers.labelmap import LabelmapFolders
from scope_flwr.data.readers.mask_folders import MaskFolders
from scope_flwr.data.readers.nnunet import NnUnetFolders
from scope_flwr.data.readers.npz import NpzFiles
from scope_flwr.data.readers.packed import PackedReader
from scope_flwr.data.readers.parquet import ParquetFiles
from scope_flwr.data.readers.run_lengths import RunLengthTables
from scope_flwr.data.readers.table_file import TableFile
from scope_flwr.data.readers.webdataset import WebDataset
from scope_flwr.data.readers.yolo import YoloFiles
from scope_flwr.errors import ScopeError

# The order means nothing.
READERS: list[Reader] = [
    CocoFiles(),
    CvatFiles(),
    ImageFolders(),
    LabelmapFolders(),
    MaskFolders(),
    NnUnetFolders(),
    NpzFiles(),
    ParquetFiles(),
    RunLengthTables(),
    TableFile(),
    WebDataset(),
    YoloFiles(),
]


def claimed_suffixes() -> tuple[str, ...]:
    """Return the endings of the files that belong to some reader's format."""
    return tuple(suffix for reader in READERS for suffix in reader.suffixes)


def readers_for(source: DataSource) -> list[Reader]:
    """Return the reader that recognises `source`, in a list that is empty if none does.

    Only a stored run of an earlier release can get two, because Parquet and .npz files in one
    folder were then read together.

    Raises:
        ScopeError: if two readers both fit.
    """
    fitting = [reader for reader in READERS if reader.recognises(source)]
    fallbacks = [reader for reader in fitting if reader.is_fallback]
    specific = [reader for reader in fitting if not reader.is_fallback]
    if (known := source.options.rules.readers) is not None:
        specific = [reader for reader in specific if reader.name in known]
        packed: list[Reader] = [reader for reader in specific if isinstance(reader, PackedReader)]
        return packed or specific or fallbacks
    if len(chosen := specific or fallbacks) > 1:
        choices = [reader.choice for reader in chosen]
        advice = "the path of the file or folder that you mean, or move the others away"
        raise ScopeError(
            f"{source.archive or source.path} holds both "
            f"{' and '.join(reader.name for reader in chosen)}, and either could be the data. "
            f"Give {' or '.join(choices) if all(choices) else advice}."
        )
    return chosen
