"""`python -m benchmarks.gpu_check [key=value...]`: check and time the GPU path, into one file.

It needs no network, no weights and no data, and neither Flower nor Ray. Each part has a process
and a time limit of its own, so one that fails or hangs costs no other its result.
"""

import argparse
import json
import pkgutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.__main__ import PARTS, machine
from scope_flwr.files import write_json
from scope_flwr.training.gpus import obstacle, usable_gpus

TARGETS = {"training": 4500, "prediction": 3000}  # images a second, for ViT-B/16 on an H100
MOST_ERROR = {"relative_loss_error": 0.01, "relative_gradient_error": 0.1}  # for bfloat16
# Each with its limit in seconds. Together they stay under eight minutes.
PATHS = {
    "default": ({"compile": "auto"}, ("agreement", "training", "prediction"), 110),
    "compiled": ({"compile": "always"}, ("agreement", "training"), 190),
}
TEST_SECONDS = 160


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--paths", default="+".join(PATHS), help="default, compiled, or both")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    given = dict(word.split("=", 1) for word in arguments.settings)
    if arguments.inside:
        return _measure(arguments.inside, given)
    if not usable_gpus() and given.get("device") != "cpu":
        sys.exit(f"There is no GPU to check. {obstacle() or 'torch sees none.'}")
    found: dict[str, Any] = {"format_version": 1, "machine": machine(), "h100_targets": TARGETS}
    for path in arguments.paths.split("+"):
        words = ["-m", "benchmarks.gpu_check", "--inside", path, *arguments.settings]
        found[path] = _run(words, PATHS[path][2])
        errors = found[path].get("agreement", {})
        found[path]["passed"] &= all(errors.get(k, 1) < most for k, most in MOST_ERROR.items())
        write_json(arguments.output, found)
    if missing := [name for name in ("flwr", "ray", "pytest") if not find_spec(name)]:
        found["tests"] = {"skipped": f"{' and '.join(missing)} cannot be imported"}
    elif given.get("device") != "cpu":
        found["tests"] = _run(
            ["-m", "pytest", "-q", "-m", "gpu", "tests/training", "tests/flower"], TEST_SECONDS
        )
    write_json(arguments.output, found)
    failed = [name for name in (*PATHS, "tests") if not found.get(name, {}).get("passed", True)]
    print(
        f"Wrote {arguments.output}. "
        + (f"Failed: {', '.join(failed)}." if failed else "All passed.")
    )
    sys.exit(bool(failed))


def _run(words: list[str], seconds: float) -> dict[str, Any]:
    """What it printed as lines of JSON, and the end of all else that it said."""
    started = time.monotonic()
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run([sys.executable, *words], timeout=seconds, **pipes)
        output, passed = done.stdout, not done.returncode
    except subprocess.TimeoutExpired as error:
        output, passed = (error.stdout or b"") + b"\nIt ran out of time.", False
    lines = output.decode(errors="replace").replace(str(Path.home()), "~").splitlines()
    parts = [json.loads(line) for line in lines if line.startswith('{"')]
    said = [line for line in lines if not line.startswith('{"')][-30:]
    found = {"passed": passed, "seconds": round(time.monotonic() - started), "said": said}
    return found | {name: value for part in parts for name, value in part.items()}


def _measure(path: str, given: dict[str, str]) -> None:
    if not find_spec("flwr"):  # the clients take only a base class and two type names from it
        for name in ("flwr", "flwr.client", "flwr.common"):
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(NumPyClient=object, NDArrays=list, Scalar=object)
    settings, parts, _ = PATHS[path]
    for part in parts:
        found = pkgutil.resolve_name(PARTS[part])({"weights": "random", **settings, **given})
        print(json.dumps({part: found}), flush=True)


if __name__ == "__main__":
    main()
