"""A table or a split list that the user has named, whose rows name image files."""

from pathlib import Path

from scope_flwr.data.catalog import Entry
from scope_flwr.data.readers.base import DataSource, Reader
from scope_flwr.data.tables.folder_tables import FolderTables, table_files


class TableFile(Reader):
    """Reads one CSV file, workbook, JSON file or list, or a Parquet file without images."""

    name = "tables"
    is_fallback = True

    def recognises(self, source: DataSource) -> bool:
        return not source.path.is_dir() and bool(table_files(source.listing))

    def read(self, source: DataSource) -> list[Entry]:
        table = FolderTables.of_one(source.path, source.options, source.labelled)
        root = Path(source.options.data_dir or source.folder)
        return source.complete(table.read(source.problems), root)
