"""Data sets on the Hugging Face hub."""

import glob
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from scope_flwr.data.names import domain_from, some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.readers import claimed_suffixes
from scope_flwr.data.readers.packed import missing_shards
from scope_flwr.data.walk import ARCHIVE_SUFFIXES, TABLE_SUFFIXES
from scope_flwr.errors import ScopeError, suggest

_CONVERTED = "refs/convert/parquet"  # where the hub keeps its own Parquet copy of a data set


def is_hub_id(source: str) -> bool:
    """Say whether `source` is `owner/name`, and is not more likely a mistyped path."""
    return (
        re.fullmatch(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", source) is not None
        and not source.lower().endswith((*ARCHIVE_SUFFIXES, *TABLE_SUFFIXES, *claimed_suffixes()))
        and not Path(source).parent.exists()
    )


def fetch_dataset(repo_id: str, options: ReadingOptions) -> tuple[Path, list[Path]]:
    """Return a hub data set's folder and its Parquet files, downloading them if need be.

    A whole local copy needs no network.
    """
    from huggingface_hub import constants, errors, list_repo_files, snapshot_download

    def snapshot(revision: str | None, names: Sequence[str] = ()) -> Path:
        """Without `names`, the local copy."""
        wanted = list(map(glob.escape, names)) or "*.parquet"
        keywords: dict[str, Any] = {"allow_patterns": wanted, "local_files_only": not names}
        return Path(snapshot_download(repo_id, repo_type="dataset", revision=revision, **keywords))

    revisions = [options.dataset_revision] if options.dataset_revision else [None, _CONVERTED]
    gaps: list[str] = []
    for revision in revisions:
        with suppress(OSError, ValueError, _NoSuchConfig):
            folder = snapshot(revision)
            names = [str(p.relative_to(folder)) for p in folder.rglob("*.parquet") if p.exists()]
            # What lies here may be only the configs that were asked for before.
            is_sure = constants.HF_HUB_OFFLINE or not any(map(_config, names))
            is_sure = is_sure or options.dataset_config not in (None, "all")
            shards = [folder / name for name in _chosen(repo_id, names, options)] if is_sure else []
            gaps = gaps or missing_shards(shards)
            if shards and not missing_shards(shards):
                return folder, shards

    missing = f"lacks {Path(gaps[0]).name}" if gaps else "does not hold it"
    no_folder = f"There is no file or folder '{repo_id}'"
    unreachable = (
        f"{no_folder}. As a hub data set, it cannot be had either: the hub cache in "
        f"{constants.HF_HUB_CACHE} {missing}, and the hub is offline or out of reach. "
        f"Run `scope-flwr fetch dataset={repo_id}` on a machine with a network."
    )
    if constants.HF_HUB_OFFLINE:
        raise ScopeError(unreachable)
    try:
        for revision in revisions:
            files = list_repo_files(repo_id, repo_type="dataset", revision=revision)
            if names := _chosen(repo_id, [n for n in files if n.endswith(".parquet")], options):
                folder = snapshot(revision, names)
                break
    except ScopeError:
        raise
    except errors.RevisionNotFoundError as error:
        if options.dataset_revision:
            raise ScopeError(f"{repo_id} has no dataset_revision={revision}.") from error
        names = []
    except errors.GatedRepoError as error:
        raise ScopeError(
            f"The hub data set {repo_id} is gated. Accept its terms, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ScopeError(
            f"{no_folder}, and no hub data set of that name. If it is private, run `hf auth login`."
        ) from error
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        reason = str(error).partition("\n")[0]
        raise ScopeError(f"{unreachable} ({reason})") from error
    if not names:
        raise ScopeError(
            f"The hub data set {repo_id} has no Parquet files. Download it, and give its path."
        )
    shards = [folder / name for name in names]
    if not all(map(Path.exists, shards)):  # a failed connection falls back on the partial copy
        raise ScopeError(unreachable)
    return folder, shards


class _NoSuchConfig(ScopeError):
    pass


def _config(name: str) -> str:
    """Return the config of the shard at the path `name`, or "" if its folders name none."""
    folder = domain_from(
        part.removeprefix("partial-") for part in reversed(Path(name).parent.parts)
    )
    return "" if folder == "data" else folder


def _chosen(repo_id: str, names: Sequence[str], options: ReadingOptions) -> list[str]:
    configs, stated = sorted({_config(name) or "default" for name in names}), options.dataset_config
    if stated is None and len(configs) > 1 and options.rules.asks_for_hub_config:
        raise ScopeError(
            f"The hub data set {repo_id} has several configs: {some(configs, 20)}. Choose one, as "
            f"in dataset_config={configs[0]}. If they are its domains, give dataset_config=all."
        )
    wanted = configs if stated in (None, "all") or not names else str(stated).split("+")
    for name in set(wanted) - set(configs):
        raise _NoSuchConfig(f"{repo_id} has no dataset_config={name}. {suggest(name, configs)}")
    return sorted(name for name in names if (_config(name) or "default") in wanted)
