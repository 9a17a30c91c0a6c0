"""Requests to the Hugging Face Hub. Importing this is slow, so a model that is on disk does without it."""

from __future__ import annotations

import glob
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import quote

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # its exports are computed
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
    httpx,
    validate_repo_id,
)

from ..errors import LoadError
from ..system.progress import cancellable_bar
from .hub_thread import HubThread
from .snapshot import Listing, Snapshot

_REQUEST_SECONDS = 10
_LISTING_SECONDS = 30  # with its retries
_SILENT_DOWNLOAD_SECONDS = 300  # plain HTTP reports only every 10 MB, and a rate limit lasts up to five minutes
# Not a refused connection or a timeout: without a network, a load must fail or fall back at once.
_DROPPED = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)
_SERVER_ERRORS = (500, 502, 503, 504)


def list_files(name: str, revision: str | None, check_cancelled: Callable[[], None]) -> tuple[str, Listing]:
    """The revision's commit, and its files. Not `model_info`, which is never retried."""
    validate_repo_id(name)
    url = f"{constants.ENDPOINT}/api/models/{name}" + (f"/revision/{quote(revision, safe='')}" if revision else "")

    def ask() -> tuple[str, Listing]:
        get = partial(http_backoff, "GET", max_retries=3, retry_on_exceptions=_DROPPED, timeout=_REQUEST_SECONDS)
        response = get(url, params={"blobs": True}, headers=build_hf_headers())
        hf_raise_for_status(response)
        info = response.json()
        if not re.fullmatch("[0-9a-f]{40}", info["sha"]):  # it becomes a path
            raise ValueError(f"{info['sha']!r} is no commit.")
        return info["sha"], {file["rfilename"]: file.get("size") for file in info.get("siblings") or ()}

    return HubThread(check_cancelled, _LISTING_SECONDS).run(ask)


def record_listing(name: str, commit: str, present: str, check_cancelled: Callable[[], None]) -> None:
    """`snapshot_download` does so on the way to a file, which here is present. A failure only costs a later request."""
    bar = cancellable_bar(lambda: None, quiet=True)
    record = partial(snapshot_download, name, revision=commit, allow_patterns=glob.escape(present), tqdm_class=bar)
    with suppress(Exception):
        HubThread(check_cancelled, _REQUEST_SECONDS).run(record)


def download(name: str, snapshot: Snapshot, filename: str, check_cancelled: Callable[[], None], *, quiet: bool) -> None:
    thread = HubThread(check_cancelled, _SILENT_DOWNLOAD_SECONDS)
    bar = cancellable_bar(thread.on_progress, quiet=quiet)
    attempt = partial(hf_hub_download, name, filename, revision=snapshot.commit, tqdm_class=bar)

    def fetch() -> None:
        try:
            attempt()
        except (errors.HfHubHTTPError, *_DROPPED) as error:
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code not in _SERVER_ERRORS:
                raise
            # A download retries these at only some of its steps, so have the library wait until the file is served.
            url = hf_hub_url(name, filename, revision=snapshot.commit)
            get_hf_file_metadata(url, retry_on_errors=True)
            with http_stream_backoff("GET", url, headers=build_hf_headers(), timeout=_REQUEST_SECONDS):
                thread.on_progress()
            attempt()

    def is_arriving_for_another() -> bool:
        """The library waits in silence for whoever else is downloading the file."""
        with suppress(OSError):
            times = [path.stat().st_mtime for path in snapshot.repository.glob("blobs/*.incomplete")]
            return time.time() - max(times, default=0) < _SILENT_DOWNLOAD_SECONDS
        return True

    with suppress(errors.RemoteEntryNotFoundError):
        thread.run(fetch, is_arriving_for_another)


@contextmanager
def explaining_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(_explain(error, name, revision)) from error


def _explain(error: BaseException, name: str, revision: str | None) -> str:
    sign_in = "run `hf auth login` or set HF_TOKEN"
    causes = (error, error.__cause__)
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"{name!r} is gated. Ask for access at https://huggingface.co/{name}, then {sign_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name!r} has no revision {revision!r}."
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if statuses & {401, 403, 404} or isinstance(error, errors.HFValidationError):
        return (
            f"{name!r} was not found: it is neither a folder nor a model that the Hugging Face Hub shows you. "
            f"Check the spelling. If the model is private or gated, {sign_in}."
        )
    return f"{name!r} is not a folder, and could not be fetched from the Hugging Face Hub: {error}"
