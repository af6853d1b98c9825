"""Read a request's images into memory, and refuse them as soon as they pass a limit.

Starlette's own form parser is not used, because it writes large files to the disk.
"""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import pydicom
from fastapi import HTTPException, Request
from pi_heif import register_heif_opener
from PIL import Image
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect

from scope_flwr.data.images.decode import FORMATS
from scope_flwr.serving.limits import Limits

_LONGEST_NAME = 255


@dataclass
class UploadedFile:
    """One image file as it was sent, with the name that its caller gave it, if any."""

    name: str | None = None
    data: bytearray = field(default_factory=bytearray)


class Intake:
    """Admits requests while there is room for them. It is used from the event loop alone."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.requests = 0
        self._bytes = 0

    @asynccontextmanager
    async def uploads(
        self, request: Request, name: str | None
    ) -> AsyncIterator[list[UploadedFile]]:
        """Receive the request's images, which count as held until the block ends.

        Args:
            request: Its body is one image file, or a multipart form of several.
            name: What to call the image, if the body is one file.

        Raises:
            HTTPException: 4xx for a body that is empty, malformed, stalled or too large, and 503
                when the server is full.
        """
        self._check_size(int(request.headers.get("content-length", 0)))
        self._check_room(self.requests < self.limits.requests)
        body, received = _Body(request.headers.get("content-type", ""), name, self.limits), 0
        self.requests += 1
        try:
            async for chunk in self._chunks(request):
                received += len(chunk)
                self._bytes += len(chunk)
                self._check_size(received)
                self._check_room(self._bytes <= self.limits.held_bytes)
                body.write(chunk)
            yield body.finish()
        finally:
            self.requests -= 1
            self._bytes -= received

    async def _chunks(self, request: Request) -> AsyncIterator[bytes]:
        stream, patience = request.stream(), self.limits.stall_seconds
        try:
            while chunk := await asyncio.wait_for(anext(stream, b""), patience):
                yield chunk
        except TimeoutError:
            raise HTTPException(408, f"The upload sent nothing for {patience:g} seconds.") from None
        except ClientDisconnect:
            raise HTTPException(400, "The upload was broken off.") from None

    def _check_size(self, size: int) -> None:
        if size > self.limits.request_bytes:
            raise HTTPException(
                413,
                f"The request is larger than the limit of {self.limits.megabytes:g} MB. "
                "Send fewer images at once, or start the server with a higher --max-megabytes.",
            )

    @staticmethod
    def _check_room(has_room: bool) -> None:
        if not has_room:
            raise HTTPException(503, "The server is busy. Try again.", {"Retry-After": "1"})


class _Body:
    """Sorts the arriving bytes into uploads."""

    def __init__(self, content_type: str, name: str | None, limits: Limits) -> None:
        kind, options = parse_options_header(content_type)
        self._most_images, self._header = limits.images, b""
        self._is_whole = kind.lower() != b"multipart/form-data"
        self._uploads = [UploadedFile(name)] if self._is_whole else []
        self._parser: MultipartParser | None = None
        if kind.lower() == b"application/json":
            raise HTTPException(415, "Send the image file itself, or a multipart form, not JSON.")
        if self._is_whole:
            return
        if not 0 < len(boundary := options.get(b"boundary", b"")) <= _LONGEST_NAME:
            raise HTTPException(400, "The multipart Content-Type has no usable boundary.")
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": self._add_to_header,
                "on_header_value": self._add_to_header,
                "on_header_end": self._end_header,
                "on_part_data": self._add_data,
                "on_end": self._end,
            },
        )

    def write(self, chunk: bytes) -> None:
        if not self._parser:
            return self._add_data(chunk, 0, len(chunk))
        try:
            self._parser.write(chunk)
        except FormParserError:
            raise HTTPException(400, "The multipart form is malformed.") from None

    def finish(self) -> list[UploadedFile]:
        if not self._is_whole:
            raise HTTPException(400, "The multipart form ends before its closing boundary.")
        if not any(upload.data for upload in self._uploads):
            raise HTTPException(400, "The request holds no image.")
        return self._uploads

    def _begin_part(self) -> None:
        if len(self._uploads) == self._most_images:
            raise HTTPException(
                413, f"The request has more images than the limit of {self._most_images}."
            )
        self._uploads.append(UploadedFile())

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        header, self._header = self._header, b""
        if header.lower().startswith(b"content-disposition"):
            options = parse_options_header(header)[1]
            name = options.get(b"filename") or options.get(b"name", b"")
            self._uploads[-1].name = name.decode(errors="replace")[:_LONGEST_NAME] or None

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        self._uploads[-1].data += data[start:end]

    def _end(self) -> None:
        self._is_whole = True


def check_pixels(data: bytes, name: str, limits: Limits) -> None:
    """Refuse an image whose header states too many pixels, before any of them is decoded."""
    if _stated_pixels(data) > limits.megapixels * 1e6:
        raise HTTPException(
            413, f"{name} has more pixels than the limit of {limits.megapixels:g} million."
        )


def _stated_pixels(data: bytes) -> float:
    """Give 0 for a header that cannot be read here. The reader then has its own wider limit."""
    formats: tuple[str, ...] = FORMATS
    with suppress(Exception):  # The reader says what is wrong with a damaged file.
        if data[128:132] == b"DICM" or data[:2] in (b"\2\0", b"\10\0", b"\0\10"):
            header = pydicom.dcmread(io.BytesIO(data), stop_before_pixels=True, force=True)
            return int(header.Rows) * int(header.Columns)
        if data[4:8] == b"ftyp":
            register_heif_opener()
            formats = ("HEIF",)
        try:
            with Image.open(io.BytesIO(data), formats=formats) as image:
                return image.width * image.height
        except Image.DecompressionBombError:
            return float("inf")
    return 0
