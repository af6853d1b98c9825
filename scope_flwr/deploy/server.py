"""One deployed run, from settings to a finished run folder. The server holds no site's images."""

import functools
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from flwr.serverapp import Grid

from scope_flwr.config import NO_DATASET, Settings
from scope_flwr.config.groups.run import MULTILABEL
from scope_flwr.config.groups.scans import USUAL_VIEWS
from scope_flwr.data.checks import unrelated_domains
from scope_flwr.data.images.intensity import Intensity, joined
from scope_flwr.data.names import Names, fold, some
from scope_flwr.deploy import notices
from scope_flwr.deploy.roster import Member, Roster
from scope_flwr.errors import ScopeError
from scope_flwr.federation.coordinator import coordinate
from scope_flwr.federation.methods import check_method
from scope_flwr.federation.plan import Plan, catalog_of, check_classes, make_plan
from scope_flwr.flower.messages import Mailbox
from scope_flwr.protocol.checks import REFUSED
from scope_flwr.protocol.quorum import SitesAtFault
from scope_flwr.store.folder import RunFolder
from scope_flwr.training.runtime import backbone_of


def deploy(settings: Settings, grid: Grid, *, begun: bool = False) -> RunFolder:
    """Train on the sites that `settings` name, and return the finished run's folder.

    A run that has `begun` goes on from its checkpoint.
    """
    with ExitStack() as held, coordinate(settings, begun) as coordinator:
        settings, backbone = coordinator.settings, backbone_of(settings.on_server())
        check_method(settings)
        plan = held.enter_context(server_plan(settings))
        fingerprints = {
            "backbone_fingerprint": backbone.fingerprint,
            "data_fingerprint": plan.dataset.fingerprint if plan else None,
        }
        note = coordinator.note
        roster = Roster(Mailbox(grid, 0.5), settings, coordinator.run, backbone.fingerprint, note)
        roster.classes = plan.split.classes if plan else []
        if coordinator.checkpoint:
            coordinator.checkpoint.check(*fingerprints.values())
            federation = coordinator.checkpoint.federation
            roster.classes = federation["classes"]
            roster.use_fitted(federation)
            newcomers = _join(
                roster, [s for s in settings.site_names if s not in federation["clients"]]
            )
            if high := [site for site, entry in newcomers.items() if entry.intensity.ranges]:
                raise ScopeError(
                    f"{', '.join(high)} cannot join: its images have values of more than 8 bits, "
                    "for which this run has no range. Convert them to 8 bits, or start a new run."
                )
            if scans := [site for site, entry in newcomers.items() if entry.has_scans]:
                raise ScopeError(
                    f"{', '.join(scans)} cannot join: it holds scans, and this run is on single "
                    "images."
                )
            federation["clients"] = dict(
                sorted((federation["clients"] | _sizes(newcomers)).items())
            )
        else:
            fitted = plan.dataset.fitted if plan else {"window": settings.window}
            roster.use_fitted(fitted)
            members = _join(roster, settings.site_names)
            if any(entry.has_scans for entry in members.values()):
                roster.use_fitted(fitted := fitted | {"views": USUAL_VIEWS})
                note(f"The sites hold scans. The model sees {USUAL_VIEWS} views of each.")
                members = _join(roster, settings.site_names)
            if ranges := joined(entry.intensity.ranges for entry in members.values()):
                roster.use_fitted(fitted := fitted | {"window": str(Intensity(ranges))})
                note(f"High-bit values are shown through window={fitted['window']}.")
                members = _join(roster, settings.site_names)
            agreed = (
                {"classes": roster.classes, "warnings": plan.warnings}
                if plan
                else _agree(members, settings, roster)
            )
            federation = agreed | fingerprints | {"clients": _sizes(members)} | fitted
            roster.classes = federation["classes"]
        coordinator.settings = settings.with_fitted(federation)
        sites = {name: entry["train"] for name, entry in federation["clients"].items()}
        strategy = coordinator.strategy(federation, backbone, plan.source() if plan else ())
        note(
            f"{len(sites)} sites with {sum(sites.values()):,} images of {len(roster.classes)} "
            f"classes; a round needs {strategy.quorum(len(sites))} of them"
        )
        for warning in federation["warnings"]:
            note(f"Warning: {warning}")
        note(_what_is_read(settings))
        coordinator.on_left_out = functools.partial(notices.tell, roster)
        try:
            outcome = coordinator.train(strategy, roster, federation)
        except SitesAtFault as error:
            notices.tell(roster, error.causes)
            raise
        coordinator.finish(outcome.summary | federation, federation["warnings"])
    return coordinator.folder


def _what_is_read(settings: Settings) -> str:
    if settings.secure_aggregation:
        return "secure aggregation: the coordinator reads only sums over three sites or more"
    return "no secure aggregation: the coordinator reads each site's uploads, as all have allowed"


def server_plan(settings: Settings) -> AbstractContextManager[Plan | None]:
    """Open the server's own labelled images. Only protocol=unlabelled has any: others get None."""
    if settings.protocol != "unlabelled":
        return nullcontext()
    if settings.dataset == NO_DATASET:
        raise ScopeError(f"method={settings.method} needs dataset=, the server's labelled images.")
    return make_plan(settings, catalog_of(settings))


def _join(roster: Roster, names: list[str]) -> dict[str, Member]:
    """Every site must be there at the start, whatever the quorum: each may bring a class."""
    roster.gather(names, len(names))
    members = roster.members
    if missing := [name for name in names if name not in members]:
        by_cause: dict[str, list[str]] = {}
        for name in missing:
            by_cause.setdefault(roster.cause(name), []).append(name)
        lines = [f"At {', '.join(sites)}: {cause}" for cause, sites in by_cause.items()]
        heading = f"The run cannot start without {', '.join(missing)}."
        raise ScopeError("\n".join([heading, *lines]))
    return {name: members[name] for name in names}


def _sizes(members: dict[str, Member]) -> dict[str, dict[str, int]]:
    return {site: {"train": member.train, "val": member.val} for site, member in members.items()}


def _agree(members: dict[str, Member], settings: Settings, roster: Roster) -> dict[str, Any]:
    named = [member.classes for member in members.values()]
    if settings.is_dense:
        _check_numbers(members)
    names = Names((name for entry in named for name in entry), beside=named)
    held = {site: list(map(names.of, entry.classes)) for site, entry in members.items()}
    classes = names.names
    if message := unrelated_domains(held):
        notices.tell(roster, dict.fromkeys(members, f"{REFUSED}. {message}"))
        raise ScopeError(message)
    check_classes(settings, classes)
    lacking = {
        site: [name for name in classes if name not in entry] for site, entry in held.items()
    }
    gap = "says nothing of" if settings.task == MULTILABEL else "has no images of"
    warnings = [f"{s} {gap}: {some(entry, 20)}." for s, entry in lacking.items() if entry]
    warnings += [
        f"The policy of {site} leaves out any class of which it has fewer than {entry.fewest} "
        "training images, and validates none with fewer."
        for site, entry in members.items()
        if entry.fewest > 1
    ]
    holders = [sum(name in entry for entry in held.values()) for name in classes]
    return {"classes": classes, "holders": holders, "warnings": warnings}


def _check_numbers(members: dict[str, Member]) -> None:
    """A mask's class is its number, so all sites must have one name for each, and no more."""
    first: dict[str, tuple[str, str]] = {}
    for site, name in ((site, name) for site, member in members.items() for name in member.classes):
        if not (number := name.partition(" ")[0]).isdecimal():
            raise ScopeError(f"{site} names a mask's class '{name}', without its number.")
        if fold((other := first.setdefault(number, (site, name)))[1]) != fold(name):
            raise _clash(other, (site, name))
    by_word: dict[str, tuple[str, str]] = {}
    for site, name in first.values():
        word = fold(name.partition(" ")[2])
        if word and (other := by_word.setdefault(word, (site, name)))[0] != site:
            raise _clash(other, (site, name))


def _clash(first: tuple[str, str], second: tuple[str, str]) -> ScopeError:
    return ScopeError(
        f"{first[0]} has the class '{first[1]}', and {second[0]} '{second[1]}'. Give all sites the "
        "same mask_classes table."
    )
