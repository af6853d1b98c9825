"""Tell a site why the coordinator refused its reply, so that its own log has the cause."""

from concurrent.futures import ThreadPoolExecutor

from flwr.common import FitIns, ndarrays_to_parameters

from scope_flwr import wire
from scope_flwr.federation.exchanges import Link
from scope_flwr.protocol.checks import REFUSED
from scope_flwr.wire import Packet, Step

_LONGEST = 1000


def tell(link: Link, causes: dict[str, str]) -> None:
    """Send each cause that the coordinator found. A site knows those that it gave itself."""

    def send(site: str) -> None:
        fields = {"step": Step(wire.NOTICE, 0), "text": causes[site]}
        link.send(site, FitIns(ndarrays_to_parameters([]), wire.pack(Packet(fields=fields))[1]))

    with ThreadPoolExecutor(link.at_once) as pool:
        list(pool.map(send, [site for site, cause in causes.items() if cause.startswith(REFUSED)]))


def as_shown(text: object) -> str:
    """Return a notice as one plain line, which is safe for a site's terminal and log."""
    plain = "".join(letter if letter.isprintable() else " " for letter in str(text)[:_LONGEST])
    return f"the coordinator says of this site: {plain}"
