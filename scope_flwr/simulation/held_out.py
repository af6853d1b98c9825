"""Score models on the held-out domain: the only code that reads its labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from scope_flwr.config import Settings
from scope_flwr.federation.plan import Plan
from scope_flwr.inference.account import account_of
from scope_flwr.inference.classifier import Classifier
from scope_flwr.metrics.scores import scores, tally
from scope_flwr.models.products import roughly
from scope_flwr.seeding import derive_rng
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.held_out_file import SCORING_VERSION, HeldOut, save_held_out
from scope_flwr.store.model_file import TrainedModel
from scope_flwr.training.batches import Images
from scope_flwr.training.centring import SiteCentring

FEATURES_PER_DOMAIN = 60
MOST_FEATURE_DOMAINS = 10


@dataclass(frozen=True)
class HeldOutDomain:
    settings: Settings
    plan: Plan
    backbone: Any

    def score(self, trained: TrainedModel) -> dict[str, float]:
        """Its scores as a whole site's, and its "accuracy_unadapted"."""
        site, images = self._site(trained), self.plan.images(self.plan.split.test)
        inference = site.classify(images)
        alone = self._scores(images, site.without_adapting(images, inference))
        adapted = self._scores(images, inference.probabilities)
        return adapted | {"accuracy_unadapted": alone["accuracy"]}

    def centred(self, trained: TrainedModel, means: np.ndarray) -> TrainedModel:
        """As the sites would close a run that chose this model."""
        learner, clients = self._site(trained).learner, self.plan.split.clients
        with learner.network.with_trunk(False):
            sites = [self.plan.images(one.train) for one in clients]
            parts = [
                SiteCentring(learner, own, means).measure(*learner.sample(own)) for own in sites
            ]
        return trained.centred(parts, len(clients))

    def score_and_save(self, trained: TrainedModel, folder: RunFolder) -> dict[str, Any]:
        """Return the result's fields, and store what a report draws."""
        split, site = self.plan.split, self._site(trained)
        images = self.plan.images(split.test)
        inference = site.classify(images)
        found = self._scores(images, inference.probabilities)
        alone = self._scores(images, site.without_adapting(images, inference))
        samples = {}
        for domain, indices in self._source_samples().items():
            own = self.plan.images(indices)
            with roughly():  # they are only drawn
                samples[domain] = (site.features(own), own.labels)
        shown = slice(FEATURES_PER_DOMAIN)
        samples[str(split.test_domain)] = (inference.features[shown], images.labels[shown])
        features, labels = zip(*samples.values(), strict=True)
        held_out = HeldOut(
            probabilities=inference.probabilities,
            labels=images.labels,
            features=np.concatenate(features).astype(np.float16),
            feature_labels=np.concatenate(labels),
            feature_domains=np.repeat(np.arange(len(labels)), [len(own) for own in labels]),
            domains=list(samples),
        )
        save_held_out(folder.held_out, held_out)
        return {
            "test_accuracy": found["accuracy"],
            "test_balanced_accuracy": found["balanced_accuracy"],
            "test_accuracy_unadapted": alone["accuracy"],
            "test_balanced_accuracy_unadapted": alone["balanced_accuracy"],
            "test_adaptation": account_of(site, inference).as_json(),
            "test_images": len(images),
            "test_images_also_in_sources": split.also_in_sources,
            "test_unfamiliar": _share(inference.unfamiliar),
            "scoring_version": SCORING_VERSION,
            "blend_weights": site.blend_by_block(inference),
        }

    def _site(self, trained: TrainedModel) -> Classifier:
        classes = len(self.plan.split.classes)
        return Classifier(trained, classes, self.settings, self.backbone, whole_site=True)

    def _scores(self, images: Images, probabilities: np.ndarray) -> dict[str, float]:
        predicted = probabilities.argmax(axis=1)
        return scores(tally(images.labels, predicted, len(self.plan.split.classes)))

    def _source_samples(self) -> dict[str, np.ndarray]:
        by_domain: dict[str, list[int]] = {}
        for client in self.plan.split.clients:
            for index in (*client.train, *client.val):
                domain = self.plan.dataset.catalog.samples[index].domain
                by_domain.setdefault(domain, []).append(index)
        rng = derive_rng(self.settings.seed, "features")
        return {
            domain: rng.permutation(indices)[:FEATURES_PER_DOMAIN]
            for domain, indices in list(by_domain.items())[:MOST_FEATURE_DOMAINS]
        }


def _share(flags: np.ndarray | None) -> float | None:
    return None if flags is None else float(flags.mean())
