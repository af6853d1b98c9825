"""Divide labelled items among clients with a skew in the labels, after FedTP's two splits."""

import numpy as np

from scope_flwr.errors import ScopeError

FEWEST = 3  # one each to train, validate and test on
ASSURED = 20


def pathological(
    labels: np.ndarray, clients: int, per_client: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Give each client `per_client` classes, and each class as many clients as the next.

    `labels` has one class for each item. The result has each client's items, as indices into it.
    """
    classes = np.unique(labels)
    if len(classes) < 4 or per_client > len(classes):
        raise ScopeError(
            f"partition=pathological needs 4 classes or more, and at least classes_per_client="
            f"{per_client}; the data has {len(classes)}. Use partition=dirichlet."
        )
    holders, spare = divmod(clients * per_client, len(classes))
    if spare:
        raise ScopeError(
            f"partition=pathological needs num_clients × classes_per_client, now "
            f"{clients * per_client}, to be a multiple of the {len(classes)} classes."
        )
    free, shares = np.full(len(classes), holders), np.zeros((len(classes), clients))
    for client in range(clients):
        picked = np.argsort(-free + rng.random(len(classes)))[:per_client]  # the emptiest first
        free[picked] -= 1
        shares[picked, client] = rng.uniform(0.4, 0.6, per_client)
    parts: list[list[int]] = [[] for _ in range(clients)]
    for label, class_shares in zip(classes, shares, strict=True):
        items = rng.permutation(np.flatnonzero(labels == label)).tolist()
        if len(items) < 2 * holders:
            raise ScopeError(_too_few(f"A class of {len(items)} images", clients))
        for holder in np.flatnonzero(class_shares):
            parts[holder] += [items.pop(), items.pop()]
        _share_out(items, class_shares, parts)
    return [np.array(sorted(part)) for part in parts]


def dirichlet(
    labels: np.ndarray, clients: int, beta: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Share each class out by a draw from Dir(`beta`), passing over the clients that are full.

    `labels` has one class for each item. The result has each client's items, as indices into it.
    Drawing again until every client has enough would never end with many clients, so each is first
    given a few items in its own mix of classes.
    """
    assured = min(ASSURED, len(labels) // (2 * clients))
    if assured < FEWEST:
        raise ScopeError(_too_few(f"A data set of {len(labels)} images", clients))
    left = [
        rng.permutation(np.flatnonzero(labels == one_class)).tolist()
        for one_class in np.unique(labels)
    ]
    shares = rng.dirichlet(np.full(clients, beta), len(left)) + 1e-12
    mixes = shares * np.array([len(items) for items in left])[:, None]
    parts: list[list[int]] = [[] for _ in range(clients)]
    for client in np.tile(np.arange(clients), assured):
        odds = mixes[:, client] * [bool(items) for items in left]
        parts[client].append(left[rng.choice(len(left), p=odds / odds.sum())].pop())
    for items, one_class in zip(left, shares, strict=True):
        if items:
            _share_out(
                items, one_class * [len(part) < len(labels) / clients for part in parts], parts
            )
    return [np.array(sorted(part)) for part in parts]


def _share_out(items: list[int], shares: np.ndarray, parts: list[list[int]]) -> None:
    holders = np.flatnonzero(shares)
    cuts = np.round(len(items) * np.cumsum(shares[holders]) / shares.sum()).astype(int)[:-1]
    for client, share in zip(holders, np.split(np.array(items, int), cuts), strict=True):
        parts[client] += share.tolist()


def _too_few(what: str, clients: int) -> str:
    return f"{what} or groups is too small for num_clients={clients}."
