"""Checks around a user's own client, so that nothing it asks for is passed over in silence.

A run trains, uploads and stores a fixed set of arrays. And all the runs of a process share one
backbone, so what one client does to it would reach the others.
"""

import functools
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from scope_flwr import wire
from scope_flwr.config import VIT, Settings
from scope_flwr.errors import SharedError
from scope_flwr.privacy.summands import IN_CLEAR
from scope_flwr.training.centring import SiteCentring
from scope_flwr.training.learner import Learner, forget_learner, shared_learner
from scope_flwr.training.step import Batch, BatchLosses
from scope_flwr.wire import Step

if TYPE_CHECKING:
    from scope_flwr.clients.fedavg import FedAvgClient as _Client
else:
    _Client = object  # the user's class takes this place

_OWN_PARAMETERS = (
    "Keep a parameter of your own on the client, train it with your own optimiser, and put its "
    "values into self.memory."
)


@functools.lru_cache(maxsize=1)
def guarded(client: type) -> Any:
    """Return a subclass of a user's client that has the checks. One of ours is left as it is."""
    if client.__module__.startswith("scope_flwr."):
        return client
    return type(client.__name__, (_Guarded, client), {"__module__": client.__module__})


class ParameterGuard:
    """Remembers a learner's parameters as they are now, and refuses any departure from that."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._is_frozen = learner, learner.settings.network == VIT
        self._names = set(self._all())
        self._backbone = self._backbone_marks()
        trained = set(learner.network.parameters())
        self._frozen = {name: one for name, one in self._all().items() if one not in trained}
        self._outsiders: dict[Tensor, tuple[str, Tensor]] = {}  # each one's name and first value

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Check after the block. If anything fails, the next client gets a fresh backbone."""
        try:
            yield
            self._check_frozen()
            self._check_unchanged()
            self._check_outsiders()
        except BaseException:
            for parameter in self._frozen.values():
                parameter.requires_grad_(False)
            forget_learner()
            raise

    def note(self, losses: Iterable[Any], client: object) -> None:
        """Look at one step's losses, for a hook may undo what it did before the exchange ends."""
        self._check_frozen()
        trained = set(self._learner.network.parameters())
        for leaf in _leaves(losses) - trained - self._outsiders.keys():
            name = _attribute_with(leaf, client)
            # Any other leaf only serves to take a gradient, as IRM's scale does.
            if name or isinstance(leaf, nn.Parameter):
                name = name or f"a parameter of shape {tuple(leaf.shape)}"
                self._outsiders[leaf] = (name, leaf.detach().clone())

    def _all(self) -> dict[str, Tensor]:
        """The network's own `named_parameters` leaves the backbone's out."""
        network = self._learner.network
        parameters: dict[str, Tensor] = dict(nn.Module.named_parameters(network))
        return parameters | (network.frozen.tensors() if self._is_frozen else {})

    def _backbone_marks(self) -> dict[str, tuple[int, int, int]]:
        """The checksum shows a change that was made through `.data`, which the version misses."""
        parameters = self._learner.backbone.module.named_parameters() if self._is_frozen else ()
        return {name: (id(one), one._version, _checksum(one)) for name, one in parameters}

    def _check_frozen(self) -> None:
        if unfrozen := [name for name, one in self._frozen.items() if one.requires_grad]:
            raise SharedError(
                f"The method's client unfreezes {_listed(unfrozen)}. A run trains, uploads and "
                "stores only the adapters and the head, so leave the backbone frozen. "
                "adapter_blocks=all adapts every block, and network=resnet trains every weight."
            )

    def _check_unchanged(self) -> None:
        if added := self._all().keys() - self._names:
            raise SharedError(
                f"The method's client adds {_listed(added)} to the network, which would be neither "
                f"uploaded nor stored. {_OWN_PARAMETERS}"
            )
        if changed := dict(self._backbone_marks().items() ^ self._backbone.items()):
            raise SharedError(
                f"The method's client changes the backbone's {_listed(changed)}, which would be "
                "neither uploaded nor stored. For other weights, give model=."
            )

    def _check_outsiders(self) -> None:
        idle = [name for one, (name, first) in self._outsiders.items() if torch.equal(one, first)]
        if idle:
            raise SharedError(
                f"The method's loss depends on {_listed(idle)}, which nothing trains. "
                f"{_OWN_PARAMETERS} If it is meant to stay fixed, call requires_grad_(False) on it."
            )


class _Guarded(_Client):
    """Stands before the user's class, so that it surrounds all that the class does."""

    def __init__(self, settings: Settings, site: Any, backbone: Any) -> None:
        learner = shared_learner(settings, len(site.classes), backbone)
        self._parameter_guard = ParameterGuard(learner)
        with self._parameter_guard.checking():
            super().__init__(settings, site, backbone)

    def fit(self, parameters: Any, config: Any) -> Any:
        started = time.perf_counter()
        with self._parameter_guard.checking():
            arrays, images, header = super().fit(parameters, config)
        if not self.settings.secure_aggregation:
            return arrays, images, header
        # What leaves beside the masked sum is readable, so none of it is the user's to write.
        reply = wire.unpack(arrays, header)
        for name in IN_CLEAR:
            reply.fields.pop(name, None)
        reply.fields["fingerprint"] = self.backbone.fingerprint
        reply.fields["seconds"] = {"total": round(time.perf_counter() - started, 3)}
        arrays, header = wire.pack(reply)
        return arrays, len(self.site.train), header

    def objective(self, batch: Batch) -> BatchLosses:
        scored = super().objective(batch)
        self._parameter_guard.note(scored.losses.values(), self)
        return scored

    def work(self, step: Step, request: Any, reply: Any) -> None:
        with _checking_centring(self.centring, self.network.head):
            super().work(step, request, reply)


@contextmanager
def _checking_centring(centring: SiteCentring | None, head: Any) -> Iterator[None]:
    """Refuse a head that is trained on uncentred features, as it is scored on centred ones."""
    if not (centring and head.weight.requires_grad):
        yield
        return
    before, gradients = head.weight.detach().clone(), []
    with head.weight.register_hook(lambda gradient: gradients.append(True)):
        yield
    if gradients and not centring.has_acted and not torch.equal(head.weight, before):
        raise SharedError(
            "The method's client trains in a way of its own, without site centring. Pass each "
            "batch's features through self.centred(features, labels), or give site_centring=false."
        )


def _checksum(tensor: Tensor) -> int:
    """Of its bits, since a sum of floats depends on the number of threads."""
    return int(tensor.detach().flatten().view(torch.int16).sum(dtype=torch.int16))


def _leaves(losses: Iterable[Any]) -> set[Tensor]:
    """The tensors that a backward pass from these losses would end at."""
    waiting: list[Any] = [getattr(loss, "grad_fn", None) for loss in losses]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _attribute_with(leaf: Tensor, client: object) -> str | None:
    for key, value in vars(client).items():
        inside = value.named_parameters(key) if isinstance(value, nn.Module) else [(key, value)]
        for name, one in inside:
            if one is leaf:
                return f"self.{name}"
    return None


def _listed(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return first + (f" and {len(others)} more" if others else "")
