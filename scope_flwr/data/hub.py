"""Data sets on the Hugging Face hub."""

import re
from contextlib import suppress
from pathlib import Path

from scope_flwr.data.parquet import missing_shards
from scope_flwr.data.walk import ARCHIVE_SUFFIXES, LIST_SUFFIXES, MANIFEST_SUFFIXES
from scope_flwr.errors import ScopeError

_FILE_SUFFIXES = (*ARCHIVE_SUFFIXES, *LIST_SUFFIXES, *MANIFEST_SUFFIXES, ".parquet")


def is_hub_id(source: str) -> bool:
    """Say whether `source` is `owner/name`, and is not more likely a mistyped path."""
    return (
        re.fullmatch(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", source) is not None
        and not source.lower().endswith(_FILE_SUFFIXES)
        and not Path(source).parent.exists()
    )


def fetch_dataset(repo_id: str) -> Path:
    """Return the folder of a data set's Parquet files. A whole local copy needs no network."""
    from huggingface_hub import constants, errors, snapshot_download

    def snapshot(*, offline: bool) -> Path:
        folder = snapshot_download(
            repo_id, repo_type="dataset", allow_patterns="*.parquet", local_files_only=offline
        )
        return Path(str(folder))

    gaps: list[str] = []
    with suppress(OSError, ValueError):
        folder = snapshot(offline=True)
        shards = [shard for shard in folder.rglob("*.parquet") if shard.exists()]
        gaps = missing_shards(shards)
        if shards and not gaps:
            return folder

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
        folder = snapshot(offline=False)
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
    shards = list(folder.rglob("*.parquet"))
    if not shards:
        raise ScopeError(
            f"The hub data set {repo_id} has no Parquet files. Download it, and give its path."
        )
    if missing_shards(shards):  # a failed connection falls back on the partial copy
        raise ScopeError(unreachable)
    return folder
