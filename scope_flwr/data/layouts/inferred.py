"""Tell domains, splits and classes from the folders that images are in."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.layouts.mask_pairs import IMAGE_FOLDERS
from scope_flwr.data.layouts.plausible import why_unlikely
from scope_flwr.data.layouts.stated import ANY, as_advice, levels_of, with_group
from scope_flwr.data.names import absolute, domain_from, fold, some, split_of
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.walk import Listing


@dataclass
class Place:
    """What one folder of images means. Without a label, it is outside every class folder.

    `images` is how many it holds.
    """

    below: list[str]  # the part of its path that is not yet explained
    images: int
    domain: str = ""
    label: str = ""
    split: str = ""


def read_folders(
    root: Path, listing: Listing, options: ReadingOptions, problems: list[Problem]
) -> list[Entry]:
    """List the images under `root`, with the domain, split and class that their folders suggest."""
    places = _infer_layout(root, listing.images)
    entries: list[Entry] = []
    loose, nested = [], []
    for path in listing.images:
        place = places[path.parent]
        is_in_split = place.split and place.domain and options.rules.keeps_unlabelled_splits
        if not (place.label or is_in_split):
            loose.append(str(path))
            continue
        entries.append(Entry(str(path), str(path), place.domain, place.label, place.split))
        if place.below:
            nested.append(entries[-1])
    several = len({fold(entry.domain) for entry in entries}) > 1
    if labelled := [entry for entry in entries if entry.label]:
        levels = levels_of(root, labelled[len(labelled) // 2], several)
        shown = "/".join(level if level == ANY else f"<{level}>" for level in levels)
        problems.append(note(f"Read the folders of {root} as {shown}."))
    if loose:
        message = (
            f"{len(loose)} images are in no class folder, and are left out: {some(loose, 3)}. "
            "The layout is <domain>/<class>/<image>."
        )
        problems.append(Problem("warning", "no-class", message))
    if nested:
        message = (
            f"{len(nested)} images are in folders below a class folder, and count as that "
            f"class: {some((entry.name for entry in nested), 3)}."
        )
        is_likely = not why_unlikely(labelled)
        if is_likely and "group" in (
            levels := with_group(root, nested, levels_of(root, nested[0], several))
        ):
            message += f" If those folders are patients, give {as_advice(levels)}."
            as_scans = ["scan" if level == "group" else level for level in levels]
            message += f" If each is one scan, give {as_advice(as_scans)}."
        problems.append(Problem("warning", "nested", message))
    if entries and listing.empty_folders:
        message = f"Folders with no images: {some(map(str, listing.empty_folders))}."
        problems.append(Problem("warning", "empty-folder", message))
    return _without_full_copies(entries, problems)


def place_images(images: Iterable[Path]) -> dict[Path, Place]:
    """Say what the folders make of each image that a list or manifest names."""
    paths = {image: absolute(image) for image in images}
    root = Path(os.path.commonpath([path.parent.parent for path in paths.values()]))
    layout = _infer_layout(root, list(paths.values()))
    return {image: layout[path.parent] for image, path in paths.items()}


def _infer_layout(root: Path, images: Sequence[Path]) -> dict[Path, Place]:
    """Explain every folder that holds some of `images`, all of which are under `root`."""
    places = {
        folder: Place(list(folder.relative_to(root).parts), count)
        for folder, count in Counter(path.parent for path in images).items()
    }
    inside = [place for place in places.values() if place.below]
    in_images = [place for place in inside if fold(place.below[-1]) in IMAGE_FOLDERS]
    if 2 * len(in_images) > len(inside):  # <class>/images/<image>
        for place in in_images:
            place.below.pop()
        inside = [place for place in inside if place.below]
    if all(split_of(place.below[-1]) for place in inside):  # <class>/<split>/<image>
        for place in inside:
            place.split = split_of(place.below.pop())
    wrappers = _unwrap(inside, in_domain=False)
    children = _by_first_folder(inside)
    deep = [child for child in children.values() if _holds_folders(child)]
    flat = [child for child in children.values() if not _holds_folders(child)]
    if (len(deep), sum(map(_images, deep))) > (len(flat), sum(map(_images, flat))):
        for child in children.values():
            for place in child:
                place.domain = place.below.pop(0)
            _unwrap(child, in_domain=True)
    else:
        domain = domain_from([*absolute(root).parts[-2:], *wrappers])
        for place in inside:
            place.domain = domain
    for place in inside:
        if place.below:
            place.label = place.below.pop(0)
    return places


def _unwrap(places: list[Place], *, in_domain: bool) -> list[str]:
    """Step through split folders and folders with one child, and return the latter's names."""
    wrappers = []
    while True:
        children = _by_first_folder(places)
        # A `train` folder that holds images itself is a class: the vehicle.
        deep = {name: child for name, child in children.items() if _holds_folders(child)}
        splits = [name for name in deep if split_of(name)]
        if splits and (in_domain or len(splits) == len(deep)):
            for name, child in children.items():
                for place in child:
                    if name in splits:
                        place.split = split_of(place.below.pop(0))
                    elif name not in deep and (split_of(name) or not in_domain):
                        place.below.clear()
                        place.split = split_of(name)
        elif len(deep) == 1 and (len(children) == 1 or (not in_domain and _wraps(deep, places))):
            (wrapper,) = deep
            wrappers.append(deep[wrapper][0].below[0])
            for name, child in children.items():
                for place in child:
                    place.below = place.below[1:] if name == wrapper else []
        else:
            return wrappers


def _wraps(deep: dict[str, list[Place]], places: list[Place]) -> bool:
    """Say whether one folder holds the data, and the rest are strays such as a paper's figures."""
    far_down = [place for child in deep.values() for place in child if len(place.below) > 2]
    return _images(far_down) > 0.8 * _images(places)


def _by_first_folder(places: list[Place]) -> dict[str, list[Place]]:
    children = defaultdict(list)
    for place in places:
        if place.below:
            children[place.below[0]].append(place)
    return children


def _images(places: list[Place]) -> int:
    return sum(place.images for place in places)


def _holds_folders(places: list[Place]) -> bool:
    """Say whether most of a folder's images are in its subfolders."""
    return 2 * _images([place for place in places if len(place.below) > 1]) > _images(places)


def _without_full_copies(entries: list[Entry], problems: list[Problem]) -> list[Entry]:
    """Drop the files in `full` folders that the domain's other splits also have."""
    splits = defaultdict(set)
    for entry in entries:
        splits[fold(entry.domain)].add(entry.split)
    mixed = {domain for domain, names in splits.items() if "full" in names and len(names) > 1}
    content = {e.path: (fold(e.domain), _content(e)) for e in entries if fold(e.domain) in mixed}
    elsewhere = {content[e.path] for e in entries if e.path in content and e.split != "full"}
    kept = [e for e in entries if e.split != "full" or content.get(e.path) not in elsewhere]
    if copies := len(entries) - len(kept):
        message = f"{copies} images in `full` folders are also in another split, and count once."
        problems.append(Problem("warning", "repeated", message))
    return kept


def _content(entry: Entry) -> str:
    try:
        with Path(entry.path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return entry.path  # decoding names it later
