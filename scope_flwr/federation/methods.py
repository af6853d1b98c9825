"""Build a method's strategy and client, from the package or from a user's files."""

import difflib
import logging
from typing import TYPE_CHECKING, Any

from scope_flwr.config import Settings, extensions, method_of
from scope_flwr.config.components import load_component
from scope_flwr.config.protection import check_secure_sums, client_of
from scope_flwr.config.registry import is_ours
from scope_flwr.data.names import fold
from scope_flwr.errors import ScopeError
from scope_flwr.privacy import lineage

if TYPE_CHECKING:
    from scope_flwr.clients.base import SiteClient
    from scope_flwr.strategies.rounds import RoundStrategy

_LIBRARIES = ("scope_flwr.", "flwr.", "builtins", "abc")

log = logging.getLogger(__name__)


def strategy_class(settings: Settings) -> "type[RoundStrategy]":
    """Import the class of the method's server."""
    from scope_flwr.strategies.rounds import RoundStrategy

    strategy = method_of(settings).strategy
    return _subclass(
        settings, "strategy", strategy, RoundStrategy, "ScopeStrategy or FedAvgStrategy"
    )


def client_class(settings: Settings) -> "type[SiteClient]":
    """Import the class that answers for the sites. A user's gets the checks of `guarded`."""
    from scope_flwr.clients.base import SiteClient
    from scope_flwr.clients.guard import guarded

    client = client_of(settings)
    return guarded(_subclass(settings, "client", client, SiteClient, "ScopeClient or FedAvgClient"))


def check_method(settings: Settings) -> None:
    """Import a user's code now, so that a mistake in it is named before Flower starts."""
    for seam in extensions.SEAMS:
        seam.built(settings)
    if extensions.AUGMENTATIONS.is_outside(settings.augment):
        from scope_flwr.training.own_augment import OwnAugmentation

        OwnAugmentation.of(settings)
    if extensions.AGGREGATORS.is_outside(settings.aggregator):
        from scope_flwr.strategies.aggregators import aggregator_of

        aggregator_of(settings)
    if is_ours(method_of(settings).files[0]) or settings.dp_epsilon:  # Its classes are ours.
        return
    check_secure_sums(settings)
    strategy, client = strategy_class(settings), client_class(settings)
    for kind in (strategy, client):
        _warn_of_misspelt_hooks(kind)
    wanted = strategy.training.reply.parts().keys() - client.training.reply.parts().keys()
    offered = client.training.reply.parts().keys() - strategy.training.reply.parts().keys()
    if wanted or offered:
        raise ScopeError(
            f"{strategy.__name__} and {client.__name__} do not fit together: only one of them "
            f"knows {', '.join(sorted(wanted | offered))}. Build on the classes of the method that "
            "the file `extends`, such as ScopeClient for scope and FedAvgClient for fedavg."
        )


def check_start(settings: Settings, fingerprint: str) -> None:
    """Refuse an earlier model that does not fit, or that has seen the held-out domain."""
    if not settings.init_from:
        return
    from scope_flwr.strategies.earlier_model import read_earlier

    read_earlier(settings, fingerprint)
    domain = settings.test_domain
    trained_on = [name for run in lineage.before(settings) for name in run.get("domains", ())]
    if domain and fold(domain) in map(fold, trained_on):
        raise ScopeError(f"The run in init_from trained on {domain}, so that cannot be held out.")


def _warn_of_misspelt_hooks(kind: type) -> None:
    theirs = [base for base in kind.__mro__ if not base.__module__.startswith(_LIBRARIES)]
    defined = {name for base in theirs for name in vars(base)}
    hooks = {name for base in kind.__mro__ if base not in theirs for name in vars(base)}
    for name in sorted(name for name in defined - hooks if not name.startswith("_")):
        for hook in difflib.get_close_matches(name, hooks - defined, n=1, cutoff=0.88):
            log.warning("Warning: %s.%s is no hook. Did you mean %s?", kind.__name__, name, hook)


def _subclass(settings: Settings, role: str, component: Any, base: type, usual: str) -> Any:
    loaded = load_component(method_of(settings), component)
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise ScopeError(f"The {role} {component.name} must be a subclass of {usual}.")
    return loaded
