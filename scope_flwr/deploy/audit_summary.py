"""What a site's audit log says of one run, in plain words."""

from collections.abc import Sequence
from typing import Any

from scope_flwr.privacy import disclosure
from scope_flwr.protocol import secure

_MASKED = "masked"


def what_left(entries: Sequence[dict[str, Any]]) -> list[str]:
    """Return a sentence on what left in the clear, and one on what left masked, in one run."""
    sent = [entry for entry in entries if "refusal" not in entry]
    arrays = [name.partition("/")[0] for entry in sent for name in entry["arrays"]]
    fields = [name for entry in sent for name in entry["fields"]]
    shapes = (entry["fields"].get(secure.KEY, {}).get("shapes", {}) for entry in sent)
    in_clear = disclosure.described((name for name in arrays if name != _MASKED), others=True)
    ways = {
        "In the clear": [disclosure.PUBLIC] * ("classes" in fields)
        + list(dict.fromkeys(in_clear + disclosure.described(fields))),
        "Masked, and readable only in a sum over three sites or more": disclosure.described(
            (name.partition("/")[0] for masked in shapes for name in masked), others=True
        ),
    }
    lines = [f"{way}: {disclosure.listed(words)}." for way, words in ways.items() if words]
    return lines or ["Nothing left but its name, and the causes of any refusals."]
