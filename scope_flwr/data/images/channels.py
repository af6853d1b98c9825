"""Which of an image's channels the model sees, and how they become red, green and blue."""

import colorsys

import numpy as np

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.images.raw import BYTE, Raw, Unreadable, kind_of

ALL = "all"
MOST_CHANNELS = 64


def chosen(channels: str, count: int) -> list[int]:
    """Return the indices that the setting `channels` takes from a file's `count` channels."""
    if channels in (AUTO, ALL) or (count == 1 and channels == "1+2+3"):  # grey among colour
        if count > MOST_CHANNELS:
            raise Unreadable(f"it has {count} channels. Choose some, as in channels=1+2+3")
        return list(range(count))
    places = [int(number) - 1 for number in channels.split("+")]
    if max(places) >= count:
        raise Unreadable(f"channels={channels} names a channel beyond the {count} that it has")
    return places


def raw_of(
    values: np.ndarray, channels: str, *, has_alpha: bool = False, inverted: bool = False
) -> Raw:
    """Wrap the chosen channels of an image.

    Args:
        values: [height, width] or [height, width, channels].
        channels: the setting. Once it is stated, no channel is taken for transparency.
        has_alpha: whether the last channel is transparency.
        inverted: whether the lowest value is white.
    """
    values, alpha = np.atleast_3d(values), None
    if values.dtype == bool:
        values = values * np.uint8(255)
    if has_alpha and channels == AUTO:
        values, alpha = values[..., :-1], _opacity(values[..., -1])
        alpha = None if hides_everything(values, alpha) else alpha
    else:
        values = values[..., chosen(channels, values.shape[2])]
    values, is_plain = values[..., 0] if values.shape[2] == 1 else values, values.dtype == np.uint8
    file_range = BYTE if is_plain else None
    return Raw(values, kind_of(values), inverted, file_range, is_plain=is_plain, alpha=alpha)


def looks_like_alpha(values: np.ndarray) -> bool:
    """Say whether the last channel of [height, width, channels] is transparency, and not data.

    Programs that are handed four channels call the fourth alpha without being asked. Real
    transparency is even, or mostly solid where it is not clear, or lies over one flat colour.
    """
    step = max(1, min(values.shape[:2]) // 256)
    colour, alpha = values[::step, ::step, :-1], _opacity(values[::step, ::step, -1])
    if _is_flat(colour) or _is_flat(alpha):
        return _is_flat(colour) or bool(alpha.max() > 0.25)
    is_clear = alpha == 0
    if is_clear.mean() > 0.5 and _is_flat(colour[is_clear][None]):
        return True  # it hides nothing, as around thin strokes
    return bool(is_clear.mean() < 0.9 and (alpha[~is_clear] > 0.98).mean() > 0.25)


def hides_everything(colour: np.ndarray, alpha: np.ndarray) -> bool:
    """Say whether a picture lies wholly under an alpha of 0, as some programs leave it."""
    return not alpha.any() and not _is_flat(colour)


def mixed(shares: np.ndarray) -> np.ndarray:
    """Turn channels from 0 to 1 into RGB, and leave grey as it is.

    Two become red and green. More than three each get a hue, evenly spaced from red, and are added
    with weights that let no sum pass 1.
    """
    if shares.ndim == 2 or (count := shares.shape[2]) == 3:
        return shares
    if count == 2:
        return np.dstack([shares, np.zeros_like(shares[..., 0])])
    hues = np.array([colorsys.hsv_to_rgb(n / count, 1, 1) for n in range(count)], np.float32)
    return shares @ (hues / hues.sum(axis=0).max())


def _opacity(alpha: np.ndarray) -> np.ndarray:
    """Scale alpha to 0..1. An array's type need not say what is solid, so its maximum helps."""
    highest = 255 if alpha.dtype == np.uint8 else np.nanmax(alpha)
    usual = (1, 255, 1023, 4095, 16383) if alpha.dtype != np.uint16 else (255, 1023, 4095, 16383)
    solid = highest if highest in usual else 1 if highest < 1 else 65535
    return np.nan_to_num(alpha.astype(np.float32) / np.float32(solid)).clip(0, 1)


def _is_flat(values: np.ndarray) -> bool:
    return bool((values == values[:1, :1]).all())
