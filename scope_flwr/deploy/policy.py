"""What a site's node config allows. It is checked at every request, before any data is read."""

from scope_flwr import wire
from scope_flwr.config import VIT, Settings
from scope_flwr.config.groups.run import CLASSIFICATION, FROM_TIMM
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.errors import SharedError
from scope_flwr.federation.methods import client_class
from scope_flwr.wire import Step


def check_model(config: NodeConfig, settings: Settings, model: str) -> None:
    """`model` is the backbone as the run names it."""
    backbone = (
        model.removeprefix("hf-hub:") if settings.network in (VIT, *FROM_TIMM) else settings.network
    )
    if config.allow_methods is not None and settings.method not in config.allow_methods:
        _refuse(f"allows only the methods {_listed(config.allow_methods)}, not {settings.method}")
    if config.allow_models is not None and backbone not in config.allow_models:
        _refuse(f"allows only the models {_listed(config.allow_models)}, not {backbone}")
    if config.min_class_images > 1 and settings.task != CLASSIFICATION:
        _refuse(f"has min_class_images, and with task={settings.task} an image has no one class")


def check_evaluation(config: NodeConfig, settings: Settings) -> None:
    """Its counts go in the clear, so a site that asks for more protection must say yes itself."""
    if not config.evaluates:
        _refuse("gives no counts of its own scores without allow_evaluation = true")
    _check_pattern(config, settings)


def check_training(config: NodeConfig, settings: Settings) -> None:
    if config.require_secure_aggregation and not settings.secure_aggregation:
        _refuse("requires secure_aggregation=true")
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


def check_step(settings: Settings, step: Step) -> None:
    """A site that allows a method has allowed only the exchanges which that has."""
    belongs = {
        wire.HELLO: True,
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
    """For the site's operator, as the node starts."""
    budget = f"ε = {config.privacy_budget or 0:g} at δ = {config.privacy_delta:g}, over all runs"
    methods = "any installed" if config.allow_methods is None else _listed(config.allow_methods)
    return [
        f"methods: {methods}",
        f"models: {'any' if config.allow_models is None else _listed(config.allow_models)}",
        f"secure aggregation: {'' if config.require_secure_aggregation else 'not '}required",
        f"differential privacy: {budget if config.privacy_budget else 'not required'}",
        f"evaluation: {'' if config.evaluates else 'not '}allowed",
        f"fewest images of a class: {config.min_class_images}",
    ]


def _check_pattern(config: NodeConfig, settings: Settings) -> None:
    guarded = (
        config.require_secure_aggregation or config.privacy_budget or config.min_class_images > 1
    )
    if guarded and settings.group_pattern and not config.group_pattern:
        _refuse("takes no group_pattern from a run, which could probe its file names with it")


def _listed(names: list[str]) -> str:
    return ", ".join(names) or "(none)"


def _refuse(reason: str) -> None:
    raise SharedError(f"Its policy {reason}.")
