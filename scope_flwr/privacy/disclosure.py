"""What leaves a site, in plain words: for a refusal, a site's audit, a report and a model card."""

from collections.abc import Iterable

from scope_flwr.config import Settings, library
from scope_flwr.config.groups.run import CLASSIFICATION

PUBLIC = "its name, its class names and its numbers of images"

# By the name of the section or field of a reply.
_WORDS = {
    "census": "its number of images of each class",
    "counts": "its number of images of each class",
    "features": "each class's mean feature",
    "directions": "each class's mean feature",
    "centred": "each class's mean feature",
    "prototypes": "each class's mean feature",
    "head": "sums of its images' features and of their products",
    "familiar": "sums of its images' features and of their products",
    "model": "the weights that it trained",
    "moments": "the mean and variance of its features",
    "private": "its private trunk",
    "mixed": "a mixed feature and the label of every training image",
    "mixture": "clusters of its features, of which one can be a single image",
    "losses": "its training losses",
    "scores": "its validation scores",
    "incoming": "its validation scores",
    "calibration": "its validation scores",
    "by_image": "its counts of right and wrong answers, and histograms of its probabilities",
}
_OF_METHODS = {"fedpall": ["prototypes", "mixed"], "dualadapt": ["mixture"]}
_ALIKE = ("by_group", "unadapted", "images")  # These come only with "by_image".


def described(parts: Iterable[str], others: bool = False) -> list[str]:
    """The words for a reply's sections and fields, each once.

    Args:
        parts: Their names.
        others: Whether to list an unknown part by its name. Otherwise it is left out.
    """
    known = (name for name in parts if name in _WORDS or (others and name not in _ALIKE))
    return list(dict.fromkeys(_WORDS.get(name, f"its method's '{name}'") for name in known))


def uploads_of(settings: Settings) -> list[str]:
    """What a site computes from its images and sends, in a run with these settings."""
    is_ours = settings.traits.name in library.names("methods")
    trains, is_private = settings.comm > 0, bool(settings.dp_epsilon)
    is_labelled = settings.protocol != "unlabelled"
    sent = {
        "counts": settings.solves_head or settings.centres,
        "features": settings.task == CLASSIFICATION and (settings.solves_head or settings.centres),
        "head": settings.solves_head or (settings.assesses and settings.flag_unfamiliar),
        "model": trains and settings.traits.name not in ("local", "fedpall"),
        "moments": trains and settings.shares_moments and "elma_temp" in settings.traits.reads,
        "private": trains and settings.ttablend_target == "both",
        **dict.fromkeys(_OF_METHODS.get(settings.traits.name, ()), trains),
        "losses": trains and not is_private,
        "scores": is_labelled and not is_private,
    }
    words = described(name for name, is_sent in sent.items() if is_sent)
    return words + ([] if is_ours else [f"whatever the method {settings.traits.name} adds"])


def listed(words: list[str]) -> str:
    """Join phrases into a list. Several hold an "and" themselves, so semicolons part them."""
    return "; ".join([*words[:-1], f"and {words[-1]}"]) if len(words) > 1 else "".join(words)
