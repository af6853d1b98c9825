"""Made-up run and study folders."""

import json

import numpy as np
import pytest
import yaml

from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.held_out_file import HeldOut, save_held_out

# Four positives and six negatives. Three positives and four negatives are right, and the positive
# has the higher score in 6 + 6 + 5 + 3 = 20 of the 24 pairs.
LABELS = np.array([1, 1, 1, 1, 0, 0, 0, 0, 0, 0])
SCORES = np.array([0.95, 0.85, 0.65, 0.25, 0.75, 0.55, 0.35, 0.15, 0.05, 0.05])
PROBABILITIES = np.stack([1 - SCORES, SCORES], axis=1).astype(np.float32)


@pytest.fixture(autouse=True)
def undrawn(monkeypatch):
    """In a module that imports this, a report's figures are made but not rendered.

    Rendering takes most of a report's time, and tests/report/test_run_report.py covers it.
    """
    monkeypatch.setattr("scope_flwr.report.write.as_pdf", lambda figure: b"")
    monkeypatch.setattr("scope_flwr.report.page.as_svg", lambda figure, name: "")


def make_run(
    path,
    method="scope",
    classes=("healthy", "ill"),
    sites=("north", "south"),
    domain="east",
    seed=0,
    rounds=2,
    validation=True,
    error=None,
    warnings=(),
):
    folder = RunFolder(path)
    path.mkdir(parents=True)
    settings = {"method": method, "dataset": "/home/ann/my data/scans", "seed": seed}
    settings |= {"cache_dir": "/home/ann/cache", "test_domain": domain, "comm": rounds}
    (path / "settings.yaml").write_text(yaml.safe_dump(settings))
    write_json(path / "versions.json", {"torch": "2.11.0"})
    events = _events(method, sites, rounds, validation, domain)
    folder.metrics.write_text("".join(json.dumps(event) + "\n" for event in events))
    if error:
        folder.fail(ScopeError(error))
        return path
    result = {
        "method": method,
        "test_domain": domain,
        "test_accuracy": 0.7 if domain else None,
        "selected_round": min(rounds, 1),
        "validation": {"accuracy": 0.9} if validation else {},
        "setup_upload_values": 500,
        "classes": list(classes),
        "clients": {name: {"train": 90, "val": 10 * validation} for name in sites},
        "warnings": list(warnings),
    }
    if domain:
        save_held_out(folder.held_out, _held_out(len(classes), [*sites[:10], domain], seed))
        if method == "scope":
            weights = np.arange(1, len(sites) + 1) / sum(range(len(sites) + 1))
            own = dict(zip(sites, weights.tolist(), strict=True))
            result["blend_weights"] = {11: own, 5: dict.fromkeys(sites, 1 / len(sites))}
    folder.finish(result)
    return path


def make_study(path, methods, domains=("east", "west"), seeds=(0, 1), failed=(), **summary):
    """`failed` holds (method, domain, seed)."""
    rows = []
    for place, method in enumerate(methods):
        runs, cells = [], {}
        for index, domain in enumerate(domains):
            for seed in seeds:
                error = (
                    "Out of memory in /home/ann/x.py" * ((method, domain, seed) in failed) or None
                )
                name = f"runs/{method}-{index}-{seed}"
                rounds = 0 if method == "frozen" else 2
                make_run(path / name, method, domain=domain, seed=seed, rounds=rounds, error=error)
                status = "failed" if error else "finished"
                entry = {"folder": name, "test_domain": domain, "seed": seed}
                runs.append(entry | {"status": status, "error": error})
            done = sum(not run["error"] for run in runs[-len(seeds) :])
            cells[domain] = {
                "accuracy": 0.7 + 0.1 * index - 0.02 * place if done else None,
                "stderr": 0.012 if done > 1 else None,
                "runs": done,
                "expected": len(seeds),
            }
        found = [cell["accuracy"] for cell in cells.values()]
        whole = None not in found
        rows.append(
            {
                "label": f"method={method}",
                "settings": {"method": method},
                "complete": not any(run["error"] for run in runs),
                "mean_accuracy": float(np.mean(found)) if whole else None,
                "mean_stderr": None,
                "worst_domain": domains[0] if whole else None,
                "worst_accuracy": found[0] if whole else None,
                "cells": cells,
                "runs": runs,
            }
        )
    base = {"format_version": 1, "selection": "validation", "caption": "Held-out accuracy."}
    base |= {"dataset": "scans", "domains": list(domains), "seeds": list(seeds), "rows": rows}
    write_json(path / "summary.json", base | summary)
    return path


def _events(method, sites, rounds, validation, domain):
    events = []
    for number in range(rounds + 1):
        if number:
            own = {"images": 90, "upload_values": 1000}
            own["expert_use"] = {"block5_qkv": [0.5, 0.3, 0.2]}
            event = {"event": "train", "round": number, "sites": dict.fromkeys(sites, own)}
            if method == "scope":
                event |= {"anchor": sites[0], "drift_distance": 0.4 / number}
                for name in sites:
                    order = [1, 2, 0] if name == sites[-1] and number == 1 else [0, 1, 2]
                    event["sites"][name] = own | {"expert_order": {"block5_qkv": order}}
            events.append(event)
        scored = {"accuracy": 0.9 - 0.1 * abs(number - 1)} if validation else {}
        events.append({"event": "validation", "round": number, **scored, "sites": {}})
        if domain:
            events.append({"event": "test_curve", "round": number, "accuracy": 0.6 + number / 10})
    return events


def _held_out(classes, domains, seed):
    rng = np.random.default_rng(seed)
    labels, probabilities = LABELS, PROBABILITIES
    if classes != 2:
        labels = np.arange(8 * classes) % classes
        odds = np.exp(rng.normal(size=(len(labels), classes)) + 3 * np.eye(classes)[labels])
        probabilities = odds / odds.sum(axis=1, keepdims=True)
    owners = np.repeat(np.arange(len(domains)), 6)
    shown = np.arange(len(owners)) % classes
    features = (rng.normal(size=(len(owners), 4)) + 3 * shown[:, None]).astype(np.float16)
    return HeldOut(probabilities, labels, features, shown, owners, list(domains))
