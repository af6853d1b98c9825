"""Open Parquet and Arrow files, and read all but their images as a table."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.names import some
from scope_flwr.data.options import DEFAULT_OPTIONS, ReadingOptions
from scope_flwr.data.tables.roles import candidates
from scope_flwr.data.tables.table import TextTable, cell_text
from scope_flwr.errors import ScopeError


@dataclass(frozen=True)
class ImageColumn:
    """The column that holds a file's images, and each row's original file name or ""."""

    column: str
    file_names: list[str]  # by row: what each was called before it was packed, or ""


def holds_images(path: Path) -> bool:
    """Say whether a file has a column of images. A damaged one counts, so that it gets reported."""
    try:
        with open_file(path) as file:
            return bool(_image_fields(_schema(file)))
    except ScopeError:
        return True


def read_table(path: Path, options: ReadingOptions) -> tuple[TextTable, ImageColumn | None]:
    """Read all but the images, as text. A file without images is a manifest, and gives None."""
    import pyarrow as pa

    with open_file(path) as file:
        schema = _schema(file)
        fields = _image_fields(schema)
        header = [field.name for field in schema if field not in fields and _is_text(field.type)]
        image = _chosen(fields, path, options) if fields else None
        has_names = (
            image and pa.types.is_struct(image.type) and image.type.get_field_index("path") >= 0
        )
        if isinstance(file, pa.Table):
            content, count = file, len(file)
            names = (
                file[image.name].flatten()[image.type.get_field_index("path")]
                if image and has_names
                else None
            )
        else:
            content, count = file.read(header), file.metadata.num_rows
            names = (
                file.read([f"{image.name}.path"]).flatten().column(0)
                if image and has_names
                else None
            )
        columns = [_texts(content[name].to_pylist(), name, schema, path) for name in header]
        rows = [[column[row] for column in columns] for row in range(count)]
        table = TextTable(path, header, rows, range(count))
        if image is None:
            return table, None
        file_names = [""] * count if names is None else list(map(cell_text, names.to_pylist()))
    for index in candidates("path", header, DEFAULT_OPTIONS)[:1]:
        file_names = table.column(index)
    return table, ImageColumn(image.name, file_names)


@contextmanager
def open_file(path: str | Path) -> Iterator[Any]:
    """Open a file as a pyarrow ParquetFile, or as a pyarrow Table that is mapped into memory."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    is_arrow = str(path).lower().endswith(".arrow")
    try:
        if is_arrow:
            with pa.memory_map(str(path)) as source:
                is_file = source.read_at(6, 0) == b"ARROW1"
                source.seek(0)
                yield (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source).read_all()
            return
        # Without a buffer size, a whole column chunk is read at once.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        kind = "Arrow" if is_arrow else "Parquet"
        raise ScopeError(f"{path} is not a whole {kind} file: {error}") from error


def _schema(file: Any) -> Any:
    return getattr(file, "schema_arrow", None) or file.schema


def _image_fields(schema: Any) -> list[Any]:
    import pyarrow as pa

    return [
        field
        for field in schema
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]


def _is_text(kind: Any) -> bool:
    """Say whether to read a column. Embeddings and boxes are no labels, and are slow to convert."""
    import pyarrow as pa

    inner = kind.value_type if pa.types.is_list(kind) else None
    if inner is None:
        return not pa.types.is_nested(kind)
    return not (pa.types.is_nested(inner) or pa.types.is_floating(inner))


def _chosen(fields: list[Any], path: Path, options: ReadingOptions) -> Any:
    names = [field.name for field in fields]
    fitting = candidates("path", names, options)
    if not fitting and options.path_column != AUTO:
        raise ScopeError(
            f"{path} has no column '{options.path_column}' of images, only: {some(names)}."
        )
    return fields[fitting[0] if fitting else 0]


def _texts(values: list[Any], column: str, schema: Any, path: Path) -> list[str]:
    """Return a column's cells as text, with class numbers replaced by the schema's names."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        names = list(feature["names"])
    except (TypeError, LookupError, ValueError, AttributeError):
        names = []

    def named(value: Any, row: int) -> Any:
        if isinstance(value, list):
            return [named(one, row) for one in value]
        if not isinstance(value, int):
            return value
        if value >= len(names):
            raise ScopeError(
                f"{path}, row {row}: {column} is {value}, but only {len(names)} are named."
            )
        return names[value] if value >= 0 else None

    return [cell_text(named(value, row) if names else value) for row, value in enumerate(values)]
