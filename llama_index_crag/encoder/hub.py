"""Fetching files from the Hugging Face Hub, and saying soon and plainly when it cannot be reached."""

import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from llama_index_crag.errors import ModelError
from llama_index_crag.runtime.calls import start_thread
from llama_index_crag.runtime.secrets import describe_error

_WITHOUT_THE_HUB = "Or copy in a CRAG_CACHE_DIR that `crag download` filled."
_ALLOW = "Allow it in the firewall, or set HTTPS_PROXY or HF_ENDPOINT."
_BY_STATUS = {
    401: "has no such model, or wants a login. Check the name, or set HF_TOKEN.",
    403: "or a proxy denies access. Allow it in the proxy, or set HF_TOKEN for a gated model.",
    404: "has no such model or revision. Check the name.",
    429: "is limiting the requests from this address. Set HF_TOKEN for a higher limit.",
}
_OUTAGE_REMEMBERED = 30.0
"""Seconds after a failure in which files that are on disk are used without asking the Hub for newer ones."""
_failed_at: dict[str, float] = {}


class HubUnavailableError(ModelError):
    """The Hub did not supply a file, and may do so later."""


def download(repository: str, revision: str, name: str) -> Path | None:
    """The file, downloaded with a progress bar if need be. None if the repository has no such file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    from huggingface_hub.file_download import REGEX_COMMIT_HASH

    known = None  # A path, or a mark that the file does not exist.
    try:
        known = try_to_load_from_cache(repository, name, revision=revision)
        has_just_failed = time.monotonic() - _failed_at.get(repository, float("-inf")) < _OUTAGE_REMEMBERED
        if known is None or not (REGEX_COMMIT_HASH.fullmatch(revision) or has_just_failed):
            with suppress(EntryNotFoundError):  # The download notes that on disk, for a later start without the Hub.
                _check_reachable(repository, revision, name)
            return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        _failed_at[repository] = time.monotonic()
        if known is None:
            raise _explain_failure(repository, error) from error
    return Path(known) if isinstance(known, str) else None


def _check_reachable(repository: str, revision: str, name: str) -> None:
    """Ask the Hub, and the host that stores the file, once. A download would try for minutes, and hide the cause."""
    from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url

    url = hf_hub_url(repository, name, revision=revision)
    seconds = constants.HF_HUB_ETAG_TIMEOUT
    asking = urlsplit(url).hostname

    def ask() -> None:
        nonlocal asking
        location = get_hf_file_metadata(url, timeout=seconds + 1).location
        if urlsplit(location).netloc not in ("", urlsplit(url).netloc):
            asking = urlsplit(location).hostname
            get_session().head(location, timeout=seconds + 1)  # Any reply will do.

    try:
        # The client's own timeout does not cover looking the name up, and starts anew for each address.
        start_thread(ask).result(seconds)
    except TimeoutError:
        raise TimeoutError(f"{asking} did not answer within HF_HUB_ETAG_TIMEOUT={seconds} seconds") from None


def _explain_failure(wanted: str, error: BaseException) -> ModelError:
    from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled

    if isinstance(error, LocalEntryNotFoundError):
        error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, HFValidationError):
        return ModelError(f"Could not download {wanted}: that is neither a Hugging Face name nor a folder. Check it.")
    if isinstance(error, OfflineModeIsEnabled):
        cause = "offline mode is on. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE."
    elif status:
        cause = f"HTTP {status}, the Hugging Face Hub {_BY_STATUS.get(status, 'is failing. Try again later.')}"
    elif isinstance(error, TimeoutError):
        cause = f"{error}. {_ALLOW}"
    else:
        cause = f"{describe_error(error)}. Check the disk, the network and HF_ENDPOINT."
    kind = ModelError if status in (401, 404) else HubUnavailableError
    return kind(f"Could not download {wanted}: {cause} {_WITHOUT_THE_HUB}")
