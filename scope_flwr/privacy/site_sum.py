"""A site's side of a secure sum. It checks each order, and keeps its secrets on its own disk."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag

from scope_flwr.errors import SharedError
from scope_flwr.files import check_version, read_mapping, write_json
from scope_flwr.privacy import primitives, summands
from scope_flwr.privacy.identity import Identity
from scope_flwr.protocol import secure
from scope_flwr.protocol.secure import Order
from scope_flwr.wire import Packet, Step

FORMAT_VERSION = 1
FILE_NAME = "secure.json"


@dataclass(frozen=True)
class SiteSum:
    """The four stages of a secure sum at one site: advertise, share, mask and open.

    Each stage gives the same answer when it is asked again, and never a different one. Each takes
    the exchange's `step` and the coordinator's `order`, and raises a SharedError for an order that
    could show this site's upload.

    Attributes:
        folder: Where the site keeps this run's secrets.
        run: The run's id.
        site: The site's name.
        identity: Its node key, and the other sites' public keys.
    """

    folder: Path
    run: str
    site: str
    identity: Identity

    def advertise(self, step: Step, order: Order, fewest_invited: int) -> secure.Advertised:
        """Make new keys and sign them, if the sum has at least `fewest_invited` sites."""
        if self.site not in order.invited or len(set(order.invited)) < fewest_invited:
            raise SharedError("The sum's sites are not those of this run's rounds.")
        stored = self._read()
        if stored.get("now", {}).get("order", {}).get("attempt") != order.attempt:
            secrets = {name: primitives.new_secret() for name in ("post", "pair", "own")}
            public = {name: primitives.public_key(secrets[name]).hex() for name in ("post", "pair")}
            public["own"] = primitives.derive(secrets["own"], "check").hex()
            content = secure.signed_content(self.run, step, order, self.site, *public.values())
            stored["now"] = {
                "step": list(step),
                "order": order.model_dump(),
                "secrets": {name: secret.hex() for name, secret in secrets.items()},
                "advertised": public | {"signed": self.identity.sign(content)},
            }
            self._write(stored)
        opened = {key: sites for key, sites in stored["opened"].items() if key in order.topics}
        return secure.Advertised(keys=secure.Keys(**stored["now"]["advertised"]), opened=opened)

    def share(self, step: Step, order: Order) -> secure.Shared:
        """Check the other sites' keys, and return shares of this site's secrets, sealed."""
        stored, now, first = self._under_way(step, order, "advertised")
        keys = {site: own.model_dump() for site, own in sorted(order.keys.items())}
        if keys.get(self.site) != now["advertised"]:
            raise SharedError("The keys that it was shown do not hold its own.")
        self._check_enough(keys, first.invited, first)
        for site, own in keys.items():
            public = (own["post"], own["pair"], own["own"])
            if site != self.site:
                content = secure.signed_content(self.run, step, first, site, *public)
                self.identity.check(site, content, own["signed"])
        if self._is_new(now, "keys", keys):
            sizes = (secure.majority(len(first.invited)), len(keys))
            parts = (primitives.split(_secret(now, name), *sizes) for name in ("own", "pair"))
            shares = {site: own + pair for site, own, pair in zip(keys, *parts, strict=True)}
            now["sealed"] = {
                site: primitives.seal(self._post_key(now, site), own, f"{self.site}>{site}").hex()
                for site, own in shares.items()
            }
            self._write(stored)
        return secure.Shared(sealed=now["sealed"])

    def mask(
        self, step: Step, order: Order, topics: list[str], reply: Packet, images: int
    ) -> tuple[np.ndarray, secure.Masked]:
        """Return the `reply` of a site with that many `images` as a masked vector, and its layout.

        `topics` say what the sum is of. They must be among those that the keys were made for.
        """
        stored, now, first = self._under_way(step, order, "sealed")
        if not set(topics) <= set(first.topics):
            raise SharedError("The request is not the one that its keys were made for.")
        self._check_enough(order.sealed, now["keys"], first)
        arrays = summands.summands(reply, images)
        if not arrays:
            raise SharedError("It has nothing to add to this sum.")
        vector = summands.encode(arrays, len(order.sealed))
        # The same masks on another vector would show the difference between the two.
        if self._is_new(now, "masked", [hashlib.sha256(vector.data).hexdigest(), order.sealed]):
            now["shares"] = {
                site: self._unseal(now, site, sealed) for site, sealed in order.sealed.items()
            }
            self._write(stored)
        vector += primitives.mask(_secret(now, "own"), len(vector))
        for site in order.sealed.keys() - {self.site}:
            other = bytes.fromhex(now["keys"][site]["pair"])
            vector += primitives.pair_mask(
                _secret(now, "pair"), other, self.site < site, len(vector)
            )
        return vector, secure.Masked(shapes={k: list(v.shape) for k, v in arrays.items()})

    def open(self, step: Step, order: Order) -> secure.Opening:
        """Return the shares that remove the masks.

        For each site that is one of its two shares and never both, which would lay its vector bare.
        """
        stored, now, first = self._under_way(step, order, "shares")
        summed = sorted(set(order.summed))
        self._check_enough(summed, now["shares"], first)
        self._is_new(now, "summed", summed)
        for topic in first.topics:
            if stored["opened"].setdefault(topic, summed) != summed:
                raise SharedError(
                    f"It has helped to open the sum of {topic} over other sites. The difference "
                    "between the two sums would show a site's upload."
                )
        now.pop("secrets", None)
        self._write(stored)
        shares = {site: bytes.fromhex(both) for site, both in now["shares"].items()}
        size = primitives.SECRET_BYTES
        wanted = {
            site: both_halves[:size] if site in summed else both_halves[size:]
            for site, both_halves in shares.items()
        }
        return secure.Opening(shares={site: share.hex() for site, share in wanted.items()})

    def _under_way(
        self, step: Step, order: Order, after: str
    ) -> tuple[dict[str, Any], dict[str, Any], Order]:
        stored = self._read()
        now = stored.get("now", {})
        is_this = after in now and (now["step"], now["order"]["attempt"]) == (
            list(step),
            order.attempt,
        )
        if not is_this or (order.stage != "open" and "secrets" not in now):
            raise SharedError("It is not at this stage of this secure sum.")
        return stored, now, Order(**now["order"])

    def _check_enough(self, sites: Collection[str], before: Collection[str], first: Order) -> None:
        fewest = secure.fewest_summed(len(first.invited))
        if self.site not in sites or not set(sites) <= set(before):
            raise SharedError("The sum's sites are not those of the stage before.")
        if len(sites) < fewest:
            raise SharedError(f"It takes no part in a sum of fewer than {fewest} sites.")

    def _is_new(self, now: dict[str, Any], key: str, value: object) -> bool:
        is_new = key not in now
        if now.setdefault(key, value) != value:
            raise SharedError("It has answered this stage of the sum already, for another request.")
        return is_new

    def _post_key(self, now: dict[str, Any], site: str) -> bytes:
        other = bytes.fromhex(now["keys"][site]["post"])
        return primitives.agree(_secret(now, "post"), other, "post")

    def _unseal(self, now: dict[str, Any], site: str, sealed: str) -> str:
        try:
            key, label = self._post_key(now, site), f"{site}>{self.site}"
            return primitives.unseal(key, bytes.fromhex(sealed), label).hex()
        except (InvalidTag, ValueError):
            raise SharedError(f"The shares from {site} were changed on their way.") from None

    def _read(self) -> dict[str, Any]:
        stored = read_mapping(path := self.folder / FILE_NAME)
        check_version(path, stored, FORMAT_VERSION)
        return stored or {"format_version": FORMAT_VERSION, "opened": {}}

    def _write(self, stored: dict[str, Any]) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(self.folder / FILE_NAME, stored)


def _secret(now: dict[str, Any], name: str) -> bytes:
    return bytes.fromhex(now["secrets"][name])
