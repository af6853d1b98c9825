"""Score each site's own model on its own test images, once a simulation has ended."""

from collections import defaultdict
from typing import Any

import numpy as np

from scope_flwr.config import Settings
from scope_flwr.federation.plan import Plan
from scope_flwr.inference.model import Model
from scope_flwr.metrics.scores import scores, tally
from scope_flwr.simulation.held_out import FEATURES_PER_DOMAIN, MOST_FEATURE_DOMAINS
from scope_flwr.store import model_file
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.held_out_file import HeldOut, save_held_out


def score_sites(settings: Settings, plan: Plan, backbone: Any, folder: RunFolder) -> dict[str, Any]:
    """Return the result's fields, and store what a report draws."""
    classes, without = len(plan.split.classes), folder.sites_without_model()
    plain = settings.without_adaptation()
    by_site: dict[str, float] = {}
    by_domain: dict[str, list[float]] = defaultdict(list)
    answers, labels, features, domains = [], [], [], []
    for index, client in enumerate(plan.split.clients):
        if client.name in without or not len(client.test):
            continue
        path = folder.site_path(index, client.name) / model_file.FILE_NAME
        model = Model(model_file.load_model(path)[0], plan.split.classes, plain, backbone)
        encoded = model.features(images := plan.images(client.test))
        answers.append(model.probabilities(encoded))
        right = answers[-1].argmax(axis=1) == images.labels
        by_site[client.name] = float(right.mean())
        by_domain[client.domain].append(by_site[client.name])
        labels.append(images.labels)
        features.append(encoded.astype(np.float16))
        domains += [list(by_domain).index(client.domain)] * len(images)
    if not by_site:
        return {}
    probabilities, truth, numbers = (
        np.concatenate(answers),
        np.concatenate(labels),
        np.array(domains),
    )
    rng, drawn = np.random.default_rng(0), range(len(by_domain))[:MOST_FEATURE_DOMAINS]
    shown = np.concatenate(
        [rng.permutation(np.flatnonzero(numbers == n))[:FEATURES_PER_DOMAIN] for n in drawn]
    )
    sample = (np.concatenate(features)[shown], truth[shown], numbers[shown])
    names = list(by_domain)[:MOST_FEATURE_DOMAINS]
    save_held_out(folder.held_out, HeldOut(probabilities, truth, *sample, names))
    pooled = scores(tally(truth, probabilities.argmax(axis=1), classes))
    means = {domain: float(np.mean(own)) for domain, own in by_domain.items()}
    return {
        "test_accuracy": float(np.mean(list(means.values()))),
        "test_pooled_accuracy": pooled["accuracy"],
        "test_balanced_accuracy": pooled["balanced_accuracy"],
        "test_images": len(truth),
        "test_accuracy_by_domain": means,
        "test_accuracy_by_site": by_site,
    }
