"""What a site's node config allows. It is checked at every request, before any data is read."""

from scope_flwr import wire
from scope_flwr.config import VIT, Settings
from scope_flwr.config.groups import SHARED
from scope_flwr.config.groups.run import CLASSIFICATION, FROM_TIMM
from scope_flwr.config.protection import FEWEST_IMAGES, FEWEST_SITES, why_each_upload
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.errors import SharedError
from scope_flwr.federation.methods import client_class
from scope_flwr.privacy import disclosure
from scope_flwr.wire import Step


def check_model(config: NodeConfig, settings: Settings, model: str) -> None:
    """Refuse a method or a backbone that the site does not allow. `model` is as the run sent it."""
    backbone = settings.backbone or (
        model.removeprefix("hf-hub:") if settings.network in (VIT, *FROM_TIMM) else settings.network
    )
    if config.allow_methods is not None and settings.method not in config.allow_methods:
        _refuse(f"allows only the methods {_listed(config.allow_methods)}, not {settings.method}")
    if config.allow_models is not None and backbone not in config.allow_models:
        _refuse(f"allows only the models {_listed(config.allow_models)}, not {backbone}")
    if config.min_class_images > 1 and settings.task != CLASSIFICATION:
        _refuse(f"has min_class_images, and with task={settings.task} an image has no one class")


def check_evaluation(config: NodeConfig, settings: Settings) -> None:
    """Refuse `deploy evaluate` unless the site takes part in it with these settings."""
    if not config.evaluates:
        _refuse("takes no part in an evaluation without allow_evaluation = true")
    _check_pattern(config, settings)


def check_training(config: NodeConfig, settings: Settings) -> None:
    """Refuse a run that would give the site less protection than its policy asks for."""
    _check_clear(config, settings)
    if config.privacy_budget is not None and not settings.dp_epsilon:
        _refuse("has a privacy_budget, and so requires dp_epsilon")
    if config.privacy_budget is not None and (settings.max_per_class or settings.max_train_images):
        _refuse(
            "has a privacy_budget, and with max_per_class or max_train_images one image could "
            "displace another"
        )
    _check_pattern(config, settings)
    if config.min_class_images > 1 and settings.protocol == "unlabelled":
        _refuse("has min_class_images, and with protocol=unlabelled it would not count classes")
    if config.min_class_images > 1 and client_class(settings).uploads_by_image:
        _refuse(f"has min_class_images, and method={settings.method} uploads a row for each image")


def check_new_private_run(config: NodeConfig, settings: Settings) -> None:
    """Refuse the settings that would make a site's stated ε untrue, or change what it is for."""
    if settings.dp_epsilon and settings.group_pattern and not config.group_pattern:
        raise SharedError(
            "With dp_epsilon a site's groups are its own, so it takes no group_pattern from a "
            "run. Give that in its node config."
        )
    for key in ("label_checks", "pixel_rule"):
        if settings.dp_epsilon and getattr(settings, key) != SHARED[key].default:
            raise SharedError(
                f"With dp_epsilon a site's groups are its own, and {key} can change them. Leave "
                "that setting out."
            )
    if settings.dp_epsilon and (settings.max_per_class or settings.max_train_images):
        raise SharedError(
            "With dp_epsilon it takes neither max_per_class nor max_train_images: under a cap, "
            "one image can displace others, which ε does not count."
        )


def check_step(settings: Settings, step: Step) -> None:
    """Refuse an exchange that a run with these settings does not have."""
    belongs = {
        wire.HELLO: True,
        wire.NOTICE: True,
        wire.CENSUS: settings.secure_aggregation and not settings.dp_epsilon,
        wire.COUNT: settings.solves_head or settings.centres,
        wire.HEAD: settings.solves_head,
        wire.PRIVATE_HEAD: settings.solves_head,
        wire.ASSESS: settings.assesses,
        wire.SCORE: True,
        wire.FINISH: True,
    }
    if not belongs.get(step.kind, settings.comm > 0):
        raise SharedError("A run with these settings has no such exchange.")


def in_words(config: NodeConfig) -> list[str]:
    """Return the policy as lines for the site's operator to read as the node starts."""
    budget = f"ε = {config.privacy_budget or 0:g} at δ = {config.privacy_delta:g}, over all runs"
    methods = "any installed" if config.allow_methods is None else _listed(config.allow_methods)
    scores = "allowed, and its own counts leave" if config.shares_scores else "only as a secure sum"
    floor = 1 if config.report_small_classes else FEWEST_IMAGES
    return [
        f"methods: {methods}",
        f"models: {'any' if config.allow_models is None else _listed(config.allow_models)}",
        f"secure aggregation: {'' if config.require_secure_aggregation else 'not '}required",
        f"differential privacy: {budget if config.privacy_budget else 'not required'}",
        f"evaluation: {scores if config.evaluates else 'not allowed'}",
        f"fewest images of a class to train on it: {config.min_class_images}",
        f"fewest images behind a class's statistic: {max(floor, config.min_class_images)}",
    ]


def _check_clear(config: NodeConfig, settings: Settings) -> None:
    """Name every line that the run needs at once, so that one edit of node.toml is enough."""
    lines, reasons = [], []
    if config.require_secure_aggregation and not settings.secure_aggregation:
        lines.append("require_secure_aggregation = false")
        reasons.append(f"requires secure aggregation, and {_why_in_clear(settings)}")
    if not config.report_small_classes and client_class(settings).uploads_by_image:
        lines.append("report_small_classes = true")
        reasons.append(
            f"reports on no fewer than {FEWEST_IMAGES} images of a class, and "
            f"method={settings.method} uploads a row for each image"
        )
    if lines:
        noise = ", with the noise of differential privacy" * bool(settings.dp_epsilon)
        _refuse(
            f"{'. It also '.join(reasons)}. The coordinator would read, of this site alone{noise}: "
            f"{disclosure.listed(disclosure.uploads_of(settings))}. To allow that, add "
            f"{' and '.join(f'the line `{line}`' for line in lines)} to its node.toml, and start "
            "its node again"
        )


def _why_in_clear(settings: Settings) -> str:
    if reason := why_each_upload(settings):
        return reason
    if len(settings.site_names) < FEWEST_SITES:
        return f"a secure sum needs {FEWEST_SITES} sites"
    return "this run has secure_aggregation=false"


def _check_pattern(config: NodeConfig, settings: Settings) -> None:
    guarded = (
        config.require_secure_aggregation or config.privacy_budget or config.min_class_images > 1
    )
    if guarded and settings.group_pattern and not config.group_pattern:
        _refuse(
            "takes no group_pattern from a run, which could probe its file names with it. Give "
            "group_pattern in its node.toml instead"
        )


def _listed(names: list[str]) -> str:
    return ", ".join(names) or "(none)"


def _refuse(reason: str) -> None:
    raise SharedError(f"Its policy {reason}.")
