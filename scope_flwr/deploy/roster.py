"""Which of Flower's nodes is which site. A site is its name: node ids come and go."""

import queue
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flwr.common import Code, FitIns, FitRes, ndarrays_to_parameters

import scope_flwr
from scope_flwr import wire
from scope_flwr.config import Settings
from scope_flwr.config.groups import SHARED
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.deploy.asking import LOST, ask
from scope_flwr.deploy.status import refused_sites
from scope_flwr.errors import ScopeError
from scope_flwr.flower.messages import Mailbox, addressed, failure
from scope_flwr.wire import Packet, Step

ABSENT = "It is not connected."
TWICE = "Two nodes give this name, so neither is used."
RECENT_SECONDS = 15  # within which a node that was refused has tried again, if it still runs


@dataclass(frozen=True)
class Member:
    """What a site said of itself when it joined.

    Attributes:
        site: Its name.
        classes: The names of the classes that it reports on.
        train: The number of its training images.
        val: The number of its validation images.
        fewest: Its policy's min_class_images.
        intensity: The ranges that its high-bit images need, if the run's window lacks them.
        has_scans: Whether it holds scans, though the run's settings give no `views`.
    """

    site: str
    classes: list[str]
    train: int
    val: int
    fewest: int
    intensity: Intensity
    has_scans: bool = False


class Roster:
    """The `Link` of a deployment. It greets each new node, and then reaches it by its site's name.

    Args:
        mailbox: The way to the nodes.
        settings: The run's settings, which name the sites.
        run: The run's id.
        fingerprint: That of the server's backbone, which each site's must equal.
        note: Gets sentences for the operator, such as which sites are awaited.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        settings: Settings,
        run: str,
        fingerprint: str,
        note: Callable[[str], None],
    ) -> None:
        self._mailbox, self._settings, self._run = mailbox, settings, run
        self._fingerprint, self._note = fingerprint, note
        self.at_once = len(settings.site_names)
        self.classes: list[str] = []  # set once the sites have agreed on them
        self.causes: dict[str, str] = {}  # why a site that answered is not in use
        self._members: dict[int, Member] = {}
        self._node_of: dict[str, int] = {}
        self._in_use: dict[str, int] = {}  # as at the last exchange
        self._greeted: dict[int, float] = {}  # when, for those that have yet to answer
        self._greetings: queue.Queue[tuple[int, FitRes]] = queue.Queue()
        self._lost: set[int] = set()
        self._refused: set[int] = set()
        self._strangers: set[int] = set()
        self._told: set[str] = set()

    @property
    def members(self) -> dict[str, Member]:
        """The sites that have joined and are connected, by name."""
        return {site: self._members[node] for site, node in sorted(self._node_of.items())}

    def gather(self, sites: list[str], needed: int) -> None:
        """Wait up to join_timeout until `needed` of `sites` have joined.

        Give up early once too many of them have said why they cannot take part.
        """
        deadline = time.monotonic() + self._settings.join_timeout
        patience = max(self._settings.join_timeout, 60)
        self._in_use = dict(self._node_of)
        self._refused.clear()  # whatever was wrong may have been put right
        self._lost.clear()
        self.causes.clear()
        waited_for: list[str] = []
        while True:
            self._look()
            now = time.monotonic()
            if missing := [site for site in sites if site not in self._node_of]:
                self._hear_of_refusals(missing, is_last=now > deadline)
            awaited = [site for site in missing if site not in self.causes]
            present = len(sites) - len(missing)
            settled = present >= needed or present + len(awaited) < needed
            # A node that is still answering the greeting may be decoding its images.
            if settled and all(now - since > patience for since in self._greeted.values()):
                return
            if now > deadline and not self._greeted:
                return
            if awaited and awaited != waited_for and not (waited_for and self._greeted):
                self._note(f"waiting for {', '.join(waited_for := awaited)}")
            with suppress(queue.Empty):
                node, result = self._greetings.get(timeout=1)
                del self._greeted[node]
                self._admit(node, result)

    def use_fitted(self, fitted: Mapping[str, Any]) -> None:
        """Set the window and the views. Splits follow the pixels, so sites must join again."""
        if (settings := self._settings.with_fitted(fitted)) != self._settings:
            self._settings = settings
            self._members.clear()

    def cause(self, site: str) -> str:
        """Return why a site is not among the members."""
        return self.causes.get(site, ABSENT)

    def send(self, site: str, ins: FitIns) -> FitRes:
        """Send a request to a site, and return its reply or a failure with the cause."""
        if site not in self._node_of:
            return failure(self.cause(site))
        return self._send(self._node_of[site], site, ins)

    def may_recover(self, causes: dict[str, str]) -> bool:
        """Whether a site was lost during the exchange. It then gets join_timeout to come back."""
        return LOST in causes.values()

    def _send(self, node: int, site: str, ins: FitIns) -> FitRes:
        more = {"classes": self.classes, "version": scope_flwr.__version__}
        ins = addressed(ins, self._settings.without_places(), self._run, site, **more)
        return ask(self._mailbox, node, site or "a new node", ins, self._settings, self._note)

    def _hear_of_refusals(self, missing: list[str], is_last: bool) -> None:
        """A refusal of long ago may have been put right, so such a site is still waited for."""
        for site, status in refused_sites().items():
            if site not in missing:
                continue
            if is_last or (status.silent_seconds or 0) < RECENT_SECONDS:
                self.causes[site] = status.refused
            else:
                self._tell(f"{site} was refused when it last called. {status.refused}")

    def _look(self) -> None:
        online = self._mailbox.nodes()
        # A node keeps its id through a restart, and may come back with another config.
        self._refused.intersection_update(online)
        self._strangers.intersection_update(online)
        self._members = {node: member for node, member in self._members.items() if node in online}
        for node in set(online) - {
            *self._members,
            *self._greeted,
            *self._refused,
            *self._strangers,
        }:
            self._greeted[node] = time.monotonic()
            threading.Thread(target=self._greet, args=[node], daemon=True).start()
        self._bind(online)

    def _bind(self, online: list[int]) -> None:
        in_use, self._node_of = self._in_use, {}
        for site in self._settings.site_names:
            nodes = [n for n in online if n in self._members and self._members[n].site == site]
            if in_use.get(site) in nodes:
                self._node_of[site] = in_use[site]
                if len(nodes) > 1:
                    self._tell(f"A second node calls itself {site}, and is left out.")
            elif len(nodes) == 1:
                self._node_of[site] = nodes[0]
            elif nodes:
                self.causes[site] = TWICE

    def _greet(self, node: int) -> None:
        fields = {"step": Step(wire.HELLO, 0), "fingerprint": self._fingerprint}
        _, header = wire.pack(Packet(fields=fields))
        try:
            result = self._send(node, "", FitIns(ndarrays_to_parameters([]), header))
        except Exception as error:  # in a thread, it would otherwise be waited for without end
            result = failure(repr(error))
        self._greetings.put((node, result))

    def _admit(self, node: int, result: FitRes) -> None:
        site, cause = str(result.metrics.get("site", "")), result.status.message
        if result.status.code == Code.OK:
            try:
                greeting = wire.unpack([], result.metrics).fields
                site = str(greeting["site"])
                classes = [str(name) for name in greeting["classes"]]
                sizes = (result.num_examples, int(greeting["val"]), int(greeting["fewest"]))
                SHARED["window"].check(window := str(greeting.get("window", "auto")))
                member = Member(site, classes, *sizes, Intensity.of(window), "scans" in greeting)
                cause = self._objection(
                    member, greeting["fingerprint"], greeting["consent"] is True
                )
            except (ValueError, TypeError, KeyError, ScopeError):
                cause = "Its greeting cannot be read."
            if not cause:
                self._members[node] = member
                return
        if cause == LOST and node not in self._lost:  # it may be back already: greet it again
            self._lost.add(node)
            return
        self._refused.add(node)
        if site in self._settings.site_names:
            self.causes[site] = cause
        elif site:
            self._strangers.add(node)
            self._tell(f"A node that calls itself {site!r} is not one of this run's sites.")
        else:
            self._tell(f"A node did not say which site it is. {cause}")

    def _objection(self, member: Member, fingerprint: str, consent: bool) -> str:
        if fingerprint != self._fingerprint:
            return "Its backbone's weights are not the server's."
        if member.train < 1 or member.val < 0:
            return f"It counts {member.train} training and {member.val} validation images."
        if self._settings.ttablend_target == "both" and not consent:
            return (
                "ttablend_target=both needs its private trunk, and its node config does not say "
                "release_private_trunk = true."
            )
        return ""

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._note(text)
