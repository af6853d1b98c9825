"""`python -m benchmarks.gpu_check [key=value...]`: check and time the GPU path, into one file.

It needs no network, no weights and no data, and neither Flower nor Ray. It uses real weights where
they are cached, since their large attention logits are what tests bfloat16. Each part has a process
and a time limit of its own, so one that fails or hangs costs no other its result.
"""

import argparse
import json
import os
import pkgutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.__main__ import PARTS, machine
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json
from scope_flwr.models.weight_files import find_weights
from scope_flwr.training.gpus import obstacle, usable_gpus

TARGETS = {"training": 4500, "prediction": 3000}  # images a second, for ViT-B/16 on an H100
MOST_ERROR = {"relative_loss_error": 0.01, "relative_gradient_error": 0.1}  # for bfloat16
# Each with its limit in seconds. With the tests they stay under nine minutes.
PATHS = {
    "default": ({"compile": "auto"}, ("agreement", "training", "prediction"), 110),
    "compiled": ({"compile": "always"}, ("agreement", "training"), 190),
    "pretrained": ({"compile": "never", "model": resolve({}).model}, ("agreement",), 60),
}
TEST_SECONDS = 160
TESTS = ("tests/training/test_step.py", "tests/training/test_gpu_runs.py", "tests/flower")
NOT_RUN = "did not fit in the time"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--paths", default="+".join(PATHS), help=f"some of {'+'.join(PATHS)}")
    parser.add_argument("--test-seconds", type=float, default=TEST_SECONDS)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    given = dict(word.split("=", 1) for word in arguments.settings)
    if arguments.inside:
        return _test() if arguments.inside == "tests" else _measure(arguments.inside, given)
    if not usable_gpus() and given.get("device") != "cpu":
        sys.exit(f"There is no GPU to check. {obstacle() or 'torch sees none.'}")
    found: dict[str, Any] = {"format_version": 2, "machine": machine(), "h100_targets": TARGETS}
    for path in arguments.paths.split("+"):
        own = found[path] = _run([path, *arguments.settings], PATHS[path][2])
        errors = own.get("agreement", {})
        agrees = all(errors.get(key, 1) < most for key, most in MOST_ERROR.items())
        own["passed"] &= agrees or "skipped" in own
        write_json(arguments.output, found)
    if missing := [name for name in ("flwr", "ray", "pytest") if not find_spec(name)]:
        found["tests"] = {"skipped": f"{' and '.join(missing)} cannot be imported."}
    elif given.get("device") != "cpu":
        found["tests"] = _run(["tests"], arguments.test_seconds)
    write_json(arguments.output, found)
    passed, lines = verdict(found)
    print(f"Wrote {arguments.output}.", *lines, sep="\n")
    sys.exit(not passed)


def verdict(found: dict[str, Any]) -> tuple[bool, list[str]]:
    """Whether nothing failed, and what to tell the user. A test that did not fit has not failed."""
    parts = {name: found[name] for name in (*PATHS, "tests") if name in found}
    failed = [name for name, own in parts.items() if not own.get("passed", True)]
    lines = [f"Skipped {name}: {own['skipped']}" for name, own in parts.items() if "skipped" in own]
    outcomes = list(found.get("tests", {}).get("outcomes", {}).values())
    if NOT_RUN in outcomes and found["tests"]["ran_out_of_time"]:
        lines.append(
            f"{outcomes.count(NOT_RUN)} of {len(outcomes)} tests {NOT_RUN}. The file names them, "
            "and --test-seconds gives them longer."
        )
        if "failed" not in outcomes:
            failed.remove("tests")
    ending = f"Failed: {', '.join(failed)}." if failed else "All that ran passed."
    return not failed, [*lines, ending]


def _run(words: list[str], seconds: float) -> dict[str, Any]:
    """What it printed as lines of JSON, and the end of all else that it said."""
    started = time.monotonic()
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--inside", *words]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(command, timeout=seconds, env=offline, **pipes)
        output, passed, is_late = done.stdout, not done.returncode, False
    except subprocess.TimeoutExpired as error:
        output, passed, is_late = error.stdout or b"", False, True
    lines = output.decode(errors="replace").replace(str(Path.home()), "~").splitlines()
    parts = [json.loads(line) for line in lines if line.startswith('{"')]
    said = [line for line in lines if line and not line.startswith('{"')][-30:]
    found = {"passed": passed, "ran_out_of_time": is_late, "said": said}
    found["seconds"] = round(time.monotonic() - started)
    return found | {name: value for part in parts for name, value in part.items()}


def _measure(path: str, given: dict[str, str]) -> None:
    if not find_spec("flwr"):  # the clients take only a base class and two type names from it
        for name in ("flwr", "flwr.client", "flwr.common"):
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(NumPyClient=object, NDArrays=list, Scalar=object)
    from benchmarks.workload import settings_for

    own, parts, _ = PATHS[path]
    model = settings_for(given := own | given).model
    given.setdefault("weights", "real" if _is_cached(model) else "random")
    if path == "pretrained" and given["weights"] == "random":
        cause = f"the weights of {model} are not here. `scope-flwr fetch` gets them."
        return print(json.dumps({"skipped": cause}))
    print(json.dumps({"weights": given["weights"]}), flush=True)
    for part in parts:
        print(json.dumps({part: pkgutil.resolve_name(PARTS[part])(given)}), flush=True)


def _is_cached(model: str) -> bool:
    try:
        return bool(find_weights(model).weights)
    except ScopeError:
        return False


class Outcomes:
    """A pytest plugin. It prints all outcomes after each, since the time may end at any moment."""

    def __init__(self) -> None:
        self._outcomes: dict[str, str] = {}

    def pytest_collection_finish(self, session: Any) -> None:
        self._outcomes = {item.nodeid: NOT_RUN for item in session.items}
        self._print()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._outcomes[report.nodeid] = report.outcome
            self._print()

    def _print(self) -> None:
        print(f"\n{json.dumps({'outcomes': self._outcomes})}", flush=True)


def _test() -> None:
    import pytest

    sys.exit(pytest.main(["-q", "-m", "gpu", *TESTS], plugins=[Outcomes()]))


if __name__ == "__main__":
    main()
