"""Divide a data set into clients, their validation images and the held-out domain.

Every choice is a sort by hashes of the seed and the pixels. So a source's split depends on its own
images alone, and nothing depends on the file format, the listing order or the held-out labels.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy

from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.checks import unrelated_domains
from scope_flwr.data.dataset import Dataset
from scope_flwr.data.names import fold
from scope_flwr.errors import ScopeError
from scope_flwr.seeding import derive_seed

# Samples that must stay together: a group, or copies of one image.
Unit = list[int]
# Given each unit's label, gives each client's units.
Partition = Callable[[np.ndarray], list[np.ndarray]]

Caps = tuple[int | None, int | None]  # on each class, and on all together

POOL = "client"  # the one domain of a partition by labels


@dataclass(frozen=True, eq=False)
class ClientSplit:
    """One client's images, as indices into the catalog's samples.

    `test` is empty unless the client is scored on images of its own.
    """

    name: str
    domain: str
    train: np.ndarray  # indices into the catalog's samples
    val: np.ndarray
    test: np.ndarray = field(default_factory=lambda: _array([]))

    def without_validation(self) -> "ClientSplit":
        """Train on the validation images too, so that no image can sway which others train."""
        return replace(self, train=np.concatenate([self.train, self.val]), val=_array([]))


@dataclass(frozen=True, eq=False)
class Split:
    """How a data set is divided for one run.

    Attributes:
        test: the held-out domain's images, as indices into the catalog's samples.
        used: for each domain and purpose, such as "train", the data set's splits that serve it.
        also_in_sources: how many held-out images are left out because a source has them too.
    """

    classes: list[str]
    test_domain: str | None
    clients: list[ClientSplit]
    test: np.ndarray
    used: dict[str, Any]
    warnings: list[str]
    also_in_sources: int = 0


def split_dataset(
    dataset: Dataset,
    *,
    test_domain: str | None,
    source_domains: Sequence[str] | None,
    clients_per_domain: int,
    val_fraction: float,
    max_per_class: int | None,
    max_test_images: int | None,
    seed: int,
    test_fraction: float = 0,
    max_train_images: int | None = None,
    partition: Partition | None = None,
) -> Split:
    """Divide the labelled images among the clients and the held-out domain.

    The arguments are the settings of the same names. With a `test_fraction`, each client keeps test
    images of its own. A `partition` pools the source domains, and divides them by label.

    Raises:
        ScopeError: if a domain has too few images, or classes that no client could learn.
    """
    catalog = dataset.catalog
    held_out = catalog.find_domain(test_domain) if test_domain else None
    sources = _choose_sources(catalog, held_out, source_domains)
    labelled = defaultdict(list)
    for index, sample in enumerate(catalog.samples):
        if sample.label >= 0:
            labelled[sample.domain].append(index)
    for domain in [*sources, *filter(None, [held_out])]:
        if not labelled[domain]:
            raise ScopeError(f"The domain {domain} has no labelled image that can be read.")

    caps = (max_per_class, max_train_images)
    clients: list[ClientSplit] = []
    used: dict[str, Any] = {}
    warnings: list[str] = []
    if partition:
        pool = _SourceDomain(
            dataset,
            POOL,
            [i for source_domain in sources for i in labelled[source_domain]],
            seed,
            warnings,
        )
        clients = pool.partition(partition, val_fraction, test_fraction, caps)
    for domain in [] if partition else sources:
        source = _SourceDomain(dataset, domain, labelled[domain], seed, warnings)
        fractions = (val_fraction, test_fraction)
        clients += source.divide(clients_per_domain, *fractions, caps, max_test_images)
        used[domain] = source.used
    if twice := [name for name, n in Counter(client.name for client in clients).items() if n > 1]:
        raise ScopeError(f"Two clients would be named {twice[0]}. Rename one of the domains.")

    test: list[int] = []
    shared: set[str] = set()
    if held_out:
        distinct = {dataset.digests[index]: index for index in reversed(labelled[held_out])}
        shared = {
            dataset.digests[i] for source_domain in sources for i in labelled[source_domain]
        } & distinct.keys()
        if len(shared) == len(distinct):
            raise ScopeError(f"Every image of {held_out} is also in a source, so none can test.")
        if shared:
            warnings.append(
                f"{len(shared)} images of {held_out} are also in a source, and are left out of its "
                "score."
            )
        order = sorted(
            distinct.keys() - shared, key=lambda digest: derive_seed(seed, "test", digest)
        )
        test = [distinct[digest] for digest in order[:max_test_images]]
        used[held_out] = {"test": _split_names(catalog, labelled[held_out])}
    if catalog.task == CLASSIFICATION:
        _check_classes(dataset, clients, held_out, labelled[held_out] if held_out else [])
    clients.sort(key=lambda client: client.name)
    return Split(
        list(catalog.classes), held_out, clients, _array(test), used, warnings, len(shared)
    )


def _choose_sources(
    catalog: Catalog, held_out: str | None, wanted: Sequence[str] | None
) -> list[str]:
    if not wanted:
        if catalog.domains == [held_out]:
            raise ScopeError(
                f"{held_out} is the only domain, so holding it out leaves nothing to train on. "
                "Leave test_domain empty, or lay the data out as <domain>/<class>/<image>."
            )
        return [domain for domain in catalog.domains if domain != held_out]
    chosen = {catalog.find_domain(name) for name in wanted}
    if held_out in chosen:
        raise ScopeError(f"{held_out} is both test_domain and one of source_domains.")
    return [domain for domain in catalog.domains if domain in chosen]


def _check_classes(
    dataset: Dataset, clients: list[ClientSplit], held_out: str | None, held_images: list[int]
) -> None:
    classes = dataset.catalog.classes
    labels: dict[str, set[int]] = defaultdict(set)
    for client in clients:
        labels[client.domain].update(dataset.labels[client.train].tolist())
    trained = set().union(*labels.values())
    if held_out:
        labels[held_out] = set(dataset.labels[held_images].tolist())
    names = {domain: [classes[i] for i in sorted(indices)] for domain, indices in labels.items()}
    if message := unrelated_domains(names):
        raise ScopeError(message)
    if held_out and (unseen := sorted(labels[held_out] - trained)):
        raise ScopeError(
            f"Only the held-out domain {held_out} has these classes, so no client can learn them: "
            f"{', '.join(classes[i] for i in unseen)}. Remove them, or hold out another domain."
        )


class _SourceDomain:
    """One source domain on its way to becoming clients."""

    def __init__(
        self, dataset: Dataset, domain: str, indices: list[int], seed: int, warnings: list[str]
    ) -> None:
        self.samples = dataset.catalog.samples
        self.digests = dataset.digests
        self.domain = domain
        self.warnings = warnings
        self.used: dict[str, Any] = {}
        self.rank = {i: derive_seed(seed, "split", fold(domain), self.digests[i]) for i in indices}
        self.indices = sorted(indices, key=lambda i: (self.rank[i], self.samples[i].label))

    def partition(
        self, partition: Partition, val_fraction: float, test_fraction: float, caps: Caps
    ) -> list[ClientSplit]:
        """Divide the pooled splits, so that a client's test images have its mix of classes."""
        units = self._units(self.indices)
        units = self._capped(units, [], caps)[0]
        parts = partition(np.array([self.samples[unit[0]].label for unit in units]))
        clients = []
        for number, part in enumerate(parts, start=1):
            train, test = self._evenly([units[index] for index in part], test_fraction)
            indices = map(self._in_seeded_order, (*self._evenly(train, val_fraction), test))
            name = f"{self.domain}-{number:0{len(str(len(parts)))}}"
            clients.append(ClientSplit(name, self.domain, *indices))
        return clients

    def divide(
        self,
        count: int,
        val_fraction: float,
        test_fraction: float,
        caps: Caps,
        most_test: int | None,
    ) -> list[ClientSplit]:
        train, val = self._given_splits()
        train, test = self._test_units(train, val, test_fraction)
        test = [[index] for index in self._in_seeded_order(test)[:most_test]]
        has_val = bool(val)
        train, val = self._capped(train, val, caps)
        if len(train) < count:
            raise ScopeError(
                f"{self.domain} has {len(train)} training images or groups, too few for "
                f"clients_per_domain={count}."
            )
        clients = []
        shares = zip(*(self._deal(units, count) for units in (train, val, test)), strict=True)
        for number, (own_train, own_val, own_test) in enumerate(shares, start=1):
            if not has_val:
                own_train, own_val = self._set_aside(own_train, val_fraction)
            name = self.domain if count == 1 else f"{self.domain}-{number}"
            if not own_val and (has_val or val_fraction > 0):
                self.warnings.append(f"{name} has too few images to keep any for validation.")
            indices = map(self._in_seeded_order, (own_train, own_val, own_test))
            clients.append(ClientSplit(name, self.domain, *indices))
        if not has_val:
            self.used["val_fraction"] = val_fraction
        return clients

    def _test_units(
        self, train: list[Unit], val: list[Unit], fraction: float
    ) -> tuple[list[Unit], list[Unit]]:
        """Return the units to train on and to test on.

        The test units are the given test split, less what it shares with the others, or else a
        share of `train`.
        """
        if not fraction or "test" not in self.used["unused"]:
            return self._set_aside(train, fraction)
        self.used["unused"].remove("test")
        self.used["test"] = ["test"]
        taken = {index for unit in train + val for index in unit}
        given = [i for i in self.indices if i in taken or self.samples[i].split == "test"]
        return train, [unit for unit in self._units(given) if taken.isdisjoint(unit)]

    def _given_splits(self) -> tuple[list[Unit], list[Unit]]:
        """Return the units to train on, and those of the domain's own validation split."""
        given = {self.samples[i].split for i in self.indices}
        for_train = next(s & given for s in ({"train", ""}, {"val"}, {"test"}) if s & given)
        for_val = (given & {"val"}) - for_train
        usable = [i for i in self.indices if self.samples[i].split in for_train | for_val]
        train, val, moved = [], [], 0
        for unit in self._units(usable):
            in_val = sum(self.samples[i].split in for_val for i in unit)
            if in_val == len(unit):
                val.append(unit)
            else:
                train.append(unit)
                moved += in_val
        if moved:
            self.warnings.append(
                f"{moved} validation images of {self.domain} move to training, because their "
                "group or a copy of them is there."
            )
        self.used = {
            "train": sorted(split or "all" for split in for_train),
            "val": ["val"] if val else [],
            "unused": sorted(given - for_train - for_val),
        }
        return train, val

    def _units(self, indices: list[int]) -> list[Unit]:
        """Join samples that share a group or pixels, keeping the seeded order."""
        joined = scipy.cluster.hierarchy.DisjointSet(indices)
        first: dict[tuple[str, str], int] = {}
        for index in indices:
            for tie in (("pixels", self.digests[index]), ("group", self.samples[index].group)):
                if tie[1]:
                    joined.merge(index, first.setdefault(tie, index))
        units = defaultdict(list)
        for index in indices:
            units[joined[index]].append(index)
        # Hashed again: by their lowest rank, large groups would tend to come first.
        return sorted(units.values(), key=lambda unit: derive_seed(self.rank[unit[0]]))

    def _labels(self, units: Iterable[Unit]) -> Counter[int]:
        return Counter(self.samples[index].label for unit in units for index in unit)

    def _capped(
        self, train: list[Unit], val: list[Unit], caps: Caps
    ) -> tuple[list[Unit], list[Unit]]:
        """Apply the caps. A class's room is shared between train and val as its images are."""
        if caps == (None, None):
            return train, val
        in_train, in_val = self._labels(train), self._labels(val)
        room = _room(in_train + in_val, *caps)
        val_room = {}
        for label, count in in_val.items():
            share = round(room[label] * count / (count + in_train[label]))
            val_room[label] = min(count, max(share, 1), max(room[label] - bool(in_train[label]), 0))
        train_room = {label: room[label] - val_room.get(label, 0) for label in in_train}
        return self._take(train, train_room), self._take(val, val_room)

    def _take(self, units: list[Unit], room: dict[int, int]) -> list[Unit]:
        # One image of every unit before a second of any, so that one group cannot fill a class.
        kept: list[Unit] = [[] for _ in units]
        turns = ((turn, n, i) for n, unit in enumerate(units) for turn, i in enumerate(unit))
        for _, number, index in sorted(turns):
            label = self.samples[index].label
            if room[label] > 0:
                room[label] -= 1
                kept[number].append(index)
        return [unit for unit in kept if unit]

    def _in_seeded_order(self, units: Iterable[Unit]) -> np.ndarray:
        """Mix the classes, so that any run of a client's images is a fair sample of them."""
        return _array(sorted((i for unit in units for i in unit), key=self.rank.__getitem__))

    def _by_class(self, units: list[Unit]) -> list[list[Unit]]:
        """File each unit under its rarest class, and list the rarest classes first."""
        sizes = self._labels(units)
        classes = defaultdict(list)
        for unit in units:
            classes[min((sizes[label], label) for label in self._labels([unit]))].append(unit)
        return [classes[key] for key in sorted(classes)]

    def _deal(self, units: list[Unit], count: int) -> list[list[Unit]]:
        """Deal each class out in turn, so that clients get like shares."""
        ordered = [unit for same_class in self._by_class(units) for unit in same_class]
        return [ordered[number::count] for number in range(count)]

    def _evenly(self, units: list[Unit], fraction: float) -> tuple[list[Unit], list[Unit]]:
        """Set units aside at even steps through the classes, which keeps a small client's mix."""
        ordered = [unit for same_class in self._by_class(units) for unit in same_class]
        count = max(1, round(fraction * len(ordered))) if fraction and len(ordered) > 1 else 0
        first = derive_seed(self.rank[ordered[0][0]], "evenly") % len(ordered)
        chosen = {(first + turn * len(ordered)) // count for turn in range(count)}
        kept = [unit for number, unit in enumerate(ordered) if number not in chosen]
        return kept, [ordered[number] for number in sorted(chosen)]

    def _set_aside(self, units: list[Unit], fraction: float) -> tuple[list[Unit], list[Unit]]:
        """Move about `fraction` of each class to validation, but never a class's last unit."""
        sizes = self._labels(units)
        in_val: Counter[int] = Counter()
        chosen, holding = set(), defaultdict(list)
        for number, unit in enumerate(units):
            for label in self._labels([unit]):
                holding[label].append(number)
        for label in sorted(sizes, key=lambda label: (sizes[label], label)) if fraction else ():
            wanted = max(1, round(fraction * sizes[label]))
            for number in holding[label]:
                if in_val[label] >= wanted:
                    break
                if number in chosen:
                    continue
                in_unit = self._labels([units[number]])
                overshoots = in_val[label] and in_val[label] + in_unit[label] / 2 > wanted
                if not overshoots and all(in_val[c] + n < sizes[c] for c, n in in_unit.items()):
                    chosen.add(number)
                    in_val.update(in_unit)
        train = [unit for number, unit in enumerate(units) if number not in chosen]
        return train, [units[number] for number in sorted(chosen)]


def _room(sizes: Counter[int], each: int | None, in_all: int | None) -> dict[int, int]:
    """Return how many images of each class fit under both caps.

    The cap `in_all` keeps the mix of classes, and keeps every class if it can.
    """
    room = dict.fromkeys(sizes, each) if each else dict(sizes)
    if in_all is None:
        return room
    held = {label: min(sizes[label], room[label]) for label in sorted(sizes)}
    turns = sorted((turn / count, label) for label, count in held.items() for turn in range(count))
    return dict.fromkeys(sizes, 0) | Counter(label for _, label in turns[:in_all])


def _split_names(catalog: Catalog, indices: Iterable[int]) -> list[str]:
    return sorted({catalog.samples[index].split or "all" for index in indices})


def _array(indices: list[int]) -> np.ndarray:
    return np.array(indices, dtype=np.int64)
