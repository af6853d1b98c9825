"""The one check on decoded pixels: a domain whose images come out nearly blank is refused.

A dark or sparse image is no fault, so no single image decides. A domain is blank only if nearly all
of its images, at their own size, stay within the same few grey levels.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from scope_flwr.config import Settings
from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.catalog import Catalog, Problem, Sample, note, raise_errors
from scope_flwr.data.images.channels import looks_like_alpha
from scope_flwr.data.images.decode import in_rgb
from scope_flwr.data.images.intensity import Intensity, covering, rounded, written
from scope_flwr.data.images.raw import FLOAT, HOUNSFIELD, Range, Raw, Unreadable, span
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.scans.views import inspect_samples
from scope_flwr.data.survey import FIRST_ROWS, by_domain, spread
from scope_flwr.errors import ScopeError

KIND = "contrast"
_FEW_LEVELS = 20  # of 255. Twelve bits that are taken for sixteen give 16
_JUDGED = 48  # images of a domain whose first few leave a doubt
_ENOUGH = 4  # images, for a verdict on pictures that are shown as they are
_A_SITE = 16  # unlabelled images, which are then hardly all dark by chance
_OVERRULE = "If they are meant to look so, give check_contrast=false."
_FALSE_ALPHA = (
    "have a channel that their files call transparency, but that looks like a measurement and "
    "would wash them out. Give channels=all to see it, or channels=1+2+3 to leave it out. "
    + _OVERRULE
)
_BLANK_FILES = (
    f"are nearly constant, black or white: their files use no more than {_FEW_LEVELS} of the 256 "
    f"grey levels. Export them again from the originals. {_OVERRULE}"
)


@dataclass(frozen=True)
class _Appearance:
    """What the rule for brightness makes of one image."""

    darkest: np.ndarray  # grey levels, one for each of red, green and blue
    brightest: np.ndarray
    kind: str = ""  # this and the next two are for a high-bit image
    values: Range | None = None
    limits: Range | None = None  # the range through which it is shown
    fault: str = ""  # why the rule has no range for it
    is_guessed: bool = False  # neither the rule nor its header gave that range
    is_overexposed: bool = False
    has_false_alpha: bool = False
    channels: int = 3


def check_contrast(
    samples: Sequence[Sample], rule: Intensity, skipped: Collection[str] = ()
) -> list[Problem]:
    """Give an error, with its cause, for each domain that is not `skipped` and comes out blank."""
    domains = [
        in_domain for domain, in_domain in by_domain(samples).items() if domain not in skipped
    ]
    return list(
        dict.fromkeys(p for in_domain in domains for p in _check(in_domain, rule, is_site=True))
    )


def rule_for_call(settings: Settings, options: ReadingOptions) -> Intensity:
    """Return a model's rule, with any `window`, `channels` or `views` that the caller states."""
    window = settings.window if options.window == AUTO else options.window
    channels = settings.channels if options.channels == AUTO else options.channels
    rule = Intensity.from_settings(settings.replace(window=window, channels=channels))
    if rule.views and options.views:
        rule = replace(rule, views=options.views)
    elif options.states_scans and not rule.views:
        raise ScopeError("The model was trained on single images, so it cannot answer for scans.")
    return rule if options.channels == AUTO else replace(rule, version=Intensity().version)


def checked_rule(
    catalog: Catalog, settings: Settings, options: ReadingOptions, is_site: bool
) -> Intensity:
    """Return the rule for images that a trained model is given. Nothing is fitted to them.

    A call may well hold only dark images, such as a plate of negatives. So a few that are not a
    whole site's (`is_site`), or that are known to be of one class, get a warning and an answer.

    Raises:
        ScopeError: if the images come out blank.
    """
    rule = rule_for_call(settings, options)
    if not (settings.check_contrast and options.check_contrast):
        return rule
    for samples in by_domain(catalog.samples).values():
        classes = {sample.label for sample in samples} - {-1}
        is_varied = len(classes) > 1 or (not classes and len(samples) >= _A_SITE)
        problems = _check(samples, rule, is_site and is_varied, is_lenient=not is_varied)
        raise_errors(problems)
        catalog.add(problems)
    return rule


def _check(
    samples: Sequence[Sample], rule: Intensity, is_site: bool, is_lenient: bool = False
) -> list[Problem]:
    """Judge the samples of one domain.

    Only a whole site (`is_site`) is blamed for pictures that are blank in their own files. A
    lenient check only warns of what a few honest images could show.
    """
    if rule.is_earlier:
        return []
    look = functools.partial(_look, rule=rule, is_site=is_site)
    first = samples[:FIRST_ROWS] if samples[0].row >= 0 else spread(samples, FIRST_ROWS)
    looks = list(inspect_samples(first, rule, look))
    is_plain = all(seen.values is None for _, seen in looks)
    if len(samples) > len(first) and (not is_plain or _cause([seen for _, seen in looks], rule)):
        looks = list(inspect_samples(spread(samples, _JUDGED), rule, look))
    judged = [seen for _, seen in looks]
    if not (cause := _cause(judged, rule)):
        count = max((seen.channels for seen in judged), default=0)
        message = (
            f"Images of {count} channels are shown in three colours, with a hue for each channel. "
            "channels= chooses among them."
        )
        return [note(message)] if count > 3 else []
    if cause == _BLANK_FILES and not (is_site and len(judged) >= _ENOUGH):
        return []
    where = "" if samples[0].domain == "images" else f" of {samples[0].domain}"
    example = next((sample for sample, seen in looks if seen.fault), looks[0][0]).name
    message = f"The images{where}, such as {example}, {cause}"
    is_only_dark = (
        _is_blank(judged) and _level(judged) < _FEW_LEVELS and cause.startswith("come out")
    )
    may_be_honest = is_only_dark or cause == _FALSE_ALPHA
    return [Problem("warning" if is_lenient and may_be_honest else "error", KIND, message)]


def _cause(looks: Sequence[_Appearance], rule: Intensity) -> str:
    """Finish the sentence "The images …", or return "" if they are usable."""
    if not looks:
        return ""
    half = len(looks) / 2
    if sum(look.has_false_alpha for look in looks) > half:
        return _FALSE_ALPHA
    deep = [look for look in looks if look.values]
    if len(deep) < half:
        return _BLANK_FILES if _is_blank(looks) else ""
    low, high = covering(look.values for look in deep if look.values)
    is_narrow = deep[0].kind != FLOAT and 0 < high - low < 64  # rounding would leave it blank
    reach = written((low, high) if is_narrow else rounded(deep[0].kind, low, high))
    advice = (
        f"Their values lie within {reach}. Bring all files to one scale, or say which values "
        f"become black and white in all high-bit files, as in window={reach}."
    )
    if len(faults := [look.fault for look in looks if look.fault]) > len(looks) / 10:
        return f"cannot be shown. Of that one, {faults[0].partition('. ')[0]}. {advice}"
    if len({look.limits for look in deep if look.is_guessed}) > 1:
        return f"differ in their depth, and the model has no range for such values. {advice}"
    by_rule = rule.per_image or deep[0].limits in (*rule.ranges.values(), rule.stated)
    through = f"window={rule}" if by_rule else "the range that their files state"
    if sum(look.is_overexposed for look in looks) > half:
        return f"come out mostly white through {through}. {advice} {_OVERRULE}"
    if _is_blank(looks):
        level = _level(looks)
        shade = "black" if level < 64 else "white" if level > 192 else "constant"
        return f"come out nearly {shade} through {through}. {advice} {_OVERRULE}"
    return ""


def _is_blank(looks: Sequence[_Appearance]) -> bool:
    """Say whether nine in ten of the images stay within the same few levels, in every colour."""
    top = np.quantile([look.brightest for look in looks], 0.9, axis=0, method="higher")
    bottom = np.quantile([look.darkest for look in looks], 0.1, axis=0, method="lower")
    return bool((top - bottom).max() <= _FEW_LEVELS)


def _level(looks: Sequence[_Appearance]) -> float:
    return float(np.median([look.darkest for look in looks]))


def _look(image: Image.Image | Raw, rule: Intensity, is_site: bool) -> _Appearance:
    if not isinstance(image, Raw):
        if not is_site and not image.has_transparency_data:  # so it need not be decoded twice
            return _Appearance(np.zeros(3), np.full(3, 255))
        ends = np.array(in_rgb(image, rule).getextrema())
        values = np.asarray(image) if image.mode in ("RGBA", "LA") else None
        is_false = values is not None and values[..., -1].any() and not looks_like_alpha(values)
        return _Appearance(ends[:, 0], ends[:, 1], has_false_alpha=bool(is_false))
    channels = np.atleast_3d(image.values).shape[2]
    is_false = image.alpha is not None and not looks_like_alpha(
        np.dstack([image.values, image.alpha])
    )
    if image.is_plain or image.is_bytes:
        ends = np.array(in_rgb(image, rule).getextrema())
        return _Appearance(ends[:, 0], ends[:, 1], has_false_alpha=is_false, channels=channels)
    reach = image.reach()
    seen = _Appearance(np.zeros(3), np.zeros(3), image.kind, reach, has_false_alpha=is_false)
    try:
        limits = rule.range_for(image)
    except Unreadable as error:
        return replace(seen, fault=str(error))
    # The reach is shown in the image's place, so that padding and hot pixels count as no contrast.
    shown = np.array(reach, np.float32)
    if limits == image.file_range and image.shown is not None:
        ends = 255 * np.array([np.nanmin(image.shown), np.nanmax(image.shown)])
    else:
        ends = (
            255 * ((shown - limits[0]) / span(limits)).clip(0, 1) if limits else np.array([0, 255])
        )
    ends = 255 - ends[::-1] if image.inverted else ends
    # A window that someone chose may turn much white on purpose.
    is_chosen = rule.stated or image.kind == HOUNSFIELD
    above = image.share_above(limits[1]) if limits and limits != image.file_range else 0
    return replace(
        seen,
        darkest=np.full(3, ends[0]),
        brightest=np.full(3, ends[1]),
        limits=limits,
        is_guessed=not (rule.is_fixed or image.file_range) and span(reach) > 0,
        is_overexposed=above > (0.9 if is_chosen else 0.5),
        channels=channels,
    )
