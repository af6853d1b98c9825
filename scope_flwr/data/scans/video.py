"""Video files, through PyAV. A long one is not decoded whole: each wanted frame is sought."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import Image

from scope_flwr.data.images.raw import Unreadable
from scope_flwr.data.scans.choice import MAX_FRAMES, View, check_size, of_frames

_SHORT = 1000  # frames, which are quick to decode in order
_STILLS = (b"heic", b"heix", b"heim", b"heis", b"mif1", b"msf1", b"avif")
_QUICKTIME = (b"moov", b"mdat", b"wide", b"free")
_SIGNATURES = {b"\x1aE\xdf\xa3": "matroska", b"\0\0\1\xba": "mpeg", b"\0\0\1\xb3": "mpegvideo"}
_SIGNATURES |= {b"0&\xb2u": "asf", b"OggS": "ogg"}


def container_of(start: bytes) -> str:
    """Name a video's container by the file's first bytes, or return "" if it is no video.

    FFmpeg is never left to guess, because some of its formats are lists of other files or of URLs.
    """
    if (start[4:8] == b"ftyp" and start[8:12] not in _STILLS) or start[4:8] in _QUICKTIME:
        return "mov"
    return "avi" if start[:4] + start[8:12] == b"RIFFAVI " else _SIGNATURES.get(start[:4], "")


def video_views(file: IO[bytes], container: str, count: int) -> Iterator[View]:
    """Yield `count` upright frames at even steps."""
    import av

    def opened() -> Any:
        file.seek(0)
        return av.open(file, format=container, metadata_errors="ignore")

    def read(places: list[int]) -> Iterator[Image.Image]:
        with opened() as video:
            if len(times) <= _SHORT or None in times or container not in ("mov", "matroska"):
                yield from map(_upright, _in_order(video, places))
            else:
                in_time = sorted(times)
                yield from (_upright(_sought(video, in_time[place])) for place in places)

    try:
        with opened() as video:
            times = _frame_times(video)
        yield from of_frames(len(times), count, read)
    except av.FFmpegError as error:
        raise Unreadable(f"it is a damaged video ({type(error).__name__})") from None


def _frame_times(video: Any) -> list[Any]:
    """Return each frame's time, or None where the file gives none. Nothing is decoded."""
    if not video.streams.video or not (stream := video.streams.video[0]).codec_context:
        raise Unreadable("it has no video that can be decoded")
    check_size(stream.frames or 1, stream.width * stream.height)
    times, packets = [], 0
    for packet in video.demux(stream):
        packets += bool(packet.size)
        if packet.size and not packet.is_discard:
            times.append(packet.pts)
        if packets > MAX_FRAMES:
            check_size(packets)
    # An AVI file also counts the frames that it has dropped.
    if packets < (0.5 if video.format.name == "avi" else 0.98) * stream.frames:
        raise Unreadable("it is a video that is cut short")
    return times


def _in_order(video: Any, places: list[int]) -> Iterator[Any]:
    waiting, number, frame = list(places), -1, None
    for number, frame in enumerate(video.decode(video=0)):
        if number == waiting[0]:
            yield frame
            del waiting[0]
            if not waiting:
                return
    # A decoder may give a few frames fewer than there are packets, as before the first key frame.
    if frame is None or number + 1 < 0.8 * waiting[-1]:
        raise Unreadable("it is a video of which many frames are damaged")
    yield from [frame] * len(waiting)


def _sought(video: Any, time: int) -> Any:
    video.seek(time, stream=video.streams.video[0])
    for frame in video.decode(video=0):
        if frame.pts is not None and frame.pts >= time:
            return frame
    raise Unreadable("it is a video that is cut short")


def _upright(frame: Any) -> Image.Image:
    turns = round(frame.rotation / 90)  # anticlockwise, as a phone records it
    return Image.fromarray(np.rot90(frame.to_ndarray(format="rgb24"), turns))
