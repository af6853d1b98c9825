"""`python -m benchmarks [PART...] [key=value...]`: measure, and update bench.json."""

import argparse
import json
import pkgutil
import platform
import re
from pathlib import Path
from typing import Any

import torch

from scope_flwr.files import write_json

# Imported only when asked for.
PARTS = {
    "training": "benchmarks.training:measure",
    "agreement": "benchmarks.agreement:measure",
    "prediction": "benchmarks.prediction:measure",
    "accuracy": "benchmarks.accuracy:measure",
    "adaptation": "benchmarks.adaptation:measure",
    "received": "benchmarks.received:measure",
    "unfamiliar": "benchmarks.unfamiliar:measure",
    "overhead": "benchmarks.federation:overhead",
    "start": "benchmarks.waiting:start",
    "study": "benchmarks.waiting:study",
    "stock": "benchmarks.stock:measure",
    "scaling": "benchmarks.federation:scaling",
    "secure": "benchmarks.privacy:secure",
    "exchange": "benchmarks.privacy:exchange",
    "sharing": "benchmarks.federation:sharing",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help=f"settings, and parts: {', '.join(PARTS)}")
    parser.add_argument("--output", type=Path, default=Path("bench.json"))
    arguments = parser.parse_args()
    given = dict(word.split("=", 1) for word in arguments.words if "=" in word)
    parts = [word for word in arguments.words if "=" not in word] or list(PARTS)[:3]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")

    results = json.loads(arguments.output.read_text()) if arguments.output.exists() else {}
    if results.get("machine") != machine():  # one file never mixes two machines' figures
        results = {"machine": machine()}
    for part in parts:
        found = pkgutil.resolve_name(PARTS[part])(given)
        print(part, json.dumps(found, indent=2), flush=True)
        results |= found if part == "training" else {part: found}
        write_json(arguments.output, results)


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "cpu": name[1] if name else platform.processor(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
    }


if __name__ == "__main__":
    main()
