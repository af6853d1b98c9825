"""The names that a study's rows have in a paper or a report, as in "FedAvg, site centring off"."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

# Any other method goes by its own name.
_METHODS = {
    "arith": "Arith",
    "centralized": "Centralized",
    "dualadapt": "DualAdapt",
    "dualadapt_oracle": "DualAdapt (oracle)",
    "fed_mcd": "Fed-MCD",
    "fedavg": "FedAvg",
    "fedbn": "FedBN",
    "fedga": "FedGA",
    "fedpall": "FedPall",
    "fedper": "FedPer",
    "fedprox": "FedProx",
    "fish": "Fish",
    "frozen": "Frozen",
    "local": "Local",
    "lora": "LoRA",
    "scope": "SCOPE",
    "source_only": "Source only",
    "transfed": "TransFed",
    "vanilla_t": "Vanilla-T",
    "zero_shot": "Zero-shot",
}
_WORDS = {"lr": "learning rate", "comm": "rounds", "do_drift": "DRIFT"}
_WORDS |= {word.lower(): word for word in ("DP", "DRIFT", "ELMA", "KL", "LoRA", "TTA")}
LAST_ROUND = "These count with their last round: "


def method_title(name: str) -> str:
    """A method's name as a paper spells it."""
    return _METHODS.get(name, name)


def with_readable_names(summary: dict[str, Any]) -> dict[str, Any]:
    """The summary, with each row's label put into words. No two rows get the same name."""
    rows = summary["rows"]
    names = [_readable(row) for row in rows]
    uses = Counter(names)
    names = [f"{name} (row {n})" if uses[name] > 1 else name for n, name in enumerate(names, 1)]
    by_label = {row["label"]: name for row, name in zip(rows, names, strict=True)}
    start, phrase, rest = summary["caption"].partition(LAST_ROUND)
    label = "|".join(map(re.escape, sorted(by_label, key=len, reverse=True)))
    rest = re.sub(rf"(?:^|(?<=; ))(?:{label})(?=[;.])", lambda found: by_label[found[0]], rest)
    renamed = [row | {"label": name} for row, name in zip(rows, names, strict=True)]
    return summary | {"rows": renamed, "caption": start + phrase + rest}


def _readable(row: dict[str, Any]) -> str:
    """A label is a variant's name, which stays as the user wrote it, and then `key=value` pairs."""
    label, variant = str(row["label"]), str(row["settings"].get("variant", ""))
    if not variant and "=" not in label:  # Nothing was varied, so it is the method's name.
        return method_title(label)
    keys = "|".join(map(re.escape, row["settings"]))
    start = variant if label.startswith(variant) else ""
    rest, *pairs = re.split(rf"(?:^|, )({keys})=", label.removeprefix(start))
    worded = dict(zip(pairs[::2], pairs[1::2], strict=True))
    method = method_title(worded.pop("method", ""))
    return ", ".join(filter(None, [start + rest, method, *(_setting(*p) for p in worded.items())]))


def _setting(key: str, value: str) -> str:
    name = _WORDS.get(key) or " ".join(_WORDS.get(word, word) for word in key.split("_"))
    if switch := {"true": "on", "false": "off"}.get(value.lower()):
        return f"{name} {switch}"
    return f"{name} = {Path(value).name if Path(value).is_absolute() else value}"
