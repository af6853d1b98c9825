"""Score models on the held-out domain: the only code that reads its labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from scope_flwr.adaptation.blending import Blending
from scope_flwr.adaptation.whole_site import adaptations_of, adapted
from scope_flwr.config import Settings
from scope_flwr.federation.plan import Plan
from scope_flwr.inference.answers import Answers, SiteImages
from scope_flwr.inference.model import Model
from scope_flwr.metrics.scores import scores, tally
from scope_flwr.models.products import in_training_precision
from scope_flwr.seeding import derive_rng
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.held_out_file import SCORING_VERSION, HeldOut, save_held_out
from scope_flwr.store.model_file import TrainedModel
from scope_flwr.training.centring import SiteCentring

FEATURES_PER_DOMAIN = 60
MOST_FEATURE_DOMAINS = 10


@dataclass(frozen=True)
class HeldOutDomain:
    """The domain that a simulation holds out, which counts as a whole new site."""

    settings: Settings
    plan: Plan
    backbone: Any

    def score(self, trained: TrainedModel) -> dict[str, float]:
        """Return the model's "accuracy" as a whole site's, and its "accuracy_unadapted"."""
        answers = adapted(self._model(trained), SiteImages(self.plan.images(self.plan.split.test)))
        alone = self._scores(answers.unadapted())
        return self._scores(answers) | {"accuracy_unadapted": alone["accuracy"]}

    def centred(self, trained: TrainedModel, means: np.ndarray) -> TrainedModel:
        """Give the model the centre that the sites would measure if the run kept it."""
        sites = [self.plan.images(client.train) for client in self.plan.split.clients]
        with self._model(trained).running() as learner:
            parts = []
            for images in sites:
                features = learner.pooled_features(some := learner.sample(images))
                parts.append(SiteCentring(learner, images, means).measure(features, some.labels))
        return trained.centred(parts, len(sites))

    def score_and_save(
        self, trained: TrainedModel, folder: RunFolder, known: Mapping[int, np.ndarray]
    ) -> dict[str, Any]:
        """Return the result's fields, and store what a report draws.

        `known` has the model's features of some of the sources' images, by their rows in the cache.
        """
        split, model = self.plan.split, self._model(trained)
        images, steps = self.plan.images(split.test), adaptations_of(model)
        answers = adapted(model, SiteImages(images), steps)
        whole, batch = self._scores(answers), answers.all()
        alone = self._scores(answers.unadapted())
        samples = self._source_samples(model, known)
        shown, encoded = slice(FEATURES_PER_DOMAIN), answers.site.features(answers.model)
        samples[str(split.test_domain)] = (encoded[shown], images.labels[shown])
        features, labels = zip(*samples.values(), strict=True)
        held_out = HeldOut(
            probabilities=batch.probabilities,
            labels=images.labels,
            features=np.concatenate(features).astype(np.float16),
            feature_labels=np.concatenate(labels),
            feature_domains=np.repeat(np.arange(len(labels)), [len(source) for source in labels]),
            domains=list(samples),
        )
        save_held_out(folder.held_out, held_out)
        return {
            "test_accuracy": whole["accuracy"],
            "test_balanced_accuracy": whole["balanced_accuracy"],
            "test_accuracy_unadapted": alone["accuracy"],
            "test_balanced_accuracy_unadapted": alone["balanced_accuracy"],
            "test_adaptation": answers.account.as_json(),
            "test_images": len(images),
            "test_images_also_in_sources": split.also_in_sources,
            "test_unfamiliar": _share(batch.unfamiliar),
            "scoring_version": SCORING_VERSION,
            "blend_weights": next((s.weights for s in steps if isinstance(s, Blending)), {}),
        }

    def _model(self, trained: TrainedModel) -> Model:
        return Model(trained, self.plan.split.classes, self.settings, self.backbone)

    def _scores(self, answers: Answers) -> dict[str, float]:
        predicted = answers.all().probabilities.argmax(axis=1)
        return scores(tally(answers.images.labels, predicted, len(self.plan.split.classes)))

    def _source_samples(
        self, model: Model, known: Mapping[int, np.ndarray]
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The features and labels of a few images of each source domain, which are only drawn."""
        by_domain: dict[str, list[int]] = {}
        for client in self.plan.split.clients:
            for index in (*client.train, *client.val):
                domain = self.plan.dataset.catalog.samples[index].domain
                by_domain.setdefault(domain, []).append(index)
        rng, samples = derive_rng(self.settings.seed, "features"), {}
        for domain, indices in list(by_domain.items())[:MOST_FEATURE_DOMAINS]:
            order = rng.permutation(indices)
            ready = order[np.isin(self.plan.dataset.rows[order], list(known))]
            source = self.plan.images((ready if len(ready) else order)[:FEATURES_PER_DOMAIN])
            if len(ready):
                features = np.stack([known[row] for row in source.rows.tolist()])
            else:
                with in_training_precision():
                    features = model.features(source)
            samples[domain] = features, source.labels
        return samples


def _share(flags: np.ndarray | None) -> float | None:
    return None if flags is None else float(flags.mean())
